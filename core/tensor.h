#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "core/dtype.h"

namespace firstdiff {

using Shape = std::vector<int64_t>;  // row-major, last index fastest

int64_t element_count(const Shape& shape);
std::string to_string(const Shape& shape);  // "[3, 128]"

// Bytes that someone else owns. A row is everything under one index of the first axis.
struct TensorView {
  DType dtype = DType::f32;
  Shape shape;
  std::span<const std::byte> bytes;

  int64_t rows() const { return shape.empty() ? 1 : shape[0]; }
  int64_t row_elements() const;
  int64_t row_bytes() const { return byte_size(dtype, row_elements()); }
  TensorView slice_rows(int64_t first, int64_t count) const;
  std::vector<double> values() const;
};

struct Tensor {
  DType dtype = DType::f32;
  Shape shape;
  std::vector<std::byte> bytes;

  static Tensor copy_of(const TensorView& view);
  static Tensor from_values(DType dtype, Shape shape, std::span<const double> values);
  TensorView view() const { return {dtype, shape, bytes}; }
};

}  // namespace firstdiff
