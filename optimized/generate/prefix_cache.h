#pragma once

#include <optional>
#include <vector>

#include "core/engine.h"

namespace firstdiff::gpu {

struct Checkpoint {
  int snapshot = 0;
  size_t length = 0;
};

// Which snapshot holds which tokens. A recurrent state cannot be cut short, so a checkpoint serves only
// prompts that start with all of its tokens. Snapshot numbers stay below the capacity, which bounds the
// memory.
class PrefixCache {
 public:
  explicit PrefixCache(size_t capacity) : capacity_(capacity) {}

  // The longest checkpoint that starts `prompt` and has at most `longest` tokens.
  std::optional<Checkpoint> find(const Tokens& prompt, size_t longest);
  // The number to save `tokens` under: a new one, or that of the checkpoint that was least recently used.
  int admit(const Tokens& tokens);

 private:
  struct Entry {
    Tokens tokens;
    uint64_t last_use = 0;
  };

  size_t capacity_;
  uint64_t uses_ = 0;
  std::vector<Entry> entries_;  // by snapshot number
};

}  // namespace firstdiff::gpu
