// Jamba: the first Mamba, with norms on Δ, B and C, in most layers, and attention without RoPE in the rest.
// Some layers have experts, whose weights are not normalised.
#include <fmt/format.h>

#include "core/formats/limits.h"
#include "core/model/parts.h"

namespace firstdiff::loader {
namespace {

struct Mamba1Settings {
  int64_t channels = 0;
  int state_size = 0, conv_taps = 0, rank = 0;
  Presence conv_bias = Presence::as_stored, bias = Presence::absent;
};

Mamba1Settings read_mamba1(const Loader& m) {
  const Settings& config = m.config;
  if (m.is_gguf()) {
    return {config.size("ssm.inner_size"), config.size("ssm.state_size"), config.taps("ssm.conv_kernel"),
            config.size("ssm.time_step_rank")};
  }
  const int usual_rank = (m.hidden + 15) / 16;
  return {int64_t{config.size("mamba_expand", 2)} * m.hidden,
          config.size("mamba_d_state", 16),
          config.taps("mamba_d_conv", 4),
          config.holds("mamba_dt_rank", R"("auto")") ? usual_rank : config.size("mamba_dt_rank", usual_rank),
          m.bias("mamba_conv_bias"),
          m.bias("mamba_proj_bias")};
}

Mamba1 bind_mamba1(const Scope& layer, const Mamba1Settings& s) {
  const Scope scope = layer.in("mamba", {"mamba."});
  const StoredLinear in = scope.take_linear({"in_proj", "ssm_in"}, 2 * s.channels, scope.hidden(), s.bias);
  const auto norm = [&](const char* name, const Name& stored, int size) {
    return scope.norm({Stage::x_norm, name}, stored, {size}, scope.loader().norm_style());
  };
  return {.state_size = s.state_size,
          .conv_in = scope.rows({Stage::conv_in, "conv_in"}, in, 0, s.channels),
          .z = scope.rows({Stage::z_proj, "z"}, in, s.channels, s.channels),
          .conv = scope.convolution({"conv1d", "ssm_conv1d"}, s.channels, s.conv_taps, s.conv_bias),
          .select = scope.linear({Stage::x_proj, "select"}, {"x_proj", "ssm_x"}, s.rank + 2 * s.state_size,
                                 s.channels),
          .norms = {norm("dt_norm", {"dt_layernorm", "ssm_dt_norm"}, s.rank),
                    norm("b_norm", {"b_layernorm", "ssm_b_norm"}, s.state_size),
                    norm("c_norm", {"c_layernorm", "ssm_c_norm"}, s.state_size)},
          .dt = scope.linear({Stage::dt_proj, "dt"}, {"dt_proj", "ssm_dt"}, s.channels, s.rank),
          .dt_bias = bind_dt_bias(scope, {"dt_proj.bias", "ssm_dt.bias"}, s.channels),
          .a_log = bind_a_log(scope, {"A_log", "ssm_a"}, {s.channels, s.state_size}),
          .skip = scope.parameters({Stage::scan, "skip", WeightKind::factor}, {"D", "ssm_d"}, {s.channels}),
          .out = scope.linear({Stage::mixer_out, "out", WeightKind::output}, {"out_proj", "ssm_out"},
                              scope.hidden(), s.channels, s.bias)};
}

// `kind` is attn or expert.
LayerTest read_periodic(const Settings& config, std::string_view kind) {
  const int period = config.size(fmt::format("{}_layer_period", kind));
  return [period, offset = config.integer(fmt::format("{}_layer_offset", kind), 0, period - 1)](int layer) {
    return layer % period == offset;
  };
}

void load_jamba(Loader& m) {
  const Settings& config = m.config;
  m.require({{"sliding_window", "null", "sliding-window attention"}});
  const AttentionSettings attention = read_heads(m, true);
  const Mamba1Settings mamba = read_mamba1(m);
  const LayerTest attends =
      m.is_gguf() ? [flags = read_gguf_attention_layers(m)](int i) -> bool { return flags[i]; }
                  : read_periodic(config, "attn");
  FeedForward f{{.width = read_mlp_width(m), .module = "feed_forward."}};
  config.ignore({"num_experts_per_tok", "expert_used_count"});
  if (config.integer(m.is_gguf() ? "expert_count" : config.stated_of({"num_local_experts", "num_experts"}), 0,
                     limits::kSize, 0) > 1) {
    f.experts = read_experts(m, f.mlp, "num_experts", {.normalise = false});
    f.experts->module = f.mlp.module;
    f.experts->router.hf = "router";
    if (!m.is_gguf()) f.is_sparse = read_periodic(config, "expert");
  }

  m.bind({.layers = m.layer_count(), .final_norm = {"final_layernorm", "output_norm"}},
         [&](LayerBuilder& layer) {
           const auto bind_mixer = [&]() -> Operation {
             if (attends(layer.index())) return bind_attention(layer, attention);
             return bind_mamba1(layer, mamba);
           };
           bind_layer(layer, bind_mixer, f, {.before_mlp = {"pre_ff_layernorm", "ffn_norm"}});
         });
}

}  // namespace

Family jamba() {
  return {.name = "jamba",
          .architectures = {"jamba"},
          .defaults = R"({"num_key_value_heads": 8, "mamba_conv_bias": true, "num_experts": 16,
                          "num_experts_per_tok": 2, "expert_layer_period": 2, "expert_layer_offset": 1,
                          "attn_layer_period": 8, "attn_layer_offset": 4})",
          .load = load_jamba};
}

}  // namespace firstdiff::loader
