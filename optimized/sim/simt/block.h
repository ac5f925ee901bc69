// Runs the threads of one block at a time, as fibers.
#pragma once

#include <cuda_runtime.h>

#include <optional>

#include "optimized/sim/simt/picker.h"

namespace firstdiff::sim {

inline constexpr unsigned kMaxThreadsPerBlock = 1024;

// Why a block stopped early. Plain data, since a signal handler fills it in.
struct Fault {
  cudaError_t code;
  const char* what;
  std::optional<const void*> address;
};

// Prepares for the blocks of one kernel. `call` must outlive them.
void begin_kernel(const KernelCall& call, Picker picker);

// Runs the block that `current` names. After a fault, `current` names the thread too.
std::optional<Fault> run_block();

// From a thread of the running block: drops all its threads and makes run_block return the fault.
[[noreturn]] void abandon_block(Fault fault);

// Whether the calling host thread is inside run_block.
bool in_block();

}  // namespace firstdiff::sim
