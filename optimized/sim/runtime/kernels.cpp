// Kernel launches: what is checked before one is queued, and after it has run.
#include <cuda_runtime.h>

#include <boost/core/demangle.hpp>
#include <cstring>
#include <map>
#include <utility>

#include "optimized/sim/launch_log.h"
#include "optimized/sim/runtime/errors.h"
#include "optimized/sim/simt/grid.h"

namespace firstdiff::sim {
namespace {

constexpr size_t kSharedAlignment = 16;

template <class Triple>
std::string show(Triple value) {
  return fmt::format("({}, {}, {})", value.x, value.y, value.z);
}

// Kernels are hidden symbols, so the parameter types are the nearest thing to a name.
std::string show_kernel(const KernelCall& call) {
  return fmt::format("kernel {} with grid {} and block {}", boost::core::demangle(call.signature->name()),
                     show(call.shape.grid), show(call.shape.block));
}

bool fits(dim3 size, dim3 limit) {
  return size.x >= 1 && size.y >= 1 && size.z >= 1 && size.x <= limit.x && size.y <= limit.y &&
         size.z <= limit.z;
}

void check_shape(const Device& device, const KernelCall& call) {
  const auto& [grid, block, shared_bytes] = call.shape;
  if (!fits(block, kMaxBlock) || block.x * block.y * block.z > kMaxThreadsPerBlock) {
    throw Failure(cudaErrorInvalidConfiguration, "block {} must have 1 to {} threads, within {}", show(block),
                  kMaxThreadsPerBlock, show(kMaxBlock));
  }
  if (!fits(grid, kMaxGrid)) {
    throw Failure(cudaErrorInvalidConfiguration, "grid {} must be from (1, 1, 1) to {}", show(grid),
                  show(kMaxGrid));
  }
  const auto opted = device.shared_limits.find(call.kernel);
  const size_t limit = opted == device.shared_limits.end() ? kDefaultSharedBytes : opted->second;
  if (shared_bytes > limit) {
    throw Failure(cudaErrorInvalidValue, "{} bytes of shared memory, but the kernel's limit is {}",
                  shared_bytes, limit);
  }
}

const void* word_at(const KernelArgument& argument, size_t offset) {
  const void* word = nullptr;
  std::memcpy(&word, argument.bytes.data() + offset, sizeof word);
  return word;
}

// Pinned memory passes: with unified addressing a kernel can reach it.
void check_pointers(const Device& device, const KernelCall& call) {
  for (size_t i = 0; i < call.arguments.size(); ++i) {
    const void* pointer = call.arguments[i].is_pointer ? word_at(call.arguments[i], 0) : nullptr;
    if (pointer != nullptr && device.memory.classify(pointer, 0, "an argument") == Space::kPageable) {
      throw Failure(cudaErrorInvalidValue, "argument {} of {} points at host memory", i, show_kernel(call));
    }
  }
}

// One buffer for each number of pages, so that both fences stay close without a system call at each launch.
GuardedBuffer& shared_memory(size_t bytes) {
  static std::map<size_t, GuardedBuffer> buffers;
  GuardedBuffer& buffer = buffers.try_emplace(round_to_pages(bytes), bytes, kSharedAlignment).first->second;
  buffer.resize(bytes);
  return buffer;
}

std::string locate(const Device& device, const GuardedBuffer& shared, const void* address) {
  return shared.mapping().covers(address) ? shared.locate(address) + " block of shared memory"
                                          : device.memory.locate(address);
}

void run_and_check(const Device& device, const KernelCall& call) {
  GuardedBuffer& shared = shared_memory(call.shape.shared_bytes);
  if (const auto fault = run_grid(call, shared)) {
    throw Failure(fault->code, "{}{}, in thread {} of block {}", fault->what,
                  fault->address ? " " + locate(device, shared, *fault->address) : "",
                  show(current.thread_index), show(current.block_index));
  }
  if (const std::byte* damage = shared.find_damage()) {
    throw Failure(cudaErrorIllegalAddress, "write {}", locate(device, shared, damage));
  }
  // Any word of an argument may be a pointer, as in a struct.
  for (const KernelArgument& argument : call.arguments) {
    for (size_t offset = 0; offset + sizeof(void*) <= argument.bytes.size(); offset += sizeof(void*)) {
      device.memory.check_guards(word_at(argument, offset));
    }
  }
}

}  // namespace

cudaError_t launch_kernel(KernelCall call, cudaStream_t stream) {
  return runtime_call("cudaLaunchKernel", [&](Device& device) {
    check_shape(device, call);
    check_pointers(device, call);
    device.submit(stream, [&device, call = std::move(call)] {
      const auto& [grid, block, shared_bytes] = call.shape;
      log_launch(call.kernel, {.blocks = size_t{grid.x} * grid.y * grid.z,
                               .threads = block.x * block.y * block.z,
                               .shared_bytes = shared_bytes,
                               .overlapped = call.overlapped});
      if (is_dry_run()) return;
      device.kernels_ran = true;
      try {
        run_and_check(device, call);
      } catch (const Failure& failure) {
        throw Failure(failure.code, "{}; {}", failure.what(), show_kernel(call));
      }
    });
  });
}

}  // namespace firstdiff::sim

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute /*attribute*/, int value) {
  using namespace firstdiff::sim;
  return runtime_call(__func__, [&](Device& device) {
    if (value < 0 || static_cast<size_t>(value) > kMaxSharedBytes) {
      throw Failure(cudaErrorInvalidValue, "{} bytes of shared memory, but the device has {}", value,
                    kMaxSharedBytes);
    }
    device.shared_limits[kernel] = value;
  });
}
