// Bounds on what a file may claim, far above what real models need. docs/limits.md lists them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/tensor.h"

namespace firstdiff::limits {

constexpr size_t kJsonBytes = 32 << 20;  // a JSON file, or the header of a safetensors file
constexpr size_t kJsonDepth = 64;
constexpr size_t kValues = 1'500'000;           // in one JSON text
constexpr size_t kGgufHeaderBytes = 128 << 20;  // mostly the tokenizer, which is skipped
constexpr size_t kGgufKeys = 16'384;
constexpr size_t kGgufValues = 65'536;            // outside the long arrays
constexpr size_t kGgufTokenizerValues = 1 << 23;  // with them
constexpr size_t kNameBytes = 256;                // a GGUF key or tensor name
constexpr size_t kRank = 8;
constexpr size_t kTensors = 131'072;
constexpr int64_t kElements = int64_t{1} << 48;  // of one tensor, so that its size in bytes cannot overflow
constexpr int kLayers = 1024;
constexpr int kSize = 1 << 24;                // any other size among the settings
constexpr int kSteps = 100'000;               // of a scenario, a dump or a trace
constexpr int64_t kTokens = 1 << 20;          // in all the steps of a scenario
constexpr int64_t kReplayedTokens = 1 << 24;  // the same with those that rollbacks run again

// Whether no axis is negative and the axes that are not empty multiply to at most kElements.
inline bool is_countable(const Shape& shape) {
  int64_t count = 1;
  for (const int64_t size : shape) {
    if (size < 0 || size > kElements / count) return false;
    if (size > 0) count *= size;
  }
  return true;
}

}  // namespace firstdiff::limits
