// One llama.cpp model and context, behind calls that throw.
#pragma once

#include <llama-cpp.h>

#include "harness/adapters/llama/settings.h"
#include "harness/adapters/llama/taps.h"

namespace firstdiff::llama {

class Session {
 public:
  // `taps` may be null. Throws InputError if llama.cpp refuses the model or the settings, and Unavailable if
  // it has no GPU to put layers on.
  Session(const EngineConfig& config, const Settings& settings, Taps* taps);

  const std::string& device() const { return device_; }
  bool planar_positions() const;
  int rollback_snapshots() const;
  int length(int seq) const { return llama_memory_seq_pos_max(memory(), seq) + 1; }

  // One decode call. The logits are valid until the next.
  std::vector<Evaluated> evaluate(const std::vector<Piece>& pieces);
  void truncate(int seq, int length);
  void fork(int seq, int source);
  std::vector<std::byte> save(int seq);
  void restore(int seq, std::span<const std::byte> saved);

 private:
  llama_memory_t memory() const { return llama_get_memory(context_.get()); }

  std::string device_;
  llama_model_ptr model_;
  llama_context_ptr context_;
};

}  // namespace firstdiff::llama
