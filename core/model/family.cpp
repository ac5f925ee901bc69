#include "core/model/family.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/model/parts.h"
#include "core/text.h"

namespace firstdiff::loader {
namespace {

// Fills in what a family leaves out: attention with RoPE, and a gated MLP.
Family usual(Family family) {
  if (!family.bind_feed_forward) family.bind_feed_forward = bind_mlp;
  if (family.gguf_readers.empty()) {
    family.hf_readers = {read_hf_mlp, read_hf_heads, read_hf_rope};
    family.gguf_readers = {read_gguf_mlp, read_gguf_attention};
  }
  return family;
}

Family qwen3_5() {
  return {.name = "qwen3_5",
          .text_type = "qwen3_5_text",
          .architecture = "qwen35",
          .mixer = MixerKind::delta_net,
          .hf_readers = {read_hf_mlp, read_hf_heads, read_hf_rope, read_hf_delta_net},
          .gguf_readers = {read_gguf_mlp, read_gguf_attention, read_gguf_delta_net},
          .mixer_types = {"linear_attention"},
          .attention_interval = 4,
          .head_size = 256,
          .kv_heads = 4,
          .qkv_bias = {"attention_bias"},
          .out_bias = {"attention_bias"},
          .qk_norm = true,
          .gated_attention = true,
          .rotary_fraction = 0.25,
          .hf_norm_offset = 1,
          .names = {.mlp_norm = {"post_attention_layernorm", "post_attention_norm"}},
          .hf_fixed = {{"attn_output_gate", "true", "attention without its gate"}},
          .hf_skipped = {"visual.", "model.visual.", "model.language_model.visual.", "mtp.", "model.mtp.",
                         "model.language_model.mtp."}};
}

Family qwen3_5_moe() {
  Family family = qwen3_5();
  family.name = "qwen3_5_moe";
  family.text_type = "qwen3_5_moe_text";
  family.architecture = "qwen35moe";
  family.bind_feed_forward = bind_experts;
  family.hf_readers[0] = read_hf_experts;
  family.gguf_readers[0] = read_gguf_experts;
  family.kv_heads = 2;
  family.hf_fixed.insert(family.hf_fixed.end(),
                         {{"norm_topk_prob", "true", "expert weights that do not sum to 1"},
                          {"mlp_only_layers", "[]", "layers without experts"},
                          {"decoder_sparse_step", "1", "layers without experts"}});
  family.gguf_fixed = {{"expert_weights_norm", "true", "expert weights that do not sum to 1"}};
  family.own_keys = {"num_experts", "num_experts_per_tok", "moe_intermediate_size", "expert_count",
                     "expert_used_count"};
  return family;
}

Family rwkv6qwen2() {
  return {.name = "rwkv6qwen2",
          .architecture = "rwkv6qwen2",
          .mixer = MixerKind::rwkv6,
          .hf_readers = {read_hf_mlp, read_hf_heads, read_hf_rwkv6},
          .gguf_readers = {read_gguf_mlp, read_gguf_rwkv_heads, read_gguf_rwkv6},
          .kv_heads = 32,
          .qkv_bias = {"attention_bias", true},
          .out_bias = {"attention_output_bias"},
          .hf_fixed = {{"use_rope", "false", "RWKV with rotation"},
                       {"use_tokenshift", "true", "RWKV without its token shift"},
                       {"balance_state", "true", "keys that are not scaled by 1 - w"},
                       {"groupnorm_att", "false", "RWKV with a group norm"},
                       {"gate_rank_type", "1", "another form of gate"}}};
}

Family rwkv7() {
  return {.name = "rwkv7",
          .architecture = "rwkv7",
          .mixer = MixerKind::rwkv7,
          .bind_feed_forward = bind_channel_mix,
          .gguf_readers = {read_gguf_mlp, read_gguf_rwkv_heads, read_gguf_rwkv7},
          .layer_norm = true,
          .names = {.embedding_norm = {"", "token_embd_norm"}, .mlp_norm = {"", "attn_norm_2"}},
          .gguf_fixed = {{"token_shift_count", "2", "a channel mix without its token shift"}},
          .own_keys = {"token_shift_count"}};
}

Family granite() {
  return {.name = "granitemoehybrid",
          .architecture = "granitehybrid",
          .mixer = MixerKind::mamba2,
          .hf_readers = {read_hf_heads, read_hf_granite},
          .gguf_readers = {read_gguf_mlp, read_gguf_attention, read_gguf_granite},
          .mixer_types = {"mamba", "linear_attention"},
          .layer_types_alias = "layers_block_type",
          .gguf_marks_layers = true,
          .qkv_bias = {"attention_bias"},
          .out_bias = {"attention_bias"},
          .gguf_interleaves_rope = true,
          .names = {.mlp = {.down = {"shared_mlp.output_linear", "ffn_down"},
                            .gate_up = {"shared_mlp.input_linear", ""}}},
          .hf_fixed = {{"time_step_limit", R"([0, {"__float__": "Infinity"}])", "a clamped time step"},
                       {"normalization_function", R"("rmsnorm")", "another norm"}},
          // Without experts, the number that would be used means nothing.
          .own_keys = {"attention_multiplier", "embedding_multiplier", "residual_multiplier",
                       "logits_scaling", "attention.scale", "embedding_scale", "residual_scale",
                       "logit_scale", "num_experts_per_tok"}};
}

// What llama.cpp's converter makes of a Granite that has no Mamba layer.
Family granite_without_mamba() {
  Family family = granite();
  family.architecture = "granite";
  family.mixer = MixerKind::attention;
  family.gguf_marks_layers = false;
  return family;
}

Family lfm2() {
  return {.name = "lfm2",
          .architecture = "lfm2",
          .mixer = MixerKind::short_conv,
          .hf_readers = {read_hf_heads, read_hf_rope, read_hf_lfm2},
          .gguf_readers = {read_gguf_mlp, read_gguf_attention, read_gguf_lfm2},
          .mixer_types = {"conv"},
          .gguf_marks_layers = true,
          .kv_heads = 8,
          .qk_norm = true,
          .theta = 1e6,
          .names = {.final_norm = {"embedding_norm", "token_embd_norm"},
                    .mixer_norm = {"operator_norm", "attn_norm"},
                    .mlp_norm = {"ffn_norm", "ffn_norm"},
                    .mlp = {{"feed_forward.w1", "ffn_gate"},
                            {"feed_forward.w3", "ffn_up"},
                            {"feed_forward.w2", "ffn_down"}},
                    .attention = {.out = {"self_attn.out_proj", "attn_output"},
                                  .q_norm = {"self_attn.q_layernorm", "attn_q_norm"},
                                  .k_norm = {"self_attn.k_layernorm", "attn_k_norm"}}}};
}

const std::vector<Family>& families() {
  static const std::vector<Family> kFamilies{
      usual(qwen3_5()),
      usual(qwen3_5_moe()),
      usual(rwkv6qwen2()),
      usual(rwkv7()),
      usual(granite()),
      usual(granite_without_mamba()),
      usual(lfm2()),
      usual({.name = "qwen3",
             .architecture = "qwen3",
             .head_size = 128,
             .kv_heads = 32,
             .qkv_bias = {"attention_bias"},
             .out_bias = {"attention_bias"},
             .qk_norm = true,
             .sliding = Sliding::by_switch}),
      usual({.name = "qwen2",
             .architecture = "qwen2",
             .kv_heads = 32,
             .qkv_bias = {.usual = true},
             .sliding = Sliding::by_switch}),
      usual({.name = "llama",
             .architecture = "llama",
             .qkv_bias = {"attention_bias"},
             .out_bias = {"attention_bias"},
             .mlp_bias = {"mlp_bias"},
             .sliding = Sliding::by_window,
             .gguf_interleaves_rope = true}),
  };
  return kFamilies;
}

const Family& find_family(const Settings& settings, std::string_view key, std::string_view Family::*name,
                          std::string_view Family::*other_name) {
  const std::string wanted = settings.text(key);
  std::vector<std::string_view> known;
  for (const Family& family : families()) {
    if (!wanted.empty() && (wanted == family.*name || wanted == family.*other_name)) return family;
    if (std::ranges::count(known, family.*name) == 0) known.push_back(family.*name);
  }
  settings.fail(key, fmt::format("{} is an unknown family; the supported ones are {}", quote(wanted),
                                 fmt::join(known, ", ")));
}

}  // namespace

const Family& hf_family(const Settings& config) {
  const Family& family = find_family(config, "model_type", &Family::name, &Family::text_type);
  if (family.hf_readers.empty()) config.refuse("model_type", "this family is read from GGUF only");
  return family;
}

void require_fixed(const Settings& settings, const Family& family, std::span<const Fixed> all,
                   std::span<const Fixed> own) {
  for (const Fixed& fixed : all) {
    if (std::ranges::count(family.own_keys, fixed.key) == 0) settings.require(fixed);
  }
  for (const Fixed& fixed : own) settings.require(fixed);
}

const Family& gguf_family(const Settings& keys) {
  return find_family(keys, "general.architecture", &Family::architecture, &Family::architecture);
}

}  // namespace firstdiff::loader
