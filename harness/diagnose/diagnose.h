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
};

Diagnosis diagnose(const Case& c, const Comparison& first);

}  // namespace firstdiff
