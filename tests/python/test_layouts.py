"""An engine's own layout: declared in a mapping, or found by firstdiff."""

import json

import numpy as np
import pytest
from numpy_engine import Stateful
from redumped import STEPS, edited, is_state, recorded, stage_of, write
from support import command, place

import firstdiff

RIGHT = "the engine is right under the mapping"
ROTARY = ["q_proj", "k_proj", "q_norm", "k_norm", "q_rope", "k_rope", "k_cache"]


def interleaved(x, first, width):
    x = x.copy()
    part = x[..., first : first + width]
    part[...] = np.stack([part[..., : width // 2], part[..., width // 2 :]], -1).reshape(part.shape)
    return x


def in_halves(x, first, width):
    x = x.copy()
    part = x[..., first : first + width]
    part[...] = np.concatenate([part[..., 0::2], part[..., 1::2]], -1)
    return x


def permuting(order, width, stages=ROTARY):
    return lambda name, x: order(x, 0, width) if stage_of(name) in stages else x


def head_major(name, x):
    return x.transpose(1, 0, 2).reshape(-1, x.shape[2]) if name.endswith("_cache") else x


def assert_only_a_layout(model, dump, mapping, **options):
    report = firstdiff.check(model, dump, **options)
    assert report.first, report
    assert (report.first.cause, report.first.mapping) == ("layout", mapping), report
    assert RIGHT in report.first.message
    assert len(report.divergences) == 1
    firstdiff.check(model, dump, mapping=report.first.mapping, **options).assert_passed()


@pytest.mark.parametrize(
    ("model", "order", "share"),
    [
        ("tiny:llama", interleaved, 1),
        ("tiny:gemma3", interleaved, 1),  # norms, and sliding caches
        ("tiny:llama4", in_halves, 1),  # norms after RoPE, and a layer without it
        ("tiny:glm4", in_halves, 1 / 2),
        ("tiny:qwen3_5", interleaved, 1 / 4),  # a gate after each query
    ],
)
def test_permuted_pairs_are_found_and_can_be_declared(tmp_path, model, order, share):
    steps = recorded(model)
    rotating = {name.rpartition(".")[0] for name in steps[0] if name.endswith("q_rope")}
    size = next(x.shape[-1] for name, x in steps[0].items() if name.endswith("q_rope"))
    change = permuting(order, int(size * share))
    write(tmp_path, steps, lambda name, x: change(name, x) if name.rpartition(".")[0] in rotating else x)
    assert_only_a_layout(model, tmp_path, {"rotary_pairs": "halves" if order is in_halves else "interleaved"})


@pytest.mark.parametrize("projections", [True, False])
def test_latent_attention_has_its_pairs_at_the_end(tmp_path, projections):
    steps = recorded("tiny:deepseek_v3")
    width = steps[0]["layers.0.rope_key"].shape[-1]
    stages = ["q_rope", "rope_key", "rope_cache", "k_rope", "k_cache"] + ["q_proj", "kv_a_proj"] * projections
    write(
        tmp_path, steps, lambda n, x: in_halves(x, x.shape[-1] - width, width) if stage_of(n) in stages else x
    )
    pairs = "halves" if projections else dict.fromkeys(stages, "halves")
    assert_only_a_layout("tiny:deepseek_v3", tmp_path, {"rotary_pairs": pairs})


def test_several_layouts_are_found_at_once(tmp_path):
    def change(name, x):
        x = head_major(name, permuting(interleaved, 8)(name, x))
        if stage_of(name) == "attn":
            return x.transpose(1, 0, 2).ravel()
        return x.swapaxes(-1, -2).ravel() if name.endswith("_state") else x

    write(tmp_path, recorded("tiny:qwen3_5", "bf16"), change, "bf16")
    axes = dict.fromkeys(["k_cache", "v_cache"], ["head", "position", "size"])  # noqa: RUF024
    axes |= {"attn": ["head", "token", "size"], "conv_state": ["channel", "tap"]}
    axes |= {"recurrent_state": ["head", "value", "key"]}
    assert_only_a_layout("tiny:qwen3_5", tmp_path, {"axes": axes, "rotary_pairs": "interleaved"})


def test_a_wrong_declaration_is_taken_back(tmp_path):
    write(tmp_path, recorded("tiny:llama"), mapping={"rotary_pairs": "interleaved", "ignore": ["x"]})
    assert_only_a_layout("tiny:llama", tmp_path, {"rotary_pairs": {}})


def test_a_bug_behind_a_layout_is_named(tmp_path):
    steps = edited(recorded("tiny:llama"), 1, "layers.3.mlp_out", lambda x: np.multiply(x, 2, out=x))
    report = firstdiff.check("tiny:llama", write(tmp_path, steps, head_major))
    assert place(report) == (0, 0, "k_cache", "layout")
    assert RIGHT not in report.first.message
    assert "layer 3 (attention), mlp_out still diverges" in report.first.message
    assert [(each.stage, each.step) for each in report.divergences] == [("k_cache", 0), ("mlp_out", 1)]


def test_a_state_that_nothing_reads_proves_no_layout(tmp_path):
    first = firstdiff.check("tiny:llama", write(tmp_path, recorded("tiny:llama")[:1], head_major)).first
    assert "no later step reads that k_cache" in first.message
    assert RIGHT not in first.message


def test_one_layers_order_is_no_layout(tmp_path):
    write(tmp_path, recorded("tiny:llama"), lambda n, x: head_major(n, x) if n.startswith("layers.0") else x)
    first = firstdiff.check("tiny:llama", tmp_path).first
    assert (first.stage, first.mapping) == ("k_cache", None)


class Permuted(Stateful):
    """As llama2.c: the rows of q and k are permuted, and neighbours turn. Its caches are head-major."""

    permutes = turns_neighbours = True

    def linear(self, name, x):
        y = super().linear(name, x)
        if name.endswith(("q_proj", "k_proj")):
            y = y.reshape(len(x), -1, 32)
            y = interleaved(y, 0, 32) if self.permutes else y
            self.tap(name.removeprefix("model.").replace("self_attn.", ""), y)
        return y

    def rope(self, x, positions):
        if not self.turns_neighbours:
            return super().rope(x, positions)
        return interleaved(super().rope(in_halves(x, 0, 32), positions), 0, 32)

    def eval(self, seq, tokens, tap):
        self.tap = tap
        return super().eval(seq, tokens, tap)

    def states(self, seq, tap):
        super().states(seq, lambda name, x: tap(name, head_major(name, x)))


class UnpermutedWeights(Permuted):
    permutes = False


class TurnsHalves(Permuted):
    turns_neighbours = False


class MisreadsItsCache(Stateful):
    def attention(self, i, x, cache):
        y = super().attention(i, x, cache)
        cache[i] = tuple(each.transpose(1, 0, 2).reshape(each.shape) for each in cache[i])
        return y


@pytest.mark.parametrize("engine", [UnpermutedWeights, TurnsHalves, MisreadsItsCache])
def test_a_real_bug_is_never_only_a_layout(engine):
    report = firstdiff.run("tiny:qwen2", engine, precision="f32")
    assert report.verdict == "diverged"
    assert RIGHT not in str(report)
    if report.first.mapping:
        assert "still diverges" in report.first.message
        assert not firstdiff.run("tiny:qwen2", engine, precision="f32", mapping=report.first.mapping)


def test_the_printed_mapping_works_for_an_engine_and_its_trace(tmp_path):
    out, file = tmp_path / "out", tmp_path / "mapping.json"
    report = firstdiff.run("tiny:qwen2", Permuted, precision="f32", out=out)
    assert RIGHT in report.first.message
    (printed,) = (
        line.split(maxsplit=1)[1] for line in str(report).splitlines() if line.startswith("  mapping")
    )
    assert json.loads(printed) == report.first.mapping
    for name in ("report.md", "report.html", "junit.xml"):
        assert "rotary_pairs" in (out / name).read_text()
    file.write_text(printed)
    firstdiff.run("tiny:qwen2", Permuted, precision="f32", scenario="fork", mapping=file).assert_passed()
    assert RIGHT in firstdiff.check("tiny:qwen2", out / "candidate.h5").first.message
    result = command("check", "--model", "tiny:qwen2", out / "candidate.h5", "--mapping", file, "--json")
    assert result.returncode == 0, result.stderr
    assert f"--mapping {file}" in json.loads(result.stdout)["command"]


def test_an_engine_may_send_its_own_names_joined_tensors_and_shapes():
    class Own(Stateful):
        def mlp(self, i, x):
            parts = [self.linear(f"model.layers.{i}.mlp.{p}_proj", x) for p in ("up", "gate")]
            self.tap(f"blk.{i}.ffn", np.concatenate(parts, -1))
            self.tap("scratch", x)
            return super().mlp(i, x)

        def eval(self, seq, tokens, tap):
            self.tap = tap
            return super().eval(seq, tokens, lambda name, x: tap(name.replace("logits", "result"), x))

        def states(self, seq, tap):
            super().states(seq, lambda name, x: tap(name, x.transpose(1, 0, 2)[None]))

    mapping = {
        "names": {"result": "logits"},
        "ignore": ["scratch"],
        "joined": {"blk.{layer}.ffn": ["mlp_up", "mlp_gate"]},
        "axes": {name: ["batch", "head", "position", "size"] for name in ("k_cache", "v_cache")},
    }
    report = firstdiff.run("tiny:qwen2", Own, precision="f32", mapping=mapping)
    report.assert_passed()
    assert {"mlp_gate", "mlp_up", "k_cache", "logits"} <= set(report.data["coverage"]["tapped"])


def joining(steps, stages, groups, sections=lambda stage, x: [x]):
    """In each layer that has them all, those stages become one tensor, `all`."""
    result = []
    for tensors in map(dict, steps):
        for layer in {name.rpartition(".")[0] for name in tensors}:
            if all(f"{layer}.{stage}" in tensors for stage in stages):
                parts = [y for stage in stages for y in sections(stage, tensors.pop(f"{layer}.{stage}"))]
                rows = len(parts[0])
                pieces = [part.reshape(rows, groups, -1) for part in parts]
                tensors[f"{layer}.all"] = np.concatenate(pieces, -1).reshape(rows, -1)
        result.append(tensors)
    return result


@pytest.mark.parametrize(
    ("stages", "by", "groups"),
    [
        (["q_proj", "k_proj", "v_proj"], 1, 1),
        (["q_proj", "k_proj", "v_proj"], "head", 2),
        (["mlp_up", "mlp_gate"], 4, 4),
        (["mlp_gate", "mlp_up"], "channel", 96),
        (["k_cache", "v_cache"], "head", 2),
    ],
)
def test_joined_tensors_are_taken_apart(tmp_path, stages, by, groups):
    steps = recorded("tiny:llama")
    write(tmp_path, joining(steps, stages, groups))
    report = firstdiff.check(
        "tiny:llama", tmp_path, mapping={"joined": {"layers.{layer}.all": {"parts": stages, "by": by}}}
    )
    report.assert_passed()
    assert report.compared == sum(map(len, steps))
    mistaken = {"layers.{layer}.all": {"parts": stages[::-1], "by": by}}
    assert firstdiff.check("tiny:llama", tmp_path, mapping={"joined": mistaken}).first.stage in stages


def test_a_delta_nets_projection_may_be_joined_by_key_head(tmp_path):
    steps = recorded("tiny:qwen3_next")
    heads, key_size, value_size = steps[0]["layers.0.recurrent_state"].shape
    keys = (steps[0]["layers.0.qkv_proj"].shape[1] - heads * value_size) // 2

    def sections(stage, x):
        return np.split(x, [keys, 2 * keys], -1) if stage == "qkv_proj" else [x]

    joined = {"layers.{layer}.all": {"parts": ["qkv_proj", "z_proj"], "by": "head"}}
    write(
        tmp_path,
        joining(steps, ["qkv_proj", "z_proj"], keys // key_size, sections),
        mapping={"joined": joined},
    )
    firstdiff.check("tiny:qwen3_next", tmp_path).assert_passed()


@pytest.mark.parametrize(
    ("mapping", "message"),
    [
        ({"rotary_pairs": "neox"}, 'rotary_pairs: expected "halves" or "interleaved"'),
        ({"rotary_pairs": {"v_proj": "interleaved"}}, "v_proj has no rotary pairs"),
        ({"joined": {"all": ["mlp_gate", "mlp_up"]}}, "the name needs {layer} once"),
        ({"joined": {"layers.{layer}.all": ["mlp_up"]}}, "two parts or more"),
        ({"joined": {"layers.{layer}.all": ["mlp_up", "mlp_up"]}}, "mlp_up is there twice"),
        ({"joined": {"layers.{layer}.all": ["mlp_up", "attn"]}}, "each row should have 224 channels"),
        ({"joined": {"layers.{layer}.all": ["mlp_up", "k_cache"]}}, "cannot join mlp_up and k_cache"),
        ({"joined": {"layers.{layer}.all": ["mlp_up", "conv"]}}, "conv, which this model does not have"),
        (
            {"joined": {"layers.{layer}.all": {"parts": ["mlp_gate", "mlp_up"], "by": 5}}},
            "into 5 equal groups",
        ),
        ({"joined": {"layers.{layer}.all": {"parts": ["mlp_gate", "mlp_up"], "by": 0}}}, '"by" must be'),
        ({"last_row": ["k_cache"]}, "k_cache is a state"),
        ({"last_row": "output"}, "a list of stages"),
        ({"ranks": {"k_cache": "sum"}}, "only an activation can be a sum"),
        ({"ranks": {"mlp_out": "add"}}, 'expected "replica" or "split" or "sum"'),
        ({"replicas": True}, 'must be "exact" or "close"'),
        ({"axes": {1}}, "a dict of JSON's types"),
    ],
)
def test_a_bad_mapping_is_refused(tmp_path, mapping, message):
    write(tmp_path, [{"layers.0.all": np.zeros((10, 192), np.float32)}])
    with pytest.raises(firstdiff.InputError) as error:
        firstdiff.check("tiny:llama", tmp_path, mapping=mapping)
    assert message in str(error.value)


def last_rows(stages=None):
    return lambda name, x: x[-1:] if not is_state(name) and (not stages or stage_of(name) in stages) else x


def outputs_only(name, x):
    return x[-1:] if stage_of(name) in ("output", "logits") else None


@pytest.mark.parametrize("model", ["tiny:llama", "tiny:qwen3_5", "tiny:qwen3_5_moe:many"])
@pytest.mark.parametrize(
    "change",
    [
        last_rows(),
        outputs_only,
        last_rows(["expert_weights", "k_rope", "mixer_norm", "output"]),
        last_rows(["router", "input", "experts_out"]),
    ],
)
def test_last_rows_alone_pass_in_bf16_and_the_report_says_so(tmp_path, model, change):
    report = firstdiff.check(model, write(tmp_path, recorded(model, "bf16"), change, "bf16"))
    report.assert_passed()
    assert report.unchecked.startswith("only the last row of ")


def test_a_pytorch_reference_takes_last_rows_and_permuted_pairs(tmp_path):
    pytest.importorskip("transformers", reason="transformers is not installed")

    def change(name, x):
        kept = stage_of(name) in ("q_proj", "k_proj", "q_rope", "k_cache", "mlp_out", "output", "logits")
        return last_rows()(name, permuting(interleaved, 32)(name, x)) if kept else None

    write(tmp_path, recorded("tiny:llama", "bf16"), change, "bf16")
    assert_only_a_layout("tiny:llama", tmp_path, {"rotary_pairs": "interleaved"}, reference="transformers")


def test_a_bug_in_the_last_row_is_placed_and_named(tmp_path):
    steps = recorded("tiny:llama", "bf16")
    wrong = edited(steps, 0, "layers.2.output", lambda x: np.copyto(x, steps[0]["layers.2.mlp_out"]))
    report = firstdiff.check("tiny:llama", write(tmp_path, wrong, last_rows(), "bf16"))
    assert place(report) == (0, 2, "output", "term_dropped")
    assert f"position {len(STEPS[0]['tokens']) - 1}" in str(report)
    assert "may also be in an earlier row" in report.first.unseen


def test_a_bug_in_an_earlier_row_shows_in_a_cache(tmp_path):
    steps = edited(recorded("tiny:llama"), 0, "layers.1.v_cache", lambda x: x[3].fill(0))
    assert place(firstdiff.check("tiny:llama", write(tmp_path, steps, last_rows())))[:3] == (0, 1, "v_cache")


def test_rows_that_are_declared_stale_are_not_read(tmp_path):
    def stale(name, x):
        return np.concatenate([x[:-1] * np.nan, x[-1:]]) if name.endswith("mlp_out") else x

    write(tmp_path, recorded("tiny:llama"), stale)
    assert firstdiff.check("tiny:llama", tmp_path).first.cause == "non_finite"
    firstdiff.check("tiny:llama", tmp_path, mapping={"last_row": ["mlp_out"]}).assert_passed()


def test_diff_follows_a_dumps_layout(tmp_path):
    steps = recorded("tiny:llama")

    def change(name, x):
        return last_rows()(name, permuting(interleaved, 32)(name, x))

    a, b = (
        write(tmp_path / "a", steps),
        write(tmp_path / "b", steps, change, mapping={"rotary_pairs": "interleaved"}),
    )
    firstdiff.diff(a, b, model="tiny:llama").assert_passed()
    with pytest.raises(firstdiff.InputError, match="give --model"):
        firstdiff.diff(a, b)
