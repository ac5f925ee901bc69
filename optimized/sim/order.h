// The order in which the emulator runs blocks, warps and lanes. A correct kernel works in all of them.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace firstdiff::sim {

struct Order {
  enum Kind { kForward, kReverse, kShuffled };
  Kind kind = kForward;
  uint64_t seed = 0;

  bool operator==(const Order&) const = default;
};

// Reads "forward", "reverse", "shuffled" or "shuffled:SEED".
std::optional<Order> parse_order(std::string_view text);

// Applies to kernels that run from now on, and restarts the shuffle. With no order set, the environment
// variable FIRSTDIFF_SIM_ORDER decides, and the default is forward.
void set_order(std::optional<Order> order);

}  // namespace firstdiff::sim
