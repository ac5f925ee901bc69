#pragma once

#include <functional>

#include "harness/trace/trace.h"

namespace firstdiff::test {

// A trace that a test can thin out and corrupt.
class MemoryTrace : public Trace, public TraceSink {
 public:
  MemoryTrace() = default;
  explicit MemoryTrace(const Trace& other) {
    header_ = other.header();
    shapes_ = other.shapes();
    for (const auto& [key, shape] : shapes_) tensors_[key] = other.read(key);
  }

  void add(const TensorKey& key, const TensorView& value) override {
    shapes_[key] = value.shape;
    tensors_[key] = Tensor::copy_of(value);
  }
  void finish(const TraceHeader& header) override {
    header_ = header;
    keep([&](const TensorKey& key) { return key.event < std::ssize(header.events); });
  }
  Tensor read(const TensorKey& key) const override { return tensors_.at(key); }
  std::filesystem::path file(std::optional<int>) const override { return "memory"; }

  TraceHeader& mutable_header() { return header_; }
  void keep(const std::function<bool(const TensorKey&)>& wanted) {
    std::erase_if(shapes_, [&](const auto& each) { return !wanted(each.first); });
  }
  // The result is rounded to the tensor's type again.
  void change(const TensorKey& key, const std::function<void(std::vector<double>&)>& edit) {
    Tensor& tensor = tensors_.at(key);
    std::vector<double> values = tensor.view().values();
    edit(values);
    tensor = Tensor::from_values(tensor.dtype, tensor.shape, values);
  }

 private:
  std::map<TensorKey, Tensor> tensors_;
};

}  // namespace firstdiff::test
