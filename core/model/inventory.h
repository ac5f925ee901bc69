// A model's weights and settings by name, for code that must not know the families.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/model/model.h"
#include "core/stage.h"

namespace firstdiff {

// Values are in one form for both formats: heads and rotary pairs in Hugging Face's order, and norm weights
// with their offset added.
struct Weight {
  int layer = kNoLayer;
  Stage stage = Stage::embed;   // that it helps to compute
  std::string name;             // "layers.3.attention.q.weight"
  Shape shape;                  // [rows, columns] or [n]
  std::optional<DType> stored;  // of a matrix; a small weight is decoded at load

  const TensorView* matrix = nullptr;
  Parameters small;
  std::vector<int> row_order, column_order;  // the stored index of each; empty where they are in order

  int64_t rows() const { return shape[0]; }
  std::vector<double> values(int64_t first_row, int64_t count) const;
};

struct Setting {
  int layer = kNoLayer;
  std::string name;
  double value = 0;
};

struct Inventory {
  std::vector<Weight> weights;
  std::vector<Setting> settings;  // those that the shapes of the weights do not give away
};

// In dataflow order. The weights point into the model.
Inventory inventory_of(const Model& model);

}  // namespace firstdiff
