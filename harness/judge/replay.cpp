#include "harness/judge/replay.h"

#include <algorithm>

#include "core/interrupt.h"
#include "harness/judge/lane.h"
#include "reference/parallel.h"

namespace firstdiff {
namespace {

using reference::parallel_for;
using reference::Segment;

constexpr int kFewestLanes = 2;
constexpr int kLanesAtOnce = 4;  // each holds a copy of the window

Check make_check(const Case& c, StateKey key, Matrix exact) {
  const auto [node, stage] = key;
  Check check{&c.evidence->table.at({c.window.index, stage}), node, nullptr, std::move(exact)};
  if (node != kEmpty) {
    check.engine = &c.states.at(key)->in(0);
  } else if (c.tapped.contains(stage)) {
    check.engine = &c.tapped.at(stage);
  }
  return check;
}

// The lanes' squared distances from the exact value, summed in the order of the lanes, so that the result
// does not depend on the threads.
class Spread {
 public:
  Spread(Check& check, DType type, const Matrix* closed_form)
      : check_(check), type_(type), closed_(closed_form != nullptr) {
    if (closed_) check.variance = *closed_form + rounding_variance(type, check.exact);
  }

  void add(const LaneResult& lane) {
    if (closed_) return;
    const Matrix &noisy = lane.computed.at({check_.node, check_.stage->id.stage}), &exact = check_.exact;
    if (squares_.size() == 0) {
      squares_ = (noisy - exact).cwiseAbs2();
      projected_.setZero(exact.rows());
    } else {
      squares_ += (noisy - exact).cwiseAbs2();
    }
    for (Index head = 0; head < exact.rows() && check_.stage->kind == StageKind::accumulated; ++head)
      projected_[head] += std::pow((noisy.row(head) - exact.row(head)).dot(exact.row(head)), 2);
  }

  void set_variance(int lanes) {
    if (closed_) return;
    check_.variance = at_least_one_rounding(type_, check_.exact, squares_, 1.0 / lanes);
    check_.projected_variance = projected_ / lanes;
  }

  bool settled = false;  // more lanes can only add to the variance, so it stays so

 private:
  Check& check_;
  DType type_;
  bool closed_;
  Matrix squares_;
  Eigen::VectorXd projected_;
};

// Whether a later window starts from something that is not traced, and so needs it from every lane.
bool hands_on_lanes(const Case& c, const LaneResult& exact) {
  if (c.window.part == Window::embed) return !c.tapped.contains(Stage::embed);
  for (const auto& [id, unused] : exact.read_later) {
    if (!c.tapped.contains(id.stage)) return true;
  }
  return c.window.part == Window::layer && !(exact.untraced.empty() && c.tapped.contains(Stage::output) &&
                                             c.tapped.contains(Stage::mixer_residual));
}

// Gives each check its variance. The first kLanes lanes join `kept`, without their checked tensors.
void run_noisy_lanes(const Case& c, const ReplayOptions& options, const Exact& exact, const Chooser& chooser,
                     std::vector<Check>& checks, std::vector<LaneResult>& kept) {
  std::vector<Spread> spreads;
  for (Check& check : checks) {
    const Stage stage = check.stage->id.stage;
    const auto closed = exact.closed_form.find(stage);
    spreads.emplace_back(check, c.arithmetics.of(stage).type,
                         closed == exact.closed_form.end() ? nullptr : &closed->second);
  }
  const bool may_stop = options.enough && !hands_on_lanes(c, kept[0]);
  int done = 0;
  while (done < options.lanes && !(may_stop && done > 0 && std::ranges::all_of(spreads, &Spread::settled))) {
    std::vector<LaneResult> batch(
        std::min(options.lanes - done, may_stop && done < kLanesAtOnce ? kFewestLanes : kLanesAtOnce));
    parallel_for(std::ssize(batch), [&](Index i) {
      batch[i] = run_noisy_lane(c, options, done + 1 + static_cast<int>(i), exact, chooser);
    });
    done += static_cast<int>(batch.size());
    parallel_for(std::ssize(checks), [&](Index i) {
      Spread& spread = spreads[i];
      for (const LaneResult& lane : batch) spread.add(lane);
      if (!may_stop || spread.settled || done == options.lanes) return;
      spread.set_variance(options.lanes);
      spread.settled = options.enough(checks[i]);
    });
    for (LaneResult& lane : batch) {
      lane.computed.clear();
      if (std::ssize(kept) <= kLanes) kept.push_back(std::move(lane));
    }
  }
  parallel_for(std::ssize(checks), [&](Index i) { spreads[i].set_variance(done); });
}

void keep_outputs(const Case& c, std::vector<LaneResult>& lanes, Replay& out) {
  const auto rows_of = [&](const std::function<const Matrix&(const LaneResult&)>& pick, Stage stage,
                           const Segment& segment) {
    std::vector<Matrix> rows(c.tapped.contains(stage) ? 1 : lanes.size());
    for (size_t i = 0; i < rows.size(); ++i) rows[i] = pick(lanes[i]).middleRows(segment.first, segment.rows);
    return carry(std::move(rows));
  };
  for (const Segment& segment : c.window.segments(c.evidence->history())) {
    if (c.window.part == Window::embed) {
      out.outputs.push_back({rows_of(&LaneResult::h, Stage::embed, segment)});
    } else if (c.window.part == Window::layer) {
      out.outputs.push_back({rows_of(&LaneResult::h, Stage::output, segment),
                             rows_of(&LaneResult::before_mlp, Stage::mixer_residual, segment),
                             c.inputs[out.outputs.size()].earlier});
      for (const auto& kept : lanes[0].read_later) {
        const TensorId id = kept.first;
        out.outputs.back().earlier[id] =
            rows_of([id](const LaneResult& lane) -> const Matrix& { return lane.read_later.at(id); },
                    id.stage, segment);
      }
    }
  }
  out.states = c.states;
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
  Exact exact(c, options);
  std::vector<LaneResult> lanes;
  lanes.push_back(run_lane(c, options, 0, exact, router.chooser()));
  Replay out;
  for (auto& [key, value] : lanes[0].computed) {
    if (!options.only || options.only == key.second)
      out.checks.push_back(make_check(c, key, std::move(value)));
  }
  if (options.lanes == 0) return out;
  for (Check& check : out.checks) {
    if (check.stage->chosen > 0) check.wrong_choices = router.wrong_choices();
  }
  out.score_variance = router.score_variance();
  run_noisy_lanes(c, options, exact, router.chooser(), out.checks, lanes);
  if (options.lanes >= kLanes) keep_outputs(c, lanes, out);
  return out;
}

}  // namespace firstdiff
