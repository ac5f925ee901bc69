import functools
import json
import os
import sys

import pytest
from support import FULL, command, oracles, place

import firstdiff

torch = pytest.importorskip("torch", reason="torch is not installed")
transformers = pytest.importorskip("transformers", reason="transformers is not installed")

from transformers.models.granitemoehybrid import modeling_granitemoehybrid as granite  # noqa: E402
from transformers.models.lfm2 import modeling_lfm2  # noqa: E402
from transformers.models.llama import modeling_llama  # noqa: E402
from transformers.models.nemotron_h import modeling_nemotron_h as nemotron  # noqa: E402
from transformers.models.qwen3_5 import modeling_qwen3_5  # noqa: E402
from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe  # noqa: E402

from firstdiff import transformers as adapter  # noqa: E402
from firstdiff._taps.watch import Watch  # noqa: E402
from firstdiff.torch import tap_modules  # noqa: E402
from firstdiff.transformers import TransformersEngine  # noqa: E402

FAMILIES = ["qwen3_5", "qwen3", "qwen2", "llama", "qwen3_5_moe", "granitemoehybrid", "lfm2"]
FAMILIES += ["gemma3", "nemotron_h", "mistral"]
PRECISIONS = ["f32", "bf16", "f16"]
ORACLES = {
    name: folder
    for name, folder in oracles().items()
    if (folder / "config.json").exists()
    and json.loads((folder / "config.json").read_text())["model_type"] in FAMILIES
}
# The families and extremes that have no stored checkpoint.
PRESETS = [
    *(f"tiny:{family}" for family in FAMILIES[4:]),
    "tiny:qwen3_5_moe:many",
    "tiny:granitemoehybrid:strong-decay",
    "tiny:granitemoehybrid:weak-decay",
]
MATRIX = [
    (name, scenario, precision)
    for name in [*ORACLES, *PRESETS]
    for scenario in firstdiff.scenarios()
    for precision in PRECISIONS
    # In these, transformers has faults, which test_transformers_batches.py shows.
    if scenario not in ("pad-right", "pad-left-second", "pad-right-second")
]


@pytest.mark.parametrize(("name", "scenario", "precision"), MATRIX if FULL else MATRIX[::17])
def test_it_passes_on_the_oracles_and_presets(firstdiff_run, name, scenario, precision):
    firstdiff_run(
        ORACLES.get(name, name), "transformers", scenario=scenario, precision=precision
    ).assert_passed()


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_stage_is_tapped(family, attention):
    report = firstdiff.run(
        f"tiny:{family}", "transformers", engine_options={"attention": attention}, decode=1
    )
    report.assert_passed()
    assert report.data["coverage"]["tensors_tapped"] == report.data["coverage"]["tensors"]


def test_a_monkeypatched_bug_is_placed(monkeypatch):
    def interleaved(x):
        return torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)

    def rope(q, k, cos, sin):
        cos, sin = (t[..., : t.shape[-1] // 2].repeat_interleave(2, -1)[:, None] for t in (cos, sin))
        return q * cos + interleaved(q) * sin, k * cos + interleaved(k) * sin

    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", rope)
    assert place(firstdiff.run("tiny:llama", "transformers")) == (0, 0, "q_rope", "rope_layout")


def test_a_mamba_update_that_underflows_f16_is_within_noise():
    firstdiff.run("tiny:granitemoehybrid:strong-decay", "transformers", precision="f16").assert_passed()


def normalise_in_groups(monkeypatch, count):
    def forward(self, x, gate):
        groups = (x * torch.nn.functional.silu(gate.float())).unflatten(-1, (count, -1))
        return self.weight * torch.rms_norm(groups, groups.shape[-1:], eps=self.variance_epsilon).flatten(-2)

    monkeypatch.setattr(granite.GraniteMoeHybridRMSNormGated, "forward", forward)


def test_the_mamba_norm_is_declared_only_where_it_departs():
    run = functools.partial(firstdiff.run, "tiny:granitemoehybrid", "transformers", decode=1)
    report = run()
    report.assert_passed()
    departs = not run(conventions=["mamba-norm-per-group"])
    assert report.data["engine"]["conventions"] == (["mamba-norm-whole"] if departs else [])
    assert [effect > 0.01 for effect in report.conventions.values()] == [True] * departs


@pytest.mark.parametrize(("version", "excused"), [("5.22.2", True), ("5.23.0", False), ("6.0.0.dev0", False)])
def test_a_later_release_that_lost_the_mamba_groups_would_be_caught(monkeypatch, version, excused):
    monkeypatch.setattr(adapter.transformers, "__version__", version)
    run = functools.partial(firstdiff.run, "tiny:granitemoehybrid", "transformers", decode=1)
    normalise_in_groups(monkeypatch, 2 if excused else 1)
    assert place(run()) == (0, 0, "scan_gated", "norm_axis")
    normalise_in_groups(monkeypatch, 1 if excused else 2)
    run().assert_passed()


@pytest.mark.parametrize(("family", "package"), [("qwen3_5", "fla"), ("granitemoehybrid", "mamba_ssm")])
def test_tf32_is_declared_for_a_scan_that_triton_would_run(tmp_path, monkeypatch, family, package):
    folder = firstdiff.make_model(f"tiny:{family}", tmp_path / "model")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    monkeypatch.setitem(sys.modules, package, object())
    assert "prefill" not in adapter._describe(model, 1).precision
    monkeypatch.setattr(type(model), "device", torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "get_device_name", str)
    assert adapter._describe(model, 1).precision["prefill"] == {"stages": {"scan": {"matmul_input": "tf32"}}}
    monkeypatch.delitem(sys.modules, package)
    assert "prefill" not in adapter._describe(model, 1).precision


def test_a_release_is_refused_for_what_it_lacks_and_not_for_its_number(monkeypatch):
    monkeypatch.setattr(adapter.transformers, "__version__", "4.57.6")
    firstdiff.run("tiny:llama", "transformers", decode=1).assert_passed()
    monkeypatch.delattr(transformers.cache_utils, "LinearAttentionLayer")
    with pytest.raises(firstdiff.InputError, match=r"holds recurrent states.* and 4\.57\.6 is installed"):
        firstdiff.run("tiny:llama", "transformers")


def rename_a_function(monkeypatch):
    monkeypatch.delattr(modeling_llama, "apply_rotary_pos_emb")


def rename_the_caches_keys(monkeypatch):
    monkeypatch.setattr(adapter, "states_of", lambda cache, *_: cache.layers[0].key_states)


def send_the_wrong_shape(monkeypatch):
    send = Watch.send
    monkeypatch.setattr(Watch, "send", lambda self, stage, x: send(self, stage, x[..., 1:]))


def return_another_type_from_rope(monkeypatch):
    rope = modeling_llama.apply_rotary_pos_emb
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", lambda *args: iter(rope(*args)))


def rename_the_cache_argument(monkeypatch):
    forward = modeling_llama.LlamaForCausalLM.forward

    def renamed(self, input_ids, memory=None, **ignored):
        return forward(self, input_ids, use_cache=True)

    monkeypatch.setattr(modeling_llama.LlamaForCausalLM, "forward", renamed)


@pytest.mark.parametrize(
    "change",
    [
        rename_a_function,
        rename_the_caches_keys,
        send_the_wrong_shape,
        return_another_type_from_rope,
        rename_the_cache_argument,
    ],
)
def test_a_change_that_the_adapter_cannot_follow_is_no_divergence(monkeypatch, change):
    change(monkeypatch)
    with pytest.raises(firstdiff.EngineError, match="the adapter of engine transformers failed"):
        firstdiff.run("tiny:llama", "transformers")


def test_an_exception_in_a_wrapped_function_is_the_engines(monkeypatch):
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", lambda *args: 1 / 0)
    assert place(firstdiff.run("tiny:llama", "transformers")) == (0, None, None, "engine_error")


def test_a_model_that_it_would_fill_with_random_weights_is_refused(monkeypatch):
    construct = modeling_llama.LlamaMLP.__init__

    def with_another_weight(self, config):
        construct(self, config)
        self.extra = torch.nn.Linear(1, 1, bias=False)

    monkeypatch.setattr(modeling_llama.LlamaMLP, "__init__", with_another_weight)
    with pytest.raises(firstdiff.InputError, match=r"finds no model\.layers\.0\.mlp\.extra\.weight"):
        firstdiff.run("tiny:llama", "transformers")


def test_experts_that_grouped_mm_cannot_take_run_one_by_one(tmp_path):
    config = transformers.AutoConfig.from_pretrained(firstdiff.make_model("tiny:qwen3_5_moe", tmp_path / "a"))
    config = config.get_text_config()
    config.moe_intermediate_size = 20
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "b")
    run = functools.partial(firstdiff.run, tmp_path / "b", "transformers", scenario="prompt-2")
    run().assert_passed()
    with pytest.raises(firstdiff.InputError, match="use experts=eager"):
        run(engine_options={"experts": "grouped_mm"})


@pytest.mark.parametrize("experts", ["grouped_mm", "batched_mm", "eager"])
def test_experts_pass_with_and_without_the_routing_taps(experts):
    run = functools.partial(
        firstdiff.run, "tiny:qwen3_5_moe:many", "transformers", engine_options={"experts": experts}
    )
    for stages in [None, "mlp_norm,router,mlp_out,output,logits", "output,logits"]:
        run(stages=stages).assert_passed()


def first_group_in_decode(update):
    return lambda state, u, dt, a, b, c, *rest, **named: update(
        state, u, dt, a, b[:, :1], c[:, :1], *rest, **named
    )


def forget_in_decode(update):
    return lambda x, state, *rest, **named: update(x, state.clone(), *rest, **named)


def norm_before_gate(norm):
    return lambda self, x, gate: norm(self, x) * torch.nn.functional.silu(gate)


def add_silu(conv):
    return lambda *args, **named: conv(*args, **{**named, "activation": "silu"})


def skip_renormalising(route):
    def forward(self, x):
        logits, _, chosen = route(self, x)
        return logits, logits.softmax(-1).gather(1, chosen), chosen

    return forward


def use_the_next_expert(experts):
    return lambda self, x, chosen, weights: experts(self, x, (chosen + 1) % self.num_experts, weights)


def leave_the_relu_unsquared(_mlp):
    return lambda self, x: self.down_proj(self.up_proj(x).relu())


def weigh_by_the_biased_scores(route):
    def forward(self, x):
        logits, _, chosen = route(self, x)
        weights = (logits.sigmoid() + self.e_score_correction_bias).gather(1, chosen)
        return logits, weights / weights.sum(-1, keepdim=True) * self.routed_scaling_factor, chosen

    return forward


# fmt: off
BUGS = [
    ("qwen3_5", modeling_qwen3_5, "causal_conv1d_update", forget_in_decode,
     (2, 0, "conv_state", "state_not_written")),
    ("granitemoehybrid", granite, "mamba2_selective_state_update", first_group_in_decode,
     (2, 0, "scan", "head_mapping")),
    ("granitemoehybrid", granite.GraniteMoeHybridRMSNormGated, "forward", norm_before_gate,
     (0, 0, "scan_gated", "update_order")),
    ("lfm2", modeling_lfm2, "causal_conv1d_update", forget_in_decode,
     (2, 0, "conv_state", "state_not_written")),
    ("lfm2", modeling_lfm2, "causal_conv1d_fn", add_silu,
     (0, 0, "conv", "activation")),
    ("qwen3_5_moe", modeling_qwen3_5_moe.Qwen3_5MoeTopKRouter, "forward", skip_renormalising,
     (0, 0, "expert_weights", "scale")),
    ("qwen3_5_moe", modeling_qwen3_5_moe.Qwen3_5MoeExperts, "forward", use_the_next_expert,
     (0, 0, "experts_out", "head_mapping")),
    ("nemotron_h", nemotron.NemotronHMLP, "forward", leave_the_relu_unsquared,
     (0, 1, "mlp_act", "activation")),
    ("nemotron_h", nemotron.NemotronHTopkRouter, "forward", weigh_by_the_biased_scores,
     (0, 3, "expert_weights", "activation")),
]
# fmt: on


@pytest.mark.parametrize(
    ("family", "owner", "name", "bug", "expected"), BUGS, ids=[f"{bug[0]}-{bug[3].__name__}" for bug in BUGS]
)
def test_a_wrapped_function_is_placed(monkeypatch, family, owner, name, bug, expected):
    patch = bug(getattr(owner, name))
    monkeypatch.setattr(owner, name, patch)
    assert place(firstdiff.run(f"tiny:{family}", "transformers")) == expected
    assert getattr(owner, name) is patch


def load_gemma(tmp_path, dtype, window_change=0):
    folder = firstdiff.make_model("tiny:gemma3", tmp_path / "model")
    config = transformers.AutoConfig.from_pretrained(folder)
    config.sliding_window += window_change
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, config=config, dtype=dtype)
    return model, functools.partial(firstdiff.run, folder, lambda c: TransformersEngine(c, model))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("change", "words"), [(1, "1 too long"), (-1, "1 too short")])
def test_a_window_that_is_off_by_one_is_named(tmp_path, dtype, change, words):
    _, run = load_gemma(tmp_path, dtype, change)
    report = run(decode=1)
    # transformers trims its cache by the same window, so a short one shows there first.
    assert place(report) == (0, 0, "attn" if change > 0 else "k_cache", "mask")
    assert words in report.first.message


@pytest.mark.parametrize(
    ("norm", "stage"),
    [("post_attention_layernorm", "mixer_post_norm"), ("post_feedforward_layernorm", "mlp_post_norm")],
)
def test_a_missing_norm_after_a_sublayer_is_named(tmp_path, norm, stage):
    model, run = load_gemma(tmp_path, torch.bfloat16)
    setattr(model.model.layers[1], norm, torch.nn.Identity())
    assert place(run(decode=1)) == (0, 1, stage, "term_dropped")


def test_heads_are_told_from_as_many_tokens():
    firstdiff.run("tiny:gemma3", "transformers", tokens=[1, 2, 3, 4], decode=1).assert_passed()


SIZES = {"vocab_size": 256, "hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}


def save_random(config, folder):
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def test_the_text_model_is_found_beside_a_vision_tower(tmp_path):
    text = {**SIZES, "intermediate_size": 32, "num_key_value_heads": 1, "head_dim": 16, "sliding_window": 4}
    vision = {**SIZES, "intermediate_size": 8, "image_size": 28, "patch_size": 14}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    report = firstdiff.run(save_random(config, tmp_path), "transformers", decode=1)
    report.assert_passed()
    assert report.data["coverage"]["tensors_tapped"] == report.data["coverage"]["tensors"]


def test_a_family_that_is_not_built_in_is_recorded_by_its_modules(tmp_path):
    options = {"engine_options": {"attention": "eager"}, "decode": 1, "out": tmp_path / "trace.h5"}
    record = functools.partial(firstdiff.record, engine="transformers", **options)
    config = transformers.GemmaConfig(**SIZES, intermediate_size=32, num_key_value_heads=1, head_dim=16)
    names = {name for name, _, _ in record(save_random(config, tmp_path / "gemma")).keys()}  # noqa: SIM118
    assert names >= {"layers.1.post_attention_layernorm", "layers.1.k_cache", "logits"}
    firstdiff.check(tmp_path / "gemma", tmp_path / "trace.h5").assert_passed()


def test_a_sliding_cache_is_rolled_back_only_until_it_is_full():
    def undo(tokens):
        scenario = firstdiff.Scenario("undo").eval(list(range(tokens))).rollback(2).eval([7])
        return firstdiff.run("tiny:mistral", "transformers", scenario=scenario)

    undo(4).assert_passed()
    assert undo(40).scenarios[0].verdict == "skipped"


def test_a_loaded_model_is_left_as_it_was_even_after_an_exception(tmp_path, monkeypatch):
    folder = firstdiff.make_model("tiny:qwen3_5", tmp_path / "model")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    functions, settings = dict(vars(modeling_qwen3_5)), model.generation_config
    monkeypatch.setattr(model.model.layers[4].mlp, "forward", lambda x: 1 / 0)
    report = firstdiff.run(
        folder, functools.partial(TransformersEngine, model=model), scenario="generate-same-prompt"
    )
    assert isinstance(report.exception, ZeroDivisionError)
    assert all(vars(modeling_qwen3_5)[name] is value for name, value in functions.items())
    assert model.generation_config is settings
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("f16", torch.float16)])
def test_a_cast_model_declares_its_rounded_rope_frequencies(tmp_path, name, dtype):
    folder = firstdiff.make_model("tiny:llama", tmp_path / "model")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).to(dtype)
    run = functools.partial(
        firstdiff.run, folder, lambda c: TransformersEngine(c, model), scenario="prompt-129"
    )
    report = run()
    report.assert_passed()
    assert report.data["engine"]["conventions"] == [f"rope-frequencies-{name}"]
    assert place(run(no_conventions=True))[:3] == (0, 0, "q_rope")


def test_a_checkpoints_sampling_settings_are_ignored(tmp_path):
    folder = firstdiff.make_model("tiny:qwen2", tmp_path / "model")
    settings = {"do_sample": True, "repetition_penalty": 9.0, "eos_token_id": list(range(200))}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    firstdiff.run(folder, "transformers", scenario="generate-same-prompt").assert_passed()


@pytest.mark.firstdiff_gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_it_passes_on_a_gpu(firstdiff_run, family):
    report = firstdiff_run(f"tiny:{family}", "transformers", engine_options={"device": "cuda"})
    report.assert_passed()
    assert report.data["engine"]["kernels"] == "gpu"


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("tiny:rwkv6qwen2", {}, "not rwkv6qwen2"),
        (oracles()["qwen3_gguf"] / "model.gguf", {}, "takes a Hugging Face folder"),
        ("tiny:llama", {"devise": "cpu"}, "no option devise"),
        ("tiny:llama", {"device": "abacus"}, "expected cpu"),
        ("tiny:llama", {"device": "cuda:99"}, "torch finds"),
        ("tiny:llama", {"attention": "flash"}, "expected sdpa or eager"),
        ("tiny:qwen3_5_moe", {"experts": "fused"}, "expected grouped_mm, batched_mm or eager"),
    ],
)
def test_what_it_cannot_run_is_refused(model, options, message):
    with pytest.raises(firstdiff.InputError, match=message):
        firstdiff.run(model, "transformers", engine_options=options)


def test_the_command_has_it():
    result = command("run", "--model", "tiny:qwen3", "--engine", "transformers", "--json")
    assert (result.returncode, json.loads(result.stdout)["verdict"]) == (0, "pass")


def test_tap_modules_sends_inputs_and_outputs_within_its_block():
    root = torch.nn.ModuleDict({"blocks": torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Softsign())})
    sent = {}
    with tap_modules(root, {"blocks.*": "layers.*.output", "blocks:input": "embed"}, sent.__setitem__):
        root["blocks"](torch.tensor([-1.0, 1.0]))
    root["blocks"](torch.zeros(2))
    expected = {"embed": [-1, 1], "layers.0.output": [0, 1], "layers.1.output": [0, 0.5]}
    assert {name: value.tolist() for name, value in sent.items()} == expected
    with pytest.raises(ValueError, match=r"did you mean 'blocks\.\*'"):
        tap_modules(root, {"block.*": "layers.*.output"}, print).__enter__()


trained = pytest.mark.skipif(
    "FIRSTDIFF_TRAINED_MODEL" not in os.environ, reason="FIRSTDIFF_TRAINED_MODEL is not set"
)


@trained
@pytest.mark.parametrize("precision", PRECISIONS if FULL else ["bf16"])
def test_it_passes_on_trained_weights(precision):
    words = ["--engine", "transformers", "--precision", precision, "--decode", 2]
    model = os.environ["FIRSTDIFF_TRAINED_MODEL"]
    result = command("run", "--model", model, "--prompt", "The capital of France is", *words)
    assert result.returncode == 0, result.stdout + result.stderr


@trained
def test_a_bug_planted_in_trained_weights_is_named():
    folder = os.environ["FIRSTDIFF_TRAINED_MODEL"]
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)

    def one_ahead_in_decode(_attention, args, kwargs):
        hidden = kwargs["hidden_states"]
        if hidden.shape[1] == 1:
            kwargs["position_embeddings"] = model.model.rotary_emb(hidden, kwargs["position_ids"] + 1)
        return args, kwargs

    model.model.layers[17].self_attn.register_forward_pre_hook(one_ahead_in_decode, with_kwargs=True)
    france = [504, 3575, 282, 4649, 314]  # "The capital of France is"
    report = firstdiff.run(folder, lambda config: TransformersEngine(config, model), tokens=france, decode=1)
    assert place(report)[1:] == (17, "q_rope", "rope_position")
    assert "off by +1" in report.first.message


def test_the_engine_knows_which_types_are_built_in():
    known = set(filter(firstdiff._native.is_builtin_family, transformers.CONFIG_MAPPING.keys()))
    assert known == firstdiff._transformers_model.BUILTIN_TYPES
