// Hands out the tensors of a checkpoint by name, checking each, and remembers which were taken.
#pragma once

#include <memory>
#include <set>
#include <string>
#include <vector>

#include "core/formats/checkpoint.h"
#include "core/stage.h"

namespace firstdiff::loader {

// MLX has a convolution as [channels, taps, 1]. This gives the same bytes their usual shape.
void restore_taps(Checkpoint& folder);

class Weights {
 public:
  // If it `invents`, a tensor that is taken but missing is added, filled with zeros.
  explicit Weights(Checkpoint checkpoint, bool invents = false)
      : checkpoint_(std::move(checkpoint)), invents_(invents) {}

  Format format() const { return checkpoint_.format; }
  bool is_from_mlx() const { return checkpoint_.is_from_mlx; }
  bool had_moved_taps() const { return checkpoint_.had_moved_taps; }
  bool has(const std::string& name) const { return checkpoint_.tensors.contains(name); }
  bool has_prefix(const std::string& prefix) const;
  const TensorView& stored(const std::string& name) const { return find(name).view; }

  // GGUF drops axes of length 1 freely, so there only the others have to match.
  TensorView take(const std::string& name, const Shape& shape);
  void skip(const std::string& name) { used_.insert(name); }
  // A view of `tensor` that lives as long as storage().
  TensorView keep(Tensor tensor);

  void read_cache_scales(const std::string& prefix, int layer, CacheScales& scales);

  // Throws for a tensor that was neither taken nor skipped, unless it starts with one of `skipped`.
  void refuse_unused(const std::vector<std::string>& skipped) const;
  [[noreturn]] void fail(const std::string& name, const std::string& cause) const;

  std::shared_ptr<const void> storage() const;

 private:
  const StoredTensor& find(const std::string& name) const;
  void invent(const std::string& name, const Shape& shape);

  Checkpoint checkpoint_;
  bool invents_;
  std::span<const std::byte> zeros_;  // which the invented tensors share
  std::set<std::string> used_;
};

}  // namespace firstdiff::loader
