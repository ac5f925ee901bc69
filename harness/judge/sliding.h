// A sliding cache needs only its last rows, and engines hold them in three ways: whole, trimmed, or in a
// ring. The judge always holds a row for each position, so this finds where the engine's rows belong.
#pragma once

#include "harness/judge/case.h"

namespace firstdiff {

// The first position whose row of a traced cache is judged. The engine has dropped those before it, or no
// token sees them any more. It is 0 unless the cache slides.
Index first_judged_row(const Evidence& evidence, int node, const StageInfo& cache);

// How many more rows a traced sliding cache would need for the sequence's next token. It is 0 for any other
// tensor.
int lacking_rows(const Evidence& evidence, int node, const StageInfo& cache);

// Gives the case the states in `stored`, which are sliding caches as the engine holds them. Rows that are not
// judged come from the parent's cache or from an exact replay, for which the rest of the case must be ready.
void place_sliding_caches(Case& c, const std::map<StateKey, Matrix>& stored);

}  // namespace firstdiff
