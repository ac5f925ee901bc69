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
  std::string source;  // the line of a traced model that it is on; else the line that makes the tensor
};

Diagnosis diagnose(const Case& c, const Comparison& first);

// For a run's first divergence, where that is unexplained: what the whole step says of the engine's weights.
void suspect_other_weights(const Case& c, const Judgement& judgement, Diagnosis& diagnosis);

}  // namespace firstdiff
