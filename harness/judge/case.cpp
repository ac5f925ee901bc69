#include "harness/judge/case.h"

#include <utility>

#include "harness/judge/ring.h"
#include "harness/judge/sliding.h"
#include "reference/linalg/parallel.h"

namespace firstdiff {
namespace {

Matrix to_state(const Evidence& evidence, int node, const StageInfo& stage, const Tensor& stored,
                bool whole) {
  Matrix state = reference::to_matrix(stored.view(), stage.width());
  if (const Index length = evidence.history().length(node); stage.reach > 0 && state.rows() < length) {
    Matrix by_position = Matrix::Zero(length, state.cols());
    by_position.bottomRows(state.rows()) = state;
    return by_position;
  }
  if (stage.kind == StageKind::cache && !whole)
    state.conservativeResizeLike(Matrix::Zero(evidence.history().length(node), state.cols()));
  return state;
}

// Latent attention has two sets of caches, one made from the other, and an engine keeps only one of them. If
// the trace shows which, the other is not quantised.
void quantise_kept_caches_only(Case& c) {
  const Evidence& evidence = *c.evidence;
  const int node = c.window.spans.back().node;
  for (const StageInfo& unseen : evidence.schema.layer(c.window.index)) {
    std::optional<Quantiser>& quantiser = c.arithmetics[c.arithmetics.index_of(unseen.id.stage)].cache;
    if (!quantiser || evidence.has(node, unseen.id)) continue;
    for (const StageInfo& seen : evidence.schema.layer(c.window.index)) {
      if (seen.kind == StageKind::cache && evidence.has(node, seen.id) &&
          (evidence.schema.leads_to(unseen.id, seen.id) || evidence.schema.leads_to(seen.id, unseen.id)))
        quantiser.reset();
    }
  }
}

// Gives the case the state that the span starts from, and what it leaves if that is only a part of a traced
// cache. Returns false if the span leaves a traced state that has yet to be read.
bool take_part_of_state(Case& c, const Span& span, const StageInfo& stage) {
  const Evidence& evidence = *c.evidence;
  const History& history = evidence.history();
  const Node& node = history[span.node];
  const StateKey own{span.node, stage.id.stage}, before{node.parent, stage.id.stage};
  if (const auto cache = c.caches.find(own); cache != c.caches.end()) {
    c.states[own] = as_traced(cache->second->middleRows(node.position + span.first, span.rows));
    return true;
  }
  const bool is_whole = is_whole_cache(evidence, span.node, stage);
  if (span.first > 0 && is_whole) {
    c.states[before] = as_traced(read_rows(evidence, span.node, stage, 0, node.position + span.first));
  } else if (span.first == 0 && !c.states.contains(before) && evidence.has(node.parent, stage.id) &&
             !c.window.has(node.parent)) {
    c.states[before] = as_traced(read_start(evidence, node.parent, stage));
  }
  if (span.ends_step(history)) return !evidence.has(span.node, stage.id);
  if (is_whole) c.states[own] = as_traced(read_rows(evidence, span.node, stage, 0, span.length(history)));
  return true;
}

}  // namespace

CarriedPtr carry(std::vector<Matrix> lanes, int first) {
  return std::make_shared<Carried>(Carried{std::move(lanes), first});
}

CarriedPtr as_traced(Matrix value, int first) {
  std::vector<Matrix> lanes;
  lanes.push_back(std::move(value));
  return carry(std::move(lanes), first);
}

Case::Case(const Evidence& evidence, Scene scene)
    : Scene(std::move(scene)),
      evidence(&evidence),
      arithmetics(evidence.arithmetics(window.phase, window.index)) {
  std::vector<std::pair<int, const StageInfo*>> traced;  // states, with their nodes
  if (window.part == Window::layer) {
    quantise_kept_caches_only(*this);
    for (const Span& span : window.spans) {
      for (const StageInfo& stage : evidence.schema.layer(window.index)) {
        if (stage.is_state() && !take_part_of_state(*this, span, stage))
          traced.emplace_back(span.node, &stage);
      }
    }
  }
  // A state is stored as changes to the one before, so all are read in order, by the trace's own reader.
  std::vector<Tensor> stored(traced.size());
  for (const Stage stage : window.tapped) tapped[stage];
  reference::parallel_for(1 + std::ssize(window.tapped), [&](Index job) {
    if (job > 0) tapped.at(window.tapped[job - 1]) = read_rows(evidence, window, window.tapped[job - 1]);
    for (size_t i = 0; i < traced.size() && job == 0; ++i)
      stored[i] = evidence.trace.read(evidence.key(traced[i].first, traced[i].second->id));
  });
  for (const Stage stage : window.tapped) {
    if (evidence.trace.is_sum({window.index, stage}))
      size_of_terms[stage] = read_size_of_terms(evidence, window, stage);
  }
  std::vector<Matrix> decoded(traced.size());
  reference::parallel_for(std::ssize(traced), [&](Index i) {
    const auto [node, stage] = traced[i];
    const Tensor tensor = std::exchange(stored[i], {});
    decoded[i] = first_judged_row(evidence, node, *stage) > 0
                     ? reference::to_matrix(tensor.view(), stage->width())
                     : to_state(evidence, node, *stage, tensor, false);
  });
  std::map<StateKey, Matrix> sliding;
  for (size_t i = 0; i < traced.size(); ++i) {
    const auto [node, stage] = traced[i];
    if (first_judged_row(evidence, node, *stage) > 0) {
      sliding[{node, stage->id.stage}] = std::move(decoded[i]);
    } else {
      states[{node, stage->id.stage}] = as_traced(std::move(decoded[i]));
    }
  }
  place_sliding_caches(*this, sliding);
}

Matrix read_rows(const Evidence& evidence, int node, const StageInfo& stage, Index first, Index count) {
  if (count == 0) return Matrix(0, stage.width());
  const Tensor rows =
      evidence.trace.reader()->read_rows(evidence.key(node, stage.id), stage.width(), first, count);
  return reference::to_matrix(rows.view(), stage.width());
}

Matrix read_state(const Evidence& evidence, int node, const StageInfo& stage, bool whole) {
  return to_state(evidence, node, stage, evidence.trace.read(evidence.key(node, stage.id)), whole);
}

}  // namespace firstdiff
