"""SGLang's dumps, as its own hook writes them."""

import importlib.util
import json
import shutil

import pytest
from support import place

import firstdiff

if not importlib.util.find_spec("sglang"):
    pytest.skip("SGLang's source is not installed; .ci/vllm runs these", allow_module_level=True)

import torch
from sglang_model import Server


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return firstdiff.make_model("tiny:llama", tmp_path_factory.mktemp("model"))


@pytest.fixture
def source(tmp_path):
    return tmp_path / "source"


def serve(server):
    """A second request joins the first, in a mixed batch."""
    server.run(a=[5, 9, 2, 7, 1])
    server.run(b=[3, 4, 8], a=[6])
    server.run(a=[7], b=[8])
    server.run(b=[9])


def imported(source):
    return firstdiff.import_dump("sglang", source, source.parent / "dump")


def steps(dump):
    return json.loads((dump / "manifest.json").read_text())["steps"]


def stages(report, layer):
    return {tensor.stage for tensor in report.tensors if tensor.layer == layer}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_clean_server_passes(model, source, dtype):
    serve(Server(model, source, dtype))
    dump = imported(source)
    assert steps(dump)[1]["batch"] == [{"seq": 1, "tokens": [3, 4, 8]}, {"seq": 0, "tokens": [6]}]
    report = firstdiff.check(model, dump)
    report.assert_passed()
    expected = (
        "mixer_norm q_proj k_proj v_proj attn mixer_out mixer_residual mlp_norm mlp_gate mlp_up mlp_act"
    )
    assert stages(report, 1) == {*expected.split(), "mlp_out", "output"}
    assert {tensor.step for tensor in report.tensors if tensor.stage == "logits"} == {0, 1, 2}


def test_a_bug_is_placed(model, source):
    server = Server(model, source)
    server.ranks[0][0].model.layers[2].mlp.act_fn.forward = lambda x: x.chunk(2, -1)[0] * x.chunk(2, -1)[1]
    serve(server)
    assert place(firstdiff.check(model, imported(source)))[:3] == (0, 2, "mlp_act")


def test_what_a_cpu_overwrote_is_left_out(model, source):
    serve(Server(model, source, in_place=True))
    report = firstdiff.check(model, imported(source))
    report.assert_passed()
    assert stages(report, 1) == {"mixer_norm", "attn", "mlp_norm", "mlp_gate", "mlp_up", "mlp_act"}


def test_some_layers_alone(model, source):
    serve(Server(model, source, layers=[2]))
    report = firstdiff.check(model, imported(source))
    report.assert_passed()
    assert (stages(report, 1), stages(report, 3)) == (set(), set())
    assert {"input", "mlp_out"} <= stages(report, 2)


@pytest.mark.parametrize(("tp", "pp"), [(2, 1), (2, 2)])
def test_each_rank_gets_a_dump(model, source, tp, pp):
    serve(Server(model, source, tp=tp, pp=pp))
    dump = imported(source)
    assert sorted(path.name for path in dump.iterdir()) == [f"rank{n}" for n in range(tp * pp)]
    report = firstdiff.check(model, dump)
    report.assert_passed()
    assert {"q_proj", "mixer_out", "mlp_out"} <= stages(report, 3)


def test_the_rank_at_fault_is_named(model, source):
    server = Server(model, source, tp=2)
    server.ranks[0][1].model.layers[1].mlp.act_fn.forward = lambda x: x.chunk(2, -1)[0] * x.chunk(2, -1)[1]
    serve(server)
    report = firstdiff.check(model, imported(source))
    assert place(report)[:3] == (0, 1, "mlp_act")
    assert report.data["first"]["ranks"] == [1]


def test_a_hit_in_the_radix_cache_is_a_fork(model, source):
    server = Server(model, source)
    server.run(a=[5, 9, 2, 7, 1])
    server.share("b", "a", 3)
    server.run(b=[4, 4])
    dump = imported(source)
    assert steps(dump)[1:3] == [{"op": "fork", "seq": 1, "from": 0}, {"op": "rollback", "seq": 1, "count": 2}]
    firstdiff.check(model, dump).assert_passed()


def test_requests_of_one_length_are_told_apart(model, source):
    server = Server(model, source)
    server.run(a=[1, 2, 3])  # It has ended, and its length is that of the next three.
    server.run(b=[4, 5, 6], c=[7, 8, 9], d=[2, 4, 6])
    best = server.run(b=[1], c=[1], d=[1])
    server.run(b=[best["b"]], d=[best["d"]])
    dump = imported(source)
    assert [[piece["seq"] for piece in step["batch"]] for step in steps(dump)[2:]] == [[1, 2, 3], [1, 3]]
    firstdiff.check(model, dump).assert_passed()


def test_requests_that_nothing_tells_apart_are_refused(model, source):
    server = Server(model, source)
    best = server.run(a=[1, 2, 3], b=[4, 5, 6])
    server.run(b=[next(token for token in range(3) if token not in best.values())])
    with pytest.raises(firstdiff.InputError, match=r"Pass00001.pt: several sequences of 3 tokens"):
        imported(source)


def test_a_prefix_of_unknown_origin_is_refused(model, source):
    server = Server(model, source)
    server.run(a=[1, 2, 3], b=[4, 5, 6])
    server.share("c", "b", 2)
    server.run(c=[7, 8])
    with pytest.raises(firstdiff.InputError, match=r"starts at position 2.*--disable-radix-cache"):
        imported(source)


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.mkdir, ()


def shift_positions(file):
    content = torch.load(file)
    content["model.forward_batch_info.positions"] += 1
    torch.save(content, file)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: torch.save({"x": MakesAFolder(file.parent / "ran")}, file), "runs no code from a dump"),
        (lambda file: file.write_bytes(file.read_bytes()[:999]), "Pass00001.pt: not a whole file"),
        (lambda file: torch.save([1], file), "Pass00001.pt: not a pass of SGLang"),
        (lambda file: torch.save({"x": torch.ones(1)}, file), "Pass00001.pt: .* tokens are not known"),
        (shift_positions, "Pass00001.pt: its positions do not count up"),
        (lambda file: file.unlink(), "Pass00001.pt is missing"),
        (lambda file: shutil.rmtree(file.parent), "TP0_PP0 is missing"),
        (lambda file: shutil.copytree(file.parent, f"{file.parent}0"), "the same rank of two servers"),
    ],
)
def test_a_bad_source_is_refused_and_nothing_is_written(model, source, damage, message):
    serve(Server(model, source, tp=2))
    damage(file := next(source.glob("TP0*/Pass00001.pt")))
    with pytest.raises(firstdiff.InputError, match=message):
        imported(source)
    assert not (source.parent / "dump").exists()
    assert not (file.parent / "ran").exists()


def test_a_rank_that_stopped_early_makes_the_dump_unfinished(model, source):
    serve(Server(model, source, tp=2))
    next(source.glob("TP1*/Pass00003.pt")).unlink()
    assert firstdiff.check(model, imported(source)).verdict == "inconclusive"


def test_a_dump_with_other_ranks_is_not_mixed_in(model, source):
    serve(Server(model, source, tp=2))
    dump = imported(source)
    with pytest.raises(firstdiff.InputError, match="rank0: it is of a dump with other ranks"):
        firstdiff.import_dump("sglang", next(source.glob("TP0*")), dump)
