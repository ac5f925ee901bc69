// The blocks between a diverging tensor and the last trace of the residual stream before it. With logits
// alone, that is the whole model. A mistake that is in all of them can still be named, by replaying them all
// under it.
#pragma once

#include "harness/diagnose/rival.h"

namespace firstdiff {

class Stretch {
 public:
  // For the case's first span. It replays the history up to there once more, since the judge keeps only the
  // diverging tensor's own block.
  Stretch(const Case& target, TensorId id);

  bool empty() const { return blocks_.empty(); }
  const std::vector<Case>& blocks() const { return blocks_; }
  // Those of each kind of block. They change every block whose stage at their site is made from tensors of
  // the same shapes.
  std::vector<Rival> rivals(const NodeRows& target) const;
  bool applies(const Rival& rival, const Window& block) const;
  Residual output(const Rival& rival, double factor, int lanes) const;  // what the last block hands on

 private:
  const Evidence& evidence_;
  std::vector<Case> blocks_;
  std::map<TensorId, CarriedPtr> earlier_;  // that the target reads, of which the blocks may not make all
};

}  // namespace firstdiff
