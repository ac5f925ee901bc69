// A reference that is a PyTorch model's own source, by way of the graphs of its forward passes.
//
// What the model is, is what it computes for a whole sequence at once. Its code for going on from a cache is
// used only for the layers in which it gives the same values. The others are replayed from all their earlier
// inputs, so a bug in that code is never blamed on an engine.
#pragma once

#include "reference/reference.h"
#include "reference/traced/graph.h"

namespace firstdiff::reference::traced {

// With `narrow`, the model believes that its activations have 16 bits, so that its casts show what it keeps
// in f32. Both methods throw InputError for source that cannot be traced.
class Tracer {
 public:
  virtual ~Tracer() = default;
  virtual GraphPtr whole(const std::vector<int32_t>& tokens, bool narrow) const = 0;
  // For each step that has tokens, the pass that goes on from the model's cache; null if there is none.
  virtual std::vector<GraphPtr> stepwise(std::span<const Step> steps, bool narrow) const = 0;
};

// The result has blocks only once it is prepared.
std::shared_ptr<const Reference> make_reference(ModelFacts facts, std::shared_ptr<const Tracer> tracer);

}  // namespace firstdiff::reference::traced
