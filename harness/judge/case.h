// All that the replay of one window starts from.
#pragma once

#include <memory>

#include "harness/judge/window.h"

namespace firstdiff {

constexpr int kLanes = 16;  // the noisy ones

// A value that outlives its window: the engine's if it is traced, else one for each lane, the exact one
// first.
struct Carried {
  std::vector<Matrix> lanes;
  int first = 0;  // of an activation: the row of its node that it starts at

  bool traced() const { return lanes.size() == 1; }
  // Where the lanes stopped early, the others borrow their values.
  bool is_thin() const { return !traced() && std::ssize(lanes) <= kLanes; }
  const Matrix& in(int lane) const {
    return lanes[traced() || lane == 0 ? 0 : 1 + (lane - 1) % (lanes.size() - 1)];
  }
};
using CarriedPtr = std::shared_ptr<const Carried>;

CarriedPtr carry(std::vector<Matrix> lanes, int first = 0);
CarriedPtr as_traced(Matrix value, int first = 0);

// A span's rows between two layers, and maybe more of its node's.
struct Residual {
  CarriedPtr h;
  CarriedPtr before_last;                  // h without the last layer's last term; null if there is none
  std::map<TensorId, CarriedPtr> earlier;  // the stages that later layers read
};

using StateKey = std::pair<int, Stage>;  // node and stage
using States = std::map<StateKey, CarriedPtr>;

// What earlier windows hand on. It is small, so a divergence can keep its scene until it is diagnosed.
struct Scene {
  Window window;
  std::vector<Residual> inputs;  // by span
  // Of the parents, but for those that the trace has. A piece finds under its node's parent what the piece
  // before it left.
  States states;
  // For each span that appends to a traced cache: that cache, maybe with the rows of later steps.
  std::map<StateKey, std::shared_ptr<const Matrix>> caches;
  std::shared_ptr<const Scene> whole_step;  // of a divergence in a piece, unless the step is too long
};

// A scene with the window's own part of the trace, whose states join those of the parents. Of a cache that a
// span appends to, they have only the new rows.
struct Case : Scene {
  Case(const Evidence& evidence, Scene scene);

  bool has_every_row(Stage stage) const { return tapped.contains(stage) && !window.has_last_only(stage); }
  // Whether every lane goes on from the very same value: the engine's.
  bool is_given(Stage stage) const { return has_every_row(stage) && !size_of_terms.contains(stage); }

  const Evidence* evidence;
  Arithmetics arithmetics;
  // A row that the trace lacks is zero here, and also in the replays that are compared with it. So it has no
  // error, under any hypothesis.
  std::map<Stage, Matrix> tapped;
  std::map<Stage, Matrix> size_of_terms;  // of those that are sums over ranks: see Trace
};

// Rows of a traced tensor, as they are stored. Any thread may call it.
Matrix read_rows(const Evidence& evidence, int node, const StageInfo& stage, Index first, Index count);

// The engine's state, with a cache cut or padded with zeros to the node's length unless `whole`. A sliding
// one that has fewer rows is taken to hold the last positions in order.
Matrix read_state(const Evidence& evidence, int node, const StageInfo& stage, bool whole = false);

}  // namespace firstdiff
