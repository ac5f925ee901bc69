// Names the cause of the first divergence, but only one whose hypothesis explains the data.
#pragma once

#include "harness/judge/judge.h"

namespace firstdiff {

struct Diagnosis {
  Cause cause = Cause::unexplained;
  std::string message;
  std::vector<Cause> candidates;   // several that the taps cannot separate
  std::vector<std::string> sites;  // the operations that one cause fits equally well, if there are several
  std::string extent;              // which tokens, heads and channels are wrong
  std::optional<reference::Site> site;  // of the best explanation
  std::string source;       // the line of a traced model that it is on; else the line that makes the tensor
  std::vector<int> layers;  // that have the mistake, if it lies before the tensor's own
};

// How far the search goes where the usual rivals leave doubt.
enum class Effort {
  usual,  // no further
  brief,  // only if that is cheap
  full,   // and also into the layers before, if those are not traced
};

Diagnosis diagnose(const Case& c, const Comparison& first, Effort effort);

// For a run's first divergence, where that is unexplained and every layer diverges in its step: what that
// says of the engine's weights.
void suspect_other_weights(const Case& c, const Comparison& first, Diagnosis& diagnosis);

}  // namespace firstdiff
