// Compared tensors, summed up by layer.
#pragma once

#include "harness/result/report.h"

namespace firstdiff {

// The embedding, a layer, or the head.
struct LayerSummary {
  std::string name;  // "embed", "0", "1", ..., "head"
  std::string mixer;
  int compared = 0, diverged = 0, waived = 0;
  const Measured* shown = nullptr;   // its first divergence, or else the tensor with the highest score
  int step = 0;                      // of `shown`
  std::optional<float> accumulated;  // the largest
  std::string timeline;  // a character for each run of moments: X diverged, ~ waived, . passed, or a space
  std::string absence = "not tapped";  // why it has no tensor, if so
};

int layer_count(const Report& report);

std::vector<LayerSummary> summarise_layers(const Report& report, std::span<const ScenarioResult> results);

// For the first scenario that diverged, or for all if none did. It has no rows if nothing was compared.
struct LayerTable {
  struct Column {
    std::string title;
    bool numeric = false;
  };
  struct Row {
    std::vector<std::string> cells;
    bool diverged = false;
  };

  std::vector<Column> columns;
  std::vector<Row> rows;
};

LayerTable layer_table(const Report& report);

}  // namespace firstdiff
