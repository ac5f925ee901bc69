"""Slips of a first port, made in the tutorial's engine. Each of its steps has one row."""

import re

import pytest
from support import HERE

import firstdiff
from firstdiff.dump import DumpWriter

SOURCE = (HERE.parent.parent / "examples/tutorial/engine.py").read_text().partition("\nmodel = Llama")[0]
MENDED = [("head % self.kv_heads", "head // (self.heads // self.kv_heads)")]
# Each goes after the line that it names.
TAPS = {
    "x = x + self.mlp(": {"output": "x"},
    "v = self.linear(": {"q_rope": "q", "k_rope": "k", "v_proj": "v"},
    "keys, values = ": {"k_cache": "keys", "v_cache": "values"},
}
FREQUENCIES = "(-np.arange(half) / half)"
ALL_PAIRS = "np.arange(x.size // 2).reshape(-1, half)"
SLIPS = {
    "pairs counted across heads": ("rope_layout", [(FREQUENCIES, f"(-{ALL_PAIRS} / half)")]),
    "one head for RoPE": ("rope_layout", [(FREQUENCIES, f"(-{ALL_PAIRS} / (x.size // 2))")]),
    "the model's width for RoPE": ("rope_layout", [(FREQUENCIES, f"(-{ALL_PAIRS} / (half * self.heads))")]),
    "values summed into the norm's buffer": (
        "state_leaked",
        [("np.empty_like(q)", "x.reshape(q.shape).copy()"), ("y[head] = ", "y[head] += ")],
    ),
    "the model's width for the MLP's": (
        "layout",
        [
            (
                'self.linear(f"{name}.down_proj", gate / (1 + np.exp(-gate)) * up)',
                'self.weights[f"{name}.down_proj.weight"].ravel()[: x.size**2].reshape(x.size, -1)'
                " @ (gate / (1 + np.exp(-gate)) * up)[: x.size]",
            )
        ],
    ),
    "one cache for all layers": (
        "state_leaked",
        [
            ("len(self.keys[i])", "len(self.keys[0]) - (i > 0)"),
            ("self.keys[i].append(k)", "self.keys[0][position:] = [k]"),
            ("self.values[i].append(v)", "self.values[0][position:] = [v]"),
            (
                "np.stack(self.keys[i]), np.stack(self.values[i])",
                "np.stack(self.keys[0]), np.stack(self.values[0])",
            ),
        ],
    ),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return firstdiff.make_model("tiny:llama:plain", tmp_path_factory.mktemp("ports") / "model")


def check(model, folder, edits, depth, tokens=(5, 9, 2, 7, 31, 8)):
    source = SOURCE
    for old, new in MENDED + edits:
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    for line, taps in list(TAPS.items())[:depth]:
        calls = "".join(f'; dump.tensor(f"layers.{{i}}.{stage}", {name})' for stage, name in taps.items())
        source = re.sub(re.escape(line) + ".*", lambda found, calls=calls: found[0] + calls, source)
    with DumpWriter(folder / "dump", precision={"activations": "f32"}) as dump:
        names = {"dump": dump}
        exec(source, names)
        engine = names["Llama"](model)
        for token in tokens:
            dump.eval([token])
            dump.tensor("logits", engine.forward(token))
    return firstdiff.check(model, folder / "dump")


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_the_mended_engine_passes(model, tmp_path, depth):
    check(model, tmp_path, [], depth).assert_passed()


@pytest.mark.parametrize("depth", [1, 2, 3])
@pytest.mark.parametrize("slip", SLIPS)
def test_a_slip_is_named_with_any_taps(model, tmp_path, slip, depth):
    cause, edits = SLIPS[slip]
    report = check(model, tmp_path, edits, depth)
    assert (report.first.cause, report.first.layer) == (cause, 0), str(report)


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("length", [2, 6])
@pytest.mark.parametrize("first", range(6))
def test_a_slip_that_no_hypothesis_has_gets_no_other_cause(model, tmp_path, first, length, depth):
    """One row's error lies in so few directions that some quantiser, or position 0, comes near it."""
    edits = [(FREQUENCIES, f"(-({ALL_PAIRS} ** 1.1) / half)")]
    report = check(model, tmp_path, edits, depth, range(first, first + 7 * length, 7))
    assert report.first.cause in ("unexplained", "rope_layout"), str(report)
