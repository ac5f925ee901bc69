// Finds the steps that only append to a layer's caches. A run of them needs one copy of each cache, where
// otherwise every step would copy and compare all rows again.
#pragma once

#include "harness/judge/evidence.h"

namespace firstdiff {

// By node: it goes on from the node before it, which nothing else does, and the trace shows no change to that
// node's rows of any cache. Short caches are left out, as there is nothing to gain, and so are sliding ones.
std::vector<bool> only_appends(const Evidence& evidence, int layer);

}  // namespace firstdiff
