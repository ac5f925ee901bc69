// The loader's record of what it read: a model's weights and settings by name, for code that must not know
// the families.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "core/formats/checkpoint.h"
#include "core/model/model.h"
#include "core/stage.h"

namespace firstdiff {

enum class WeightKind {
  projection,  // a matrix
  output,      // the last matrix of an operation, whose result goes to the residual stream
  bias,
  factor,     // multiplies each channel, so 1 changes nothing: a norm's weight, say
  fraction,   // from 0 to 1: the share of the previous token in a token shift, say
  taps,       // of a convolution
  log_rate,   // ln r, for a state that decays by exp(-r), or by exp(-r · Δ) in a scan with a time step Δ
  step_bias,  // Δ = softplus(a projection + this)
  computed,   // from the settings
};

// Values are in one form for both formats: heads and rotary pairs in Hugging Face's order, and norm weights
// with their offset added.
struct Weight {
  int layer = kNoLayer;
  Stage stage = Stage::embed;  // that it helps to compute
  std::string name;            // "layers.3.attention.q.weight"
  WeightKind kind = WeightKind::projection;
  Shape shape;  // [rows, columns] or [n]

  std::string stored_name;  // of the file's tensor that holds it; empty if it is computed
  int64_t first_row = 0;    // where it starts, in a matrix that holds several projections
  double offset = 0;        // what the file has subtracted from every value

  std::optional<DType> stored;  // the type of a matrix; a small weight is decoded at load
  TensorView matrix;            // if `stored` is set
  Parameters scale;  // by stored row, or one for all, or empty: a multiplier that a converter may fold in
  Parameters small;  // otherwise
  std::vector<int> row_order, column_order;  // the stored index of each; empty where they are in order

  int64_t rows() const { return shape[0]; }
  std::vector<double> values(int64_t first, int64_t count) const;  // whole rows
};

struct Setting {
  int layer = kNoLayer;
  std::string name;
  double value = 0;
  bool optional = false;  // it is left out of a model in which it changes nothing
};

struct NamedTensor {
  std::string name;
  TensorView view;
};

struct Inventory {
  Model model;  // without its fingerprint; it keeps the views valid
  Format format = Format::hugging_face;
  std::vector<NamedTensor> tensors;  // the file's own, in the order in which they were asked for
  std::vector<Weight> weights;       // by layer, in the order of the common stages
  std::vector<Setting> settings;     // those that the shapes of the weights do not give away
};

// Of a Hugging Face folder or a GGUF file. Throws as load_model does.
Inventory read_inventory(const std::filesystem::path& path);

// Of a folder that does not exist yet, from the text of its config.json: every tensor that the family asks
// for is made up, and filled with zeros. Messages start with `origin`.
Inventory invent_inventory(std::string_view config, const std::string& origin);

}  // namespace firstdiff
