// The recurrent mixers that several families share: the gated delta net, Mamba-2, and the heads of RWKV.
#include <cmath>
#include <numeric>

#include "core/formats/limits.h"
#include "core/model/parts.h"

namespace firstdiff::loader {
namespace {

// Head n is stored where a tiled map has it. The first `before` channels belong to no such head.
Order head_order(const HeadMap& map, int64_t size, int64_t before = 0) {
  if (!map.tiled) return {};
  const int each = map.heads / map.sources;
  Order order(before + map.heads * size);
  std::iota(order.begin(), order.end(), 0);
  for (int n = 0; n < map.heads; ++n) {
    const auto head = order.begin() + before + n * size;
    std::iota(head, head + size, static_cast<int>(before + (n % each * map.sources + n / each) * size));
  }
  return order;
}

// GGUF stores -exp(A_log).
Parameters bind_a_log(const Scope& scope, int heads, const Order& order = {}) {
  const NamedTensor tensor = scope.take({"A_log", "ssm_a"}, {heads});
  Parameters a_log = tensor.view.values();
  if (scope.is_gguf()) {
    for (double& a : a_log) {
      if (!(a < 0)) scope.loader().weights.fail(tensor.name, "must be negative: it stands for -exp(A_log)");
      a = std::log(-a);
    }
  }
  return scope.small({Stage::scan, "a_log", WeightKind::log_rate, order}, tensor.name, std::move(a_log));
}

Parameters bind_dt_bias(const Scope& scope, int heads, const Order& order = {}) {
  return scope.parameters({Stage::scan, "dt_bias", WeightKind::step_bias, order}, {"dt_bias", "ssm_dt.bias"},
                          {heads});
}

// Two maps of one input, which the file holds apart, or as the first rows and the last of one matrix.
struct LinearPair {
  StoredLinear first, second;
  int64_t second_row = 0;
};

LinearPair take_pair(const Scope& scope, const Name& fused, const Name& first, int64_t first_outputs,
                     const Name& second, int64_t second_outputs) {
  if (!scope.has(fused, ".weight")) {
    return {scope.take_linear(first, first_outputs, scope.hidden()),
            scope.take_linear(second, second_outputs, scope.hidden())};
  }
  const StoredLinear both = scope.take_linear(fused, first_outputs + second_outputs, scope.hidden());
  return {both, both, first_outputs};
}

}  // namespace

HeadMap read_head_map(const Settings& config, std::string_view heads, std::string_view groups) {
  const HeadMap map{config.size(heads), config.size(groups)};
  config.require_multiple(heads, map.heads, groups, map.sources);
  return map;
}

ScanSizes read_gguf_scan(const Settings& keys) {
  const HeadMap map = read_head_map(keys, "ssm.time_step_rank", "ssm.group_count");
  const int inner = keys.size("ssm.inner_size");
  keys.require_multiple("ssm.inner_size", inner, "ssm.time_step_rank", map.heads);
  return {map, keys.size("ssm.state_size"), inner / map.heads, keys.taps("ssm.conv_kernel")};
}

int read_gguf_rwkv_head_size(Loader& m) {
  const Settings& keys = m.config;
  const int head_size = keys.size("wkv.head_size");
  keys.require_multiple("embedding_length", m.hidden, "wkv.head_size", head_size);
  const int stated = keys.integer("attention.head_count", 0, limits::kSize, 0);
  if (stated != 0 && stated != m.hidden / head_size)
    keys.refuse("attention.head_count", "RWKV heads that do not add up to embedding_length");
  m.legacy.head_size = head_size;
  return head_size;
}

GatedDeltaNet bind_delta_net(const Scope& layer, const ScanSizes& sizes) {
  using enum WeightKind;
  const Scope scope = layer.in("delta_net", {"linear_attn."});
  const HeadMap& map = sizes.map;
  const int64_t values = sizes.values(), channels = sizes.channels();
  // These are taken first, so that no order is allocated for a width that the file does not have.
  const LinearPair qkv_z = take_pair(scope, {"", "attn_qkv_gate"}, {"in_proj_qkv", "attn_qkv"}, channels,
                                     {"in_proj_z", "attn_gate"}, values);
  const LinearPair b_a = take_pair(scope, {"", "ssm_beta_alpha"}, {"in_proj_b", "ssm_beta"}, map.heads,
                                   {"in_proj_a", "ssm_alpha"}, map.heads);
  const Order by_head = head_order(map, 1), by_value = head_order(map, sizes.value_size),
              by_channel = head_order(map, sizes.value_size, channels - values);

  GatedDeltaNet mixer{.map = map, .key_size = sizes.key_size, .value_size = sizes.value_size};
  scope.heads(map);
  mixer.qkv = scope.rows({Stage::qkv_proj, "qkv", projection, by_channel}, qkv_z.first, 0, channels);
  mixer.z = scope.rows({Stage::z_proj, "z", projection, by_value}, qkv_z.second, qkv_z.second_row, values);
  mixer.b = scope.rows({Stage::b_proj, "b", projection, by_head}, b_a.first, 0, map.heads);
  mixer.a = scope.rows({Stage::a_proj, "a", projection, by_head}, b_a.second, b_a.second_row, map.heads);
  mixer.conv =
      scope.convolution({"conv1d", "ssm_conv1d"}, channels, sizes.conv_taps, Presence::absent, by_channel);
  mixer.a_log = bind_a_log(scope, map.heads, by_head);
  mixer.dt_bias = bind_dt_bias(scope, map.heads, by_head);
  // Unlike Qwen3.5's other norms, this one is never stored with an offset.
  mixer.norm = scope.norm({Stage::scan_gated, "norm"}, {"norm", "ssm_norm"}, {sizes.value_size},
                          {scope.loader().norm_style().eps});
  mixer.out = scope.linear({Stage::mixer_out, "out", output, {}, by_value}, {"out_proj", "ssm_out"},
                           scope.hidden(), values);
  return mixer;
}

Mamba2 bind_mamba2(const Scope& layer, const Mamba2Settings& settings) {
  const Scope scope = layer.in("mamba2", {settings.module});
  const ScanSizes& sizes = settings.sizes;
  const HeadMap& map = sizes.map;
  const int64_t inner = sizes.values(), channels = sizes.channels();
  Mamba2 mixer{.map = map,
               .head_size = sizes.value_size,
               .state_size = sizes.key_size,
               .least_step = settings.least_step};
  scope.heads(map);
  scope.optional_setting("least_step", mixer.least_step, 0);

  const StoredLinear in =
      scope.take_linear({"in_proj", "ssm_in"}, inner + channels + map.heads, scope.hidden(), settings.bias);
  mixer.z = scope.rows({Stage::z_proj, "z"}, in, 0, inner);
  mixer.conv_in = scope.rows({Stage::conv_in, "conv_in"}, in, inner, channels);
  mixer.dt = scope.rows({Stage::dt_proj, "dt"}, in, inner + channels, map.heads);
  mixer.conv = scope.convolution({"conv1d", "ssm_conv1d"}, channels, sizes.conv_taps, settings.conv_bias);
  mixer.a_log = bind_a_log(scope, map.heads);
  mixer.dt_bias = bind_dt_bias(scope, map.heads);
  mixer.skip = scope.parameters({Stage::scan, "skip", WeightKind::factor}, {"D", "ssm_d"}, {map.heads});
  const Shape groups = scope.is_gguf() ? Shape{map.sources, inner / map.sources} : Shape{inner};
  mixer.norm = scope.norm({Stage::scan_gated, "norm"}, {"norm", "ssm_norm"}, groups,
                          {scope.loader().norm_style().eps});
  mixer.norm.group = static_cast<int>(inner / map.sources);
  mixer.out = scope.linear({Stage::mixer_out, "out", WeightKind::output}, {"out_proj", "ssm_out"},
                           scope.hidden(), inner, settings.bias);
  return mixer;
}

}  // namespace firstdiff::loader
