// Computes the two halves that core/fingerprint.h describes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "core/model/model.h"

namespace firstdiff::loader {

struct Spec;
class Weights;

// 64-bit FNV-1a, for settings and other short inputs.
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

 private:
  uint64_t state_ = 0xcbf29ce484222325;
};

// Of the tensors that have been taken, whatever their names, and of the settings that their shapes do not
// give away. Traces store the result, so a change to what is hashed, or to its order, orphans them.
std::string fingerprint_of(const Model& model, const Spec& spec, const Weights& weights);

}  // namespace firstdiff::loader
