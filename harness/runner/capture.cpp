#include "harness/runner/capture.h"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>
#include <sstream>

#include "core/error.h"
#include "core/formats/limits.h"
#include "core/text.h"
#include "harness/trace/trace.h"

namespace firstdiff {
namespace {

std::vector<std::string> items_of(std::string list, const std::string& option) {
  std::ranges::replace_if(
      list, [](char c) { return std::string_view(",[]()'\"").find(c) != std::string::npos; }, ' ');
  std::istringstream words(list);
  std::vector<std::string> items;
  for (std::string word; words >> word;) items.push_back(word);
  if (items.empty()) throw InputError(option, "the list is empty");
  return items;
}

void add_layers(const std::string& range, std::set<int>& layers) {
  const char* end = range.data() + range.size();
  int first = -1;
  const char* next = std::from_chars(range.data(), end, first).ptr;
  int last = next == end ? first : -1;
  if (next != end && *next == '-') next = std::from_chars(next + 1, end, last).ptr;
  if (next != end || first < 0 || last < first || last >= limits::kLayers)
    throw InputError("--layers", quote(range) + " is not a layer or a range such as 3-5, counted from 0");
  for (int layer = first; layer <= last; ++layer) layers.insert(layer);
}

}  // namespace

bool Capture::keeps(TensorId id) const {
  return (layers.empty() || id.layer == kNoLayer || layers.contains(id.layer)) &&
         (stages.empty() || stages.contains(id.stage));
}

void Capture::check(const Schema& table) const {
  for (const int layer : layers) {
    if (layer >= table.layers())
      throw InputError("--layers", fmt::format("this model has no layer {}", layer));
  }
  for (const Stage stage : stages) {
    stage_called(std::string(name_of(stage)), &table, "--stages");
    const auto selected = [&](const StageInfo& each) { return each.id.stage == stage && keeps(each.id); };
    if (std::ranges::none_of(table.all(), selected)) {
      throw InputError("--stages", fmt::format("this model has no {}{}", name_of(stage),
                                               layers.empty() ? "" : " in those layers"));
    }
  }
}

Capture parse_capture(const std::optional<std::string>& layers, const std::optional<std::string>& stages,
                      int states_every) {
  if (states_every < 0) throw InputError("--states-every must be 0 or more");
  Capture capture{.states_every = states_every};
  if (layers) {
    for (const std::string& range : items_of(*layers, "--layers")) add_layers(range, capture.layers);
  }
  if (stages) {
    for (const std::string& name : items_of(*stages, "--stages"))
      capture.stages.insert(stage_called(name, nullptr, "--stages"));
  }
  return capture;
}

}  // namespace firstdiff
