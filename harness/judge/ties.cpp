#include "harness/judge/ties.h"

#include <algorithm>

#include "harness/judge/comparison.h"
#include "harness/judge/lane.h"
#include "reference/linalg/parallel.h"

namespace firstdiff {
namespace {

using reference::Contest;

// For one choice of one token. It bounds the work where many scores are equal, or the noise is very wide.
constexpr int kMostTrials = 96;

// If both columns are picked, they change places.
void swap_pick(reference::Picks& picks, Index row, Index out, Index in) {
  for (Index& pick : picks.row(row)) pick = pick == out ? in : pick == in ? out : pick;
}

// Of the first misfit that a swap changes, since a bug may spoil a later tensor. Two replays of the same
// choices differ in their last digits.
double first_gain(const reference::Block& before, const reference::Block& after) {
  for (Index i = 0; i < before.size(); ++i) {
    if (const double gain = before(0, i) - after(0, i); std::abs(gain) > 1e-6 * before(0, i) + 1e-20)
      return gain;
  }
  return 0;
}

}  // namespace

Ties::Ties(const Case& c, const ReplayOptions& options) : case_(c), options_(options) {
  if (c.window.part != Window::layer || !c.evidence->model.chooses(c.window.index)) return;
  if (options.lanes > 0) {
    measure_scores();
  } else if (options.near_ties) {
    variances_ = options.near_ties->of_contests;
    if (variances_.empty()) made_ = options.near_ties->swaps;
  }
  if (!variances_.empty()) fit();
}

void Ties::choose(int lane, Contest& contest) {
  if (lane == 0) {
    for (const auto& [token, swaps] : made_) {
      for (const Swap& swap : swaps) {
        if (swap.key == contest.key && swap.row < contest.picks.rows())
          swap_pick(contest.picks, swap.row, swap.out, swap.in);
      }
    }
    const size_t order = seen_.contains(contest.key) ? seen_.at(contest.key).order : seen_.size();
    seen_[contest.key] = {order, contest.scores, contest.picks, contest.tokens};
    return;
  }
  const auto found = seen_.find(contest.key);
  if (found == seen_.end() || found->second.picks.rows() != contest.picks.rows())
    return;  // it follows a turn
  const Seen& exact = found->second;
  for (Index row = 0; row < contest.picks.rows(); ++row) {
    const Swap* turn = nullptr;
    if (const auto doubt = in_doubt_.find(contest.tokens[row]); doubt != in_doubt_.end()) {
      // The tokens start at different swaps, so that their flips do not go together.
      const size_t place = (lane + 7 * doubt->first) % (doubt->second.size() + 1);
      if (place < doubt->second.size()) turn = &doubt->second[place];
    }
    if (turn && seen_.at(turn->key).order < exact.order) continue;  // its scores follow from another choice
    contest.picks.row(row) = exact.picks.row(row);
    if (turn && turn->key == contest.key && turn->row == row)
      swap_pick(contest.picks, row, turn->out, turn->in);
  }
}

void Ties::measure_scores() {
  const ReplayOptions probe{.edit = options_.edit, .edited = options_.edited, .only = options_.only};
  std::vector<std::map<Key, Matrix>> scores(kLanes + 1);
  const Chooser watching{.choose = [&](int lane, Contest& contest) {
    scores[lane][contest.key] = contest.scores;
    choose(lane, contest);
  }};
  Exact exact(case_, probe);
  run_lane(case_, probe, 0, exact, watching, [](StateKey, const Matrix&) {});
  if (seen_.empty()) return;
  reference::parallel_for(
      kLanes, [&](Index i) { run_noisy_lane(case_, probe, static_cast<int>(i) + 1, exact, watching); });
  for (const auto& [key, right] : scores[0]) {
    Matrix variance = Matrix::Zero(right.rows(), right.cols());
    for (const auto& lane : scores) variance += (lane.at(key) - right).cwiseAbs2() / kLanes;
    // A mask's huge values have no noise that matters. The others have much the same, which few lanes may
    // miss.
    variance = (right.array().abs() < 1e30 && variance.array().isFinite()).select(variance, 0);
    variances_[key] =
        variance.cwiseMax(Eigen::VectorXd(variance.rowwise().mean()).replicate(1, variance.cols()));
  }
}

std::pair<Matrix, Matrix> Ties::misfits() {
  const ReplayOptions probe{.lanes = 0, .edit = options_.edit, .only = options_.only};
  const std::vector<Stage>& tapped = case_.window.tapped;
  Matrix sums = Matrix::Zero(case_.window.rows(), std::ssize(tapped));
  Exact exact(case_, probe);
  LaneResult result = run_lane(
      case_, probe, 0, exact, {.choose = [this](int lane, Contest& contest) { choose(lane, contest); }},
      [&](StateKey key, const Matrix& value) {
        if (key.first != kEmpty || value.size() == 0) return;
        const auto engine = case_.tapped.at(key.second).array();
        // Rounding is relative, so an outlier channel must not decide.
        const Matrix size = engine.abs().colwise() + (engine.abs().rowwise().mean() + 1e-300);
        sums.col(std::ranges::find(tapped, key.second) - tapped.begin()) =
            ((engine - value.array()) / size.array()).matrix().rowwise().squaredNorm();
      });
  return {std::move(sums), std::move(result.h)};
}

Swaps Ties::within_noise() const {
  std::map<Index, std::multimap<double, Swap>> by_gap;
  for (const auto& [key, seen] : seen_) {
    const auto variance = variances_.find(key);
    if (variance == variances_.end() || variance->second.size() != seen.scores.size()) continue;
    for (Index row = 0; row < seen.scores.rows(); ++row) {
      for (Index in = 0; in < seen.scores.cols() && seen.tokens[row] >= 0; ++in) {
        const bool is_picked = (seen.picks.row(row).array() == in).any();
        // A sort picks every column, and then the order is what may be otherwise.
        if ((is_picked && seen.picks.cols() < seen.scores.cols()) || !(seen.scores(row, in) > -1e30))
          continue;
        for (const Index out : seen.picks.row(row)) {
          if (out == in) break;
          const double gap = seen.scores(row, out) - seen.scores(row, in),
                       noise = std::sqrt(variance->second(row, out) + variance->second(row, in));
          if (gap <= kAlarm * noise)
            by_gap[seen.tokens[row]].insert({gap / (noise + 1e-300), {key, row, out, in}});
        }
      }
    }
  }
  Swaps swaps;
  for (const auto& [token, sorted] : by_gap) {
    for (const auto& [gap, swap] : sorted) swaps[token].push_back(swap);
  }
  return swaps;
}

// Each replay tries one swap for every token that has one left.
void Ties::fit() {
  auto [best, best_output] = misfits();
  Swaps open = within_noise();
  std::map<Index, std::set<Swap>> tried;  // by token, since its last gain
  for (std::map<std::pair<Index, Key>, int> trials;;) {
    std::vector<Index> trying;
    for (const auto& each : open) {
      const Index token = each.first;
      const std::vector<Swap>& swaps = each.second;
      std::set<Swap>& own = tried[token];
      const auto next = std::ranges::find_if(swaps, [&](const Swap& swap) {
        return !own.contains(swap) && trials[{token, swap.key}] < kMostTrials;
      });
      if (next == swaps.end()) continue;
      own.insert(*next);
      ++trials[{token, next->key}];
      made_[token].push_back(*next);
      trying.push_back(token);
    }
    if (trying.empty()) break;
    const auto [now, output] = misfits();
    Swaps after = within_noise();
    for (const Index token : trying) {
      const double gain = first_gain(best.row(token), now.row(token));
      if (gain > 0) {
        best.row(token) = now.row(token);
        best_output.row(token) = output.row(token);
        const Swap& made = made_[token].back();
        tried[token] = {{made.key, made.row, made.in, made.out}};
        open[token] = std::move(after[token]);
        in_doubt_.erase(token);
        continue;
      }
      if (gain == 0 && !output.row(token).isApprox(best_output.row(token)))
        in_doubt_[token].push_back(made_[token].back());
      made_[token].pop_back();
    }
  }
  for (const auto& [token, swaps] : open) {
    for (const Swap& swap : swaps) {
      if (!tried[token].contains(swap)) in_doubt_[token].push_back(swap);
    }
  }
}

}  // namespace firstdiff
