#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "core/tensor.h"

namespace firstdiff::loader {

// 64-bit FNV-1a. Traces store the result, so a change to what is added, or to its order, orphans them.
class Fingerprint {
 public:
  uint64_t value() const { return state_; }

  void add_bytes(std::span<const std::byte> bytes) {
    for (const std::byte byte : bytes) state_ = (state_ ^ std::to_integer<uint64_t>(byte)) * 0x100000001b3;
  }

  template <class... Numbers>
  void add_numbers(Numbers... numbers) {
    const double values[] = {static_cast<double>(numbers)...};
    add_bytes(std::as_bytes(std::span(values)));
  }

  // All of a small tensor. Of a large one, evenly spaced pieces, so that loading touches few of its pages.
  void add_tensor(const TensorView& tensor) {
    constexpr size_t kSmall = 64 << 10, kPieces = 8, kPiece = 512;
    add_numbers(static_cast<int>(tensor.dtype));
    for (const int64_t size : tensor.shape) add_numbers(size);
    if (tensor.bytes.size() <= kSmall) return add_bytes(tensor.bytes);
    for (size_t i = 0; i < kPieces; ++i) {
      add_bytes(tensor.bytes.subspan((tensor.bytes.size() - kPiece) * i / (kPieces - 1), kPiece));
    }
  }

 private:
  uint64_t state_ = 0xcbf29ce484222325;
};

}  // namespace firstdiff::loader
