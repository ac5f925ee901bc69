"""Real mlx-lm on its own quantised conversions: it passes, and a small error in one product is placed."""

import os
from pathlib import Path

import pytest
from support import FULL

import firstdiff

mlx_lm = pytest.importorskip("mlx_lm", reason="mlx-lm is not installed")

from mlx_engine import MlxLlamaEngine  # noqa: E402

TRAINED = os.environ.get("FIRSTDIFF_TRAINED_MODEL") if FULL else None


@pytest.fixture(scope="module", params=[4, 8], ids="{}bit".format)
def model(request, tmp_path_factory):
    """The trained model in a full run, and otherwise a preset."""
    root = tmp_path_factory.mktemp("mlx")
    source = Path(TRAINED) if TRAINED else firstdiff.make_model("tiny:llama", root / "source")
    mlx_lm.convert(str(source), root / "mlx", quantize=True, q_bits=request.param, dtype="bfloat16")
    return root / "mlx"


@pytest.mark.parametrize("cache", [None, "affine8:32", "affine4:32"])
def test_mlx_passes_and_a_planted_error_is_placed(model, cache):
    def run(**options):
        options |= {"kv_cache": cache} if cache else {}
        return firstdiff.run(
            model, MlxLlamaEngine, tokens=[1, 85, 3, 198, 72, 19], decode=2, engine_options=options
        )

    report = run()
    print(cache, report.verdict, report.data["worst_passing"])
    report.assert_passed()
    first = run(wrong="layers.2.mlp_up").first
    print(first.cause, first.score)
    assert (first.step, first.layer, first.stage, first.cause) == (0, 2, "mlp_up", "scale")
