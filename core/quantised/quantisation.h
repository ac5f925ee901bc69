// What all quantised weights have in common, whatever their bytes look like. A few bits choose a level, and a
// group of neighbours shares a scale and perhaps an offset. The diagnosis and `weights` go by this alone.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/dtype.h"

namespace firstdiff {

struct QuantisedValue {
  double level = 0, scale = 1, offset = 0;  // a zero point z is the offset -z · scale

  double value() const { return scale * level + offset; }
};

struct Quantisation {
  enum Kind {
    integers,  // the levels are consecutive whole numbers
    table,     // they are unevenly spaced
    floats,    // they are those of a small floating-point type
    lattice,   // several values share one code, so not every combination of levels exists
  };

  std::string name;  // for reports: "q4_k", "AWQ 4-bit"
  Kind kind = integers;
  std::vector<double> levels;    // all the finite ones, ascending
  int group = 0;                 // columns that share a scale; 0 for a whole row
  int group_rows = 1;            // rows that share it; 0 for all
  bool has_offsets = false;      // that are stored as numbers: a minimum, a bias
  bool has_zero_points = false;  // offsets that are stored as whole levels
  // Each column's group, if a group's columns are not neighbours, as in GPTQ's act-order. Otherwise empty.
  std::vector<int32_t> groups;
  // The fixed scale with which the checkpoint wants the product's input quantised, if it gives one.
  std::optional<double> input_scale;
};

std::vector<double> whole_levels(int first, int last);
std::vector<double> e2m1_levels();              // FP4's, from -6 to 6
std::vector<double> float8_levels(DType type);  // f8_e4m3 or f8_e5m2

// Null for f32, f16, bf16 and f64.
const Quantisation* quantisation_of(DType dtype);

// These fill `out` from whole blocks of a quantised type. Values are computed in float32, as ggml does.
void decode_blocks(DType dtype, std::span<const std::byte> bytes, std::span<double> out);
void take_blocks_apart(DType dtype, std::span<const std::byte> bytes, std::span<QuantisedValue> out);

}  // namespace firstdiff
