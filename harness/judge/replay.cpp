#include "harness/judge/replay.h"

#include <algorithm>
#include <atomic>
#include <deque>

#include "core/interrupt.h"
#include "harness/judge/lane.h"
#include "harness/judge/quantiser.h"
#include "harness/judge/spread.h"
#include "harness/judge/ties.h"
#include "reference/linalg/parallel.h"

namespace firstdiff {
namespace {

using reference::parallel_for;
using reference::Segment;

constexpr int kFewestLanes = 2;
constexpr int kLanesAtOnce = 4;  // one that runs ahead holds its tensors until the others catch up

Check make_check(const Case& c, StateKey key, Matrix exact) {
  const auto [node, stage] = key;
  Check check{&c.evidence->schema.at({c.window.index, stage}), node, 0, nullptr, std::move(exact)};
  if (node != kEmpty) {
    check.engine = &c.states.at(key)->in(0);
    if (c.caches.contains(key))
      check.offset = c.evidence->history()[node].position + c.window.span_of(node).first;
    if (const Arithmetic& arithmetic = c.arithmetics.of(stage); arithmetic.cache) {
      const Index rows = newly_quantised_rows(c, node, stage);
      check.unquantised = check.exact;
      Matrix reach;
      check.exact.bottomRows(rows) =
          nearest_quantised(*arithmetic.cache, arithmetic.type, check.unquantised.bottomRows(rows),
                            check.engine->bottomRows(rows), reach);
      check.reach.setZero(check.exact.rows(), check.exact.cols());
      check.reach.bottomRows(rows) = reach;
    }
  } else if (c.tapped.contains(stage)) {
    check.engine = &c.tapped.at(stage);
  }
  return check;
}

// Whether a later block starts from something that is not traced, and so needs it from every lane.
bool hands_on_lanes(const Case& c, const LaneResult& exact) {
  for (const auto& [id, unused] : exact.read_later) {
    if (!c.is_given(id.stage)) return true;
  }
  return c.window.part <= Window::layer && c.window.rows() > 0 &&
         !c.is_given(c.window.part == Window::embed ? Stage::embed : Stage::output);
}

bool all_settle(std::deque<Spread>& spreads, const ReplayOptions& options) {
  std::atomic<bool> all = true;
  parallel_for(std::ssize(spreads), [&](Index i) {
    if (!spreads[i].settle(options.lanes, options.enough)) all = false;
  });
  return all;
}

// Gives each check its variance. The first kLanes lanes join `kept`.
void run_noisy_lanes(const Case& c, const ReplayOptions& options, Exact& exact, const Chooser& chooser,
                     std::vector<Check>& checks, std::vector<LaneResult>& kept) {
  std::deque<Spread> spreads;
  std::map<StateKey, Spread*> by_key;
  for (Check& check : checks) {
    const Stage stage = check.stage->id.stage;
    auto closed = exact.closed_form.extract(stage);
    if (exact.factor_variance.contains(stage)) check.factor_variance = exact.factor_variance.at(stage);
    const StateKey key{check.node, stage};
    by_key[key] = &spreads.emplace_back(check, c.arithmetics.of(stage).type,
                                        options.directions ? options.directions->at(key) : check.exact,
                                        closed ? std::optional(std::move(closed.mapped())) : std::nullopt);
  }
  const bool may_stop = options.enough && !hands_on_lanes(c, kept[0]);
  std::set<StateKey> finished;
  ReplayOptions of_lanes = options;
  of_lanes.finished = &finished;
  for (int done = 0; done < options.lanes;) {
    for (const auto& [key, spread] : by_key) {
      if (done > 0 && may_stop && spread->is_final()) finished.insert(key);
    }
    std::vector<LaneResult> batch(std::min(options.lanes - done, may_stop ? kFewestLanes : kLanesAtOnce));
    parallel_for(std::ssize(batch), [&](Index i) {
      const int lane = done + 1 + static_cast<int>(i);
      batch[i] = run_noisy_lane(c, of_lanes, lane, exact, chooser, [&](StateKey key, Matrix noisy) {
        if (by_key.contains(key)) by_key.at(key)->add(lane, std::move(noisy));
      });
    });
    done += static_cast<int>(batch.size());
    for (LaneResult& lane : batch) {
      if (c.window.part <= Window::layer && !options.only && std::ssize(kept) <= kLanes)
        kept.push_back(std::move(lane));
    }
    if (may_stop && done < options.lanes && all_settle(spreads, options)) break;
  }
  parallel_for(std::ssize(spreads), [&](Index i) { spreads[i].finish(); });
  for (Check& check : checks) {
    const Stage stage = check.stage->id.stage;
    if (const auto sizes = c.size_of_terms.find(stage); sizes != c.size_of_terms.end())
      add_rounding_variance(c.arithmetics.of(stage).type, sizes->second.topRows(check.exact.rows()),
                            check.variance);
  }
}

void keep_outputs(const Case& c, std::vector<LaneResult>& lanes, Replay& out) {
  const auto rows_of = [&](const std::function<const Matrix&(const LaneResult&)>& pick, Stage stage,
                           const Segment& segment) {
    std::vector<Matrix> rows(c.is_given(stage) ? 1 : lanes.size());
    for (size_t i = 0; i < rows.size(); ++i) rows[i] = pick(lanes[i]).middleRows(segment.first, segment.rows);
    return carry(std::move(rows), static_cast<int>(segment.before));
  };
  for (const Segment& segment : c.window.segments(c.evidence->history())) {
    if (c.window.part == Window::embed) {
      out.outputs.push_back({rows_of(&LaneResult::h, Stage::embed, segment)});
    } else if (c.window.part == Window::layer) {
      const auto before_last = stage_before_last(c.evidence->schema, c.window.index);
      out.outputs.push_back({rows_of(&LaneResult::h, Stage::output, segment),
                             before_last ? rows_of(&LaneResult::before_last, *before_last, segment) : nullptr,
                             c.inputs[out.outputs.size()].earlier});
    }
    for (const auto& kept : lanes[0].read_later) {
      const TensorId id = kept.first;
      out.outputs.back().earlier[id] =
          rows_of([id](const LaneResult& lane) -> const Matrix& { return lane.read_later.at(id); }, id.stage,
                  segment);
    }
  }
  for (const auto& [key, state] : c.states) {
    if (c.window.has(key.first) &&
        !is_whole_cache(*c.evidence, key.first, c.evidence->schema.at({c.window.index, key.second})))
      out.states[key] = state;
  }
  for (const auto& [key, unused] : lanes[0].untraced) {
    std::vector<Matrix> values(lanes.size());
    for (size_t i = 0; i < lanes.size(); ++i) values[i] = std::move(lanes[i].untraced.at(key));
    out.states[key] = carry(std::move(values));
  }
}

}  // namespace

Replay replay(const Case& c, const ReplayOptions& options) {
  poll_interrupt();
  Router router(c, options);
  Ties ties(c, options);
  Chooser chooser = router.chooser();
  chooser.choose = std::bind_front(&Ties::choose, &ties);
  Exact exact(c, options);
  std::vector<LaneResult> lanes;
  lanes.push_back(run_lane(c, options, 0, exact, chooser));
  Replay out;
  for (auto& [key, value] : lanes[0].computed) {
    if (options.only ? options.only == key.second : !options.unchecked)
      out.checks.push_back(make_check(c, key, std::move(value)));
  }
  if (options.lanes == 0 && options.outputs) keep_outputs(c, lanes, out);
  if (options.lanes == 0) return out;
  for (Check& check : out.checks) {
    if (check.stage->chosen > 0) check.wrong_choices = router.wrong_choices();
  }
  out.near_ties = {router.score_variance(), ties.variances(), ties.swaps()};
  run_noisy_lanes(c, options, exact, chooser, out.checks, lanes);
  if (options.lanes >= kLanes && !options.only) keep_outputs(c, lanes, out);
  return out;
}

}  // namespace firstdiff
