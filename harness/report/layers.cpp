#include "harness/report/layers.h"

#include <algorithm>

#include "harness/report/wording.h"

namespace firstdiff {
namespace {

constexpr size_t kTimelineWidth = 20;

void mark(char& cell, Measured::Status status) {
  constexpr std::string_view kRising = " .~X";
  const char next = status == Measured::diverged ? 'X' : status == Measured::waived ? '~' : '.';
  if (kRising.find(next) > kRising.find(cell)) cell = next;
}

bool replaces(const Measured& tensor, const Measured* shown) {
  if (!shown) return true;
  if (shown->status == Measured::diverged) return false;
  return tensor.status == Measured::diverged || is_worse(tensor.score, shown->score);
}

std::vector<std::string> cells_of(const LayerSummary& layer) {
  if (!layer.shown) return {layer.name, layer.mixer, layer.absence, "", "", "", "", "", "", ""};
  std::string result = std::to_string(layer.compared) + " ok";
  if (layer.waived > 0) result = std::to_string(layer.waived) + " waived";
  if (layer.diverged > 0) result = std::to_string(layer.diverged) + " DIVERGED";
  const Measured& shown = *layer.shown;
  return {layer.name,
          layer.mixer,
          result,
          std::string(name_of(shown.id.stage)),
          std::to_string(layer.step),
          three_digits(shown.score),
          three_digits(shown.max_abs),
          three_digits(shown.relative_l2),
          layer.accumulated ? three_digits(*layer.accumulated) : "",
          layer.timeline};
}

}  // namespace

int layer_count(const Report& report) {
  int layers = 0;
  for (const TensorId id : report.tensors) layers = std::max(layers, id.layer + 1);
  return layers;
}

std::vector<LayerSummary> summarise_layers(const Report& report, std::span<const ScenarioResult> results) {
  size_t moments = 0, earlier = 0;
  for (const ScenarioResult& result : results) moments += result.moments.size();
  const size_t width = std::min(moments, kTimelineWidth);
  const int layers = layer_count(report);
  std::vector<LayerSummary> rows(layers + 2, {.timeline = std::string(width, ' ')});
  rows.front().name = "embed";
  rows.back().name = "head";
  for (int i = 0; i < layers; ++i) {
    rows[i + 1].name = std::to_string(i);
    if (i < std::ssize(report.mixers)) rows[i + 1].mixer = report.mixers[i];
  }

  for (const ScenarioResult& result : results) {
    for (size_t block = 0; result.part && block < rows.size(); ++block) {
      if (result.part->judged.at(block).empty()) rows[block].absence = "not judged";
    }
    for (const Measured& tensor : result.tensors) {
      LayerSummary& row = rows.at(block_of(tensor.id, layers));
      ++row.compared;
      row.diverged += tensor.status == Measured::diverged ? 1 : 0;
      row.waived += tensor.status == Measured::waived ? 1 : 0;
      if (replaces(tensor, row.shown)) {
        row.shown = &tensor;
        row.step = result.moments.at(tensor.moment).step;
      }
      if (tensor.accumulated && (!row.accumulated || is_worse(*tensor.accumulated, *row.accumulated)))
        row.accumulated = tensor.accumulated;
      mark(row.timeline.at((earlier + tensor.moment) * width / moments), tensor.status);
    }
    earlier += result.moments.size();
  }
  return rows;
}

LayerTable layer_table(const Report& report) {
  const ScenarioResult* diverged = report.first_diverged();
  const auto layers =
      summarise_layers(report, diverged ? std::span(diverged, 1) : std::span(report.scenarios));
  if (std::ranges::none_of(layers, &LayerSummary::shown)) return {};
  LayerTable table{{{"layer", true},
                    {"mixer"},
                    {"tensors", true},
                    {"stage"},
                    {"step", true},
                    {"score", true},
                    {"max abs", true},
                    {"rel L2", true},
                    {"accumulated", true},
                    {"steps"}}};
  for (const LayerSummary& layer : layers) table.rows.push_back({cells_of(layer), layer.diverged > 0});

  // A step's number means nothing across scenarios.
  const bool pooled = !diverged && report.scenarios.size() > 1;
  for (auto i = std::ssize(table.columns) - 1; i >= 0; --i) {
    const auto is_empty = [&](const LayerTable::Row& row) { return row.cells[i].empty(); };
    if (!std::ranges::all_of(table.rows, is_empty) && !(pooled && table.columns[i].title.starts_with("step")))
      continue;
    table.columns.erase(table.columns.begin() + i);
    for (LayerTable::Row& row : table.rows) row.cells.erase(row.cells.begin() + i);
  }
  return table;
}

}  // namespace firstdiff
