#include "harness/diagnose/stretch.h"

#include <algorithm>
#include <set>

#include "harness/diagnose/survey.h"
#include "harness/diagnose/suspects.h"

namespace firstdiff {

Stretch::Stretch(const Case& target, TensorId id) : evidence_(*target.evidence) {
  const int node = target.window.spans[0].node, end = target.window.layer_before(evidence_.schema) + 1;
  if (target.window.part == Window::embed || evidence_.history()[node].kind != Node::eval) return;
  std::set<int> open;  // the blocks whose result is not traced; kNoLayer is the embedding
  for (const TensorId source : untapped_sources(evidence_, node, id)) {
    if (source.stage == Stage::embed || (source.stage == Stage::output && source.layer < end))
      open.insert(source.layer);
  }
  std::vector<Residual> residuals(evidence_.history().size());
  for (int layer = kNoLayer; layer < end && !open.empty(); ++layer) {
    States states;
    for (Window window : layer == kNoLayer ? embed_windows(evidence_) : layer_windows(evidence_, layer)) {
      std::erase_if(window.spans, [&](const Span& span) { return span.node > node; });
      if (window.spans.empty()) break;
      const Case c(evidence_, Scene::of(evidence_, window, residuals, states));
      Replay replayed = replay(c);
      states.merge(replayed.states);
      if (window.spans.back().node == node && open.contains(layer)) {
        Window own = window;
        own.spans = {window.spans.back()};
        blocks_.emplace_back(evidence_, Scene::of(evidence_, std::move(own), residuals, states));
      }
      for (size_t i = 0; i < window.spans.size(); ++i) residuals[window.spans[i].node] = replayed.outputs[i];
    }
  }
}

std::vector<Rival> Stretch::rivals(const NodeRows& target) {
  std::vector<Rival> usual, further;
  std::set<std::string> kinds;
  std::set<std::pair<std::optional<Site>, std::string>> earlier;
  for (const Case& block : blocks_) {
    const int layer = block.window.index;
    if (layer != kNoLayer && !kinds.insert(evidence_.schema.layer_names()[layer]).second) continue;
    Survey found = survey(block, block, target, layer == kNoLayer ? Stage::embed : Stage::output, true);
    const auto before = earlier;
    for (auto [from, to] : {std::pair(&found.usual, &usual), std::pair(&found.further, &further)}) {
      for (Rival& rival : *from) {
        // These hold something of one layer alone.
        if (rival.piece > 0 || rival.declare || rival.loose ||
            (rival.site && rival.cause == Cause::wrong_weight))
          continue;
        if (!rival.message.empty() && before.contains({rival.site, rival.message})) continue;
        earlier.emplace(rival.site, rival.message);
        if (rival.site) surveyed_in_.try_emplace(*rival.site, layer);
        to->push_back(std::move(rival));
      }
    }
  }
  std::ranges::move(further, std::back_inserter(usual));
  return usual;
}

bool Stretch::applies(const Rival& rival, const Window& block) const {
  if (!rival.site) return block.part != Window::embed;
  const Schema& schema = evidence_.schema;
  const int layer = surveyed_in_.at(*rival.site);
  const StageInfo* here = schema.find(TensorId{block.index, rival.site->stage});
  if (!here || here->row != schema.at({layer, rival.site->stage}).row) return false;
  // What a rival watches may be lacking in a layer of another kind.
  return rival.watches.empty() || layer == kNoLayer ||
         schema.layer_names()[layer] == schema.layer_names()[block.index];
}

Residual Stretch::output(const Rival& rival, double factor, int lanes) const {
  std::optional<Residual> stream;
  for (Case block : blocks_) {
    if (stream) block.inputs[0] = *std::move(stream);
    Residual& input = block.inputs[0];
    if (!input.before_last) input.before_last = input.h;  // no layer came before, so none can lack a term
    ReplayOptions options{.lanes = std::min(lanes, kLanes), .outputs = true};
    if (applies(rival, block.window)) {
      options.edit = [&](Site, Rival::Subject subject, const LaneView& lane) {
        rival.edit(subject, lane, factor);
      };
    }
    stream = replay(block, options).outputs.at(0);
  }
  return stream.value();
}

}  // namespace firstdiff
