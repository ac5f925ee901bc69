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
  "shift_state", "r_proj", "gate_proj", "log_decay",
  "mixer_out", "mixer_residual", "mlp_norm", "mlp_gate", "mlp_up", "mlp_act", "mlp_out", "output",
});
// clang-format on
static_assert(kNames.size() == static_cast<size_t>(Stage::output) + 1);

// Appends the stages of one layer to a table.
struct Builder {
  std::vector<StageInfo>& table;
  int layer;
  int hidden;

  void channels(Stage stage, int width, std::optional<TensorId> source = {}) const {
    table.push_back({{layer, stage}, StageKind::activation, {width}, {"token", "channel"}, 0, source});
  }
  void heads(Stage stage, int count, int size) const {
    table.push_back({{layer, stage}, StageKind::activation, {count, size}, {"token", "head", "size"}});
  }
  void cache(Stage stage, Stage source, int count, int size) const {
    table.push_back({{layer, stage},
                     StageKind::cache,
                     {count, size},
                     {"position", "head", "size"},
                     0,
                     {{layer, source}}});
  }
  void window(Stage stage, Stage source, int rows, int width) const {
    table.push_back(
        {{layer, stage}, StageKind::window, {width}, {"tap", "channel"}, rows, {{layer, source}}});
  }
  void scan(int count, int keys, int values) const {
    heads(Stage::scan, count, values);
    table.push_back({{layer, Stage::recurrent_state},
                     StageKind::accumulated,
                     {keys, values},
                     {"head", "key", "value"},
                     count});
    heads(Stage::scan_gated, count, values);
  }

  void operator()(const Attention& m) const {
    const int h = m.map.heads, g = m.map.sources, d = m.head_size;
    heads(Stage::q_proj, h, m.gated ? 2 * d : d);
    heads(Stage::k_proj, g, d);
    heads(Stage::v_proj, g, d);
    if (m.q_norm) heads(Stage::q_norm, h, d);
    if (m.k_norm) heads(Stage::k_norm, g, d);
    heads(Stage::q_rope, h, d);
    heads(Stage::k_rope, g, d);
    cache(Stage::k_cache, Stage::k_rope, g, d);
    cache(Stage::v_cache, Stage::v_proj, g, d);
    heads(Stage::attn, h, d);
    if (m.gated) heads(Stage::attn_gated, h, d);
  }
  void operator()(const GatedDeltaNet& m) const {
    channels(Stage::qkv_proj, m.qkv.outputs());
    heads(Stage::z_proj, m.map.heads, m.value_size);
    channels(Stage::b_proj, m.map.heads);
    channels(Stage::a_proj, m.map.heads);
    channels(Stage::conv, m.qkv.outputs());
    window(Stage::conv_state, Stage::qkv_proj, m.conv_taps - 1, m.qkv.outputs());
    scan(m.map.heads, m.key_size, m.value_size);
  }
  void operator()(const Rwkv6& m) const {
    window(Stage::shift_state, Stage::mixer_norm, 1, hidden);
    heads(Stage::r_proj, m.map.heads, m.head_size);
    heads(Stage::k_proj, m.map.sources, m.head_size);
    heads(Stage::v_proj, m.map.sources, m.head_size);
    heads(Stage::gate_proj, m.map.heads, m.head_size);
    heads(Stage::log_decay, m.map.heads, m.head_size);
    scan(m.map.heads, m.head_size, m.head_size);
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
  ends.channels(Stage::embed, model.hidden);
  for (int i = 0; i < static_cast<int>(model.layers.size()); ++i) {
    const Layer& layer = model.layers[i];
    const Builder add{stages_, i, model.hidden};
    layer_starts_.push_back(stages_.size());
    add.channels(Stage::input, model.hidden, stages_.back().id);
    add.channels(Stage::mixer_norm, model.hidden);
    std::visit(add, layer.mixer);
    for (Stage s : {Stage::mixer_out, Stage::mixer_residual, Stage::mlp_norm}) add.channels(s, model.hidden);
    for (Stage s : {Stage::mlp_gate, Stage::mlp_up, Stage::mlp_act}) add.channels(s, layer.mlp.up.outputs());
    for (Stage s : {Stage::mlp_out, Stage::output}) add.channels(s, model.hidden);
  }
  layer_starts_.push_back(stages_.size());
  ends.channels(Stage::final_norm, model.hidden);
  ends.channels(Stage::logits, model.vocab);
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
  constexpr std::array<std::string_view, std::variant_size_v<Mixer>> kMixers{"attention", "gated delta net",
                                                                             "RWKV6"};
  return kMixers[mixer.index()];
}

}  // namespace firstdiff
