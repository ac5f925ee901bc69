"""The transformers engine on each family that is built in: its taps, and the bugs that they must show."""

import importlib
import json
import re

import pytest
from support import FULL, changed_model, place

import firstdiff

torch = pytest.importorskip("torch", reason="torch is not installed")
transformers = pytest.importorskip("transformers", reason="transformers is not installed")

from safetensors.torch import load_file, save_file  # noqa: E402

from firstdiff._transformers_model import release  # noqa: E402
from firstdiff.transformers import TransformersEngine  # noqa: E402

FAMILIES = [name[5:] for name in firstdiff.models() if re.fullmatch(r"tiny:(?!rwkv)\w+", name)]
VARIANTS = [
    "gemma4:dense",
    "gemma4:experts",
    "granitemoehybrid:experts",
    "llama:dynamic",
    "nemotron_h:latent",
]
PRESETS = FAMILIES + VARIANTS
MATRIX = [
    (name, precision, stages)
    for name in PRESETS
    for precision in ("f32", "bf16")
    for stages in (None, "output,logits")
]
PROMPT = list(range(3, 40))


def avoiding_faults(name, scenario="basic"):
    """The options under which the faults of transformers itself, which have tests below, do not show."""
    if name == "jamba":
        scenario = firstdiff.Scenario().eval(PROMPT).eval([7]).eval([8])
    if name == "nemotron_h:latent":
        scenario = firstdiff.Scenario().eval(PROMPT).eval([7, 8, 9])
    return {"scenario": scenario, "engine_options": {"attention": "eager"} if name == "gemma2" else {}}


@pytest.mark.parametrize(("name", "precision", "stages"), MATRIX if FULL else MATRIX[::7])
def test_a_preset_passes(name, precision, stages):
    report = firstdiff.run(
        f"tiny:{name}", "transformers", precision=precision, stages=stages, **avoiding_faults(name)
    )
    print(name, precision, stages, report.data["worst_passing"])
    report.assert_passed()
    assert report.data["reference"] == "builtin"


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_has_every_stage_tapped(name):
    if name in ("gpt_oss", "minimax_m2", "nemotron_h:latent") and release() < (5, 27):
        pytest.skip("5.17 ignores one of this preset's settings, as docs/transformers.md says")
    options = avoiding_faults(name, firstdiff.Scenario().eval(PROMPT[:5]).eval([7]))
    report = firstdiff.run(f"tiny:{name}", "transformers", precision="f32", **options)
    report.assert_passed()
    coverage = report.data["coverage"]
    # Latent attention keeps the other pair of caches, and the last two of Gemma 4's layers borrow theirs.
    latent = sum(tensor.stage == "latent_cache" and tensor.step == 0 for tensor in report.tensors)
    assert coverage["tensors"] - coverage["tensors_tapped"] == 2 * (2 if name == "gemma4" else latent)
    assert {*coverage["untapped"], *coverage["partly_tapped"]} <= {"k_cache", "v_cache"}


def test_a_gate_without_a_norm_is_tapped(tmp_path):
    model = changed_model("tiny:falcon_h1", tmp_path, mamba_rms_norm=False)
    weights = load_file(model / "model.safetensors")
    save_file(
        {name: x for name, x in weights.items() if ".mamba.norm." not in name}, model / "model.safetensors"
    )
    report = firstdiff.run(model, "transformers", decode=1)
    report.assert_passed()
    assert report.data["coverage"]["untapped"] == []


def test_groups_without_a_selection_bias_have_their_scores_tapped(tmp_path):
    report = firstdiff.run(
        changed_model("tiny:mistral4", tmp_path, n_group=4, topk_group=2), "transformers", decode=1
    )
    report.assert_passed()
    assert "router_scores" in report.data["coverage"]["tapped"]


@pytest.mark.parametrize("name", ["gemma4", "phi3", "bamba"])
def test_generate_is_followed(name):
    """Gemma 4 takes only the last token through some layers, and Phi-3 drops the cache of a long prompt."""
    scenario = firstdiff.Scenario().generate(PROMPT, max_tokens=3)
    firstdiff.run(f"tiny:{name}", "transformers", scenario=scenario).assert_passed()


def test_tokens_are_judged_by_the_pass_that_chose_them():
    """After 32 positions Phi-3 runs all its tokens again with other frequencies, and so gets other logits."""
    scenario = firstdiff.Scenario().generate(PROMPT[:30], max_tokens=5)
    firstdiff.run("tiny:phi3", "transformers", scenario=scenario).assert_passed()


def test_a_router_that_is_kept_in_f32_is_declared(tmp_path):
    folder = firstdiff.make_model("tiny:deepseek_v3", tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    save_file({name: x.float() * 1.003 for name, x in weights.items()}, folder / "model.safetensors")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    router = model.model.layers[1].mlp.gate
    assert router.weight.dtype == torch.float32
    report = firstdiff.run(folder, lambda config: TransformersEngine(config, model), decode=1)
    report.assert_passed()
    assert report.data["engine"]["precision"]["stages"]["router"]["weights"] == "f32"


def source_of(family):
    return importlib.import_module(f"transformers.models.{family}.modeling_{family}")


def setting(path, name, value):
    """A bug: an attribute of one module has another value."""
    return lambda model, _: setattr(model.get_submodule(path), name, value)


def halve_the_result(path):
    return lambda model, _: model.get_submodule(path).register_forward_hook(lambda _m, _a, y: y / 2)


def pair_the_halves(model, monkeypatch):
    source = source_of(model.config.model_type)
    monkeypatch.setattr(source, "apply_rotary_pos_emb_interleave", source.apply_rotary_pos_emb)


def swap_the_branches_multipliers(model, _):
    layer = model.model.layers[1]
    layer.ssm_out_multiplier = layer.attn_out_multiplier


def leave_out_the_shared_expert(model, _):
    block = model.model.layers[1].mlp
    block.shared_expert_combination_strategy, block.num_shared_experts = "sum", 0


def lose_the_sinks(model, _):
    model.model.layers[1].self_attn.sinks.data.fill_(-1e4)


def lose_the_selection_bias(model, _):
    model.model.layers[1].mlp.gate.moe_statics.e_score_correction_bias.data.zero_()


def lose_the_skip_term(model, _):
    model.model.layers[0].mamba.D.data.zero_()


# Most are in a multiplier or a sum that is in no module of its own, and that the adapter could have redone.
# fmt: off
BUGS = [
    ("falcon_h1", setting("model.layers.1.self_attn", "key_multiplier", 1.0), (1, "k_proj")),
    ("falcon_h1", setting("model.layers.1.feed_forward", "gate_multiplier", 1.0), (1, "mlp_gate")),
    ("falcon_h1", swap_the_branches_multipliers, (1, "mixer_out_0")),
    ("mimo_v2_flash", setting("model.layers.1.self_attn", "v_scale", 1.0), (1, "v_proj")),
    ("laguna", setting("model.layers.1.mlp", "routed_scaling_factor", 1.0), (1, "expert_weights")),
    ("cohere2_moe", leave_out_the_shared_expert, (1, "mlp_out")),
    ("deepseek_v3", pair_the_halves, (0, "q_rope")),
    ("deepseek_v3", halve_the_result("model.layers.1.self_attn.kv_b_proj"), (1, "k_proj")),
    ("kimi_linear", halve_the_result("model.layers.0.self_attn.k_proj"), (0, "qkv_proj")),
    ("qwen3_next", halve_the_result("model.layers.0.linear_attn.in_proj_ba"), (0, "b_proj")),
    ("jamba", halve_the_result("model.layers.0.mamba.b_layernorm"), (0, "x_norm")),
    ("jamba", lose_the_skip_term, (0, "scan")),
    ("gpt_oss", lose_the_sinks, (1, "attn")),
    ("ernie4_5_moe", lose_the_selection_bias, (1, "router_scores")),
    ("llama4", halve_the_result("model.layers.1.feed_forward.experts"), (1, "experts_out")),
    ("gemma4", setting("model", "per_layer_input_scale", 1.0), (None, "layer_embeddings")),
]
# fmt: on


@pytest.mark.parametrize(("name", "bug", "expected"), BUGS, ids=[f"{b[0]}-{b[2][1]}" for b in BUGS])
def test_a_planted_bug_is_placed(tmp_path, monkeypatch, name, bug, expected):
    folder = firstdiff.make_model(f"tiny:{name}", tmp_path / "model")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    bug(model, monkeypatch)
    report = firstdiff.run(
        folder, lambda config: TransformersEngine(config, model), tokens=PROMPT[:9], decode=0
    )
    assert place(report)[1:3] == expected


def test_an_exception_leaves_nothing_behind(tmp_path, monkeypatch):
    """It comes while a function is wrapped, and while the layer's and the mixer's operations are watched."""
    folder = firstdiff.make_model("tiny:falcon_h1", tmp_path / "model")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    functions = dict(vars(source_of("falcon_h1")))
    monkeypatch.setattr(model.model.layers[1].mamba.out_proj, "forward", lambda x: 1 / 0)
    report = firstdiff.run(folder, lambda config: TransformersEngine(config, model))
    assert isinstance(report.exception, ZeroDivisionError)
    assert all(vars(source_of("falcon_h1"))[name] is value for name, value in functions.items())
    assert not torch.overrides.has_torch_function([torch.zeros(1)])


ROLLBACK = firstdiff.Scenario().eval(PROMPT).rollback(10).eval([7])
FAULTS_OF_TRANSFORMERS = [
    ("jamba", "basic", (1, 0, "scan", "state_not_read")),
    ("nemotron_h:latent", "basic", (2, 0, "scan", "activation")),
    ("llama:dynamic", ROLLBACK, (2, 0, "q_rope", "rope_layout")),
]


@pytest.mark.parametrize(("name", "scenario", "expected"), FAULTS_OF_TRANSFORMERS)
def test_a_documented_fault_of_transformers_is_found(name, scenario, expected):
    assert place(firstdiff.run(f"tiny:{name}", "transformers", scenario=scenario)) == expected


TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
WRAPPERS = [
    ("mistral3", "ministral3", {**TOWER, "model_type": "pixtral", "image_size": 28}),
    ("kimi_k25", "deepseek_v3", TOWER),
    ("llama4", "llama4", TOWER),
    ("gemma4", "gemma4", None),
]


@pytest.mark.parametrize(("wrapper", "name", "tower"), WRAPPERS)
def test_a_multimodal_checkpoint_runs_its_text_model_even_without_its_tower(tmp_path, wrapper, name, tower):
    model = firstdiff.make_model(f"tiny:{name}", tmp_path / "model")
    text = json.loads((model / "config.json").read_text()) | {"pad_token_id": 0}
    config = {"model_type": wrapper, "text_config": text, "vision_config": tower}
    config["tie_word_embeddings"] = text["tie_word_embeddings"]
    (model / "config.json").write_text(json.dumps(config))

    def moved(key):
        return (
            key.replace("model.", "model.language_model.", 1)
            if wrapper == "gemma4"
            else f"language_model.{key}"
        )

    weights = load_file(model / "model.safetensors")
    save_file({moved(key): x for key, x in weights.items()}, model / "model.safetensors")
    report = firstdiff.run(model, "transformers", decode=1)
    report.assert_passed()
    assert (report.data["reference"], "q_rope" in report.data["coverage"]["tapped"]) == ("builtin", True)


def test_the_wrappers_tied_head_reaches_its_text_model(tmp_path):
    model = firstdiff.make_model("tiny:qwen3_5:nested", tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    config["tie_word_embeddings"], config["text_config"]["tie_word_embeddings"] = True, False
    (model / "config.json").write_text(json.dumps(config))
    weights = load_file(model / "model.safetensors")
    save_file({key: x for key, x in weights.items() if key != "lm_head.weight"}, model / "model.safetensors")
    firstdiff.run(model, "transformers", decode=0).assert_passed()


def test_module_names_choose_the_pytorch_reference(tmp_path):
    options = {
        "engine_options": {"names": "modules"},
        "scenario": firstdiff.Scenario().generate([5, 9, 2], max_tokens=2),
    }
    report = firstdiff.run("tiny:gemma4", "transformers", out=tmp_path, **options)
    assert (report.verdict, report.data["reference"]) == ("pass", "transformers")
    assert "self_attn.k_proj" in report.data["coverage"]["tapped"]
    with pytest.raises(firstdiff.InputError, match="--reference transformers"):
        firstdiff.check("tiny:gemma4", tmp_path / "candidate.h5")
