#include "core/model/inventory.h"

#include <algorithm>
#include <numeric>

namespace firstdiff {
namespace {

using Order = std::vector<int>;

// Head n is stored where a tiled map has it. The first `before` channels belong to no such head.
Order head_order(const HeadMap& map, int size, int before = 0) {
  if (!map.tiled) return {};
  const int each = map.heads / map.sources;
  Order order(before + map.heads * size);
  std::iota(order.begin(), order.end(), 0);
  for (int n = 0; n < map.heads; ++n)
    std::iota(&order[before + n * size], &order[before + n * size] + size,
              before + (n % each * map.sources + n / each) * size);
  return order;
}

// Channels m and m + d/2 of a head are stored as 2m and 2m + 1.
Order pair_order(const Attention& m, int channels) {
  if (!m.rope.interleaved) return {};
  const int d = m.head_size;
  Order order(channels);
  for (int c = 0; c < channels; ++c) order[c] = c / d * d + c % (d / 2) * 2 + c % d / (d / 2);
  return order;
}

struct Lister {
  using enum Stage;

  Inventory& all;
  int layer;
  std::string prefix;

  Lister in(const std::string& part) const { return {all, layer, prefix + part + "."}; }

  void setting(const std::string& name, double value) const {
    all.settings.push_back({layer, prefix + name, value});
  }
  void small(Stage stage, const std::string& name, Parameters values, Order order = {},
             int columns = 0) const {
    if (values.empty()) return;
    const Shape shape =
        columns > 0 ? Shape{std::ssize(values) / columns, columns} : Shape{std::ssize(values)};
    all.weights.push_back(
        {layer, stage, prefix + name, shape, {}, nullptr, std::move(values), std::move(order)});
  }
  void matrix(Stage stage, const std::string& name, const TensorView& view, Order rows = {},
              Order columns = {}) const {
    all.weights.push_back({layer,
                           stage,
                           prefix + name,
                           view.shape,
                           view.dtype,
                           &view,
                           {},
                           std::move(rows),
                           std::move(columns)});
  }
  void linear(Stage stage, const std::string& name, const Linear& l, const Order& rows = {},
              Order columns = {}) const {
    matrix(stage, name + ".weight", l.weight, rows, std::move(columns));
    small(stage, name + ".bias", l.bias, rows);
  }
  // Its group is left out: that follows from the heads, and for Mamba-2 from the file's format.
  void norm(Stage stage, const std::string& name, const Norm& n) const {
    Parameters weight = n.weight;
    for (double& w : weight) w += n.offset;
    small(stage, name + ".weight", std::move(weight));
    small(stage, name + ".bias", n.bias);
    setting(name + ".eps", n.eps);
  }
  void convolution(const Convolution& c, const Order& order = {}) const {
    small(conv, "conv.weight", c.kernel, order, c.taps);
    small(conv, "conv.bias", c.bias, order);
  }
  void heads(const HeadMap& map) const {
    setting("heads", map.heads);
    setting("shared_heads", map.sources);
  }

  void list(const Attention& m) const {
    heads(m.map);
    setting("scale", m.scale);
    setting("window", m.window);
    linear(q_proj, "q", m.q, pair_order(m, m.q.outputs()));
    linear(k_proj, "k", m.k, pair_order(m, m.k.outputs()));
    linear(v_proj, "v", m.v);
    if (m.q_norm) norm(q_norm, "q_norm", *m.q_norm);
    if (m.k_norm) norm(k_norm, "k_norm", *m.k_norm);
    small(q_rope, "rope.frequencies", m.rope.frequencies);
    linear(mixer_out, "out", m.out);
  }
  void list(const GatedDeltaNet& m) const {
    const Order by_head = head_order(m.map, 1), values = head_order(m.map, m.value_size),
                channels = head_order(m.map, m.value_size, 2 * m.map.sources * m.key_size);
    heads(m.map);
    linear(qkv_proj, "qkv", m.qkv, channels);
    linear(z_proj, "z", m.z, values);
    linear(b_proj, "b", m.b, by_head);
    linear(a_proj, "a", m.a, by_head);
    convolution(m.conv, channels);
    small(scan, "a_log", m.a_log, by_head);
    small(scan, "dt_bias", m.dt_bias, by_head);
    norm(scan_gated, "norm", m.norm);
    linear(mixer_out, "out", m.out, {}, values);
  }
  void list(const Rwkv6& m) const {
    const auto shift = [&](Stage stage, const std::string& name, Rwkv6::Input index) {
      small(stage, "mix_" + name + ".base", m.mix[index].base);
      linear(stage, "mix_" + name + ".down", m.mix[index].down);
      linear(stage, "mix_" + name + ".up", m.mix[index].up);
    };
    const auto shifted = [&](Stage stage, const std::string& name, Rwkv6::Input index, const Linear& l) {
      shift(stage, name, index);
      linear(stage, name, l);
    };
    heads(m.map);
    small(r_proj, "mix_x", m.mix_x);
    shifted(r_proj, "r", Rwkv6::kR, m.r);
    shifted(k_proj, "k", Rwkv6::kK, m.k);
    shifted(v_proj, "v", Rwkv6::kV, m.v);
    shifted(gate_proj, "gate", Rwkv6::kG, m.gate);
    shift(log_decay, "decay", Rwkv6::kW);
    linear(log_decay, "decay.down", m.decay_down);
    linear(log_decay, "decay.up", m.decay_up);
    linear(mixer_out, "out", m.out);
  }
  void list(const Mamba2& m) const {
    heads(m.map);
    linear(z_proj, "z", m.z);
    linear(conv_in, "conv_in", m.conv_in);
    linear(dt_proj, "dt", m.dt);
    convolution(m.conv);
    small(scan, "a_log", m.a_log);
    small(scan, "dt_bias", m.dt_bias);
    small(scan, "skip", m.skip);
    norm(scan_gated, "norm", m.norm);
    linear(mixer_out, "out", m.out);
  }
  void list(const ShortConv& m) const {
    linear(in_proj, "in", m.in);
    convolution(m.conv);
    linear(mixer_out, "out", m.out);
  }
  void list(const Rwkv7& m) const {
    const auto shifted = [&](Stage stage, const std::string& name, Rwkv7::Input index, const Linear& l) {
      small(stage, "mix_" + name, m.mix[index]);
      linear(stage, name, l);
    };
    const auto low_rank = [&](Stage stage, const std::string& name, const Rwkv7::LowRank& pair) {
      linear(stage, name + ".down", pair.down);
      linear(stage, name + ".up", pair.up);
    };
    shifted(r_proj, "r", Rwkv7::kR, m.r);
    shifted(k_proj, "k", Rwkv7::kK, m.k);
    shifted(v_proj, "v", Rwkv7::kV, m.v);
    small(a_proj, "mix_a", m.mix[Rwkv7::kA]);
    low_rank(a_proj, "a", m.a);
    small(gate_proj, "mix_gate", m.mix[Rwkv7::kG]);
    low_rank(gate_proj, "gate", m.gate);
    small(log_decay, "mix_decay", m.mix[Rwkv7::kW]);
    low_rank(log_decay, "decay", m.decay);
    if (m.value_mix) low_rank(v_mixed, "value_mix", *m.value_mix);
    small(scan, "k_k", m.k_k);
    small(scan, "k_a", m.k_a);
    small(scan_gated, "r_k", m.r_k);
    norm(scan_gated, "norm", m.norm);
    linear(mixer_out, "out", m.out);
  }

  void list(const Mlp& m, Stage gate = mlp_gate, Stage up = mlp_up, Stage down = mlp_out) const {
    if (m.gate) linear(gate, "gate", *m.gate);
    linear(up, "up", m.up);
    linear(down, "down", m.down);
  }
  void list(const Experts& m) const {
    setting("used", m.used);
    linear(router, "router", m.router);
    for (size_t e = 0; e < m.routed.size(); ++e)
      in(std::to_string(e)).list(m.routed[e], experts_out, experts_out, experts_out);
    in("shared").list(*m.shared, mlp_gate, mlp_up, shared_out);
    linear(mlp_out, "shared_gate", *m.shared_gate);
  }
  void list(const ChannelMix& m) const {
    small(mlp_up, "mix", m.mix);
    linear(mlp_up, "up", m.up);
    linear(mlp_out, "down", m.down);
  }

  void list(const Layer& l) const {
    constexpr std::array kNames{"attention", "delta_net", "rwkv6",   "mamba2",     "short_conv",
                                "rwkv7",     "mlp",       "experts", "channel_mix"};
    for (const Sublayer& s : l.sublayers) {
      const bool mixes = s.kind == Sublayer::mixer;
      norm(mixes ? mixer_norm : mlp_norm, mixes ? "mixer_norm" : "mlp_norm", *s.before);
      const Operation& operation = s.branches[0].operation;
      std::visit([&](const auto& m) { in(kNames[operation.index()]).list(m); }, operation);
      if (mixes) setting("residual_scale", s.branches[0].scale);
    }
  }
};

}  // namespace

std::vector<double> Weight::values(int64_t first_row, int64_t count) const {
  if (matrix && row_order.empty() && column_order.empty())
    return matrix->slice_rows(first_row, count).values();
  const int64_t width = element_count(shape) / rows();
  std::vector<double> all;
  all.reserve(count * width);
  for (int64_t r = first_row; r < first_row + count; ++r) {
    const int64_t at = row_order.empty() ? r : row_order[r];
    const std::vector<double> row =
        matrix ? matrix->slice_rows(at, 1).values()
               : Parameters(small.begin() + at * width, small.begin() + (at + 1) * width);
    for (int64_t c = 0; c < width; ++c) all.push_back(row[column_order.empty() ? c : column_order[c]]);
  }
  return all;
}

Inventory inventory_of(const Model& model) {
  Inventory all;
  const Lister ends{all, kNoLayer, ""};
  ends.matrix(Stage::embed, "embedding.weight", model.embedding);
  ends.setting("embedding_scale", model.embedding_scale);
  if (model.embedding_norm) ends.norm(Stage::embed, "embedding_norm", *model.embedding_norm);
  for (int i = 0; i < std::ssize(model.layers); ++i)
    Lister{all, i, "layers." + std::to_string(i) + "."}.list(model.layers[i]);
  ends.norm(Stage::final_norm, "final_norm", model.final_norm);
  ends.linear(Stage::logits, "head", model.head);
  ends.setting("logit_scale", model.logit_scale);
  return all;
}

}  // namespace firstdiff
