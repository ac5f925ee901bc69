#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "core/dtype.h"
#include "core/quantised/quantisation.h"

namespace firstdiff {

using Shape = std::vector<int64_t>;  // row-major, last index fastest

int64_t element_count(const Shape& shape);
std::string to_string(const Shape& shape);  // "[3, 128]"

// Decodes a tensor that is not one run of bytes of a DType: integers with a tensor of scales, say, or pieces
// of other tensors. A line is a run along the last axis, so a matrix's lines are its rows. Any thread may
// call it, and it reads only the bytes that it is asked about.
class Codec {
 public:
  virtual ~Codec() = default;
  // Fills `out` with a part of one line, from column `first` on. Over GGUF's blocks, it must be whole ones.
  virtual void decode(int64_t line, int64_t first, std::span<double> out) const = 0;
  // Null unless the values are quantised. If they are, take_apart gives the factors of what decode gives.
  virtual const Quantisation* quantisation() const { return nullptr; }
  virtual void take_apart(int64_t line, int64_t first, std::span<QuantisedValue> out) const;
};

// Bytes that someone else owns. A row is everything under one index of the first axis.
struct TensorView {
  DType dtype = DType::f32;  // with a codec, the narrowest floating-point type that holds its values
  Shape shape;
  std::span<const std::byte> bytes;  // none with a codec
  std::shared_ptr<const Codec> codec;
  int64_t first_line = 0;  // of the codec's

  int64_t rows() const { return shape.empty() ? 1 : shape[0]; }
  int64_t row_elements() const;
  int64_t row_bytes() const { return byte_size(dtype, row_elements()); }
  TensorView slice_rows(int64_t first, int64_t count) const;
  std::vector<double> values() const;

  // These three are as in Codec, whether there is one or not.
  void decode(int64_t line, int64_t first, std::span<double> out) const;
  const Quantisation* quantisation() const;
  void take_apart(int64_t line, int64_t first, std::span<QuantisedValue> out) const;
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
