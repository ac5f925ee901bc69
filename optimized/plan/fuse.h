#pragma once

#include "optimized/plan/plan.h"

namespace firstdiff::gpu {

// Makes one operation of two neighbours in a decode plan, wherever that gives the same bits in every stage
// and state. It goes by their parameters alone, so it can follow any edit of the plan.
//
//   MatVec, then a Conv or an Argmax of one of its projections     MatVecAndSequel, named as the first
//   RopeAndCache, then Attend                                      RopeAndAttend, named as the second
//   SwiGlu as a plain product, then a Conv of it                   Conv, named as the second
void fuse_neighbours(Plan& plan);

}  // namespace firstdiff::gpu
