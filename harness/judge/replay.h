// Replays one window in float64 from the engine's own values: once exactly, and in several noisy lanes.
// At each traced tensor every lane takes the engine's value, so an error shows where it is made and only
// there.
#pragma once

#include <functional>
#include <memory>

#include "harness/judge/window.h"

namespace firstdiff {

constexpr int kLanes = 16;  // the noisy ones

// A value that outlives its window: the engine's if it is traced, else one for each lane, the exact one
// first.
struct Carried {
  std::vector<Matrix> lanes;

  bool traced() const { return lanes.size() == 1; }
  const Matrix& in(int lane) const { return lanes[traced() || lane == 0 ? 0 : 1 + (lane - 1) % kLanes]; }
};
using CarriedPtr = std::shared_ptr<const Carried>;

// One node's rows between two layers.
struct Residual {
  CarriedPtr h;
  CarriedPtr before_mlp;  // the last layer's mixer_residual; null after the embedding
};

using StateKey = std::pair<int, Stage>;  // node and stage
using States = std::map<StateKey, CarriedPtr>;

// All that a window's replay needs.
struct Case {
  // `residuals` is by node; `known` has the states of every earlier node that may be a parent.
  Case(const Evidence& evidence, Window from, const std::vector<Residual>& residuals, const States& known);

  const Evidence* evidence;
  Window window;
  Arithmetics arithmetics;
  std::vector<Residual> inputs;  // by span
  std::map<Stage, Matrix> tapped;
  States states;  // of the parents, and the traced ones of the window's own nodes
};

// What an edit may use of the lane that it runs in.
struct LaneView {
  std::function<Matrix()> input;       // of the window
  std::function<Matrix()> before_mlp;  // that input, less the MLP term of the layer before
  reference::Rounding& rounding;
};

struct ReplayOptions {
  int lanes = kLanes;  // with none, no variance is computed
  std::function<void(reference::Site, reference::Edits::Subject, const LaneView&)> edit;
  std::optional<Stage> edited;  // the stage that `edit` changes
  std::optional<Stage> only;    // the results of other stages may be nonsense
};

// A traced tensor beside its replay. An activation has the rows of the whole window.
struct Check {
  const StageInfo* stage = nullptr;
  int node = kEmpty;               // for a state
  const Matrix* engine = nullptr;  // null only for untraced logits that chose a token
  Matrix exact;
  Matrix variance;
  // For an accumulated state, by head: the variance of the error's projection on `exact`.
  Eigen::VectorXd projected_variance;
};

struct Replay {
  std::vector<Check> checks;  // they point into the Case
  // Only from a replay with kLanes or more:
  std::vector<Residual> outputs;  // by span
  States states;                  // of the window's own nodes
};

Replay replay(const Case& c, const ReplayOptions& options = {});

// The engine's state, with a cache cut or padded with zeros to the node's length unless `whole`.
Matrix read_state(const Evidence& evidence, int node, const StageInfo& stage, bool whole = false);

}  // namespace firstdiff
