#include "core/loader/family.h"

#include <fmt/format.h>

#include "core/text.h"

namespace firstdiff::loader {
namespace {

const std::vector<Family>& families() {
  static const std::vector<Family> kFamilies{
      {.name = "qwen3_5",
       .text_type = "qwen3_5_text",
       .architecture = "qwen35",
       .mixer = MixerKind::delta_net,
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
       .hf_skipped = {"model.visual.", "visual.", "mtp."}},
      {.name = "rwkv6qwen2",
       .architecture = "rwkv6qwen2",
       .mixer = MixerKind::rwkv6,
       .kv_heads = 32,
       .qkv_bias = {"attention_bias", true},
       .out_bias = {"attention_output_bias"},
       .hf_fixed = {{"use_rope", "false", "RWKV with rotation"},
                    {"use_tokenshift", "true", "RWKV without its token shift"},
                    {"balance_state", "true", "keys that are not scaled by 1 - w"},
                    {"groupnorm_att", "false", "RWKV with a group norm"},
                    {"gate_rank_type", "1", "another form of gate"}}},
      {.name = "qwen3",
       .architecture = "qwen3",
       .head_size = 128,
       .kv_heads = 32,
       .qkv_bias = {"attention_bias"},
       .out_bias = {"attention_bias"},
       .qk_norm = true},
      {.name = "qwen2", .architecture = "qwen2", .kv_heads = 32, .qkv_bias = {.usual = true}},
      {.name = "llama",
       .architecture = "llama",
       .qkv_bias = {"attention_bias"},
       .out_bias = {"attention_bias"},
       .mlp_bias = {"mlp_bias"},
       .gguf_interleaves_rope = true},
  };
  return kFamilies;
}

const Family& find_family(const Settings& settings, std::string_view key, std::string_view Family::*name,
                          std::string_view Family::*other_name) {
  const std::string wanted = settings.text(key);
  std::vector<std::string_view> known;
  for (const Family& family : families()) {
    if (!wanted.empty() && (wanted == family.*name || wanted == family.*other_name)) return family;
    known.push_back(family.*name);
  }
  settings.fail(key, fmt::format("{} is an unknown family; the supported ones are {}", quote(wanted),
                                 fmt::join(known, ", ")));
}

}  // namespace

const Family& hf_family(const Settings& config) {
  return find_family(config, "model_type", &Family::name, &Family::text_type);
}

const Family& gguf_family(const Settings& keys) {
  return find_family(keys, "general.architecture", &Family::architecture, &Family::architecture);
}

}  // namespace firstdiff::loader
