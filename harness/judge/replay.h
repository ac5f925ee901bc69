// Replays one window in float64 from the engine's own values: once exactly, and in several noisy lanes.
// At each traced tensor every lane takes the engine's value, so an error shows where it is made and only
// there.
#pragma once

#include <functional>
#include <set>

#include "harness/judge/case.h"

namespace firstdiff {

struct Check;

// The part of a site at which a traced stage has the engine's value, on its way to the operations that read
// it.
constexpr std::string_view kAsRead = "as it is read";

// What an edit may use of the lane that it runs in.
struct LaneView {
  reference::Site site;
  std::function<Matrix()> input;        // of the window
  std::function<Matrix()> before_last;  // that input, less the last term of the layer before
  reference::Rounding& rounding;
  std::map<reference::Site, Matrix>& notes;  // for the edit itself, from one operation to a later one
};

// In one row of a contest, a column that takes the place of a better one.
struct Swap {
  reference::Contest::Key key;
  Index row, out, in;

  // NOLINTNEXTLINE(modernize-use-nullptr): clang-tidy takes the generated comparison with 0 for a pointer
  auto operator<=>(const Swap&) const = default;
};
using Swaps = std::map<Index, std::vector<Swap>>;  // by token

// What a replay has learnt of near-ties: the variance of the scores by which a layer chooses, where it was
// needed.
struct NearTies {
  Matrix of_router;
  std::map<reference::Contest::Key, Matrix> of_contests;  // without these, `swaps` are made as they are
  Swaps swaps;
};

struct ReplayOptions {
  int lanes = kLanes;  // with none, no variance is computed
  std::function<void(reference::Site, reference::Edits::Subject, const LaneView&)> edit;
  std::optional<Stage> edited;  // the stage that `edit` changes
  std::optional<Stage> only;    // the results of other stages may be nonsense
  // If not 0, a layer without caches takes each step in pieces of this many tokens, so that edits see the
  // states in between.
  Index piece = 0;
  bool outputs = false;    // Replay::outputs are wanted even without lanes
  bool unchecked = false;  // only the outputs and the states are wanted, and no checks
  // The lanes leave out attention, whose variance is then the least that they would give: see
  // attention_noise.h.
  bool closed_attention = false;
  // For a replay without lanes: Replay::near_ties, so that it can settle near-ties between experts.
  const NearTies* near_ties = nullptr;
  const std::map<StateKey, Matrix>* directions = nullptr;  // one for each check, of its shape
  // The lanes stop early once this holds for every check. It is shown the least variance that the other
  // lanes could leave, which is the one where they add nothing. The states that are not traced are then thin.
  std::function<bool(const Check&)> enough;
  const std::set<StateKey>* finished = nullptr;  // the checks that the noisy lanes may leave out
  // For a replay without lanes, it takes the place of Weights::apply.
  std::function<Matrix(reference::Site, const reference::Weights&, const Matrix& x)> multiply;
};

// A traced tensor beside its replay. An activation has the rows of the whole window.
struct Check {
  const StageInfo* stage = nullptr;
  int node = kEmpty;               // for a state
  Index offset = 0;                // the position of its first row, in a cache that is appended to
  const Matrix* engine = nullptr;  // null only for untraced logits that chose a token
  Matrix exact;
  Matrix variance;
  // By row, or empty: the errors are independent from element to element, but for one common factor of this
  // variance.
  Eigen::VectorXd factor_variance;
  // For a quantised cache, these are the replay's values, and how far the step's quantiser may move each.
  // `exact` is then the nearest that they could have come to the engine's.
  Matrix unquantised, reach;
  // By row, which for an accumulated state is by head: the variance of the error's projection on `exact`, or
  // on ReplayOptions::directions.
  Eigen::VectorXd projected_variance;
  Matrix projections;                          // those of each lane, as [lane, row], once all have run
  std::map<Index, std::string> wrong_choices;  // by row, for a choice of experts

  const Matrix& replayed() const { return reach.size() > 0 ? unquantised : exact; }
};

struct Replay {
  std::vector<Check> checks;  // they point into the Case
  NearTies near_ties;
  // Only from a replay of every stage that asked for kLanes or more:
  std::vector<Residual> outputs;  // by span
  States states;                  // of the window's own nodes, but for the caches that the trace has whole
};

Replay replay(const Case& c, const ReplayOptions& options = {});

}  // namespace firstdiff
