#include "optimized/sim/runtime/allocations.h"

#include <unistd.h>

#include <utility>

#include "optimized/sim/failure.h"
#include "optimized/sim/launch_log.h"

namespace firstdiff::sim {
namespace {

constexpr size_t kAlignment = 256;  // What cudaMalloc promises.
constexpr size_t kQuarantineLength = 256;
constexpr size_t kDryRunCapacity = size_t{80} << 30;

const char* name_of(Space space) { return space == Space::kDevice ? "device" : "pinned"; }

}  // namespace

size_t Allocations::capacity() {
  static const size_t bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  return is_dry_run() ? kDryRunCapacity : bytes;
}

void* Allocations::allocate(size_t bytes, Space space) {
  if (bytes == 0) return nullptr;
  if (bytes > capacity() - used_) {
    throw Failure(cudaErrorMemoryAllocation, "{} bytes asked for, with {} of {} in use", bytes, used_,
                  capacity());
  }
  auto buffer = std::make_unique<GuardedBuffer>(bytes, kAlignment);
  if (!is_dry_run()) buffer->poison();
  void* data = buffer->data();
  const void* key = buffer->mapping().outer_end();
  by_outer_end_.emplace(key, Allocation{std::move(buffer), space, false});
  used_ += bytes;
  return data;
}

void Allocations::release(void* pointer, Space space) {
  if (pointer == nullptr) return;
  const Allocation* found = find(pointer);
  if (found == nullptr || found->freed || found->space != space || found->buffer->data() != pointer) {
    throw Failure(cudaErrorInvalidValue, "not the start of a live {} allocation: the pointer is {}",
                  name_of(space), locate(pointer));
  }
  Mapping& mapping = found->buffer->mapping();
  mapping.retire();
  used_ -= found->buffer->size();
  by_outer_end_.at(mapping.outer_end()).freed = true;
  quarantine_.push_back(mapping.outer_end());
  if (quarantine_.size() > kQuarantineLength) {
    by_outer_end_.erase(quarantine_.front());
    quarantine_.pop_front();
  }
}

Space Allocations::classify(const void* pointer, size_t bytes, std::string_view name) const {
  if (pointer == nullptr) throw Failure(cudaErrorInvalidValue, "{} is null", name);
  const Allocation* found = find(pointer);
  if (found == nullptr) return Space::kPageable;
  const size_t size = found->buffer->size();
  const size_t offset = static_cast<const std::byte*>(pointer) - found->buffer->data();
  if (found->freed || offset > size || bytes > size - offset) {
    throw Failure(cudaErrorInvalidValue, "{} spans {} bytes {}", name, bytes, locate(pointer));
  }
  return found->space;
}

void Allocations::check_guards(const void* pointer) const {
  if (const Allocation* found = find(pointer)) check_guards(*found);
}

void Allocations::check_all_guards() const {
  for (const auto& [key, allocation] : by_outer_end_) check_guards(allocation);
}

void Allocations::check_guards(const Allocation& allocation) const {
  if (allocation.freed) return;
  if (const std::byte* damage = allocation.buffer->find_damage()) {
    throw Failure(cudaErrorIllegalAddress, "write {}", locate(damage));
  }
}

std::string Allocations::locate(const void* address) const {
  const Allocation* found = find(address);
  if (found == nullptr) return fmt::format("at {}, outside every allocation", address);
  return fmt::format("{} {} allocation{}", found->buffer->locate(address), name_of(found->space),
                     found->freed ? " that has been freed" : "");
}

const Allocations::Allocation* Allocations::find(const void* address) const {
  const auto next = by_outer_end_.upper_bound(address);
  return next != by_outer_end_.end() && next->second.buffer->mapping().covers(address) ? &next->second
                                                                                       : nullptr;
}

}  // namespace firstdiff::sim
