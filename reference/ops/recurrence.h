// What the scans have in common.
#pragma once

#include "reference/pass.h"

namespace firstdiff::reference {

// Whether the engine's values replace all that a scan would make of a segment, or without one, of the pass.
bool skips_scan(const Pass& pass, const Segment* segment = nullptr);

// S ← decay · S + change, for the token that is `row` among those of the pass.
void add_to_state(Pass& pass, std::span<double> S, Index row, double decay, const Matrix& change);

}  // namespace firstdiff::reference
