"""Quantised folders under the PyTorch reference, and in the transformers engine."""

import json

import pytest
from support import FULL, changed_model

import firstdiff

torch = pytest.importorskip("torch")
pytest.importorskip("transformers", reason="transformers is not installed")

import makers  # noqa: E402
from safetensors.torch import load_file, save_file  # noqa: E402

from firstdiff._pytorch import pretrained  # noqa: E402
from firstdiff._pytorch.quantised import Rows  # noqa: E402

FP8 = makers.transformers_fp8([8, 8])


def quantised_copies(source, root):
    """One in FP8, and one with the same values in f64."""
    tensors = load_file(source / "model.safetensors")
    plain, config = dict(tensors), json.loads((source / "config.json").read_text())
    for name, weight in plain.items():
        if name.endswith(".weight") and weight.dim() == 2 and weight.shape[0] % 8 == weight.shape[1] % 8 == 0:
            stored = FP8.quantise(weight)
            tensors |= {name.removesuffix("weight") + suffix: x for suffix, x in stored.items()}
            scales = stored["weight_scale_inv"].double().repeat_interleave(8, 0).repeat_interleave(8, 1)
            plain[name] = stored["weight"].double() * scales
    plain = {name: x.double() for name, x in plain.items()}
    return (
        makers.write_folder(root / "fp8", config | FP8.settings, tensors),
        makers.write_folder(root / "plain", config, plain),
    )


# Between them, transformers stacks and joins their weights, and their source transposes and slices them.
@pytest.mark.parametrize("kind", ["olmoe", "gpt2", "gpt_neox", "dbrx"] if FULL else ["olmoe", "gpt2"])
def test_a_type_with_no_family_gets_the_exact_weights(kind, tmp_path):
    source = firstdiff.make_model_like(kind, tmp_path / "source")
    folder, plain = quantised_copies(source, tmp_path)
    ours, theirs = (dict(pretrained.load(each, False).named_parameters()) for each in (folder, plain))
    assert ours.keys() == theirs.keys()
    for name, weight in ours.items():
        assert torch.equal(weight.exact() if isinstance(weight, Rows) else weight.double(), theirs[name]), (
            name
        )
    assert all(isinstance(x, Rows) for name, x in ours.items() if x.dim() == 3 and kind == "olmoe")

    def engine_of(weights):
        from firstdiff.transformers import TransformersEngine

        model = pretrained.load(weights, False).float()
        return lambda config: TransformersEngine(config, model)

    firstdiff.run(folder, engine_of(plain), precision="f32", decode=1).assert_passed()
    assert firstdiff.run(folder, engine_of(source), precision="f32", decode=1).verdict == "diverged"


@pytest.mark.parametrize("preset", ["tiny:qwen3:fp8-block", "tiny:gpt_oss:mxfp4"])
def test_the_two_references_agree(preset):
    firstdiff.run(preset, "reference", reference="transformers", precision="f32", decode=1).assert_passed()


@pytest.mark.parametrize(
    ("name", "inputs"), [("fp8-tensor", None), ("ct-w8a8", "int8:row"), ("ct-fp8-dynamic", "fp8_e4m3:row")]
)
def test_the_engine_declares_what_it_sees(name, inputs, tmp_path):
    from firstdiff.transformers import TransformersEngine

    pytest.importorskip("accelerate")
    pytest.importorskip("compressed_tensors")
    folder, declared = tmp_path / "quantised", []
    makers.quantise_folder(
        makers.FORMATS[name], firstdiff.make_model("tiny:qwen3", tmp_path / "source"), folder
    )

    def engine(config):
        made = TransformersEngine(config)
        declared.append(made.info.precision.get("layers", {}).get("3", {}).get("matmul_input"))
        return made

    firstdiff.run(folder, engine, precision="f32", decode=1).assert_passed()
    assert declared == [inputs]


def test_the_engine_refuses_weights_that_stay_quantised(tmp_path):
    folder = changed_model("tiny:qwen3", tmp_path, quantization_config={"quant_method": "awq"})
    with pytest.raises(firstdiff.InputError, match="not those of awq"):
        firstdiff.run(folder, "transformers")


def test_quantised_weights_without_settings_are_never_cast(tmp_path):
    folder = firstdiff.make_model_like("olmo2", tmp_path)
    tensors = load_file(folder / "model.safetensors")
    tensors["lm_head.weight"] = tensors["lm_head.weight"].to(torch.float8_e4m3fn)
    save_file(tensors, folder / "other")
    (folder / "other").replace(folder / "model.safetensors")
    with pytest.raises(
        firstdiff.InputError, match=r"'lm_head.weight' has type F8_E4M3.*without a quantization_config"
    ):
        pretrained.load(folder, False)
