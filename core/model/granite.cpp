// Granite 4 hybrid: Mamba-2, attention that need not rotate, and four multipliers.
#include "core/formats/limits.h"
#include "core/model/parts.h"

namespace firstdiff::loader {

void read_hf_granite(const Settings& config, Spec& spec) {
  if (!config.has("num_local_experts"))
    config.fail("num_local_experts", "must be 0: its default asks for experts");
  const std::string positions = config.text("position_embedding_type", "nope");
  if (positions == "rope") {
    read_hf_rope(config, spec);
  } else if (positions != "nope") {
    config.refuse("position_embedding_type", "positions other than rope or nope");
  }
  spec.feed_forward = config.size("shared_intermediate_size", 1024);
  // transformers hands a null on to PyTorch, which then scales by 1/√d.
  spec.first_half.attention_scale = config.positive("attention_multiplier", 1);
  if (!config.is_null("attention_multiplier")) spec.attention_scale = spec.first_half.attention_scale;
  spec.scales = {config.positive("embedding_multiplier", 1), config.positive("residual_multiplier", 1),
                 1 / config.positive("logits_scaling", 1)};

  const HeadMap map{config.size("mamba_n_heads", 128), config.size("mamba_n_groups", 1)};
  config.require_multiple("mamba_n_heads", map.heads, "mamba_n_groups", map.sources);
  const int inner = config.integer("mamba_expand", 1, limits::kSize / spec.hidden, 2) * spec.hidden;
  config.require_multiple("mamba_expand * hidden_size", inner, "mamba_n_heads", map.heads);
  spec.mamba2 = {map, config.size("mamba_d_state", 256), inner / map.heads,
                 config.integer("mamba_d_conv", 2, limits::kSize, 4)};
  spec.conv_bias = read_bias(config, {"mamba_conv_bias", true});
  spec.mixer_bias = read_bias(config, {"mamba_proj_bias"});
}

void read_gguf_granite(const Settings& keys, Spec& spec) {
  if (!keys.flag("rope.scaling.finetuned", true)) spec.rope.width = 0;  // llama.cpp's switch for rotation
  // To llama.cpp, a multiplier of 0 is one that is not set.
  const auto is_set = [&](std::string_view key) { return keys.has(key) && !keys.holds(key, "0"); };
  const auto multiplier = [&](std::string_view key) { return is_set(key) ? keys.positive(key) : 1; };
  if (is_set("attention.scale")) spec.attention_scale = keys.positive("attention.scale");
  spec.scales = {multiplier("embedding_scale"), multiplier("residual_scale"), 1 / multiplier("logit_scale")};
  if (spec.family->mixer == MixerKind::mamba2) {
    spec.mamba2 = read_gguf_scan(keys);
    spec.conv_bias = Presence::as_stored;
  } else {  // the converter writes the sizes of Mamba-2 even if no layer has it
    for (const char* key :
         {"ssm.conv_kernel", "ssm.state_size", "ssm.group_count", "ssm.inner_size", "ssm.time_step_rank"})
      keys.has(key);
  }
}

Operation bind_mamba2(const Spec& spec, const Scope& layer) {
  const Names::Mamba2& names = spec.family->names.mamba2;
  const auto& [map, state_size, head_size, taps] = spec.mamba2;
  const int64_t inner = spec.mamba2.values(), channels = spec.mamba2.channels();
  const Linear in = layer.linear(names.in, inner + channels + map.heads, spec.hidden, spec.mixer_bias);
  Mamba2 mixer{map,
               head_size,
               state_size,
               rows_of(in, 0, inner),
               rows_of(in, inner, channels),
               rows_of(in, inner + channels, map.heads)};
  mixer.conv = layer.convolution(names.conv, channels, taps, spec.conv_bias);
  mixer.a_log = bind_a_log(layer, names.a_log, map.heads);
  mixer.dt_bias = layer.parameters(names.dt_bias, {map.heads});
  mixer.skip = layer.parameters(names.skip, {map.heads});
  const Shape groups = layer.is_gguf() ? Shape{map.sources, inner / map.sources} : Shape{inner};
  mixer.norm = {.weight = layer.parameters(names.norm, groups),
                .eps = spec.eps,
                .group = static_cast<int>(inner / map.sources)};
  mixer.out = layer.linear(names.out, spec.hidden, inner, spec.mixer_bias);
  return mixer;
}

}  // namespace firstdiff::loader
