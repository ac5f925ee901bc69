// Rivals for what a step read from a state, and what it left there.
#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "core/text.h"
#include "harness/diagnose/state_rivals.h"
#include "harness/judge/handover.h"

namespace firstdiff {
namespace {

using reference::elements;
using reference::StateRead;
using reference::StateWritten;

constexpr size_t kMaxOthers = 48;         // earlier states that are tried, latest first
constexpr int64_t kMostCached = 1 << 23;  // or of long caches, those that have this many values

// Another point of the same story is stale. Anything else has leaked.
std::pair<Cause, std::string> relation(const History& history, int node, int other) {
  const Node &here = history[node], &there = history[other];
  const std::string when = fmt::format("after step {} ({})", there.step, counted(there.length(), "token"));
  if (history.descends_from(node, other)) return {Cause::state_stale, "its own earlier state, " + when};
  if (there.seq != here.seq)
    return {Cause::state_leaked, fmt::format("sequence {}'s state {}", there.seq, when)};
  const Tokens ours = history.tokens(node), theirs = history.tokens(other);
  if (here.kind == Node::replay || (here.position > 0 && !theirs.empty() && ours[0] == theirs[0])) {
    return {Cause::state_stale, "a state that was abandoned, " + when};
  }
  return {Cause::state_leaked, "the state that the slot's last user left " + when};
}

// use(node, state) for distinct traced states up to the target's own event.
template <class Use>
void for_each_other(const Rivals& rivals, const StageInfo& stage, Use use) {
  const Evidence& evidence = *rivals.of.evidence;
  const History& history = evidence.history();
  const int target = rivals.target.node;
  int last = target;
  while (last + 1 < history.size() && history[last + 1].event == history[target].event) ++last;
  std::vector<int> others;
  int64_t cached = 0;
  for (int n = last; n >= 0 && others.size() < kMaxOthers && cached < kMostCached; --n) {
    if (n == target || history[n].kind == Node::copy || !evidence.has(n, stage.id)) continue;
    others.push_back(n);
    if (stage.kind == StageKind::cache) cached += history[n].length() * stage.width();
  }
  for (auto n = others.rbegin(); n != others.rend(); ++n) use(*n, read_state(evidence, *n, stage));
}

template <class Access>
void propose_layouts(Rivals& rivals, Site site, const StageInfo& stage, const char* verb) {
  const auto add = [&](const char* what, const auto& change) {
    rivals.add<Access>(Cause::layout, site, fmt::format("{} is {} {}", describe(site), verb, what),
                       [change](Access& access) { change(access.value); });
  };
  for (const bool back : {false, true}) {
    const auto transpose = [back](std::span<double> values, Index a, Index b) {
      transpose_in_place(values, back ? b : a, back ? a : b);
    };
    if (stage.kind == StageKind::accumulated && stage.row.size() == 2) {
      add("transposed, as [value, key]", [transpose, row = stage.row](Matrix& state) {
        for (auto head : state.rowwise()) transpose(elements(head), row[0], row[1]);
      });
    } else {
      add("with its rows and channels swapped",
          [transpose](Matrix& state) { transpose(elements(state), state.rows(), state.cols()); });
    }
  }
  if (stage.kind == StageKind::window)
    add("newest first", [](Matrix& state) { state.colwise().reverseInPlace(); });
  // A quantised cache's own check hides small errors from a fit, so its factor is worked out apart.
  if (std::is_same_v<Access, StateRead> || !rivals.of.arithmetics.of(site.stage).cache) {
    rivals.add_scale<Access>(site, fmt::format("{}, as it is {},", describe(site), verb),
                             [](Access& access) -> Matrix& { return access.value; });
  }
  for (const DType type : {DType::bf16, DType::f16}) {
    rivals.add<Access>(
        Cause::precision, site,
        fmt::format("{} is {} as {}, which is not declared", describe(site), verb, info(type).name),
        [type](Access& access) { round_to(type, elements(access.value)); });
  }
}

void propose_not_written(Rivals& rivals, Site site, const StageInfo& stage) {
  const Evidence& evidence = *rivals.of.evidence;
  const Node& target = evidence.history()[rivals.target.node];
  const OpKind op = evidence.trace.header().events[target.event].op.kind;
  if (op == OpKind::rollback && stage.kind == StageKind::cache) return;  // leaving its rows alone is right
  std::map<int, Matrix> before;                                          // by node
  for (const Span& span : rivals.of.window.spans) {
    if (auto content = content_before(rivals, span.node, stage)) before[span.node] = *std::move(content);
  }
  const bool reset = op == OpKind::reset && target.length() == 0;
  rivals.add<StateWritten>(
      reset ? Cause::state_leaked : Cause::state_not_written, site,
      describe(site) + (reset ? " was not cleared: it still has the state of the slot's last user"
                              : " was not written: it still has its content from before the step"),
      [before](StateWritten& w) {
        if (!before.contains(w.segment.id)) return;
        w.value.setZero();
        overlay(w.value, before.at(w.segment.id), w.value.rows());
      });
}

// Whether the trace has the state that the target's step starts from. An event in between, such as a fork
// whose states are not traced, may have spoilt it unseen.
bool was_seen(const Rivals& rivals, const StageInfo& state) {
  const Evidence& evidence = *rivals.of.evidence;
  const Node& reader = evidence.history()[rivals.target.node];
  return evidence.has(reader.parent, state.id) &&
         (reader.kind != Node::eval || evidence.history()[reader.parent].event + 1 == reader.event);
}

bool were_states_seen(const Rivals& rivals) {
  bool any = false;
  for (const StageInfo& stage : rivals.of.evidence->schema.layer(rivals.of.window.index)) {
    if (!stage.is_state() || stage.is_internal) continue;
    if (!was_seen(rivals, stage)) return false;
    any = true;
  }
  return any;
}

// The rows [first, first + count) of a cache, as a reader would have them who looked at `from` instead. What
// lies outside the cache is zero.
void read_from(Matrix& cache, const Matrix& source, Index first, Index count, Index from) {
  for (Index row = 0; row < count && first + row < cache.rows(); ++row) {
    if (from + row >= 0 && from + row < source.rows()) {
      cache.row(first + row) = source.row(from + row);
    } else {
      cache.row(first + row).setZero();
    }
  }
}

// Paged caches find each run of rows through a table. `site` is one cache, or none for all of the layer's.
void propose_pages(Rivals& rivals, std::optional<Site> site, const std::string& name) {
  constexpr Index kMostPages = 12;
  const Index length = rivals.span().length(rivals.history());
  const auto add = [&](const std::string& message, auto change) {
    rivals.add<StateRead>(Cause::cache_offset, site, message,
                          [=, &schema = rivals.of.evidence->schema, layer = rivals.of.window.index](
                              StateRead& r, const LaneView& lane) {
                            const StageInfo* state = schema.find({layer, lane.site.stage});
                            if (state && state->kind == StageKind::cache) change(r.value, Matrix(r.value));
                          });
  };
  for (const Index shift : {-1, 1}) {
    add(fmt::format("{} is read one row {}", name, shift < 0 ? "early" : "late"),
        [shift](Matrix& cache, const Matrix& right) { read_from(cache, right, 0, cache.rows(), shift); });
  }
  for (Index size = 2; size < length && size <= kLargestTile; size *= 2) {
    add(fmt::format("every page of {} rows of {} is read from the first", size, name),
        [size](Matrix& cache, const Matrix& right) {
          for (Index first = size; first < cache.rows(); first += size)
            read_from(cache, right, first, size, 0);
        });
    const Index pages = (length + size - 1) / size;
    for (Index page = 0; page < pages && pages <= kMostPages; ++page) {
      for (Index other = -1; other < pages; ++other) {
        if (other == page) continue;
        if (other == page + 1) {
          add(fmt::format("with pages of {} rows, pages {} and {} of {} have changed places", size, page,
                          other, name),
              [=](Matrix& cache, const Matrix& right) {
                read_from(cache, right, page * size, size, other * size);
                read_from(cache, right, other * size, size, page * size);
              });
        }
        add(fmt::format("with pages of {} rows, page {} of {} is read from {}", size, page, name,
                        other < 0 ? "an empty one" : fmt::format("page {}", other)),
            [=](Matrix& cache, const Matrix& right) {
              read_from(cache, right, page * size, size, other * size);
            });
      }
    }
  }
}

using SomeStates = std::map<Stage, Matrix>;

// The step reads these states in place of its own: the rows [first, end) of each.
void propose_read(Rivals& rivals, Cause cause, const std::string& message,
                  const std::shared_ptr<const SomeStates>& others, Index first = 0, Index end = INT32_MAX) {
  rivals.add<StateRead>(cause, std::nullopt, message,
                        [=, node = rivals.target.node](StateRead& r, const LaneView& lane) {
                          const auto other = others->find(lane.site.stage);
                          if (r.segment.id != node || other == others->end()) return;
                          const Index count = std::min({end, r.value.rows(), other->second.rows()}) - first;
                          if (count > 0 && other->second.cols() == r.value.cols())
                            r.value.middleRows(first, count) = other->second.middleRows(first, count);
                        });
}

// One index finds all of a layer's states, so a wrong one changes them together.
void propose_foreign_states(Rivals& rivals, const std::vector<const StageInfo*>& states) {
  const int node = rivals.target.node, parent = rivals.history()[node].parent;
  const bool caches = states[0]->kind == StageKind::cache;
  const Index past = rivals.history()[node].position;
  std::map<int, SomeStates> by_node;
  for (const StageInfo* stage : states) {
    for_each_other(rivals, *stage, [&](int other, Matrix state) {
      if (other != parent) by_node[other][stage->id.stage] = std::move(state);
    });
  }
  for (auto& [other, values] : by_node) {
    const auto [cause, what] = relation(rivals.history(), node, other);
    const auto shared = std::make_shared<const SomeStates>(std::move(values));
    propose_read(rivals, cause, "the whole layer reads " + what, shared, 0, caches ? past : INT32_MAX);
    for (Index size = 4; caches && cause == Cause::state_leaked && size < past; size *= 2) {
      for (Index first = 0; first < past && first < 4 * size; first += size) {
        propose_read(rivals, cause,
                     fmt::format("rows {} to {} are read from {}", first, first + size - 1, what), shared,
                     first, first + size);
      }
    }
  }
}

// What a layer's traced input leads to, in the states that are not traced. It is empty where that would take
// a long replay, or one of other layers.
SomeStates replayed_states(const Evidence& evidence, int layer, int node) {
  constexpr int kLongest = 256;  // positions
  const History& history = evidence.history();
  if (node == kEmpty || layer == 0 || evidence.model.is_lazy() || history[node].length() > kLongest ||
      !evidence.has(node, {layer - 1, Stage::output}))
    return {};
  Selection wanted{RowsByNode(history.size()), std::vector<bool>(evidence.schema.layers() + 2)};
  wanted.rows[node] = {0, history[node].rows()};
  wanted.blocks[1 + layer] = true;
  const std::vector<RowsByNode> rows = rows_to_replay(evidence, wanted);
  const auto is_replayed = [](const RowsByNode& block) {
    return std::ranges::any_of(block, [](const auto& each) { return each.has_value(); });
  };
  if (std::ranges::any_of(std::span(rows).first(1 + layer), is_replayed)) return {};
  Handover handover(evidence);
  SomeStates states;
  for (const Window& window : block_windows(evidence, 1 + layer, rows[1 + layer], wanted.rows)) {
    const Case c(evidence, handover.scene(window));
    const Replay replayed = replay(c, {.unchecked = true});
    handover.take(window, replayed);
    for (const auto& [key, state] : replayed.states) {
      if (key.first == node) states[key.second] = state->in(0);
    }
  }
  return states;
}

// A wrong index or stride leads to a layer nearby, and a missing one to the first. If all layers share one
// buffer, a step finds there what the last of them left.
void propose_other_layers(Rivals& rivals, const std::vector<const StageInfo*>& states) {
  constexpr int kNearby = 4;
  const Evidence& evidence = *rivals.of.evidence;
  const int own = rivals.of.window.index, node = rivals.target.node, parent = rivals.history()[node].parent;
  int last = evidence.schema.layers() - 1;
  while (!evidence.schema.find({last, states[0]->id.stage})) --last;
  for (int layer = 0; layer <= last; ++layer) {
    if (layer == own || (layer > 0 && layer < last && std::abs(layer - own) > kNearby)) continue;
    for (const int when : {parent, node}) {
      const bool is_shared = layer == last && when == parent;
      SomeStates values;
      if (is_shared && !evidence.has(when, {layer, states[0]->id.stage}))
        values = replayed_states(evidence, layer, when);
      std::erase_if(values, [&](const auto& each) {
        return std::ranges::none_of(states, [&](const StageInfo* s) { return s->id.stage == each.first; });
      });
      for (const StageInfo* stage : states) {
        const StageInfo* same = evidence.schema.find({layer, stage->id.stage});
        // A layer that borrows a cache has the same rows as its lender.
        if (same && evidence.has(when, same->id) && !(same->source && same->source->layer != layer))
          values[same->id.stage] = read_state(evidence, when, *same);
      }
      if (values.empty()) continue;
      const auto shared = std::make_shared<const SomeStates>(std::move(values));
      const char* hint = layer == last ? ", the last; do the layers share one buffer?" : "";
      propose_read(rivals, Cause::state_leaked,
                   fmt::format("the step reads the state of layer {}{}", layer, hint), shared);
      const StageInfo& target = *rivals.target.check.stage;
      const auto theirs = shared->find(target.id.stage);
      if (theirs == shared->end() || theirs->second.cols() != target.width()) continue;
      rivals.add<StateWritten>(
          Cause::state_leaked, Site(target.id.stage),
          fmt::format("{} holds the values of layer {}{}", name_of(target.id.stage), layer, hint),
          [node, state = theirs->second](StateWritten& w) {
            if (w.segment.id == node) overlay(w.value, state, w.value.rows());
          });
    }
  }
}

}  // namespace

void propose_other_states(Rivals& rivals, std::span<const Call> operations) {
  std::vector<const StageInfo*> caches, others;
  for (const Call& op : operations) {
    if (!op.is_read || rivals.stage(op.site).is_internal) continue;
    const StageInfo& stage = rivals.stage(op.site);
    (stage.kind == StageKind::cache ? caches : others).push_back(&stage);
    if (stage.kind == StageKind::cache) propose_pages(rivals, op.site, describe(op.site));
  }
  if (caches.size() > 1) propose_pages(rivals, std::nullopt, "the layer's caches");
  for (const DType type : {DType::f8_e4m3, DType::f8_e5m2}) {
    if (caches.empty() || rivals.of.evidence->has(rivals.target.node, caches[0]->id)) break;
    rivals.add<StateWritten>(
        Cause::precision, std::nullopt,
        fmt::format(R"(the caches are kept in {}; if that is meant, declare "kv_cache")", info(type).name),
        [type](StateWritten& w, const LaneView& lane) {
          if (common_kind(lane.site.stage) == StageKind::cache) round_to(type, elements(w.value));
        });
  }
  for (const auto* states : {&caches, &others}) {
    if (states->empty()) continue;
    propose_foreign_states(rivals, *states);
    propose_other_layers(rivals, *states);
  }
  if (others.size() < 2) return;
  // A kernel stores its own state, and may fail to. All of them are lost only where a step takes the path of
  // a new sequence.
  std::set<Stage> lost;
  for (const StageInfo* stage : others) lost.insert(stage->id.stage);
  rivals.add<StateRead>(
      Cause::state_not_read, std::nullopt,
      rivals.span().first > 0
          ? fmt::format("after the step's first {} tokens, all {} states of the layer are zero",
                        rivals.span().first, lost.size())
          : fmt::format("the step starts as a new sequence does: all {} states of the layer are zero{}",
                        lost.size(),
                        were_states_seen(rivals) ? ", though the stored ones are right"
                                                 : "; tap them, to see whether they were stored"),
      [lost](StateRead& r, const LaneView& lane) {
        if (lost.contains(lane.site.stage)) r.value.setZero();
      });
}

void overlay(Matrix& state, const Matrix& other, Index rows) {
  rows = std::min({rows, state.rows(), other.rows()});
  state.topRows(rows) = other.topRows(rows);
}

std::optional<Matrix> content_before(const Rivals& rivals, int node, const StageInfo& stage) {
  const Evidence& evidence = *rivals.of.evidence;
  const int old = evidence.history()[node].before;
  if (old == kEmpty) return Matrix(0, stage.width());
  const auto replayed = rivals.of.states.find({old, stage.id.stage});
  // The case has put a sliding cache's rows in order.
  if (evidence.has(old, stage.id) && (stage.reach == 0 || replayed == rivals.of.states.end()))
    return read_state(evidence, old, stage, true);
  return replayed == rivals.of.states.end() ? std::nullopt : std::optional(replayed->second->in(0));
}

void propose_lost_state(Rivals& rivals, Site site) {
  const auto take = [](reference::Departure& d) { d.taken = true; };
  rivals.add<reference::Departure>(Cause::state_not_read, site, std::string(site.part), take);
  if (!were_states_seen(rivals))
    rivals.add<reference::Departure>(Cause::state_not_written, site, std::string(site.part), take);
}

void propose(Rivals& rivals, Site site, const reference::Decay& decay) {
  const auto segments = rivals.of.window.segments(rivals.of.evidence->history());
  for (Index chunk = 2; chunk < decay.value.rows(); chunk *= 2) {
    rivals.add<reference::Decay>(
        Cause::state_not_read, site,
        fmt::format("each chunk of {} tokens after the first starts from a zero state", chunk),
        [=](reference::Decay& d) {
          for (const auto& s : segments) {
            for (Index t = chunk; t < s.rows && s.first + t < d.value.rows(); t += chunk)
              d.value.row(s.first + t).setZero();
          }
        });
  }
}

void propose(Rivals& rivals, Site site, const StateRead& read) {
  const Evidence& evidence = *rivals.of.evidence;
  const StageInfo& stage = rivals.stage(site);
  if (stage.is_internal) return;  // no engine has it
  const int node = rivals.target.node, parent = evidence.history()[node].parent;
  const Index past = stage.kind == StageKind::cache ? read.segment.step_start() : stage.rows;

  const auto forget = [cache = stage.kind == StageKind::cache](StateRead& r) {
    r.value.topRows(cache ? r.segment.step_start() : r.value.rows()).setZero();
  };
  // A piece starts within its step, where only an engine that takes the step in chunks reads a state.
  if (read.segment.before > 0 && stage.kind != StageKind::cache) {
    rivals.add<StateRead>(Cause::state_not_read, site,
                          fmt::format("after the step's first {} tokens, it goes on from a zero {}",
                                      read.segment.before, describe(site)),
                          forget);
    return propose_layouts<StateRead>(rivals, site, stage, "read");
  }
  const bool stored = was_seen(rivals, stage);
  const std::string from_zero = fmt::format("the step starts from a zero {}", describe(site));
  rivals.add<StateRead>(Cause::state_not_read, site,
                        from_zero + (stored ? ", though the stored one is right" : ""), forget);
  if (!stored)
    rivals.add<StateRead>(Cause::state_not_written, site, from_zero, forget);  // only a tap on it could tell

  const auto reads = [&](Cause cause, const std::string& message, Matrix other) {
    rivals.add<StateRead>(cause, site, message, [node, past, other = std::move(other)](StateRead& r) {
      if (r.segment.id == node) overlay(r.value, other, past);
    });
  };
  for_each_other(rivals, stage, [&](int other, Matrix state) {
    const auto [cause, what] = relation(evidence.history(), node, other);
    if (other != parent)
      reads(cause, fmt::format("in place of {}, the step reads {}", describe(site), what), std::move(state));
  });
  if (stage.kind != StageKind::cache && evidence.has(node, stage.id) && rivals.target.check.stage != &stage) {
    reads(Cause::update_order, describe(site) + " is overwritten before it is read",
          read_state(evidence, node, stage));
  }
  propose_layouts<StateRead>(rivals, site, stage, "read");
  propose_quantised(rivals, site, read);
}

void propose(Rivals& rivals, Site site, const StateWritten& written) {
  const StageInfo& stage = rivals.stage(site);
  propose_quantised(rivals, site, written);
  propose_pads(rivals, site);
  if (rivals.target.check.stage != &stage) return;
  if (!propose_misplaced_rows(rivals, site, stage)) propose_not_written(rivals, site, stage);

  const int node = rivals.target.node;
  for_each_other(rivals, stage, [&](int other, Matrix state) {
    const auto [cause, what] = relation(rivals.of.evidence->history(), node, other);
    rivals.add<StateWritten>(cause, site, fmt::format("{} equals {}", describe(site), what),
                             [node, state = std::move(state)](StateWritten& w) {
                               if (w.segment.id == node) overlay(w.value, state, w.value.rows());
                             });
  });
  propose_layouts<StateWritten>(rivals, site, stage, "stored");
}

}  // namespace firstdiff
