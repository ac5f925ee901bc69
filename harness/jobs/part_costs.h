// What a part costs to judge, by a rough count of its multiplications.
#pragma once

#include "harness/judge/selection.h"

namespace firstdiff {

// One of `count` shares, from 0, that cost about the same and have each row of `all` in each of its blocks
// once. They depend on the trace alone, so every machine cuts them alike. Throws InputError if there cannot
// be so many, unless the trace ends early; the spare ones are then empty.
Selection share_of(const Evidence& evidence, const Selection& all, int index, int count);

// If more must be replayed to reach the selection than is judged: how much, and what to trace instead.
std::string costly_replay(const Evidence& evidence, const Selection& selection);

}  // namespace firstdiff
