#include <cmath>
#include <tuple>

#include "core/formats/limits.h"
#include "core/model/parts.h"

namespace firstdiff::loader {

void read_hf_delta_net(const Settings& config, Spec& spec) {
  const HeadMap map{config.size("linear_num_value_heads", 32), config.size("linear_num_key_heads", 16)};
  config.require_multiple("linear_num_value_heads", map.heads, "linear_num_key_heads", map.sources);
  spec.delta_net = {map, config.size("linear_key_head_dim", 128), config.size("linear_value_head_dim", 128),
                    config.integer("linear_conv_kernel_dim", 2, limits::kSize, 4)};
}

ScanSpec read_gguf_scan(const Settings& keys) {
  const HeadMap map{keys.size("ssm.time_step_rank"), keys.size("ssm.group_count")};
  keys.require_multiple("ssm.time_step_rank", map.heads, "ssm.group_count", map.sources);
  const int inner = keys.size("ssm.inner_size");
  keys.require_multiple("ssm.inner_size", inner, "ssm.time_step_rank", map.heads);
  return {map, keys.size("ssm.state_size"), inner / map.heads,
          keys.integer("ssm.conv_kernel", 2, limits::kSize)};
}

void read_gguf_delta_net(const Settings& keys, Spec& spec) {
  spec.delta_net = read_gguf_scan(keys);
  spec.delta_net.map.tiled =
      true;  // the converter reorders the value heads, so that j reads key head j mod Hk
}

Parameters bind_a_log(const Scope& layer, const Name& name, int heads) {
  Parameters a_log = layer.parameters(name, {heads});
  if (!layer.is_gguf()) return a_log;
  for (double& a : a_log) {
    if (!(a < 0)) layer.weights.fail(layer.full(name), "must be negative: it stands for -exp(A_log)");
    a = std::log(-a);
  }
  return a_log;
}

Operation bind_delta_net(const Spec& spec, const Scope& layer) {
  const Names::DeltaNet& names = spec.family->names.delta_net;
  const auto& [map, key_size, value_size, taps] = spec.delta_net;
  const int64_t values = spec.delta_net.values(), channels = spec.delta_net.channels();
  GatedDeltaNet mixer{.map = map, .key_size = key_size, .value_size = value_size};
  std::tie(mixer.qkv, mixer.z) =
      layer.linears(names.qkv_z, names.qkv, channels, names.z, values, spec.hidden);
  std::tie(mixer.b, mixer.a) = layer.linears(names.b_a, names.b, map.heads, names.a, map.heads, spec.hidden);
  mixer.conv = layer.convolution(names.conv, channels, taps);
  mixer.a_log = bind_a_log(layer, names.a_log, map.heads);
  mixer.dt_bias = layer.parameters(names.dt_bias, {map.heads});
  mixer.norm = layer.norm(names.norm, value_size, 0, spec.eps);  // never stored as an offset
  mixer.out = layer.linear(names.out, spec.hidden, values);
  return mixer;
}

}  // namespace firstdiff::loader
