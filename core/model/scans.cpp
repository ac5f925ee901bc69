// The recurrent mixers that several families share: the gated delta net, Mamba-2, and the heads of RWKV.
#include <cmath>
#include <numeric>

#include "core/formats/limits.h"
#include "core/model/parts.h"
#include "core/model/rearranged.h"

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

constexpr Name kALog{"A_log", "ssm_a"}, kDtBias{"dt_bias", "ssm_dt.bias"};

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

// Qwen3-Next holds several maps in one matrix, with each key head's rows of all of them side by side. This is
// the maps from `first` up to `end`, one after the other. `sizes` has each map's rows for one key head.
Linear ungrouped(const NamedTensor& all, int groups, const std::vector<int64_t>& sizes, size_t first,
                 size_t end) {
  std::vector<TensorView> pieces;
  for (size_t i = first; i < end; ++i) {
    const int64_t start = std::accumulate(sizes.begin(), sizes.begin() + static_cast<int>(i), int64_t{0});
    for (TensorView& piece : rows_of_each_run(all.view, groups, start, sizes[i]))
      pieces.push_back(std::move(piece));
  }
  return joined_rows(std::move(pieces));
}

void bind_qkv_and_z(const Scope& scope, const ScanSizes& sizes, bool grouped, GatedDeltaNet& mixer) {
  const int64_t values = sizes.values(), channels = sizes.channels(), each = values / sizes.map.sources;
  if (constexpr Name kAll{"in_proj_qkvz", "ssm_in"};
      grouped && (!scope.is_gguf() || scope.has(kAll, ".weight"))) {
    const NamedTensor all = scope.take_linear(kAll, channels + values, scope.hidden()).weight;
    const std::vector<int64_t> parts{sizes.key_size, sizes.key_size, each, each};
    mixer.qkv =
        scope.matrix({Stage::qkv_proj, "qkv"}, all.name, ungrouped(all, sizes.map.sources, parts, 0, 3));
    mixer.z = scope.matrix({Stage::z_proj, "z"}, all.name, ungrouped(all, sizes.map.sources, parts, 3, 4));
    return;
  }
  // These are taken first, so that no order is allocated for a width that the file does not have.
  const LinearPair pair = take_pair(scope, {"", "attn_qkv_gate"}, {"in_proj_qkv", "attn_qkv"}, channels,
                                    {"in_proj_z", "attn_gate"}, values);
  const Order by_value = head_order(sizes.map, sizes.value_size),
              by_channel = head_order(sizes.map, sizes.value_size, channels - values);
  mixer.qkv =
      scope.rows({Stage::qkv_proj, "qkv", WeightKind::projection, by_channel}, pair.first, 0, channels);
  mixer.z = scope.rows({Stage::z_proj, "z", WeightKind::projection, by_value}, pair.second, pair.second_row,
                       values);
}

void bind_b_and_a(const Scope& scope, const HeadMap& map, bool grouped, GatedDeltaNet& mixer) {
  const Use b{Stage::b_proj, "b", WeightKind::projection, head_order(map, 1)},
      a{Stage::a_proj, "a", b.kind, b.rows};
  if (grouped) {
    const NamedTensor all =
        scope.take_linear({"in_proj_ba", "ssm_ba"}, 2 * int64_t{map.heads}, scope.hidden()).weight;
    const std::vector<int64_t> parts(2, map.heads / map.sources);
    mixer.b = scope.matrix(b, all.name, ungrouped(all, map.sources, parts, 0, 1));
    mixer.a = scope.matrix(a, all.name, ungrouped(all, map.sources, parts, 1, 2));
    return;
  }
  const LinearPair pair = take_pair(scope, {"", "ssm_beta_alpha"}, {"in_proj_b", "ssm_beta"}, map.heads,
                                    {"in_proj_a", "ssm_alpha"}, map.heads);
  mixer.b = scope.rows(b, pair.first, 0, map.heads);
  mixer.a = scope.rows(a, pair.second, pair.second_row, map.heads);
}

}  // namespace

Parameters bind_a_log(const Scope& scope, const Name& name, const Shape& shape, const Order& order) {
  const NamedTensor tensor = scope.take(name, shape);
  Parameters a_log = tensor.view.values();
  if (scope.is_gguf()) {
    for (double& a : a_log) {
      if (!(a < 0)) scope.loader().weights.fail(tensor.name, "must be negative: it stands for -exp(A_log)");
      a = std::log(-a);
    }
  }
  return scope.small({Stage::scan, "a_log", WeightKind::log_rate, order}, tensor.name, std::move(a_log));
}

Parameters bind_dt_bias(const Scope& scope, const Name& name, int64_t size, const Order& order) {
  return scope.parameters({Stage::scan, "dt_bias", WeightKind::step_bias, order}, name, {size});
}

void read_step_limits(const Settings& config, std::string_view key, Mamba2Settings& mamba) {
  if (!config.has(key)) return;
  const std::vector<double> limits = config.numbers(key);
  if (limits.size() != 2 || limits[0] < 0 || limits[0] >= limits[1])
    config.fail(key, "must be the least time step and the greatest");
  mamba.least_step = limits[0];
  mamba.greatest_step = limits[1];
}

Mamba2Settings read_mamba2(const Loader& m, std::optional<int> inner) {
  const Settings& config = m.config;
  if (m.is_gguf()) return {.sizes = read_gguf_scan(config), .conv_bias = Presence::as_stored};
  const HeadMap map = read_head_map(config, "mamba_n_heads", "mamba_n_groups");
  const int width =
      inner ? *inner : config.integer("mamba_expand", 1, limits::kSize / m.hidden, 2) * m.hidden;
  config.require_multiple(inner ? "mamba_d_ssm" : "mamba_expand * hidden_size", width, "mamba_n_heads",
                          map.heads);
  Mamba2Settings mamba{
      .sizes = {map, config.size("mamba_d_state", 256), width / map.heads, config.taps("mamba_d_conv", 4)},
      .conv_bias = m.bias("mamba_conv_bias"),
      .bias = m.bias("mamba_proj_bias"),
      .out_bias = m.bias("mamba_proj_bias")};
  read_step_limits(config, "time_step_limit", mamba);
  return mamba;
}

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

GatedDeltaNet bind_delta_net(const Scope& layer, const ScanSizes& sizes, bool grouped) {
  using enum WeightKind;
  const Scope scope = layer.in("delta_net", {"linear_attn."});
  const HeadMap& map = sizes.map;
  const int64_t values = sizes.values(), channels = sizes.channels();
  GatedDeltaNet mixer{.map = map, .key_size = sizes.key_size, .value_size = sizes.value_size};
  scope.heads(map);
  bind_qkv_and_z(scope, sizes, grouped, mixer);
  bind_b_and_a(scope, map, grouped, mixer);
  const Order by_head = head_order(map, 1), by_value = head_order(map, sizes.value_size),
              by_channel = head_order(map, sizes.value_size, channels - values);
  mixer.conv =
      scope.convolution({"conv1d", "ssm_conv1d"}, channels, sizes.conv_taps, Presence::absent, by_channel);
  mixer.a_log = bind_a_log(scope, kALog, {map.heads}, by_head);
  mixer.dt_bias = bind_dt_bias(scope, kDtBias, map.heads, by_head);
  // Unlike Qwen3.5's other norms, this one is never stored with an offset.
  mixer.norm = scope.norm({Stage::scan_gated, "norm"}, {"norm", "ssm_norm"}, {sizes.value_size},
                          {scope.loader().norm_style().eps});
  mixer.out = scope.linear({Stage::mixer_out, "out", output, {}, by_value}, {"out_proj", "ssm_out"},
                           scope.hidden(), values);
  return mixer;
}

void bind_separate_qkv(const Scope& scope, const ScanSizes& sizes, GatedDeltaNet& mixer) {
  struct Part {
    std::string name;
    Name projection, conv;
    int64_t width;
  };
  const Part parts[] = {{"q",
                         {"q_proj", "attn_q"},
                         {"q_conv1d.weight|q_conv.conv.weight", "ssm_conv1d_q.weight"},
                         sizes.keys()},
                        {"k",
                         {"k_proj", "attn_k"},
                         {"k_conv1d.weight|k_conv.conv.weight", "ssm_conv1d_k.weight"},
                         sizes.keys()},
                        {"v",
                         {"v_proj", "attn_v"},
                         {"v_conv1d.weight|v_conv.conv.weight", "ssm_conv1d_v.weight"},
                         sizes.values()}};
  constexpr Name kOneMatrix{"", "attn_qkv"}, kOneConv{"conv1d.weight"};
  std::optional<StoredLinear> matrix;
  std::optional<NamedTensor> conv;
  if (scope.has(kOneMatrix, ".weight"))
    matrix = scope.take_linear(kOneMatrix, sizes.channels(), scope.hidden());
  if (scope.has(kOneConv)) conv = scope.take(kOneConv, {sizes.channels(), 1, sizes.conv_taps});

  std::vector<TensorView> pieces;
  mixer.conv.taps = sizes.conv_taps;
  int64_t first = 0;
  for (const Part& part : parts) {
    const Use use{Stage::qkv_proj, part.name};
    pieces.push_back((matrix ? scope.rows(use, *matrix, first, part.width)
                             : scope.linear(use, part.projection, part.width, scope.hidden()))
                         .weight);
    // transformers may have saved the convolution in thirds, whatever the parts' widths.
    const int64_t third = (sizes.channels() + 2) / 3;
    const bool in_thirds =
        scope.has(parts[0].conv) && scope.loader().weights.stored(scope.full(parts[0].conv)).rows() == third;
    const int64_t rows = !in_thirds ? part.width : part.name == "v" ? sizes.channels() - 2 * third : third;
    const NamedTensor taps = conv ? NamedTensor{conv->name, conv->view.slice_rows(first, part.width)}
                                  : scope.take(part.conv, {rows, 1, sizes.conv_taps});
    const Parameters kernel =
        scope.small({Stage::conv, part.name + "_conv", WeightKind::taps}, taps.name, taps.view.values());
    mixer.conv.kernel.insert(mixer.conv.kernel.end(), kernel.begin(), kernel.end());
    first += part.width;
  }
  mixer.qkv = joined_rows(std::move(pieces));
}

Mamba2 bind_mamba2(const Scope& layer, const Mamba2Settings& settings) {
  const Scope scope = layer.in("mamba2", {settings.module});
  const ScanSizes& sizes = settings.sizes;
  const HeadMap& map = sizes.map;
  const int64_t inner = sizes.values(), channels = sizes.channels();
  Mamba2 mixer{.map = map,
               .head_size = sizes.value_size,
               .state_size = sizes.key_size,
               .least_step = settings.least_step,
               .greatest_step = settings.greatest_step,
               .gating = settings.gating};
  scope.heads(map);
  scope.optional_setting("least_step", mixer.least_step, 0);
  scope.optional_setting("greatest_step", mixer.greatest_step, HUGE_VAL);
  scope.optional_setting("gating", mixer.gating, Mamba2::gate_then_norm);

  const StoredLinear in =
      scope.take_linear({"in_proj", "ssm_in"}, inner + channels + map.heads, scope.hidden(), settings.bias);
  const auto scaled = [&](Stage stage, const char* name, Parameters scale) {
    return Use{.stage = stage, .name = name, .scale = std::move(scale), .input_scale = settings.input_scale};
  };
  const auto [of_z, of_u, of_b, of_c, of_dt] = settings.part_scales;
  Parameters of_conv(inner, of_u);
  of_conv.resize(inner + sizes.keys(), of_b);
  of_conv.resize(channels, of_c);
  mixer.z = scope.rows(scaled(Stage::z_proj, "z", {of_z}), in, 0, inner);
  mixer.conv_in = scope.rows(scaled(Stage::conv_in, "conv_in", of_conv), in, inner, channels);
  mixer.dt = scope.rows(scaled(Stage::dt_proj, "dt", {of_dt}), in, inner + channels, map.heads);
  mixer.conv = scope.convolution({"conv1d", "ssm_conv1d"}, channels, sizes.conv_taps, settings.conv_bias);
  mixer.a_log = bind_a_log(scope, kALog, {map.heads});
  mixer.dt_bias = bind_dt_bias(scope, kDtBias, map.heads);
  mixer.skip = scope.parameters({Stage::scan, "skip", WeightKind::factor}, {"D", "ssm_d"}, {map.heads});
  const Shape groups = scope.is_gguf() ? Shape{map.sources, inner / map.sources} : Shape{inner};
  if (mixer.gating != Mamba2::gate_alone) {
    mixer.norm = scope.norm({Stage::scan_gated, "norm"}, {"norm", "ssm_norm"}, groups,
                            {scope.loader().norm_style().eps});
  }
  mixer.norm.group = static_cast<int>(inner / map.sources);
  mixer.out = scope.linear({Stage::mixer_out, "out", WeightKind::output, {}, {}, {settings.output_scale}},
                           {"out_proj", "ssm_out"}, scope.hidden(), inner, settings.out_bias);
  return mixer;
}

}  // namespace firstdiff::loader
