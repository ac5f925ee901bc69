#include "optimized/sim/simt/grid.h"

#include <numeric>
#include <utility>
#include <vector>

namespace firstdiff::sim {
namespace {

std::vector<uint64_t> permutation(uint64_t count, Picker& picker) {
  std::vector<uint64_t> values(count);
  std::iota(values.begin(), values.end(), 0);
  for (uint64_t i = count; i > 1; --i) std::swap(values[i - 1], values[picker.random() % i]);
  return values;
}

}  // namespace

std::optional<Fault> run_grid(const KernelCall& call, GuardedBuffer& shared) {
  const dim3 grid = call.shape.grid;
  const uint64_t count = uint64_t{grid.x} * grid.y * grid.z;
  Picker picker = next_picker();
  const auto shuffled = permutation(picker.kind() == Order::kShuffled ? count : 0, picker);
  begin_kernel(call, picker);
  current.grid_size = grid;
  current.block_size = call.shape.block;
  current.shared = shared.data();
  for (uint64_t turn = 0; turn < count; ++turn) {
    uint64_t id = picker.kind() == Order::kReverse ? count - 1 - turn : turn;
    if (!shuffled.empty()) id = shuffled[turn];
    current.block_index = {static_cast<unsigned>(id % grid.x), static_cast<unsigned>(id / grid.x % grid.y),
                           static_cast<unsigned>(id / grid.x / grid.y)};
    shared.poison();
    if (auto fault = run_block()) return fault;
  }
  return std::nullopt;
}

}  // namespace firstdiff::sim
