// What the windows so far hand on to later ones: the tensors between blocks, and the current layer's states.
#pragma once

#include "harness/judge/replay.h"

namespace firstdiff {

class Handover {
 public:
  struct LayerStates {
    States of_nodes;
    States midway;  // after the latest piece of a long step

    bool are_thin() const;  // see Carried
  };

  explicit Handover(const Evidence& evidence);

  // What it does not hold comes from the trace, so the blocks before need not have been replayed.
  Scene scene(Window window) const;
  void take(const Window& window, const Replay& replayed);
  // Lets go of what this window and the earlier ones of its layer started from.
  void forget_inputs(const Window& window);

  // For a piece that has not been taken yet: the scene of its whole step. Null if that is too long, or if the
  // other pieces' inputs are not at hand.
  std::shared_ptr<const Scene> whole_step(const Window& piece) const;

  LayerStates states;

 private:
  using Key = std::tuple<TensorId, int, int>;  // with the node and the first row

  CarriedPtr rows_of(TensorId id, const Span& span, int earlier_rows) const;  // null if there are none
  std::optional<TensorId> before_last_of(int layer) const;

  const Evidence& evidence_;
  int piece_rows_, longest_whole_step_;
  bool is_long_;  // what the trace has is then read again, and not held
  std::map<Key, CarriedPtr> values_;
};

}  // namespace firstdiff
