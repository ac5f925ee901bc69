#include "core/stage.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <stdexcept>

namespace firstdiff {
namespace {

// clang-format off
constexpr auto kNames = std::to_array<std::string_view>({
  "embed", "final_norm", "logits",
  "input", "mixer_norm",
  "q_proj", "k_proj", "v_proj", "q_norm", "k_norm", "q_rope", "k_rope", "k_cache", "v_cache", "attn", "attn_gated",
  "qkv_proj", "z_proj", "b_proj", "a_proj", "conv", "conv_state", "scan", "recurrent_state", "scan_gated",
  "shift_state", "r_proj", "gate_proj", "log_decay", "v_mixed",
  "in_proj", "dt_proj", "conv_in", "conv_gated",
  "mixer_out", "mixer_residual", "mlp_norm",
  "mlp_shift_state", "router", "expert_weights", "experts_out", "mlp_gate", "mlp_up", "mlp_act", "shared_out",
  "mlp_out", "output",
});
// clang-format on
static_assert(kNames.size() == static_cast<size_t>(Stage::output) + 1);

// Appends the stages of one layer to a table, each with the stages that it is computed from.
struct Builder {
  using enum Stage;
  using From = std::initializer_list<Stage>;

  std::vector<StageInfo>& table;
  int layer;
  int hidden;

  void add(Stage stage, From from, StageInfo info) const {
    info.id = {layer, stage};
    for (const Stage each : from) info.inputs.push_back({layer, each});
    table.push_back(std::move(info));
  }
  void channels(Stage stage, From from, int width) const {
    add(stage, from, {.row = {width}, .axes = {"token", "channel"}});
  }
  void heads(Stage stage, From from, int count, int size) const {
    add(stage, from, {.row = {count, size}, .axes = {"token", "head", "size"}});
  }
  void cache(Stage stage, Stage source, int count, int size) const {
    add(stage, {source},
        {{}, StageKind::cache, {count, size}, {"position", "head", "size"}, 0, {{layer, source}}});
  }
  void window(Stage stage, Stage source, int rows, int width) const {
    add(stage, {source}, {{}, StageKind::window, {width}, {"tap", "channel"}, rows, {{layer, source}}});
  }
  void convolution(Stage source, const Convolution& c, int width) const {
    channels(conv, {source, conv_state}, width);
    window(conv_state, source, c.taps - 1, width);
  }
  void recurrence(From from, Stage gate, int count, int keys, int values) const {
    heads(scan, from, count, values);
    table.back().inputs.push_back({layer, recurrent_state});
    add(recurrent_state, from, {{}, StageKind::accumulated, {keys, values}, {"head", "key", "value"}, count});
    heads(scan_gated, {scan, gate}, count, values);
  }
  // A stage that is computed from the one before it, whichever layer that is in.
  void next(Stage stage, int width) const {
    const TensorId previous = table.back().id;
    channels(stage, {}, width);
    table.back().inputs = {previous};
    if (stage == input) table.back().source = previous;
  }
  // The last stage is computed from a tensor of an earlier layer as well.
  void also_reads(TensorId earlier) const {
    table.back().inputs.push_back(earlier);
    for (StageInfo& stage : table) stage.read_later = stage.read_later || stage.id == earlier;
  }

  void operator()(const Attention& m) const {
    const int h = m.map.heads, g = m.map.sources, d = m.head_size;
    heads(q_proj, {mixer_norm}, h, m.gated ? 2 * d : d);
    heads(k_proj, {mixer_norm}, g, d);
    heads(v_proj, {mixer_norm}, g, d);
    if (m.q_norm) heads(q_norm, {q_proj}, h, d);
    if (m.k_norm) heads(k_norm, {k_proj}, g, d);
    const Stage q = m.q_norm ? q_norm : q_proj, k = m.k_norm ? k_norm : k_proj;
    if (m.rotates()) {
      heads(q_rope, {q}, h, d);
      heads(k_rope, {k}, g, d);
    }
    cache(k_cache, m.rotates() ? k_rope : k, g, d);
    cache(v_cache, v_proj, g, d);
    heads(attn, {m.rotates() ? q_rope : q, k_cache, v_cache}, h, d);
    if (m.gated) heads(attn_gated, {attn, q_proj}, h, d);
  }
  void operator()(const GatedDeltaNet& m) const {
    channels(qkv_proj, {mixer_norm}, m.qkv.outputs());
    heads(z_proj, {mixer_norm}, m.map.heads, m.value_size);
    channels(b_proj, {mixer_norm}, m.map.heads);
    channels(a_proj, {mixer_norm}, m.map.heads);
    convolution(qkv_proj, m.conv, m.qkv.outputs());
    recurrence({conv, b_proj, a_proj}, z_proj, m.map.heads, m.key_size, m.value_size);
  }
  void operator()(const Rwkv6& m) const {
    window(shift_state, mixer_norm, 1, hidden);
    for (const Stage stage : {r_proj, k_proj, v_proj, gate_proj, log_decay}) {
      heads(stage, {mixer_norm, shift_state},
            stage == k_proj || stage == v_proj ? m.map.sources : m.map.heads, m.head_size);
    }
    recurrence({r_proj, k_proj, v_proj, log_decay}, gate_proj, m.map.heads, m.head_size, m.head_size);
  }
  void operator()(const Mamba2& m) const {
    heads(z_proj, {mixer_norm}, m.map.heads, m.head_size);
    channels(conv_in, {mixer_norm}, m.conv_in.outputs());
    channels(dt_proj, {mixer_norm}, m.map.heads);
    convolution(conv_in, m.conv, m.conv_in.outputs());
    recurrence({conv, dt_proj}, z_proj, m.map.heads, m.state_size, m.head_size);
  }
  void operator()(const ShortConv& m) const {
    channels(in_proj, {mixer_norm}, m.in.outputs());
    channels(conv_in, {in_proj}, hidden);
    convolution(conv_in, m.conv, hidden);
    channels(conv_gated, {conv, in_proj}, hidden);
  }
  void operator()(const Rwkv7& m) const {
    window(shift_state, mixer_norm, 1, hidden);
    for (const Stage stage : {r_proj, k_proj, v_proj, a_proj, gate_proj, log_decay})
      heads(stage, {mixer_norm, shift_state}, m.heads, m.head_size);
    if (m.value_mix) {
      heads(v_mixed, {v_proj, mixer_norm, shift_state}, m.heads, m.head_size);
      also_reads({0, v_proj});
    }
    const Stage v = m.value_mix ? v_mixed : v_proj;
    recurrence({r_proj, k_proj, v, a_proj, log_decay}, gate_proj, m.heads, m.head_size, m.head_size);
    for (const Stage bonus : {r_proj, k_proj, v, a_proj}) table.back().inputs.push_back({layer, bonus});
  }

  void gated_mlp(const Mlp& m, Stage result) const {
    for (const Stage stage : {mlp_gate, mlp_up}) channels(stage, {mlp_norm}, m.up.outputs());
    channels(mlp_act, {mlp_gate, mlp_up}, m.up.outputs());
    next(result, hidden);
  }
  void operator()(const Mlp& m) const { gated_mlp(m, mlp_out); }
  void operator()(const Experts& m) const {
    next(router, m.router.outputs());
    next(expert_weights, m.router.outputs());
    table.back().chosen = m.used;
    channels(experts_out, {mlp_norm, expert_weights}, hidden);
    gated_mlp(m.shared, shared_out);
    channels(mlp_out, {mlp_norm, experts_out, shared_out}, hidden);
  }
  void operator()(const ChannelMix& m) const {
    window(mlp_shift_state, mlp_norm, 1, hidden);
    channels(mlp_up, {mlp_norm, mlp_shift_state}, m.up.outputs());
    next(mlp_act, m.up.outputs());
    next(mlp_out, hidden);
  }

  void operator()(const Layer& l) const {
    next(input, hidden);
    next(mixer_norm, hidden);
    std::visit(*this, l.mixer);
    next(mixer_out, hidden);
    channels(mixer_residual, {input, mixer_out}, hidden);
    next(mlp_norm, hidden);
    std::visit(*this, l.mlp);
    channels(output, {mixer_residual, mlp_out}, hidden);
  }
};

bool is_model_level(Stage stage) { return stage <= Stage::logits; }

}  // namespace

std::string_view name_of(Stage stage) { return kNames[static_cast<size_t>(stage)]; }

std::optional<Stage> parse_stage(std::string_view name) {
  const auto* found = std::ranges::find(kNames, name);
  if (found == kNames.end()) return std::nullopt;
  return static_cast<Stage>(found - kNames.begin());
}

std::string name_of(TensorId id) {
  const std::string stage(name_of(id.stage));
  return id.layer == kNoLayer ? stage : "layers." + std::to_string(id.layer) + "." + stage;
}

std::optional<TensorId> parse_tensor_name(std::string_view name) {
  constexpr std::string_view kPrefix = "layers.";
  TensorId id;
  std::string_view rest = name;
  if (name.starts_with(kPrefix)) {
    const char* end = name.data() + name.size();
    const auto [dot, error] = std::from_chars(name.data() + kPrefix.size(), end, id.layer);
    if (error != std::errc() || dot == end || id.layer < 0) return std::nullopt;
    rest = {dot + 1, end};
  }
  const auto stage = parse_stage(rest);
  if (!stage || is_model_level(*stage) != (id.layer == kNoLayer)) return std::nullopt;
  id.stage = *stage;
  if (name_of(id) != name) return std::nullopt;  // one spelling only: not layers.03.attn
  return id;
}

StageTable::StageTable(const Model& model) {
  const Builder ends{stages_, kNoLayer, model.hidden};
  ends.channels(Stage::embed, {}, model.hidden);
  for (int i = 0; i < static_cast<int>(model.layers.size()); ++i) {
    layer_starts_.push_back(stages_.size());
    Builder{stages_, i, model.hidden}(model.layers[i]);
  }
  layer_starts_.push_back(stages_.size());
  ends.next(Stage::final_norm, model.hidden);
  ends.next(Stage::logits, model.vocab);
}

std::span<const StageInfo> StageTable::layer(int index) const {
  return {stages_.data() + layer_starts_.at(index), stages_.data() + layer_starts_.at(index + 1)};
}

const StageInfo* StageTable::find(TensorId id) const {
  if (id.layer < kNoLayer || id.layer >= static_cast<int>(layer_starts_.size()) - 1) return nullptr;
  std::span<const StageInfo> among = std::span(stages_).last(2);
  if (id.layer != kNoLayer) {
    among = layer(id.layer);
  } else if (id.stage == Stage::embed) {
    among = std::span(stages_).first(1);
  }
  const auto found = std::ranges::find(among, id, &StageInfo::id);
  return found == among.end() ? nullptr : &*found;
}

const StageInfo& StageTable::at(TensorId id) const {
  if (const StageInfo* found = find(id)) return *found;
  throw std::out_of_range("this model has no tensor " + name_of(id));
}

std::string_view mixer_name(const Mixer& mixer) {
  constexpr std::array<std::string_view, std::variant_size_v<Mixer>> kMixers{
      "attention", "gated delta net", "RWKV6", "Mamba-2", "short convolution", "RWKV-7"};
  return kMixers[mixer.index()];
}

}  // namespace firstdiff
