// Kimi Linear: a delta net that decays by channel in most layers, latent attention without RoPE in the rest,
// and DeepSeek's experts.
#include "core/model/parts.h"

namespace firstdiff::loader {
namespace {

// The release keeps the delta net's settings in an object of their own, and numbers its layers from 1.
constexpr std::string_view kLinearConfig = "linear_attn_config";

ScanSizes read_kimi_scan(const Loader& m) {
  const Settings& config = m.config;
  const Settings own = config.object(kLinearConfig);
  const int heads = m.is_gguf() ? config.uniform_size("attention.head_count")
                                : own.size("num_heads", config.size("linear_num_heads", 32));
  const int size =
      m.is_gguf() ? config.size("kda.head_dim") : own.size("head_dim", config.size("linear_head_dim", 128));
  return {{heads, heads},
          size,
          size,
          m.is_gguf() ? config.taps("ssm.conv_kernel")
                      : own.taps("short_conv_kernel_size", config.taps("linear_conv_kernel_dim", 4))};
}

std::vector<bool> read_kimi_attention_layers(Loader& m) {
  if (m.is_gguf()) return read_gguf_attention_layers(m);
  const std::vector<std::string> types = m.layer_types({"linear_attention"});
  const Settings own = m.config.object(kLinearConfig);
  const bool listed = types.empty() && own.has("full_attn_layers");
  std::vector<bool> attends(m.layer_count());
  for (size_t i = 0; i < attends.size() && !listed; ++i)
    attends[i] = types.empty() ? i > 0 && i % 4 == 0 : types[i] == "full_attention";
  if (listed) {
    for (const int number : own.integers("full_attn_layers", 1, m.layer_count())) attends[number - 1] = true;
  }
  return attends;
}

GatedDeltaNet bind_kimi_delta_net(const Scope& layer, const ScanSizes& sizes) {
  const Scope scope = layer.in("delta_net", {"self_attn."});
  const int64_t heads = sizes.map.heads, size = sizes.key_size, width = sizes.values(),
                hidden = scope.hidden();
  GatedDeltaNet mixer{.map = sizes.map,
                      .key_size = sizes.key_size,
                      .value_size = sizes.value_size,
                      .gate = Activation::sigmoid};
  scope.heads(sizes.map);
  bind_separate_qkv(scope, sizes, mixer);
  mixer.z_down = scope.linear({Stage::z_down, "z_down"}, {"g_a_proj", "ssm_g_a"}, size, hidden);
  mixer.z = scope.linear({Stage::z_proj, "z"}, {"g_b_proj", "ssm_g_b"}, width, size);
  mixer.a_down =
      scope.linear({Stage::a_down, "a_down"}, {"f_a_proj|forget_gate.f_a_proj", "ssm_f_a"}, size, hidden);
  mixer.a = scope.linear({Stage::a_proj, "a"}, {"f_b_proj|forget_gate.f_b_proj", "ssm_f_b"}, width, size);
  mixer.b = scope.linear({Stage::b_proj, "b"}, {"b_proj", "ssm_beta"}, heads, hidden);
  mixer.a_log = bind_a_log(scope, {"A_log|forget_gate.A_log", "ssm_a"}, {1, 1, heads, 1});
  mixer.dt_bias = bind_dt_bias(scope, {"dt_bias|forget_gate.dt_bias", "ssm_dt.bias"}, width);
  mixer.norm =
      scope.norm({Stage::scan_gated, "norm"}, {"o_norm", "ssm_norm"}, {size}, scope.loader().norm_style());
  mixer.out =
      scope.linear({Stage::mixer_out, "out", WeightKind::output}, {"o_proj", "attn_output"}, hidden, width);
  return mixer;
}

void load_kimi_linear(Loader& m) {
  m.require({{"mla_use_nope", "true", "latent attention with RoPE in this family"},
             {"moe_layer_freq", "1", "dense layers among those with experts"}});
  m.config.ignore({"rope.freq_base"});
  const std::vector<bool> attends = read_kimi_attention_layers(m);
  const LatentSettings attention = read_latent_sizes(m);
  const ScanSizes sizes = read_kimi_scan(m);
  const MlpSettings mlp{.width = read_mlp_width(m), .module = "mlp.|block_sparse_moe."};
  FeedForward f{mlp, read_deepseek_experts(m, mlp), read_sparse_layers(m)};
  f.experts->module = "block_sparse_moe.|mlp.";
  f.experts->selection_bias.hf = "gate.e_score_correction_bias|e_score_correction_bias";
  name_by_numbers(f.experts->routed);

  m.bind({}, [&](LayerBuilder& layer) {
    const auto bind_mixer = [&]() -> Operation {
      if (attends[layer.index()]) return bind_latent_attention(layer, attention);
      return bind_kimi_delta_net(layer, sizes);
    };
    bind_layer(layer, bind_mixer, f);
  });
}

}  // namespace

Family kimi_linear() {
  return {.name = "kimi_linear",
          .architectures = {"kimi-linear"},
          .defaults = R"({"rms_norm_eps": 1e-5, "kv_lora_rank": 512, "qk_nope_head_dim": 128,
                          "qk_rope_head_dim": 64, "v_head_dim": 128, "moe_intermediate_size": 1024,
                          "n_routed_experts": 256, "num_experts_per_tok": 8, "n_shared_experts": 1,
                          "norm_topk_prob": true, "routed_scaling_factor": 2.446,
                          "kimi-linear.expert_weights_norm": true})",
          .load = load_kimi_linear};
}

}  // namespace firstdiff::loader
