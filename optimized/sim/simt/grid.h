// Runs the blocks of a kernel, one after another.
#pragma once

#include <optional>

#include "optimized/sim/runtime/guarded_buffer.h"
#include "optimized/sim/simt/block.h"

namespace firstdiff::sim {

// Every block finds `shared` poisoned. After a fault, `current` names the block and the thread.
std::optional<Fault> run_grid(const KernelCall& call, GuardedBuffer& shared);

}  // namespace firstdiff::sim
