#include "harness/judge/handover.h"

#include <algorithm>

#include "harness/judge/lane.h"

namespace firstdiff {
namespace {

constexpr int kLongRun = 2048;  // tokens

int tokens_in(const History& history) {
  int tokens = 0;
  for (const Node& node : history.nodes()) tokens += node.rows();
  return tokens;
}

int end_of(const Carried& rows) { return rows.first + static_cast<int>(rows.lanes[0].rows()); }

CarriedPtr one_after_another(const std::vector<CarriedPtr>& pieces) {
  if (pieces.size() == 1) return pieces[0];
  const int first = pieces[0]->first;
  size_t count = 1;
  for (const CarriedPtr& piece : pieces) count = std::max(count, piece->lanes.size());
  std::vector<Matrix> lanes(count, Matrix(end_of(*pieces.back()) - first, pieces[0]->lanes[0].cols()));
  for (int lane = 0; lane < std::ssize(lanes); ++lane) {
    for (const CarriedPtr& piece : pieces)
      lanes[lane].middleRows(piece->first - first, piece->lanes[0].rows()) = piece->in(lane);
  }
  return carry(std::move(lanes), first);
}

}  // namespace

bool Handover::LayerStates::are_thin() const {
  const auto is_thin = [](const auto& state) { return state.second->is_thin(); };
  return std::ranges::any_of(of_nodes, is_thin) || std::ranges::any_of(midway, is_thin);
}

Handover::Handover(const Evidence& evidence)
    : evidence_(evidence),
      piece_rows_(piece_rows(evidence)),
      longest_whole_step_(std::max(1024, 4 * piece_rows_)),
      is_long_(tokens_in(evidence.history()) > kLongRun) {}

std::optional<TensorId> Handover::before_last_of(int layer) const {
  const auto stage = stage_before_last(evidence_.schema, layer);
  return stage ? std::optional(TensorId{layer, *stage}) : std::nullopt;
}

CarriedPtr Handover::rows_of(TensorId id, const Span& span, int earlier_rows) const {
  const StageInfo& stage = evidence_.schema.at(id);
  if (span.rows == 0) return as_traced(Matrix(0, stage.width()));
  std::vector<CarriedPtr> pieces;
  int covered = span.first;
  for (auto each = values_.lower_bound({id, span.node, span.first - piece_rows_});
       each != values_.end() && each->first <= Key{id, span.node, covered} && covered < span.end(); ++each) {
    if (end_of(*each->second) <= covered) continue;
    pieces.push_back(each->second);
    covered = end_of(*each->second);
  }
  if (covered >= span.end()) return one_after_another(pieces);
  if (!evidence_.is_given(span.node, id)) return nullptr;
  const int first = std::max(0, span.first - earlier_rows);
  return as_traced(read_rows(evidence_, span.node, stage, first, span.end() - first), first);
}

Scene Handover::scene(Window window) const {
  const Schema& schema = evidence_.schema;
  Scene scene{std::move(window)};
  const Window& own = scene.window;
  const std::vector<TensorId> inputs = inputs_of_block(schema, own.block(schema));
  const auto before_last = before_last_of(own.layer_before(schema));
  for (const Span& span : own.spans) {
    Residual& residual = scene.inputs.emplace_back();
    if (inputs.empty()) continue;
    // A head may take the wrong row of its step.
    residual.h = rows_of(inputs[0], span, own.part == Window::layer ? 0 : piece_rows_);
    if (before_last) residual.before_last = rows_of(*before_last, span, 0);
    for (const TensorId id : std::span(inputs).subspan(1)) residual.earlier[id] = rows_of(id, span, 0);
    if (own.part != Window::layer) continue;

    const int parent = evidence_.history()[span.node].parent, from = span.first > 0 ? span.node : parent;
    const States& known = span.first > 0 ? states.midway : states.of_nodes;
    if (own.has(parent)) continue;
    for (auto state = known.lower_bound({from, {}}); state != known.end() && state->first.first == from;
         ++state)
      scene.states[{parent, state->first.second}] = state->second;
  }
  if (std::ranges::any_of(scene.inputs, [](const Residual& each) { return !each.before_last; })) {
    for (Residual& residual : scene.inputs) residual.before_last = nullptr;
  }
  return scene;
}

std::shared_ptr<const Scene> Handover::whole_step(const Window& piece) const {
  const Span& span = piece.spans[0];
  const Node& node = evidence_.history()[span.node];
  if (piece.part != Window::layer || span.rows == node.rows() || node.rows() > longest_whole_step_)
    return nullptr;
  const Span all{span.node, 0, node.rows()};
  auto whole = std::make_shared<Scene>(scene(windows_like(evidence_, piece, {&all, 1})[0]));
  const Residual& input = whole->inputs[0];
  const bool has_states =
      std::ranges::all_of(evidence_.schema.layer(piece.index), [&](const StageInfo& stage) {
        return !stage.is_state() || node.parent == kEmpty ||
               whole->states.contains({node.parent, stage.id.stage}) ||
               can_start_from(evidence_, node.parent, stage);
      });
  const bool has_inputs =
      input.h && std::ranges::all_of(input.earlier, [](const auto& each) { return each.second != nullptr; });
  return has_states && has_inputs ? whole : nullptr;
}

void Handover::take(const Window& window, const Replay& replayed) {
  if (window.part > Window::layer) return;
  const auto before_last = before_last_of(window.index);
  for (size_t i = 0; i < replayed.outputs.size(); ++i) {
    const Span& span = window.spans[i];
    const auto keep = [&](TensorId id, const CarriedPtr& rows) {
      if (span.rows > 0 && !(is_long_ && evidence_.is_given(span.node, id)))
        values_[{id, span.node, span.first}] = rows;
    };
    const Residual& left = replayed.outputs[i];
    keep({window.index, window.part == Window::embed ? Stage::embed : Stage::output}, left.h);
    if (before_last) {
      // Only a few rivals use it, so a long run does not hold all its lanes.
      const auto lanes =
          std::span(left.before_last->lanes).first(std::min<size_t>(3, left.before_last->lanes.size()));
      keep(*before_last, is_long_ ? carry({lanes.begin(), lanes.end()}, span.first) : left.before_last);
    }
    for (const auto& [id, rows] : left.earlier) {
      if (id.layer == window.index) keep(id, rows);
    }
  }

  const Span& last = window.spans.back();
  if (!last.ends_step(evidence_.history())) {
    states.midway = replayed.states;
    return;
  }
  states.midway.clear();
  for (const auto& [key, state] : replayed.states) states.of_nodes[key] = state;
  std::erase_if(states.of_nodes,
                [&](const auto& state) { return evidence_.last_use(state.first.first) <= last.node; });
}

void Handover::forget_inputs(const Window& window) {
  if (window.part != Window::layer) return;
  const Span& last = window.spans.back();
  const History& history = evidence_.history();
  const bool may_go_back = !last.ends_step(history) && history[last.node].rows() <= longest_whole_step_;
  const auto forget = [&](TensorId id) {
    if (evidence_.schema.at(id).read_later) return;
    values_.erase(values_.lower_bound({id, 0, 0}), values_.lower_bound({id, last.node, 0}));
    if (may_go_back) return;
    auto each = values_.lower_bound({id, last.node, 0});
    while (each != values_.end() && each->first < Key{id, last.node, last.end()} &&
           end_of(*each->second) <= last.end())
      each = values_.erase(each);
  };
  forget(inputs_of_block(evidence_.schema, 1 + window.index)[0]);
  if (const auto before_last = before_last_of(window.index - 1)) forget(*before_last);
}

}  // namespace firstdiff
