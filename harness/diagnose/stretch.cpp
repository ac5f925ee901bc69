#include "harness/diagnose/stretch.h"

#include <algorithm>
#include <set>

#include "harness/diagnose/survey.h"
#include "harness/diagnose/suspects.h"
#include "harness/judge/handover.h"

namespace firstdiff {

Stretch::Stretch(const Case& target, TensorId id) : evidence_(*target.evidence) {
  const int node = target.window.spans[0].node, end = target.window.layer_before(evidence_.schema) + 1;
  if (target.window.part == Window::embed || evidence_.history()[node].kind != Node::eval) return;
  std::set<int> open;  // the blocks whose result is not traced; kNoLayer is the embedding
  for (const TensorId source : untapped_sources(evidence_, node, id)) {
    if (source.stage == Stage::embed || (source.stage == Stage::output && source.layer < end))
      open.insert(source.layer);
  }
  // A layer may borrow a tensor from further back, but the stream has been traced since.
  int first = end;
  while (open.contains(first - 1)) --first;
  open.erase(open.begin(), open.lower_bound(first));
  // The blocks take the piece of the step that has the target's rows.
  const Span& span = target.window.spans[0];
  const int piece = piece_rows(evidence_), start = span.first / piece * piece;
  if (open.empty() || span.end() > start + piece) return;
  Selection wanted{RowsByNode(evidence_.history().size()), std::vector<bool>(evidence_.schema.layers() + 2)};
  wanted.rows[node] = {start, std::min(start + piece, evidence_.history()[node].rows())};
  for (const int layer : open) wanted.blocks[1 + layer] = true;
  const std::vector<RowsByNode> rows = rows_to_replay(evidence_, wanted);
  Handover handover(evidence_);
  for (int block = 0; block <= end; ++block) {
    handover.states = {};
    for (const Window& window : block_windows(evidence_, block, rows[block], wanted.rows)) {
      const Case c(evidence_, handover.scene(window));
      if (!window.lead_in && wanted.blocks[block]) blocks_.push_back(c);
      handover.take(window, replay(c, {.unchecked = true}));
      handover.forget_inputs(window);
    }
  }
  earlier_ = target.inputs[0].earlier;
}

std::vector<Rival> Stretch::rivals(const NodeRows& target) const {
  std::vector<Rival> usual, further;
  std::set<std::string> kinds;
  std::map<std::pair<std::optional<Site>, std::string>, std::vector<int>> made_for;  // layers
  for (const Case& block : blocks_) {
    const int layer = block.window.index;
    if (layer != kNoLayer && !kinds.insert(evidence_.schema.layer_names()[layer]).second) continue;
    Survey found =
        survey(block, block, target, layer == kNoLayer ? Stage::embed : Stage::output, Survey::both);
    for (auto [from, to] : {std::pair(&found.usual, &usual), std::pair(&found.further, &further)}) {
      for (Rival& rival : *from) {
        // These hold something of one layer alone.
        if (rival.piece > 0 || rival.declare || rival.loose ||
            (rival.site && rival.cause == Cause::wrong_weight))
          continue;
        std::vector<int>& layers = made_for[{rival.site, rival.message}];
        const auto has_it = [&](int other) {
          rival.layer = other;
          return other != layer && applies(rival, block.window);
        };
        if (std::ranges::any_of(layers, has_it)) continue;
        layers.push_back(rival.layer = layer);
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
  const StageInfo* here = schema.find(TensorId{block.index, rival.site->stage});
  if (!here) return false;
  const StageInfo& there = schema.at({rival.layer, rival.site->stage});
  const auto are_alike = [&](TensorId a, TensorId b) {
    const StageInfo &x = schema.at(a), &y = schema.at(b);
    return std::tie(x.row, x.rows, x.reach, x.chunked, x.chosen) ==
           std::tie(y.row, y.rows, y.reach, y.chunked, y.chosen);
  };
  // What a rival watches may be lacking in a layer of another kind.
  const auto is_there = [&](Site site) {
    const StageInfo* watched = schema.find(TensorId{block.index, site.stage});
    return watched && are_alike(watched->id, {rival.layer, site.stage});
  };
  return are_alike(here->id, there.id) && std::ranges::equal(here->inputs, there.inputs, are_alike) &&
         std::ranges::all_of(rival.watches, is_there);
}

Residual Stretch::output(const Rival& rival, double factor, int lanes) const {
  std::optional<Residual> stream;
  for (Case block : blocks_) {
    if (stream) {
      stream->earlier.merge(block.inputs[0].earlier);
      block.inputs[0] = *std::move(stream);
    }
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
  stream.value().earlier.insert(earlier_.begin(), earlier_.end());
  return stream.value();
}

}  // namespace firstdiff
