// Well-formed files whose settings or tensors cannot be run as they are.
#include <gmock/gmock.h>

#include "core/error.h"
#include "tests/core/edit.h"
#include "tests/support/support.h"

namespace firstdiff::test {
namespace {

using testing::HasSubstr;

struct Case {
  std::string members;  // of a JSON object
  std::string message;  // its start, after the file's name
};

void expect_refused(const std::string& oracle, const std::vector<Case>& cases,
                    const std::string& parent = "") {
  const std::string file = oracle.ends_with("gguf") ? "/model.gguf: " : "/config.json: ";
  for (const Case& each : cases) {
    const std::string patch = "{" + each.members + "}";
    Edit edit(oracle);
    if (parent.empty()) {
      edit.set(patch);
    } else {
      edit.set(std::string("{\"").append(parent).append("\": ").append(patch).append("}"));
    }
    EXPECT_THAT(edit.error(), HasSubstr(file + each.message));
  }
}

// Each is written as its message shows it: KEY = VALUE.
std::vector<Case> unsupported(const std::vector<std::string>& settings) {
  std::vector<Case> cases;
  for (const std::string& setting : settings) {
    std::string members = '"' + setting;
    cases.push_back({members.replace(members.find(" ="), 2, "\":"), setting + " is not supported ("});
  }
  return cases;
}

TEST(Refuse, HfSettingsThatAreNotImplemented) {
  expect_refused("qwen2", unsupported({"hidden_act = \"mish\"",
                                       "hidden_activation = \"relu\"",
                                       "partial_rotary_factor = 0.5",
                                       "rope_interleaved = true",
                                       "rope_traditional = true",
                                       "no_rope_layers = [1,0,1]",
                                       "quantization_config = {\"bits\":4}",
                                       "quantization = {}",
                                       "compression_config = {}",
                                       "num_experts = 8",
                                       "num_local_experts = 8",
                                       "n_routed_experts = 8",
                                       "num_experts_per_tok = 2",
                                       "moe_intermediate_size = 64",
                                       "attn_logit_softcapping = 50",
                                       "final_logit_softcapping = 30",
                                       "query_pre_attn_scalar = 144",
                                       "attention_multiplier = 1",
                                       "attention_scale = 0.5",
                                       "attention_chunk_size = 16",
                                       "dual_chunk_attention_config = {}",
                                       "is_causal = false",
                                       "use_bidirectional_attention = true",
                                       "alibi = true",
                                       "clip_qkv = 8",
                                       "embedding_multiplier = 12",
                                       "scale_emb = 12",
                                       "residual_multiplier = 0.25",
                                       "scale_depth = 1.5",
                                       "logits_scaling = 8",
                                       "logit_scale = 2"}));
  expect_refused("rwkv6qwen2_fast_decay",
                 unsupported({"use_rope = true", "use_tokenshift = false", "balance_state = false",
                              "groupnorm_att = true", "gate_rank_type = 2", "head_dim = 10"}));
  expect_refused(
      "qwen2",
      {{R"("layer_types": ["full_attention", "chunked_attention"])", "layer_types has 'chunked_attention'"},
       {R"("layer_types": ["attention", "sliding_attention", "attention"])",
        "layer_types has 'sliding_attention', but use_sliding_window"},
       {R"("layer_types": ["linear_attention"])", "layer_types has 'linear_attention'"},
       {R"("rope_scaling": {"type": "axial", "factor": 4})",
        R"(rope_scaling.type = "axial" is not supported)"},
       {R"("rope_parameters": {"rope_type": "linear"})", "rope_parameters.factor is missing"},
       {R"("rope_scaling": {"type": "yarn", "factor": 4, "beta": 2})",
        "rope_scaling.beta = 2 is not supported"},
       {R"("rope_scaling": {"type": "longrope", "long_factor": [2], "short_factor": [1]})",
        "rope_scaling.long_factor must be a list of 6 positive numbers"},
       {R"("rope_scaling": {"factor": 4})", "rope_scaling.factor = 4 is not supported"},
       {R"("rope_scaling": {"attention_factor": 2})", "rope_scaling.attention_factor = 2 is not supported"},
       {R"("rope_scaling": {"rope_theta": 2}, "rope_parameters": {"rope_theta": 3})",
        R"(rope_scaling = {"rope_theta":2} is not supported)"}});
}

TEST(Refuse, NestedSettingsByTheirFullName) {
  expect_refused(
      "qwen3_5_sharded",
      {{R"("attn_output_gate": false)", "text_config.attn_output_gate = false is not supported"},
       {R"("model_type": "qwen3_5_moe_text")", R"(text_config.model_type = "qwen3_5_moe_text" is not)"},
       {R"("rope_parameters": {"rope_type": "axial"})", R"(text_config.rope_parameters.rope_type = "axial")"},
       {R"("rope_parameters": {"partial_rotary_factor": 2})",
        "text_config.rope_parameters.partial_rotary_factor must"},
       {R"("rope_parameters": {"partial_rotary_factor": 0.1})",
        "text_config.head_dim (32) gives a rotary width of 3"},
       {R"("linear_num_key_heads": 4)", "text_config.linear_num_value_heads (6) must be a multiple of"},
       {R"("linear_conv_kernel_dim": 1)",
        "text_config.linear_conv_kernel_dim must be a whole number from 2"}},
      "text_config");
  expect_refused("qwen3_5_sharded", unsupported({"quantization_config = {}"}));
}

TEST(Refuse, HfSettingsThatAreMalformed) {
  expect_refused(
      "qwen2",
      {{R"("model_type": "gpt\n2")", "model_type 'gpt\\x0a2' is an unknown family"},
       {R"("model_type": "")", "model_type '' is an unknown family"},
       {R"("model_type": null)", "model_type is missing"},
       {R"("model_type": 2)", "model_type must be a string, not 2"},
       {R"("hidden_size": null)", "hidden_size is missing"},
       {R"("hidden_size": "72")", R"(hidden_size must be a whole number from 1 to 16777216, not "72")"},
       {R"("hidden_size": 0)", "hidden_size must be a whole number"},
       {R"("hidden_size": 72.5)", "hidden_size must be a whole number"},
       {R"("vocab_size": 4294967559)", "vocab_size must be a whole number"},
       {R"("num_hidden_layers": 1000000)", "num_hidden_layers must be a whole number from 1 to 1024"},
       {R"("num_key_value_heads": 4)",
        "num_attention_heads (6) must be a multiple of num_key_value_heads (4)"},
       {R"("num_attention_heads": 10)", "hidden_size (72) must be a multiple of num_attention_heads (10)"},
       {R"("head_dim": 11)", "head_dim (11) gives a rotary width of 11"},
       {R"("rms_norm_eps": -1)", "rms_norm_eps must be a positive number, not -1"},
       {R"("tie_word_embeddings": "no")", "tie_word_embeddings must be true or false"},
       {R"("rope_scaling": "yarn")", "rope_scaling must be an object"},
       {R"("layer_types": [1])", "layer_types must be a list of strings"},
       {R"("layer_types": ["full_attention"])", "layer_types has 1 entries, but num_hidden_layers is 3"}});
  expect_refused("llama3_rope",
                 {{R"("factor": null)", "rope_scaling.factor is missing"},
                  {R"("high_freq_factor": 0.5)", "rope_scaling.high_freq_factor must not be less"}},
                 "rope_scaling");
}

TEST(Refuse, GgufSettings) {
  expect_refused(
      "qwen3_gguf",
      unsupported({"qwen3.attention.sliding_window = 16",  "qwen3.rope.scaling.type = \"longrope\"",
                   "qwen3.rope.scaling.alpha = 4",         "qwen3.rope.scaling.yarn_ext_factor = 0.5",
                   "qwen3.rope.dimension_count = 12",      "qwen3.attention.scale = 0.5",
                   "qwen3.attention.causal = false",       "qwen3.attention.clamp_kqv = 8",
                   "qwen3.attention.max_alibi_bias = 8",   "qwen3.expert_count = 8",
                   "qwen3.expert_used_count = 2",          "qwen3.attn_logit_softcapping = 50",
                   "qwen3.final_logit_softcapping = 30",   "qwen3.embedding_scale = 12",
                   "qwen3.residual_scale = 0.5",           "qwen3.logit_scale = 8",
                   "qwen3.use_parallel_residual = true",   "qwen3.attention.head_count_kv = [2,1,2]",
                   "qwen3.attention.head_count = [6,6,4]", "qwen3.feed_forward_length = [112,64,112]",
                   "qwen3.attention.value_length = 12",    "qwen3.attention.output_scale = 2"}));
  expect_refused("rwkv6qwen2_fast_decay_gguf",
                 unsupported({"rwkv6qwen2.token_shift_count = 2", "rwkv6qwen2.rescale_every_n_layers = 6",
                              "rwkv6qwen2.attention.head_count = 7"}));
  expect_refused(
      "qwen3_5_mtp_gguf",
      {{R"("general.architecture": "mamba")", "general.architecture 'mamba' is an unknown family"},
       {R"("qwen35.block_count": null)", "qwen35.block_count is missing"},
       {R"("qwen35.nextn_predict_layers": 5)",
        "qwen35.nextn_predict_layers must be a whole number from 0 to 4"},
       {R"("qwen35.attention.head_count": 0)", "qwen35.attention.head_count must be a whole number"},
       {R"("qwen35.attention.head_count_kv": 3)", "qwen35.attention.head_count (4) must be a multiple of"},
       {R"("qwen35.rope.dimension_count": 7)", "qwen35.rope.dimension_count (7) must be even"},
       {R"("qwen35.rope.dimension_count": 34)",
        "qwen35.rope.dimension_count must be a whole number from 1 to 32"},
       {R"("qwen35.ssm.inner_size": 97)", "qwen35.ssm.inner_size (97) must be a multiple of"}});
}

TEST(Refuse, MissingTensors) {
  EXPECT_THAT(Edit("qwen2").remove("model.layers.1.self_attn.k_proj.bias").error(),
              HasSubstr("model.safetensors: missing tensor 'model.layers.1.self_attn.k_proj.bias'"));
  EXPECT_THAT(Edit("qwen2").remove("lm_head.weight").error(), HasSubstr("missing tensor 'lm_head.weight'"));
  EXPECT_THAT(Edit("qwen3_gguf").remove("token_embd.weight").error(),
              HasSubstr("model.gguf: missing tensor 'token_embd.weight'"));
}

TEST(Refuse, WrongShapes) {
  EXPECT_THAT(
      Edit("qwen2").put("model.layers.0.mlp.up_proj.weight", {72, 104}).error(),
      HasSubstr("model.safetensors: tensor 'model.layers.0.mlp.up_proj.weight' has shape [72, 104], but "
                "the settings need [104, 72]"));
  const std::pair<const char*, const char*> cases[] = {
      {"qwen3_5_sharded", "model.language_model.layers.0.linear_attn.conv1d.weight"},
      {"qwen3_5_sharded", "model.language_model.layers.3.self_attn.k_norm.weight"},
      {"rwkv6qwen2_fast_decay", "model.layers.1.self_attn.time_maa_w2"},
      {"rwkv6qwen2_fast_decay_gguf", "blk.0.time_mix_lerp_fused.weight"},
      {"llama3_rope_gguf", "rope_freqs.weight"},
      {"qwen3_gguf", "token_embd.weight"}};
  for (const auto& [oracle, name] : cases) {
    for (const Shape& shape : {Shape{}, Shape{0, 64}, Shape{3}}) {
      EXPECT_THAT(Edit(oracle).put(name, shape).error(), HasSubstr(name + std::string("' has shape")));
    }
  }
}

TEST(Refuse, TensorsThatWouldBeIgnored) {
  EXPECT_THAT(Edit("qwen2").put("model.layers.0.self_attn.o_proj.bias", {72}).error(),
              HasSubstr("tensor 'model.layers.0.self_attn.o_proj.bias' is not used"));
  EXPECT_THAT(Edit("qwen2").set(R"({"num_hidden_layers": 2})").error(), HasSubstr("tensor 'model.layers.2."));
  EXPECT_THAT(Edit("qwen3_gguf").put("blk.0.\x1b[2J", {1}).error(),
              HasSubstr("'blk.0.\\x1b[2J' is not used"));
}

TEST(Refuse, GgufTensorsOfAnotherTypeOrMeaning) {
  EXPECT_THAT(Edit("qwen3_gguf").put("output_norm.weight", {64}, 1, DType::f64).error(),
              HasSubstr("tensor 'output_norm.weight' has type I64, which is not supported"));
  EXPECT_THAT(Edit("qwen3_5_mtp_gguf").put("blk.1.ssm_a", {6}, 0.5).error(), HasSubstr("must be negative"));
  EXPECT_THAT(Edit("llama3_rope_gguf").put("rope_freqs.weight", {8}, 0).error(),
              HasSubstr("must be positive"));
}

// A caller may fall back on another reference for a sound file, but not for a broken one.
TEST(Refuse, ASoundFileAsUnsupportedAndABrokenOneAsBadInput) {
  const auto kind_of = [](const std::filesystem::path& path) -> std::string {
    try {
      load_model(path);
    } catch (const UnsupportedModel&) {
      return "unsupported";
    } catch (const InputError&) {
      return "bad";
    }
    return "loaded";
  };
  for (const char* patch :
       {R"({"model_type": "gpt2"})", R"({"model_type": "rwkv7"})", R"({"hidden_act": "mish"})",
        R"({"layer_types": ["chunked_attention"]})", R"({"quantization_config": {}})"})
    EXPECT_EQ(kind_of(Edit("qwen2").set(patch).write()), "unsupported") << patch;
  for (const char* patch : {R"({"general.architecture": "mamba"})", R"({"general.architecture": "gemma3n"})",
                            R"({"qwen3.new": 1})"})
    EXPECT_EQ(kind_of(Edit("qwen3_gguf").set(patch).write()), "unsupported") << patch;
  EXPECT_EQ(kind_of(Edit("qwen3_gguf").put("output_norm.weight", {64}, 1, DType::f64).write()),
            "unsupported");
  for (const char* patch : {R"({"model_type": null})", R"({"hidden_size": 0})", R"({"vocab_size": 5})"})
    EXPECT_EQ(kind_of(Edit("qwen2").set(patch).write()), "bad") << patch;

  const TempDir without_weights;
  write_file(without_weights.path() / "config.json", R"({"model_type": "gpt2"})");
  EXPECT_EQ(kind_of(without_weights.path()), "unsupported");
}

}  // namespace
}  // namespace firstdiff::test
