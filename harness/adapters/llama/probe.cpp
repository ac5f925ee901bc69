#include "harness/adapters/llama/probe.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "harness/adapters/llama/kernels.h"

namespace firstdiff::llama {
namespace {

using Values = std::vector<double>;

constexpr double kParallel = 0.9999;  // of share_along

// Each activation, with the rows of every token so far.
struct Activations : Sink {
  std::map<TensorId, Values> rows;

  void tensor(int, TensorId id, const TensorView& value) override {
    std::ranges::copy(value.values(), std::back_inserter(rows[id]));
  }
};

template <class Test>
bool any_rope(const Model& model, Test test) {
  return std::ranges::any_of(model.layers, [&](const Layer& layer) {
    const auto* plain = layer.find<Attention>();
    const auto* latent = layer.find<LatentAttention>();
    return (plain && test(plain->rope)) || (latent && test(latent->rope));
  });
}

// Known departures from the model's formulas. Each is declared only if the graph has that very departure.
class Departures {
 public:
  Departures(const Model& model, const Schema& table)
      : eps_(static_cast<float>(model.final_norm.eps)),
        delta_net_(
            std::ranges::any_of(table.all(), [](const StageInfo& s) { return s.id.stage == Stage::b_proj; })),
        rwkv7_((model.layers[0].find<Rwkv7>() != nullptr)),
        exact_ramp_(any_rope(model, [](const Rope& rope) { return rope.yarn && !rope.yarn->truncate; })) {}

  void see(const ggml_tensor& node) {
    const auto constant = std::bit_cast<float>(node.op_params[0]);
    if (delta_net_ && node.op == GGML_OP_L2_NORM && constant == eps_) l2_norm_ = true;
    if (rwkv7_ && node.op == GGML_OP_SCALE && constant == -0.606531F) short_decay_ = true;
    if (node.op != GGML_OP_ROPE) return;
    constexpr int kKeepsFractions = 3, kYarnShare = 7;  // among the node's parameters
    if (exact_ramp_ && node.op_params[kYarnShare] != 0 && node.op_params[kKeepsFractions] == 0)
      truncated_ = true;
    if (!node.src[2]) return;
    const std::string_view factors = node.src[2]->name;
    if (factors.find("rope_factors_long") != std::string_view::npos) rope_factors_ = "rope-long-factors";
    if (factors.find("rope_factors_short") != std::string_view::npos) rope_factors_ = "rope-short-factors";
  }

  std::vector<std::string> conventions() const {
    std::vector<std::string> names;
    if (l2_norm_ && l2_norm_has_floor()) names.emplace_back("l2-norm-floor");
    if (short_decay_) names.emplace_back("rwkv7-decay-six-digits");
    if (truncated_) names.emplace_back("yarn-truncated");
    if (!rope_factors_.empty()) names.push_back(rope_factors_);
    return names;
  }

 private:
  float eps_;
  bool delta_net_, rwkv7_, exact_ramp_;
  bool l2_norm_ = false, short_decay_ = false, truncated_ = false;
  std::string rope_factors_;
};

// The two checks below refuse only states that hold the right values in other places, since a new layout and
// a bug then look alike. States with wrong values are left for the judge to blame.

// A cache or a window is a copy of the rows of an activation.
void check_copies(const States& states, const Activations& shown, const Schema& table) {
  Values saved, expected;
  std::optional<TensorId> first_unequal;
  for (const auto& [id, state] : states) {
    const auto source = table.at(id).source;
    if (!source || !shown.rows.contains(*source)) continue;
    const Values &rows = shown.rows.at(*source), read = state.view().values();
    Values copy(read.size());  // the last rows, after any zeros
    std::copy_n(rows.rbegin(), std::min(rows.size(), copy.size()), copy.rbegin());
    copy = Tensor::from_values(state.dtype, state.shape, copy).view().values();
    if (!first_unequal && copy != read) first_unequal = id;
    saved.insert(saved.end(), read.begin(), read.end());
    expected.insert(expected.end(), copy.begin(), copy.end());
  }
  const auto by_bits = [](double value) { return std::bit_cast<uint64_t>(value); };  // NaN has no order
  std::ranges::sort(saved, {}, by_bits);
  std::ranges::sort(expected, {}, by_bits);
  if (first_unequal && saved == expected)
    refuse_saved_state(name_of(*first_unequal) + " has the graph's values in another order");
}

// The share of a matrix's sum of squares that lies along `direction` in its rows. NaN if either is zero.
double share_along(std::span<const double> matrix, std::span<const double> direction) {
  const auto dot = [](std::span<const double> a, std::span<const double> b) {
    return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
  };
  double along = 0;
  for (size_t row = 0; row + direction.size() <= matrix.size(); row += direction.size())
    along += std::pow(dot(direction, matrix.subspan(row)), 2);
  return along / (dot(matrix, matrix) * dot(direction, direction));
}

// Each head's [key, value] matrix, of every layer that has them.
std::vector<std::pair<TensorId, Values>> matrices_in(const States& states, const Schema& table) {
  std::vector<std::pair<TensorId, Values>> matrices;
  for (const auto& [id, state] : states) {
    if (table.at(id).kind != StageKind::accumulated) continue;
    for (int64_t head = 0; head < state.view().rows(); ++head)
      matrices.emplace_back(id, state.view().slice_rows(head, 1).values());
  }
  return matrices;
}

// After one token, a head's matrix is a key times a value, and the head's scan is a multiple of that value.
// So each row of the matrix is parallel to the scan. That tells a square matrix from its transpose, and one
// head from another. This gives the scan of the head with this index among all, or nothing if
// the graph does not show it.
std::span<const double> scan_of(TensorId state, size_t index, const Activations& shown, const Schema& table) {
  const auto scan = shown.rows.find({state.layer, Stage::scan});
  if (scan == shown.rows.end()) return {};
  const size_t size = table.at(state).row[1],
               head = index % table.at(state).rows;  // all layers have as many heads
  return std::span(scan->second).subspan(head * size, size);
}

bool all_follow_their_scans(const States& states, const Activations& shown, const Schema& table) {
  const auto matrices = matrices_in(states, table);
  for (size_t i = 0; i < matrices.size(); ++i) {
    const auto direction = scan_of(matrices[i].first, i, shown, table);
    if (direction.empty() || !(share_along(matrices[i].second, direction) > kParallel)) return false;
  }
  return !matrices.empty();
}

void check_matrices(const States& states, const States& transposed, const Activations& shown,
                    const Schema& table) {
  const auto matrices = matrices_in(states, table);
  for (size_t i = 0; i < matrices.size(); ++i) {
    const auto& [id, matrix] = matrices[i];
    const auto direction = scan_of(id, i, shown, table);
    if (direction.empty() || !(share_along(matrix, direction) < 0.5)) continue;
    const auto fits = [&](const auto& other) { return share_along(other.second, direction) > kParallel; };
    if (std::ranges::any_of(matrices, fits) || std::ranges::any_of(matrices_in(transposed, table), fits))
      refuse_saved_state(name_of(id) + " has the graph's values in another order");
    return;
  }
}

}  // namespace

Probed probe(llama_model& weights, const Model& model, const Schema& table, const EngineConfig& config,
             const Settings& settings) {
  Departures departures(model, table);
  Taps taps(model, table);
  CacheForms caches = cache_forms(model, table, settings);
  Placements placements;
  int running = 0;  // tokens
  taps.watch = [&](const ggml_tensor& node, int layer) {
    placements.prefill.see(node, layer, running, config.sequences);
    // Beside other sequences, a single token may be part of a batch of any size.
    if (running == 1 || config.sequences > 1) placements.decode.see(node, layer, running, config.sequences);
    departures.see(node);
    const std::optional<Rotation> rotation = rotation_in(node);
    if (rotation && caches.contains({layer, rotation->cache}))
      caches[{layer, rotation->cache}].rotation = rotation->size;
  };
  // llama.cpp chooses LongRoPE's factors by the size of the context.
  const bool sized = any_rope(model, [](const Rope& rope) { return !rope.long_frequencies.empty(); });
  // Whether a GPU takes a node, and with which kernel, depends on the size of the batch.
  const int largest = settings.gpu_layers > 0 ? std::min(std::max(settings.micro_batch, config.sequences),
                                                         config.sequences * config.context)
                                              : 0;
  const int sequences = sized ? config.sequences : 1;
  Session session(weights, sequences, std::max(3, sized ? config.context : largest), settings, &taps);
  Activations shown;
  const auto run = [&](const Tokens& tokens) {
    const std::vector<Piece> pieces{{0, tokens}};
    running = static_cast<int>(tokens.size());
    const std::vector<Evaluated> batch = session.evaluate(pieces);
    if (settings.read_graph) taps.send(pieces, batch, shown);
    return settings.read_state ? save_sequence(session.context(), 0) : std::vector<std::byte>();
  };
  // The ends of a vocabulary hold special tokens, whose embeddings may be zero.
  const std::vector<std::byte> after_one = run({model.vocab / 2});
  const std::vector<std::byte> after_three = run({model.vocab / 3, model.vocab / 4});
  if (largest > 2) {
    session.truncate(0, 0);
    running = largest;
    std::vector<Piece> pieces(sequences);
    for (int seq = 0; seq < sequences; ++seq)
      pieces[seq] = {seq, Tokens((largest + seq) / sequences, model.vocab / 2)};
    std::erase_if(pieces, [](const Piece& piece) { return piece.tokens.empty(); });
    taps.captures = false;
    session.evaluate(pieces);
  }
  taps.rethrow();
  if (!settings.read_state) return {departures.conventions(), caches, placements};

  const SavedLayout layout = find_layout(after_three, model, table);
  SavedLayout transposed = layout;
  transposed.transposed = true;
  check_copies(read_saved_state(after_three, model, table, layout), shown, table);
  const States as_usual = read_saved_state(after_one, model, table, layout),
               turned = read_saved_state(after_one, model, table, transposed);
  if (!all_follow_their_scans(as_usual, shown, table) && all_follow_their_scans(turned, shown, table))
    return {departures.conventions(), caches, placements, transposed};
  check_matrices(as_usual, turned, shown, table);
  return {departures.conventions(), caches, placements, layout};
}

}  // namespace firstdiff::llama
