"""The Python writer of dump folders."""

import json

import numpy as np
import pytest

import firstdiff
from firstdiff.dump import DumpWriter

F32 = {"activations": "f32"}
SCENARIO = firstdiff.Scenario().eval([5, 9, 2]).fork(0, seq=1).eval_batch({0: [7], 1: [8, 3]}).rollback(1)


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    out = tmp_path_factory.mktemp("trace") / "trace.h5"
    return firstdiff.record("tiny:llama", "reference", scenario=SCENARIO, precision="f32", out=out)


def copy(trace, dump, wrong=None):
    for event, step in enumerate(SCENARIO.steps):
        dump.step(step)
        for name, at, seq in trace.keys():  # noqa: SIM118
            if at == event:
                dump.tensor(name, trace[name, at, seq] * (2 if (name, at, seq) == wrong else 1), seq=seq)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_a_dump_is_judged_like_its_trace(trace, tmp_path):
    with DumpWriter(tmp_path, precision=F32, engine="mine") as dump:
        copy(trace, dump)
    firstdiff.check("tiny:llama", tmp_path).assert_passed()
    with DumpWriter(tmp_path, precision=F32) as dump:
        copy(trace, dump, wrong=("layers.1.mlp_up", 2, 1))
    first = firstdiff.check("tiny:llama", tmp_path).first
    assert (first.step, first.seq, first.layer, first.stage) == (2, 1, 1, "mlp_up")


def test_an_exception_leaves_what_was_written_and_no_pass(trace, tmp_path):
    def crash():
        with DumpWriter(tmp_path, precision=F32) as dump:
            copy(trace, dump)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        crash()
    report = firstdiff.check("tiny:llama", tmp_path)
    assert (report.verdict, report.compared) == ("inconclusive", len(trace.keys()))


def test_only_an_earlier_dumps_steps_are_removed(trace, tmp_path):
    with DumpWriter(tmp_path, precision=F32) as dump:
        copy(trace, dump)
    kept = {"mapping.json", "notes.txt", ".staged", "model.safetensors"}
    for name in kept:
        (tmp_path / name).write_text("mine")
    DumpWriter(tmp_path, precision=F32).close()
    assert {path.name for path in tmp_path.iterdir()} == kept | {"manifest.json"}
    assert all((tmp_path / name).read_text() == "mine" for name in kept)


@pytest.mark.parametrize(
    ("was_dump", "name"),
    [
        (False, "manifest.json"),
        (False, "0.safetensors"),
        (True, "3.npz"),
        (True, "3/logits.npy"),
        (True, "3.safetensors/x"),
    ],
)
def test_a_folder_with_files_of_others_is_left_alone(tmp_path, was_dump, name):
    if was_dump:
        with DumpWriter(tmp_path, precision=F32) as dump:
            dump.eval([1])
            dump.tensor("logits", np.zeros(4))
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("{}")
    before = contents(tmp_path)
    with pytest.raises(firstdiff.InputError, match=f"{name.split('/')[0]}: .* choose another folder"):
        DumpWriter(tmp_path, precision=F32)
    assert contents(tmp_path) == before


def test_a_mapping_is_written_but_never_replaced(tmp_path):
    for _ in range(2):
        DumpWriter(tmp_path, precision=F32, mapping={"ignore": ["a"]}).close()
    with pytest.raises(firstdiff.InputError, match="it is another mapping"):
        DumpWriter(tmp_path, precision=F32, mapping={"ignore": ["b"]})
    assert json.loads((tmp_path / "mapping.json").read_text()) == {"ignore": ["a"]}


def test_mistakes_are_named(tmp_path):
    dump = DumpWriter(tmp_path, precision=F32)
    with pytest.raises(firstdiff.InputError, match="embed: no step has been started"):
        dump.tensor("embed", np.zeros(4))
    dump.eval(np.array([1, 2]), seq=3)
    dump.tensor("embed", np.zeros(4))
    with pytest.raises(firstdiff.InputError, match="embed is written twice in step 0"):
        dump.tensor("embed", np.zeros(4), seq=3)
    with pytest.raises(TypeError, match="logits is of int64"):
        dump.tensor("logits", np.zeros(4, np.int64))
    dump.close()
    with pytest.raises(firstdiff.InputError, match="the dump is closed"):
        dump.eval([1])
    steps = json.loads((tmp_path / "manifest.json").read_text())["steps"]
    assert steps == [{"op": "eval", "seq": 3, "tokens": [1, 2]}]
    with pytest.raises(firstdiff.InputError, match=r"manifest\.json: File exists"):
        DumpWriter(tmp_path / "manifest.json", precision=F32)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_an_mlx_array_keeps_its_type_and_its_values(tmp_path, dtype):
    mx = pytest.importorskip("mlx.core", reason="MLX is not installed")
    value = mx.random.normal((3, 8)).astype(getattr(mx, dtype)).T[::2]
    with DumpWriter(tmp_path, precision=F32) as dump:
        dump.eval([1])
        dump.tensor("embed", value)
    stored = mx.load(str(tmp_path / "0.safetensors"))["embed"]
    assert stored.dtype == value.dtype
    assert mx.array_equal(stored, value)


def test_bits_must_fill_their_shape(tmp_path):
    with pytest.raises(firstdiff.InputError, match="precision is an object"):
        DumpWriter(tmp_path, precision="bf16")
    with DumpWriter(tmp_path, precision={"activations": "bf16"}) as dump:
        dump.eval([1])
        with pytest.raises(firstdiff.InputError, match=r"has 6 bytes, where \[1, 4\] of bfloat16 takes 8"):
            dump.bits("embed", "bfloat16", np.array([1, 4]), bytes(6))
        dump.bits("embed", "bfloat16", np.array([1, 4]), bytes(8))
    assert b'"shape": [1, 4]' in (tmp_path / "0.safetensors").read_bytes()
