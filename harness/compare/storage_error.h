// The error that storing one weight may have made. It is counted in steps: the spacing of a quantiser's
// levels, or the roundoff of a floating-point type.
#pragma once

#include "core/model/inventory.h"

namespace firstdiff {

inline int64_t columns_of(const Weight& weight) { return element_count(weight.shape) / weight.rows(); }
bool is_norm_weight(const Weight& weight);

// A view that transposes a quantised tensor has no quantisation, since its groups do not lie along its rows.
// This gives such weights that of the file's tensor, so that they are not taken to be exact.
void mark_transposed_quantised(Inventory& inventory);

class StorageError {
 public:
  // How far from the nearest level the known quantisers of a format go. Each allows more than the one before.
  enum Freedom {
    none,      // floating-point types, and GGUF's 8-bit ones
    scale,     // llama.cpp searches for the scale that suits a block's important elements
    feedback,  // a safetensors folder may come from GPTQ, which adds each weight's error to later ones
    lattice,   // eight neighbours share one code, so the less important ones yield
  };

  explicit StorageError(const Weight& weight);

  const Quantisation* quantisation() const { return quantisation_; }  // null for a floating-point type
  std::string format() const;                                         // "q4_k", "AWQ 4-bit", "bf16"
  Freedom freedom() const { return freedom_; }
  // The steps from minus to plus a group's largest magnitude. Infinite for a floating-point type.
  double intervals() const { return intervals_; }
  // The columns whose scales are coded with one common factor, as in the K types; 0 if there is none.
  int superblock() const { return superblock_; }

  int stored_column(int64_t column) const { return stored_[column]; }
  int group_of(int64_t column) const { return groups_[column]; }  // the scale that it has
  int groups() const { return group_count_; }

  // The step at each element of one row. A quantiser's steps follow from `sizes`, the magnitudes that it was
  // given as far as they are known. Its stored scales would let a wrong block set its own allowance.
  void steps(std::span<const double> row, std::span<const double> sizes, std::span<double> out) const;
  // By group: the least step that the format's scales can express, however small `sizes` are there.
  std::vector<double> least_steps(std::span<const double> sizes) const;
  double underflow() const { return absolute_; }  // what may be lost however small the whole row is

  bool can_take_apart() const { return can_take_apart_; }
  void take_apart(int64_t row, std::span<QuantisedValue> out) const;  // the factors of Weight::values

 private:
  void describe_floats();
  void describe_quantised();
  void sample_scales();
  std::vector<double> largest_by_group(std::span<const double> sizes) const;
  std::vector<double> least_steps_of(const std::vector<double>& largest) const;

  const Weight& weight_;
  const Quantisation* quantisation_ = nullptr;
  DType type_ = DType::f32;
  Freedom freedom_ = none;
  double intervals_ = 0;
  int superblock_ = 0, group_count_ = 1;
  bool can_take_apart_ = false;
  std::vector<int> stored_, groups_;  // by column

  // The step is at least each of these, or for a floating-point type their sum.
  double relative_ = 0;    // times |w|
  double around_one_ = 0;  // times |w - 1|
  double of_largest_ = 0;  // times the group's largest magnitude
  double absolute_ = 0;
};

}  // namespace firstdiff
