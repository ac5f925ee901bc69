// Quantised matrices as safetensors folders hold them: a tensor of codes, with tensors of scales beside it.
// Every such format is one choice of the fields of ScaledMatrix, and one codec decodes them all.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "core/tensor.h"

namespace firstdiff {

// One number for each group of weights.
struct GroupNumbers {
  enum Type { f32, f16, bf16, e4m3, e8m0, i8 };  // e8m0 is the power of two 2^(byte - 127)

  Type type = f32;
  std::span<const std::byte> bytes;
};

bool are_finite(const GroupNumbers& numbers);

// A weight is scale · (level - zero point) + offset. Whoever fills this in has checked every size.
struct ScaledMatrix {
  enum Code { integer, signed_byte, e2m1, e4m3, e5m2 };
  // Packed fields start at the lowest bit of a 32-bit word, and may run on into the next word.
  enum Packing {
    by_rows,     // [rows, columns], packed along each row
    by_columns,  // [columns, rows], packed down the first axis: GPTQ
    awq,         // [columns, rows], packed along the second axis in the order 0, 2, 4, 6, 1, 3, 5, 7
  };

  int64_t matrices = 1, rows = 0, columns = 0;  // only `by_rows` has stacks of several
  Code code = integer;
  int bits = 4;    // from 1 to 8
  int lowest = 0;  // the level for which an `integer` of 0 stands
  Packing packing = by_rows;
  std::span<const std::byte> codes;

  // A group is `group_rows` by `group` weights, or fewer at a matrix's edge. With `by_rows` its numbers lie
  // as the groups do, and one scale may serve a whole stack. Otherwise they are transposed like the codes.
  int64_t group = 1, group_rows = 1;
  GroupNumbers scales, offsets, zero_points;
  // Zero points that are coded like the weights, and packed along the axis of the rows.
  std::span<const std::byte> packed_zero_points;
  bool zero_points_less_one = false;  // GPTQ's first format

  // One for each matrix, or none. It is applied to each scale in float32, as NVFP4's makers do.
  std::vector<float> global_scales;
  bool global_divides = false;

  int64_t groups() const { return (columns + group - 1) / group; }
  int64_t row_groups() const { return (rows + group_rows - 1) / group_rows; }
};

// A view that decodes `matrix`, with the columns in the groups that `quantisation` puts them in. Its values
// are exact, except that adding an offset rounds to float64.
TensorView scaled_view(ScaledMatrix matrix, bool is_stack, std::shared_ptr<const Quantisation> quantisation);

// All of a Quantisation that the layout decides.
Quantisation describe(const ScaledMatrix& matrix, std::string name);

// What a view that scaled_view made reads; null for any other.
const ScaledMatrix* scaled_matrix_of(const TensorView& view);

}  // namespace firstdiff
