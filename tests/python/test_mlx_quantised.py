"""Real mlx-lm on its own quantised conversions: it passes, and a small error in one product is placed."""

import os
from pathlib import Path

import pytest
from support import FULL

import firstdiff

mlx_lm = pytest.importorskip("mlx_lm", reason="mlx-lm is not installed")

import mlx.core as mx  # noqa: E402

from firstdiff.mlx import MlxEngine  # noqa: E402

TRAINED = os.environ.get("FIRSTDIFF_TRAINED_MODEL") if FULL else None


@pytest.fixture(scope="module", params=[4, 8], ids="{}bit".format)
def model(request, tmp_path_factory):
    """The trained model in a full run, and otherwise a preset."""
    root = tmp_path_factory.mktemp("mlx")
    source = Path(TRAINED) if TRAINED else firstdiff.make_model("tiny:llama", root / "source")
    mlx_lm.convert(str(source), root / "mlx", quantize=True, q_bits=request.param, dtype="bfloat16")
    return root / "mlx"


def with_an_error(config):
    """Layer 2's up projection is 2 % too large."""
    model = MlxEngine(config).model
    product = model.layers[2].mlp.up_proj

    class Wrong(type(product)):
        def __call__(self, x):
            return (1.02 * super().__call__(x).astype(mx.float32)).astype(x.dtype)

    product.__class__ = Wrong
    return MlxEngine(config, model)


@pytest.mark.parametrize("cache", [None, 8, 4])
def test_mlx_passes_and_a_planted_error_is_placed(model, cache):
    def run(engine):
        options = {"kv-bits": cache, "kv-group-size": 32} if cache else {}
        return firstdiff.run(model, engine, tokens=[1, 85, 3, 198, 72, 19], decode=2, engine_options=options)

    report = run("mlx")
    print(cache, report.verdict, report.data["worst_passing"])
    report.assert_passed()
    first = run(with_an_error).first
    print(first.cause, first.score)
    assert (first.step, first.layer, first.stage, first.cause) == (0, 2, "mlp_up", "scale")
