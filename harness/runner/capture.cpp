#include "harness/runner/capture.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/error.h"
#include "core/formats/limits.h"
#include "core/text.h"
#include "harness/trace/trace.h"

namespace firstdiff {
namespace {

// The history that a scenario makes if no generate step stops early.
History expected_history(const Scenario& scenario) {
  History history(INT_MAX, [](int, int) { return true; });
  for (int step = 0; const Op& op : scenario.steps)
    history.add({.step = step++, .op = op, .generated = Tokens(op.kind == OpKind::generate ? op.count : 0)});
  return history;
}

std::set<int> parse_layers(const std::string& list) {
  std::set<int> layers;
  for (const std::string& item : items_of(list, "--layers")) {
    const Ranges range = Ranges::parse(item, "layer", "--layers");
    if (range.end() > limits::kLayers)
      throw InputError("--layers", quote(item) + " is not a layer or a range such as 3-5, counted from 0");
    for (int layer = range.first(); layer < range.end(); ++layer) layers.insert(layer);
  }
  return layers;
}

}  // namespace

std::vector<int> where_last_tokens_start(const History& history, int count) {
  std::vector<int> starts(history.size(), Ranges::kNoEnd);
  for (int seq = 0; seq < History::kMaxSequences; ++seq) {
    const int first = std::max(0, history.length(history.head(seq)) - count);
    for (int n = history.head(seq); history.length(n) > first; n = history[n].parent)
      starts[n] = std::min(starts[n], first);
  }
  return starts;
}

void require_steps(const Ranges& chosen, int steps, const std::string& scenario) {
  for (const auto& [first, end] : chosen.runs()) {
    if (const int highest = end == Ranges::kNoEnd ? first : end - 1; highest >= steps) {
      throw InputError("--steps", fmt::format("{} has no step {}; its {} steps count from 0", quote(scenario),
                                              highest, steps));
    }
  }
}

int parse_last(std::optional<int> last) {
  if (last && *last < 1) throw InputError("--last must be 1 or more");
  return last.value_or(0);
}

Capture Capture::for_scenario(const Scenario& scenario) const {
  if (steps.empty() && last == 0) return *this;
  require_steps(steps, static_cast<int>(scenario.steps.size()), scenario.name);
  const History history = expected_history(scenario);
  const std::vector<int> first_positions = where_last_tokens_start(history, last);
  Capture settled = *this;
  settled.steps = {};
  for (int n = 0; n < history.size(); ++n) {
    const Node& node = history[n];
    const bool has_last_tokens = node.kind != Node::copy && first_positions[n] != Ranges::kNoEnd;
    if (keeps_step(node.step) && (last == 0 || has_last_tokens)) settled.steps.add(node.step);
  }
  if (settled.steps.empty()) {
    throw InputError("--last", fmt::format("no {}step of {} has one of a sequence's last {} tokens",
                                           steps.empty() ? "" : "chosen ", quote(scenario.name), last));
  }
  for (const Node& node : history.nodes()) {
    if (settled.steps.contains(node.step) && node.parent != kEmpty)
      settled.starts.add(history[node.parent].step);
  }
  // Among the kept steps, --states-every decides.
  settled.starts = settled.starts.without(settled.steps);
  return settled;
}

bool Capture::keeps(TensorId id) const {
  return (layers.empty() || id.layer == kNoLayer || layers.contains(id.layer)) &&
         (stages.empty() || stages.contains(id.stage));
}

bool Capture::keeps_last_row(const Schema& table, TensorId id, int step) const {
  return starts.contains(step) && id.layer != kNoLayer && !table.at(id).is_state() &&
         std::ranges::any_of(table.layer(id.layer), [&](const StageInfo& cache) {
           return cache.reach > 0 && cache.source == id && keeps(cache.id);
         });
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
                      int states_every, const std::optional<std::string>& steps, std::optional<int> last) {
  if (states_every < 0) throw InputError("--states-every must be 0 or more");
  Capture capture{.states_every = states_every, .last = parse_last(last)};
  if (layers) capture.layers = parse_layers(*layers);
  if (steps) capture.steps = Ranges::parse(*steps, "step", "--steps");
  if (stages) {
    for (const std::string& name : items_of(*stages, "--stages"))
      capture.stages.insert(stage_called(name, nullptr, "--stages"));
  }
  return capture;
}

}  // namespace firstdiff
