// Two checkpoints of one model, in any two formats: is every weight and setting the same?
#pragma once

#include <functional>

#include "core/model/model.h"
#include "harness/compare/weight_folds.h"
#include "harness/report/terminal.h"

namespace firstdiff {

struct WrongWeight {
  std::string name;  // the model's own for a tensor or a setting
  int layer = kNoLayer;
  std::optional<Stage> stage;  // that the tensor helps to compute
  std::optional<double> score;
  std::string cause, message;
  std::string in_a, in_b;  // what each file calls the tensor, where that is known
};

// A tensor that is quantised in either file, and what that cost it.
struct QuantisedWeight {
  std::string name;
  int layer = kNoLayer;
  std::string format_a, format_b;
  int64_t elements = 0;
  WeightGap gap;
};

struct WeightsReport {
  static constexpr size_t kListed = 20;

  std::string a, b;
  int tensors = 0, settings = 0;  // compared
  int diverged = 0;
  std::vector<WrongWeight> wrong;  // the first kListed: settings, then tensors in dataflow order
  std::string worst_name;          // of the tensors that pass
  double worst_score = 0;
  std::vector<QuantisedWeight> quantised;  // in dataflow order
  std::vector<Fold> folds;                 // from A to B
  std::string version;                     // of firstdiff

  // Inconclusive if nothing diverged, but some part is as unlike its source as a ruined one.
  Verdict verdict() const;
};

// What `open` throws is thrown on: a file that does not load may be right, in a layout that is unknown here.
WeightsReport compare_weights(const std::string& a, const std::string& b,
                              const std::function<Model(const std::string&)>& open,
                              const std::function<void(const std::string&)>& progress = {});

std::string to_terminal_text(const WeightsReport& report, Colour colour = Colour::off);
std::string to_json_text(const WeightsReport& report);  // firstdiff-weights/1

}  // namespace firstdiff
