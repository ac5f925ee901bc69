// Hands out the tensors of a checkpoint by name, checking each, and remembers which were taken.
#pragma once

#include <memory>
#include <set>
#include <string>
#include <vector>

#include "core/formats/checkpoint.h"
#include "core/model/spec.h"
#include "core/model/model.h"

namespace firstdiff::loader {

class Weights {
 public:
  explicit Weights(Checkpoint checkpoint) : checkpoint_(std::move(checkpoint)) {}

  Format format() const { return checkpoint_.format; }
  bool has(const std::string& name) const { return checkpoint_.tensors.contains(name); }
  bool has_prefix(const std::string& prefix) const;
  const TensorView& stored(const std::string& name) const { return find(name).view; }

  // GGUF drops axes of length 1 freely, so there only the others have to match.
  TensorView take(const std::string& name, const Shape& shape);
  void skip(const std::string& name) { used_.insert(name); }
  // A view of `tensor` that lives as long as storage().
  TensorView keep(Tensor tensor);

  // Throws for a tensor that was neither taken nor skipped, unless it starts with one of `skipped`.
  void refuse_unused(const std::vector<std::string>& skipped) const;
  [[noreturn]] void fail(const std::string& name, const std::string& cause) const;

  const std::vector<TensorView>& taken() const { return taken_; }  // in the order of taking
  std::shared_ptr<const void> storage() const;

 private:
  const StoredTensor& find(const std::string& name) const;

  Checkpoint checkpoint_;
  std::set<std::string> used_;
  std::vector<TensorView> taken_;
};

// The weights under one prefix, such as those of a layer.
struct Scope {
  Weights& weights;
  std::string prefix;
  int index = 0;  // of the layer

  bool is_gguf() const { return weights.format() == Format::gguf; }
  std::string full(const Name& name) const { return prefix + std::string(is_gguf() ? name.gguf : name.hf); }
  bool knows(const Name& name) const { return full(name) != prefix; }  // the family has it in this format
  bool has_weight(const Name& name) const { return knows(name) && weights.has(full(name) + ".weight"); }

  TensorView tensor(const Name& name, const Shape& shape) const { return weights.take(full(name), shape); }
  Parameters parameters(const Name& name, const Shape& shape) const { return tensor(name, shape).values(); }
  Linear linear(const Name& name, int64_t outputs, int64_t inputs, Presence bias = Presence::absent) const;
  // Two maps of one input, which the file holds apart, or as the first rows and the last of `fused`.
  std::pair<Linear, Linear> linears(const Name& fused, const Name& first, int64_t first_outputs,
                                    const Name& second, int64_t second_outputs, int64_t inputs) const;
  Norm norm(const Name& name, int64_t size, double offset, double eps) const;
  Norm layer_norm(const Name& name, int64_t size, double eps) const;
  Convolution convolution(const Name& name, int64_t channels, int taps,
                          Presence bias = Presence::absent) const;
  Parameters bias_of(const Name& name, int64_t size, Presence bias) const;
};

// Entry `index` of a stack, without the stack's axis.
TensorView entry(const TensorView& stack, int index);
// One of several maps that are stored as one.
Linear rows_of(const Linear& linear, int64_t first, int64_t count);

}  // namespace firstdiff::loader
