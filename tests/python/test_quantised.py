"""`weights`, on what real quantisers make of a matrix, whole or damaged."""

import json

import numpy as np
import pytest
import quantisers
from quantisers import GGML_TYPES, LATTICES, Quantiser, ggml, write_gguf
from support import FULL, command

import firstdiff

needs_ggml = pytest.mark.skipif(
    not quantisers.LIBRARY.exists(), reason="needs the llama.cpp that .ci/llama installs"
)

KINDS = ["q4_0", "q4_1", "q5_0", "q5_1", "q4_k", "q5_k", "q6_k", "q8_0"]
ROWS, COLUMNS = 256, 1024
RANDOM = np.random.default_rng(0)
MATRIX = (0.03 * RANDOM.standard_t(6, (ROWS, COLUMNS))).astype(np.float32)
# Trained models have a few channels that matter millions of times more than the rest.
IMPORTANCE = np.exp(2 * RANDOM.normal(size=COLUMNS)).astype(np.float32)
IMPORTANCE[5::128] *= np.logspace(3, 8, 8, dtype=np.float32)

SMALL = quantisers.to_bf16(0.05 * RANDOM.normal(size=(64, 256)))
# Most of the inputs lie in a few directions, so that GPTQ has errors to pass on.
INPUTS = RANDOM.normal(size=(1024, 48)) @ RANDOM.normal(size=(48, 256)) + RANDOM.normal(size=(1024, 256))
HESSIAN = INPUTS.T @ INPUTS / len(INPUTS)

ROUNDINGS = {
    **{
        kind + "+" * (kind in quantisers.NEED_IMPORTANCE): "lattice" if kind in LATTICES else "nearest"
        for kind in GGML_TYPES
    },
    **dict.fromkeys(["q8_0", "f8_e4m3"], "plain"),
    **dict.fromkeys(["q4_1+"], "searched"),
    **dict.fromkeys(["q2_k+", "round-4-128", "clip-8-0", "clip-4-128", "clip-2-64"], "nearest"),
    **dict.fromkeys(["gptq-8-128-sym", "gptq-4-128-sym", "gptq-4-32-act", "gptq-3-128-act"], "feedback"),
    **dict.fromkeys(
        ["mlx-affine-4-64", "mlx-affine-2-64", "mlx-mxfp4-4-32", "mlx-nvfp4-4-16", "mlx-mxfp8-8-32"],
        "nearest",
    ),
}
# The others set up tables for seconds, or search slowly.
SAMPLED = [name for name in ROUNDINGS if FULL or name not in ("iq1_m", "iq1_s+", "iq2_s", "iq2_xs+", "iq3_s")]


def compare(folder, matrix, kind, importance, other=None):
    source = ggml(MATRIX, other, importance) if other else MATRIX
    return firstdiff.weights(
        write_gguf(folder / "a.gguf", MATRIX.shape, source, other),
        write_gguf(folder / "b.gguf", MATRIX.shape, ggml(matrix, kind, importance), kind),
    )


def quantiser_of(name, folder):
    if name.startswith("mlx"):
        pytest.importorskip("mlx.core")
    if name.rstrip("+") in GGML_TYPES and not quantisers.LIBRARY.exists():
        pytest.skip("needs the llama.cpp that .ci/llama installs")
    return Quantiser(name, SMALL, HESSIAN, folder)


@needs_ggml
@pytest.mark.parametrize("kind", [*KINDS, "q2_k", "q3_k", "iq4_xs"])
@pytest.mark.parametrize("importance", [None, IMPORTANCE], ids=["plain", "imatrix"])
def test_a_quantised_matrix_passes(tmp_path, kind, importance):
    compare(tmp_path, MATRIX, kind, importance).assert_passed()


@needs_ggml
@pytest.mark.parametrize("kind", ["q4_0", "q4_1", "q4_k"])
@pytest.mark.parametrize(
    ("part", "factor"),
    [(np.s_[9, :32], 1e4), (np.s_[9, :32], 0), (np.s_[9], -1), (np.s_[:, 7], 0), (np.s_[:, 64:80], 0)],
    ids=["huge block", "zeroed block", "negated row", "zeroed column", "zeroed columns"],
)
def test_a_ruined_part_diverges_whatever_the_importances(tmp_path, kind, part, factor):
    ruined = MATRIX.copy()
    ruined[part] *= factor
    assert compare(tmp_path, ruined, kind, IMPORTANCE).first.name == "layers.0.mlp.down.weight"


@needs_ggml
@pytest.mark.parametrize("other", ["q8_0", "q4_k"])
def test_a_huge_block_does_not_set_its_own_bound_where_both_files_are_quantised(tmp_path, other):
    ruined = MATRIX.copy()
    ruined[9, :32] *= 1e4
    verdicts = [compare(tmp_path, matrix, "q4_k", IMPORTANCE, other).verdict for matrix in (MATRIX, ruined)]
    assert verdicts == ["pass", "diverged"]


@needs_ggml
@pytest.mark.parametrize(
    "kinds",
    [("q8_0", "q1_0"), ("q6_k", "q2_k"), ("q4_k", "iq3_xxs"), ("iq4_nl", "mxfp4"), ("f8_e4m3", "q4_0")],
)
def test_two_quantised_files_do_not_diverge_in_either_order(tmp_path, kinds):
    a, b = (write_gguf(tmp_path / f"{kind}.gguf", SMALL.shape, ggml(SMALL, kind), kind) for kind in kinds)
    assert [firstdiff.weights(a, b).verdict, firstdiff.weights(b, a).verdict] == ["pass", "pass"]
    ruined = SMALL * np.where(np.arange(len(SMALL)) == 9, -1, 1)[:, None]
    write_gguf(b, SMALL.shape, ggml(ruined, kinds[1]), kinds[1])
    assert [firstdiff.weights(a, b).verdict, firstdiff.weights(b, a).verdict] == ["diverged", "diverged"]


@pytest.mark.parametrize("name", SAMPLED)
def test_each_quantiser_passes_and_its_ruined_parts_never_do(tmp_path, name):
    quantiser, random = quantiser_of(name, tmp_path), np.random.default_rng(1)
    report = firstdiff.weights(quantiser.source, quantiser.write(SMALL))
    report.assert_passed()
    assert report.data["quantised"][0]["rounding"] == ROUNDINGS[name]
    intact = quantiser.content()
    for part in quantisers.PARTS:
        for damage in quantisers.DAMAGE:
            path = quantiser.write(quantisers.ruined(SMALL, part, damage, random))
            is_unseen = (
                name == "q1_0" and part == "column" and damage in ("halved", "doubled")
            )  # its signs stay
            if quantiser.content() == intact or is_unseen:
                continue
            verdict = firstdiff.weights(quantiser.source, path).verdict
            # In a folder, one odd column may be GPTQ's work, and 64 rows are too few to rule that out.
            is_sharp = ROUNDINGS[name] in ("plain", "nearest") and (part != "column" or "-" not in name)
            assert verdict in (["diverged"] if is_sharp else ["diverged", "inconclusive"]), (part, damage)


@needs_ggml
@pytest.mark.parametrize(
    "kind", [kind for kind in GGML_TYPES if any(kind == name.rstrip("+") for name in SAMPLED)]
)
def test_a_block_of_other_bytes_diverges(tmp_path, kind):
    blocks = ggml(SMALL, kind, np.ones(256, np.float32))
    source = write_gguf(tmp_path / "a.gguf", SMALL.shape, SMALL)
    size = blocks.shape[1]  # 256 weights are whole blocks of every type
    for wrong in (
        np.zeros(size),
        blocks[8],
        np.roll(blocks[9], 1),
        np.random.default_rng(2).integers(0, 256, size),
    ):
        damaged = blocks.copy()
        damaged[9] = wrong
        report = firstdiff.weights(source, write_gguf(tmp_path / "b.gguf", SMALL.shape, damaged, kind))
        assert report.verdict == "diverged", report


@needs_ggml
def test_what_looks_ruined_but_may_be_the_quantisers_work_is_inconclusive(tmp_path):
    matrix = MATRIX[:64]
    blocks = ggml(matrix, "iq2_xxs", IMPORTANCE)
    files = (
        write_gguf(tmp_path / "a.gguf", matrix.shape, matrix),
        write_gguf(tmp_path / "b.gguf", matrix.shape, blocks, "iq2_xxs"),
    )
    result = command("weights", *files)
    assert result.returncode == 3, result.stdout
    assert "cannot be told from ruined ones" in result.stdout
    assert "agree" not in result.stdout
    data = json.loads(command("weights", *files, "--json").stdout)
    assert data["quantised"][0]["doubtful"] > 0
    assert data["reason"] in result.stdout
    assert "a lattice code" in data["unseen"][0]


def test_the_cost_is_that_of_the_decoded_values(tmp_path):
    parts, settings = quantisers.rounded(SMALL, 8, 0), quantisers.gptq_settings(8, 0)
    levels = np.ascontiguousarray(parts["qweight"].T).view(np.uint8).astype(float)
    error = (levels - parts["qzeros"].view(np.uint8).T) * parts["scales"].T - SMALL
    report = firstdiff.weights(
        write_gguf(tmp_path / "a.gguf", SMALL.shape, SMALL),
        quantisers.write_llama(tmp_path / "b", SMALL.shape, parts, settings),
    )
    (cost,) = report.data["quantised"]
    loss = np.linalg.norm(error) / np.linalg.norm(SMALL)
    assert (cost["relative_l2"], cost["max_abs"]) == pytest.approx((loss, abs(error).max()), rel=1e-5)
    assert (cost["name"], cost["format_a"], cost["format_b"]) == (
        "layers.0.mlp.down.weight",
        "f32",
        "GPTQ 8-bit",
    )
    assert f"layer  down\n0      {100 * loss:.2f}\n" in str(report)


def test_gptq_in_the_wrong_format_has_wrong_zero_points(tmp_path):
    parts = quantisers.gptq(SMALL, quantisers.gptq_plan(HESSIAN, False), 4, 128, symmetric=True)
    wrong = quantisers.write_llama(
        tmp_path / "b", SMALL.shape, parts, quantisers.gptq_settings(4, 128, form="gptq")
    )
    first = firstdiff.weights(write_gguf(tmp_path / "a.gguf", SMALL.shape, SMALL), wrong).first
    assert (first.cause, first.message[:36]) == ("zero_point", "in B its zero points are 1 too high;")


class Folded:
    """A preset with a scale for each channel folded in wherever AWQ puts one."""

    def __init__(self, preset, folder, spread=0.5):
        self.spread = spread
        self.source, self.folder = firstdiff.make_model(preset, folder / "a"), folder / "b"
        self.config, self.tensors = quantisers.read_folder(self.source)
        self.offset, self.random, self.count = "gemma" in preset, np.random.default_rng(3), 0
        modules = [name.removesuffix(".weight") for name in self.tensors if name.endswith(".weight")]
        for layer in ("model.layers.0.", "model.layers.1."):
            own = [name for name in modules if name.startswith(layer)]

            def ending(*words, own=own):
                return [name for name in own if name.endswith(words)]

            self.fold(ending("input_layernorm"), ending("q_proj", "k_proj", "v_proj", "q_a_proj", "with_mqa"))
            self.fold(ending("q_a_layernorm"), ending("q_b_proj"))
            self.fold(ending("kv_a_layernorm"), ending("kv_b_proj"))
            self.fold(ending("v_proj"), ending("o_proj"))
            mlp_norm = ending("pre_feedforward_layernorm") or ending("post_attention_layernorm")
            self.fold(mlp_norm, ending("gate_proj", "up_proj", "mlp.gate"))
            for up in ending("up_proj"):
                self.fold([up], [up.replace("up_proj", "down_proj")])

    def fold(self, makers, readers):
        for maker in makers:
            scales = np.exp(self.spread * self.random.normal(size=len(self.tensors[f"{maker}.weight"])))
            columns = scales
            if maker.endswith("v_proj"):  # each of its heads serves several of the queries'
                shared = self.config["num_key_value_heads"]
                columns = np.repeat(
                    scales.reshape(shared, -1), self.config["num_attention_heads"] // shared, 0
                ).ravel()
            quantisers.fold(self.tensors, maker, readers, scales, self.offset and "norm" in maker, columns)
            self.count += 1

    def write(self, bits=4):
        return quantisers.write_rounded(
            self.folder, self.config, self.tensors, bits, 32 if bits < 8 else 0, clip=bits < 8
        )


@pytest.mark.parametrize("bits", [4, 8], ids=["AWQ", "SmoothQuant"])
@pytest.mark.parametrize("preset", ["tiny:llama", "tiny:qwen2", "tiny:gemma3", "tiny:deepseek_v3"])
def test_folded_scales_cancel(tmp_path, preset, bits):
    model = Folded(preset, tmp_path)
    forward, back = (
        firstdiff.weights(model.source, model.write(bits)),
        firstdiff.weights(model.folder, model.source),
    )
    for report in (forward, back):
        report.assert_passed()
        assert len(report.data["folds"]) == model.count
        assert "the two sides cancel" in str(report)
    assert forward.data["folds"][0]["least"] == pytest.approx(1 / back.data["folds"][0]["greatest"], rel=0.01)


@pytest.mark.parametrize(
    ("stored", "name", "words"),
    [
        (
            "self_attn.k_proj",
            "attention.k",
            "folded into layers.0.mixer_norm.weight, but not into this matrix",
        ),
        ("mlp.down_proj", "mlp.up", "each row is multiplied by its own scale"),
    ],
)
def test_half_a_fold_diverges(tmp_path, stored, name, words):
    model, key = Folded("tiny:llama", tmp_path), f"model.layers.0.{stored}.weight"
    model.tensors[key] = quantisers.read_folder(model.source)[1][key]
    report = firstdiff.weights(model.source, model.write())
    matrices = [(each.name, each.cause) for each in report.divergences if each.name.endswith("weight")]
    assert matrices == [(f"layers.0.{name}.weight", "fold")], report
    assert words in report.first.message


@pytest.mark.parametrize("stored", ["self_attn.q_proj", "self_attn.v_proj", "mlp.up_proj", "mlp.down_proj"])
def test_a_fold_hides_no_damage(tmp_path, stored):
    model, key, random = (
        Folded("tiny:llama", tmp_path, spread=0.2),  # so that no column is too small to be held
        f"model.layers.0.{stored}.weight",
        np.random.default_rng(4),
    )
    intact = model.tensors[key]
    for part in quantisers.PARTS:
        for damage in quantisers.DAMAGE:
            model.tensors[key] = quantisers.ruined(intact, part, damage, random)
            assert not firstdiff.weights(model.source, model.write()), (part, damage)


def test_what_mlx_clips_passes(tmp_path):
    """MLX moves its grid so that zero is a level, which can take a clipped weight off the last one."""
    pytest.importorskip("mlx.core")
    runs = SMALL.reshape(-1, 64)
    limit = 0.6 * abs(runs).max(-1, keepdims=True)
    made = quantisers.mlx(np.clip(runs, -limit, limit).reshape(SMALL.shape), "affine", 4, 64)
    source = write_gguf(tmp_path / "a.gguf", SMALL.shape, SMALL)
    firstdiff.weights(source, quantisers.write_llama(tmp_path / "b", SMALL.shape, *made)).assert_passed()


def test_a_fold_between_files_that_are_not_quantised_diverges(tmp_path):
    model = Folded("tiny:llama", tmp_path)
    plain = quantisers.write_folder(model.folder, model.config, model.tensors)
    assert firstdiff.weights(model.source, plain).first.name == "layers.0.mixer_norm.weight"
