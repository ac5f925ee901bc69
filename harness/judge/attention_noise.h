// The noise of attention in closed form. A noisy lane costs three times what exact attention does, and in a
// long context that is nearly all of the judge's work.
#pragma once

#include "harness/judge/noise.h"

namespace firstdiff {

// The variance of a tile's result, before that is rounded, from the errors that are independent from position
// to position. It leaves out those that positions share, such as a query's, so the lanes' is no smaller. A
// tensor that passes under it passes, and any other must be judged by the lanes.
Matrix attention_variance(const Arithmetics& arithmetics, const reference::Attended& tile);

}  // namespace firstdiff
