#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/suggest.h"
#include "fixtures/models/presets.h"
#include "harness/cli/commands.h"
#include "harness/jobs/model_source.h"
#include "harness/report/json.h"
#include "harness/report/terminal.h"
#include "harness/scenario/builtin.h"
#include "reference/schema.h"

namespace firstdiff::cli {
namespace {

struct Item {
  std::string name, summary;
  nlohmann::ordered_json more = nlohmann::ordered_json::object();  // only for --json
};

template <class Listed>
std::vector<Item> items_of(const std::vector<Listed>& all) {
  std::vector<Item> items(all.size());
  std::ranges::transform(all, items.begin(), [](const Listed& each) {
    return Item{each.name, each.summary};
  });
  return items;
}

std::string axes_of(const StageInfo& stage) {
  return fmt::format("{} [{}]", stage.is_state() ? "state" : "activation", fmt::join(stage.axes, ", "));
}

std::vector<Item> tensors_of(const Reference& model) {
  const std::map<TensorId, std::string> equations = model.equations();
  std::vector<Item> items;
  for (const StageInfo& stage : model.schema.all()) {
    const std::string rows = stage.rows > 0 ? std::to_string(stage.rows) : "n";
    items.push_back(
        {name_of(stage.id), fmt::format("{} = [{}, {}]", axes_of(stage), rows, fmt::join(stage.row, ", "))});
    if (equations.contains(stage.id)) items.back().more["formula"] = equations.at(stage.id);
    if (stage.is_copy())
      items.back().summary += fmt::format(", the same as {}", name_of(stage.source->stage));
    if (!stage.path.empty() && stage.path != items.back().name)
      items.back().summary += "; also called " + stage.path;
  }
  return items;
}

// The tiny presets have every stage between them.
std::vector<Item> all_stages() {
  std::map<Stage, std::string> axes;
  for (const models::Preset& preset : models::presets()) {
    if (!preset.name.starts_with("tiny:") || std::ranges::count(preset.name, ':') != 1) continue;
    const Schema table = reference::schema_of(open_model(preset.name));
    for (const StageInfo& stage : table.all()) axes[stage.id.stage] = axes_of(stage);
  }
  std::vector<Item> items;
  items.reserve(axes.size());
  for (const auto& [stage, text] : axes) items.push_back({std::string(name_of(stage)), text});
  return items;
}

// Each summary starts with the smallest set that has the scenario.
std::vector<Item> long_scenarios() {
  const std::vector<BuiltinScenario> shorter = builtin_scenarios("long");
  std::vector<Item> items = items_of(builtin_scenarios("longest"));
  for (Item& item : items)
    item.summary.insert(
        0, std::ranges::count(shorter, item.name, &BuiltinScenario::name) > 0 ? "long: " : "longest: ");
  return items;
}

std::vector<Item> faults_of(const Launcher& launcher) {
  std::vector<Item> items;
  for (const FaultInfo& fault : launcher.faults()) {
    items.push_back({fault.name,
                     fault.summary,
                     {{"model", fault.model},
                      {"scenario", fault.scenario},
                      {"step", fault.step},
                      {"tensor", fault.tensor ? nlohmann::ordered_json(name_of(*fault.tensor)) : nullptr},
                      {"cause", name_of(fault.cause)}}});
  }
  return items;
}

std::vector<Item> items_for(const Arguments& a) {
  EngineOptions engine = engine_options(a.engine, *a.host);
  if (a.subject == "engines") {
    std::vector<EngineListing> engines = list_engines(engine.home);
    engines.insert(engines.end(), a.host->engines.begin(), a.host->engines.end());
    return items_of(engines);
  }
  if (a.subject == "models") return items_of(models::presets());
  if (a.subject == "scenarios") return items_of(builtin_scenarios());
  if (a.subject == "long-scenarios") return long_scenarios();
  if (a.subject == "conventions") return items_of(reference::builtin_conventions());
  if (a.subject == "stages")
    return a.has_model() ? tensors_of(*open_reference(a.model, a.host->python)) : all_stages();
  if (a.subject == "faults") {
    if (engine.engine == "auto") engine.engine = "cuda-sim";
    return faults_of(Launcher(engine));
  }
  const std::vector<std::string> subjects{"engines", "models",      "scenarios", "long-scenarios",
                                          "faults",  "conventions", "stages"};
  const std::string near = suggest(a.subject, subjects);
  throw InputError(fmt::format("cannot list '{}'{}", a.subject,
                               near.empty() ? fmt::format("; try {}", fmt::join(subjects, ", ")) : near));
}

}  // namespace

int list_command(const Arguments& a) {
  const std::vector<Item> items = items_for(a);
  if (a.json) {
    auto list = nlohmann::ordered_json::array();
    for (const Item& item : items) {
      list.push_back({{"name", item.name}, {"summary", item.summary}});
      list.back().update(item.more);
    }
    fmt::print("{}", json_text({{"schema", "firstdiff-list/1"}, {a.subject, list}}));
    return 0;
  }
  size_t width = 0;
  for (const Item& item : items) width = std::max(width, item.name.size());
  for (const Item& item : items)
    fmt::print("{}\n", one_line(fmt::format("{:<{}}  {}", item.name, width, item.summary)));
  return 0;
}

}  // namespace firstdiff::cli
