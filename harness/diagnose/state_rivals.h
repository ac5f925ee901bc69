// What state_rivals.cpp and row_rivals.cpp share.
#pragma once

#include "harness/diagnose/rival.h"

namespace firstdiff {

// Copies up to `rows` rows from the top of `other`.
void overlay(Matrix& state, const Matrix& other, Index rows);

// What a node's slot held before the step. No rows for an empty slot, and nothing if it is not known.
std::optional<Matrix> content_before(const Rivals& rivals, int node, const StageInfo& stage);

// For a cache or window that has diverged. True if a cache's new rows were found in another place.
bool propose_misplaced_rows(Rivals& rivals, Site site, const StageInfo& stage);

}  // namespace firstdiff
