// llama.cpp's model and context, behind calls that throw.
#pragma once

#include <llama-cpp.h>

#include "harness/adapters/llama/settings.h"
#include "harness/adapters/llama/taps.h"

namespace firstdiff::llama {

struct LoadedModel {
  // Throws InputError if llama.cpp refuses the file, and Unavailable if it has no GPU to put layers on.
  LoadedModel(const std::string& file, const Settings& settings);

  std::string device;  // with ggml's version
  fd_kernels kernels = FD_ON_CPU;
  llama_model_ptr weights;
};

// Those of another program's context.
Settings settings_in(const llama_context_params& params);

std::vector<std::byte> save_sequence(llama_context& context, int seq);

// One context. The model and the taps must outlive it.
class Session {
 public:
  // `taps` may be null. Throws InputError if llama.cpp refuses the settings.
  Session(llama_model& model, int sequences, int context, const Settings& settings, Taps* taps);

  llama_context& context() { return *context_; }
  int rollback_snapshots() const;
  int length(int seq) const { return llama_memory_seq_pos_max(memory(), seq) + 1; }
  // The oldest position that every layer's cache still has. A cache with a window gives up older ones.
  int oldest(int seq) const { return llama_memory_seq_pos_min(memory(), seq); }

  // One decode call. The logits are valid until the next.
  std::vector<Evaluated> evaluate(const std::vector<Piece>& pieces);
  void truncate(int seq, int length);
  // False, with nothing removed, if llama.cpp declines. It may for a recurrent state.
  bool try_truncate(int seq, int length) { return llama_memory_seq_rm(memory(), seq, length, -1); }
  void fork(int seq, int source);
  void restore(int seq, std::span<const std::byte> saved);

 private:
  llama_memory_t memory() const { return llama_get_memory(context_.get()); }

  llama_context_ptr context_;
};

}  // namespace firstdiff::llama
