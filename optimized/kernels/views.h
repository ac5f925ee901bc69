// Views of device memory, of which the parameters of every operation are made.
//
// Element types are data, not template arguments: one kernel serves all three precisions, and only its inner
// loops are specialised. Strides and offsets count elements.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/dtype.h"
#include "optimized/gpu/device.h"
#include "optimized/kernels/coding.h"

namespace firstdiff::gpu {

// Rows of f32, f16 or bf16. Null `data` means absent.
struct Rows {
  std::byte* data = nullptr;
  int64_t stride = 0;
  DType type = DType::f32;

  Rows from(int64_t row, int64_t column) const {
    return {data ? data + (row * stride + column) * info(type).block_bytes : nullptr, stride, type};
  }
};

// Where a stage's value goes. It is rounded to `precision` once, and both places get that value.
struct Output {
  DType precision = DType::f32;
  Rows buffer;  // for later operations; absent if the value stays inside its kernel
  Rows tap;     // absent with taps off

  Output from(int64_t column) const { return {precision, buffer.from(0, column), tap.from(0, column)}; }
};

// A weight in f32, f16 or bf16, whose rows are as stored, or in a type that has a coding.
struct Matrix {
  // A kernel may read this many rows past the last, and must drop what it makes of them.
  static constexpr int kSpareRows = 3;

  const std::byte* data = nullptr;
  int64_t row_bytes = 0;
  int rows = 0;
  int columns = 0;
  DType type = DType::f32;
  Coding coding;
  Planes planes;
};

// A cache or a window: `count` rows for each sequence slot.
struct SlotRows {
  Rows rows;
  int64_t slot_stride = 0;
  int count = 0;
  bool ring = false;  // a cache that has position p in row p mod count
  // With one, `rows` calls the bytes f32, so that they can be copied like those of any other cache.
  CacheCoding coding;
};

// S[slot, head, key, value]
struct RecurrentState {
  float* data = nullptr;
  int64_t slot_stride = 0;
  int64_t head_stride = 0;
  int key_stride = 0;
  int value_stride = 0;
};

struct BatchRow {
  int token = 0;
  int position = 0;
  int slot = 0;
  int preceding = 0;  // rows of the same piece before this one

  bool operator==(const BatchRow&) const = default;
};

struct BatchPiece {
  int slot = 0;
  int first_row = 0;
  int length = 0;
};

// The tokens of one pass. The tables are in device memory, so a captured graph follows them.
struct Batch {
  const BatchRow* row = nullptr;
  const BatchPiece* piece = nullptr;
  int rows = 0;
  int pieces = 0;
};

}  // namespace firstdiff::gpu
