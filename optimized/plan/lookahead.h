#pragma once

#include "optimized/plan/plan.h"

namespace firstdiff::gpu {

// Tells each matrix-vector product of a decode plan which weights the next one reads first. That changes no
// result. It follows any edit of the plan, so that it names the weights that are really read.
void link_products(Plan& plan, const Device& device);

}  // namespace firstdiff::gpu
