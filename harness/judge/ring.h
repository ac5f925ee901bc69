// A sliding cache that has dropped rows may be a ring. The judge finds its turn by a replay of the step that
// wrote it. A part of a trace starts from a step that is not replayed, so there the trace itself must show
// it.
#pragma once

#include "harness/judge/window.h"

namespace firstdiff {

// For a traced cache that has dropped rows: whether the trace has the newest row as it was computed, or some
// of the same rows once more after the next step.
bool shows_turn(const Evidence& evidence, int node, const StageInfo& cache);

// The engine's state after a node that is not replayed. A cache has a row for each position.
Matrix read_start(const Evidence& evidence, int node, const StageInfo& state);

}  // namespace firstdiff
