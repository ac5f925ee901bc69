// Chooses what runs next, following the Order.
#pragma once

#include <bit>
#include <cstdint>

#include "optimized/sim/order.h"

namespace firstdiff::sim {

class Picker {
 public:
  explicit Picker(Order order = {}) : kind_(order.kind), state_(order.seed) {}

  Order::Kind kind() const { return kind_; }

  // The index of one set bit. `candidates` is not zero.
  unsigned pick(uint32_t candidates) {
    if (kind_ == Order::kForward) return __builtin_ctz(candidates);
    if (kind_ == Order::kReverse) return 31 - __builtin_clz(candidates);
    const auto start = static_cast<int>(random() % 32);
    return (__builtin_ctz(std::rotr(candidates, start)) + start) % 32;
  }

  // The upper half of Knuth's 64-bit congruential generator: a seed means the same on every machine.
  uint32_t random() {
    state_ = state_ * 6364136223846793005U + 1442695040888963407U;
    return state_ >> 32;
  }

 private:
  Order::Kind kind_;
  uint64_t state_;
};

// A picker for the next kernel. Throws if FIRSTDIFF_SIM_ORDER is malformed.
Picker next_picker();

}  // namespace firstdiff::sim
