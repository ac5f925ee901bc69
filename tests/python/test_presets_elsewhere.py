"""Presets load in other programs as they are."""

import functools
import json
import re

import numpy as np
import pytest
from support import FULL
from tokenizers import Tokenizer

import firstdiff

TEXT = "Hi  there,\n\té 🚀"
TOKENS = list(TEXT.encode().replace(b"  ", b"\xc0"))

# docs/mlx.md gives the reason for each entry of the next four.
NOT_IN_MLX = re.compile(
    r".*:(gguf|i?q\d_\w+|mxfp4|fp8.*)"
    r"|tiny:(rwkv.*|bamba|cohere2_moe|granite_swa|hy_v3|ministral|gemma4_unified|gpt_oss|llama4"
    r"|qwen2|qwen3_5(?!.*:nested).*)"
)
WHOLE_MAMBA_NORM = re.compile(r"tiny:(granitemoehybrid.*|falcon_h1|mamba2)")
# The settings of the model that mlx-lm computes in place of the preset.
MLX_COMPUTES = {
    "tiny:falcon_h1": {"key_multiplier": 1.0, "attention_out_multiplier": 0.8 / 1.25},
    "tiny:gemma2": {"sliding_window": 4096},
    "tiny:mimo_v2_flash": {"sliding_window_size": 7},
    "tiny:mistral": {"sliding_window": None},
}
# Where no settings describe that model: those under which the two are the same.
HIDES_THE_DIFFERENCE = {"tiny:jamba": {"num_experts_per_tok": 8}, "tiny:mamba2": {"layer_norm_epsilon": 1e-5}}
IN_MLX = [p for p in firstdiff.models() if p.startswith("tiny:") and not NOT_IN_MLX.fullmatch(p)]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return firstdiff.make_model("tiny:llama", tmp_path_factory.mktemp("llama"))


def test_a_token_is_a_byte(llama):
    tokenizer = Tokenizer.from_file(str(llama / "tokenizer.json"))
    assert tokenizer.encode(TEXT).ids == TOKENS
    assert tokenizer.decode(TOKENS) == TEXT
    assert sorted(tokenizer.get_vocab().values()) == list(range(256))


def test_transformers_loads_the_tokenizer(llama):
    tokenizer = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(llama)
    assert tokenizer.encode(TEXT) == TOKENS
    assert tokenizer.eos_token_id not in TOKENS


def test_sentencepiece_has_the_same_vocabulary(llama):
    pieces = pytest.importorskip("sentencepiece").SentencePieceProcessor(str(llama / "tokenizer.model"))
    vocabulary = Tokenizer.from_file(str(llama / "tokenizer.json")).get_vocab()
    assert {pieces.id_to_piece(token): token for token in range(len(pieces))} == vocabulary
    assert pieces.encode(TEXT[:12]) == TOKENS[:11]


def change(folder, settings):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | settings))


def mlx_judge(folder):
    """Runs mlx-lm on the folder. The function returned judges its logits by what the folder then holds."""
    mlx_lm = pytest.importorskip("mlx_lm", reason="mlx-lm is not installed")
    import mlx.core as mx

    model, tokenizer = mlx_lm.load(str(folder))
    prompt = tokenizer.encode("Forty.tokens.pass.every.window.and.chunk")
    cache = mlx_lm.models.cache.make_prompt_cache(model)
    scenario = firstdiff.Scenario()
    logits = {}
    for piece in (prompt, [7], [8]):
        scenario.eval(piece)
        logits[piece[0]] = np.array(model(mx.array([piece]), cache=cache))[0]

    class Replay:
        def __init__(self, config):
            pass

        def eval(self, seq, tokens, tap):
            tap("logits", logits[tokens[0]])

    return functools.partial(firstdiff.run, folder, Replay, scenario=scenario, precision="f32")


@pytest.mark.parametrize("preset", [preset for preset in IN_MLX if preset != "tiny:ernie4_5_moe"])
def test_mlx_gives_the_same_logits(preset, tmp_path):
    judge = mlx_judge(firstdiff.make_model(preset, tmp_path))
    conventions = ["mamba-norm-whole"] if WHOLE_MAMBA_NORM.fullmatch(preset) else []
    if conventions or preset in MLX_COMPUTES | HIDES_THE_DIFFERENCE:
        assert judge().verdict == "diverged"
    if preset in HIDES_THE_DIFFERENCE:
        change(tmp_path, HIDES_THE_DIFFERENCE[preset])
        judge = mlx_judge(tmp_path)
    change(tmp_path, MLX_COMPUTES.get(preset, {}))
    judge(conventions=conventions).assert_passed()


def test_mlx_drops_the_selection_bias_of_ernie(tmp_path):
    judge = mlx_judge(firstdiff.make_model("tiny:ernie4_5_moe", tmp_path))
    assert judge().verdict == "diverged"
    from safetensors.numpy import load_file, save_file

    file = tmp_path / "model.safetensors"
    tensors = {name: x * ("e_score_correction_bias" not in name) for name, x in load_file(file).items()}
    file.unlink()
    save_file(tensors, file)
    judge().assert_passed()


def convert(source, folder, **options):
    pytest.importorskip("mlx_lm", reason="mlx-lm is not installed").convert(str(source), folder, **options)
    return folder


@pytest.mark.parametrize("preset", [*IN_MLX, "tiny:gpt_oss:mxfp4"])
def test_a_conversion_by_mlx_is_the_same_model(preset, tmp_path):
    source = firstdiff.make_model(preset, tmp_path / "source")
    report = firstdiff.weights(source, convert(source, tmp_path / "mlx"))
    if preset == "tiny:ernie4_5_moe":
        assert report.verdict == "diverged"
        assert "selection_bias" in str(report)
    else:
        report.assert_passed()


def test_a_conversion_of_llama4_is_the_same_model(tmp_path):
    """mlx-lm has its experts only in the multimodal checkpoint."""
    from safetensors.numpy import load_file, save_file

    source = firstdiff.make_model("tiny:llama4", tmp_path / "source")
    file = source / "model.safetensors"
    tensors = {f"language_model.{name}": x.copy() for name, x in load_file(file).items()}
    file.unlink()
    save_file(tensors, file)
    text = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps({"model_type": "llama4", "text_config": text}))
    firstdiff.weights(source, convert(source, tmp_path / "mlx")).assert_passed()


# Between them they have every way in which mlx-lm stores a matrix.
MLX_SAMPLE = ["tiny:deepseek_v3", "tiny:qwen3_5_moe:nested", "tiny:nemotron_h", "tiny:laguna", "tiny:gemma4"]
TOO_NARROW = ["tiny:granite", "tiny:granitemoe"]  # for the groups of 64 on which mlx-lm insists in them
SAME_IN_MLX = [p for p in IN_MLX if p not in [*MLX_COMPUTES, *HIDES_THE_DIFFERENCE, *TOO_NARROW]]


@pytest.mark.parametrize("preset", SAME_IN_MLX if FULL else MLX_SAMPLE)
def test_mlx_gives_the_same_logits_from_its_quantised_folder(preset, tmp_path):
    source = firstdiff.make_model(preset, tmp_path / "source")
    folder = convert(source, tmp_path / "mlx", quantize=True, q_group_size=32)
    assert '.scales"' in (folder / "model.safetensors.index.json").read_text()
    conventions = ["mamba-norm-whole"] if WHOLE_MAMBA_NORM.fullmatch(preset) else []
    mlx_judge(folder)(conventions=conventions).assert_passed()
