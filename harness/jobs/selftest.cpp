#include "harness/jobs/selftest.h"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/suggest.h"
#include "harness/jobs/model_source.h"
#include "harness/report/json.h"
#include "harness/report/terminal.h"
#include "harness/scenario/builtin.h"

namespace firstdiff {
namespace {

using Column = std::pair<const char*, bool (*)(const Planting&)>;
constexpr Column kColumns[]{
    {"detected", [](const Planting& p) { return p.found.has_value(); }},
    {"placed_exactly", [](const Planting& p) { return p.placed(); }},
    {"cause_right", [](const Planting& p) { return p.cause_right(); }},
    {"cause_wrong", [](const Planting& p) { return p.cause_wrong(); }},
};

std::vector<FaultInfo> chosen_faults(Launcher& clean, const std::string& only) {
  const Model model = open_model("tiny:llama");
  clean.finish(clean.start(model.path, 1, 1, false));  // settles `auto`
  std::vector<FaultInfo> faults = clean.faults();
  if (faults.empty()) throw InputError(fmt::format("engine {} has no faults to plant", clean.name()));
  if (only.empty()) return faults;
  std::vector<std::string> names;
  for (const FaultInfo& fault : faults) {
    if (fault.name == only) return {fault};
    names.push_back(fault.name);
  }
  throw InputError(fmt::format("no fault is named '{}'{}", only, suggest(only, names)));
}

// Such a fault gets a process to itself. On a GPU, a write past a buffer may damage it and raise no error.
bool breaks_the_engine(const FaultInfo& fault) {
  return fault.cause == Cause::crash || fault.cause == Cause::hang || fault.cause == Cause::engine_error ||
         fault.cause == Cause::no_progress;
}

std::string outcome(const Planting& p) {
  if (!p.found) return "missed";
  std::string text = p.cause_right()   ? "ok"
                     : p.cause_wrong() ? fmt::format("WRONG: {}", name_of(p.found->cause))
                                       : "unexplained";
  if (!p.placed())
    text += fmt::format(", at step {} {}", p.found->step, p.found->tensor ? name_of(*p.found->tensor) : "");
  return text;
}

}  // namespace

bool Scorecard::sound() const {
  return false_alarms.empty() && std::ranges::none_of(plantings, &Planting::cause_wrong) &&
         (precision != DType::f32 || std::ranges::all_of(plantings, &Planting::placed));
}

double timeout_for(const FaultInfo& fault, double timeout, double clean_seconds) {
  constexpr double kLeastSeconds = 5, kTimesTheCleanRun = 3;
  if (fault.cause != Cause::hang) return timeout;
  return std::min(timeout, std::max(kLeastSeconds, std::ceil(kTimesTheCleanRun * clean_seconds)));
}

Scorecard selftest(EngineOptions engine, uint64_t seed, const Progress& progress) {
  const std::string only = std::exchange(engine.fault, "");
  Launcher clean(engine);
  Scorecard card{.precision = engine.precision};
  const std::vector<FaultInfo> faults = chosen_faults(clean, only);
  engine.engine = clean.name();
  Launcher mutant(engine);
  std::map<std::string, std::shared_ptr<const Reference>> models;
  // By model, scenario and options.
  std::map<std::tuple<std::string, std::string, std::map<std::string, std::string>>, double> clean_seconds;
  for (const FaultInfo& fault : faults) {
    if (progress) progress(fmt::format("planting {} in {}", fault.name, info(engine.precision).name));
    if (!models.contains(fault.model)) models[fault.model] = open_reference(fault.model);
    const Reference& model = *models[fault.model];
    const Scenario scenario =
        select_scenarios(fault.scenario, model.vocab, {.seed = seed, .greedy = greedy_of(&model)}).at(0);
    const auto [clean_run, is_new] = clean_seconds.try_emplace({fault.model, fault.scenario, fault.options});
    if (is_new) {
      const auto start = std::chrono::steady_clock::now();
      EngineOptions alike = engine;
      for (const auto& [key, value] : fault.options) alike.options[key] = value;
      Launcher own(alike);
      const Report report = try_scenario(fault.options.empty() ? clean : own, model, scenario);
      clean_run->second = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
      if (fault.options.empty() || card.clean_runs == 0) card.engine = report.engine;
      ++card.clean_runs;
      if (report.verdict() != Verdict::pass) card.false_alarms.push_back(fault.model + " " + fault.scenario);
    }
    EngineOptions apart = engine;
    apart.timeout = timeout_for(fault, engine.timeout, clean_run->second);
    Launcher alone(apart);
    Launcher& launcher = breaks_the_engine(fault) ? alone : mutant;
    launcher.plant(fault.name);
    card.plantings.push_back({fault, try_scenario(launcher, model, scenario).scenarios[0].first});
  }
  return card;
}

std::string to_terminal_text(const std::vector<Scorecard>& cards) {
  std::vector<std::vector<std::string>> rows{{"fault", "cause"}};
  for (const Planting& p : cards[0].plantings)
    rows.push_back({p.fault.name, std::string(name_of(p.fault.cause))});
  const size_t totals = rows.size();
  for (const auto& [name, test] : kColumns) rows.push_back({name, ""});
  rows.push_back({"false_alarms", ""});
  for (const Scorecard& card : cards) {
    auto row = rows.begin();
    row++->emplace_back(info(card.precision).name);
    for (const Planting& p : card.plantings) row++->push_back(outcome(p));
    for (const auto& [name, test] : kColumns)
      row++->push_back(
          fmt::format("{}/{}", std::ranges::count_if(card.plantings, test), card.plantings.size()));
    row->push_back(fmt::format("{}/{}", card.false_alarms.size(), card.clean_runs));
  }

  std::vector<size_t> widths(rows[0].size());
  for (const auto& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  EngineFacts engine = cards[0].engine;
  if (cards.size() > 1) engine.activations = "each precision";
  std::string text = one_line("engine  " + describe(engine)) + "\n\n";
  for (size_t r = 0; r < rows.size(); ++r) {
    if (r == totals) text += "\n";
    std::replace(rows[r][0].begin(), rows[r][0].end(), '_', r >= totals ? ' ' : '_');
    std::string line;
    for (size_t i = 0; i < widths.size(); ++i)
      line += fmt::format("{:<{}}", rows[r][i], i + 1 < widths.size() ? widths[i] + 2 : 0);
    text += one_line(line) + "\n";
  }
  for (const Scorecard& card : cards) {
    for (const std::string& run : card.false_alarms)
      text += one_line(fmt::format("false alarm in {}: {}", info(card.precision).name, run)) + "\n";
  }
  return text;
}

std::string to_json_text(const std::vector<Scorecard>& cards) {
  using Json = nlohmann::ordered_json;
  Json precisions;
  for (const Scorecard& card : cards) {
    Json entry{{"engine", to_json(card.engine)}, {"planted", card.plantings.size()}};
    for (const auto& [name, test] : kColumns) entry[name] = std::ranges::count_if(card.plantings, test);
    entry["clean_runs"] = card.clean_runs;
    entry["false_alarms"] = card.false_alarms.size();
    for (const Planting& p : card.plantings) {
      Json fault{{"name", p.fault.name}};
      for (const auto& [name, test] : kColumns) fault[name] = test(p);
      fault["first"] = p.found ? to_json(p.fault.scenario, *p.found) : Json();
      entry["faults"].push_back(fault);
    }
    precisions[std::string(info(card.precision).name)] = entry;
  }
  return json_text({{"schema", "firstdiff-selftest/1"},
                    {"sound", std::ranges::all_of(cards, &Scorecard::sound)},
                    {"precisions", precisions}});
}

}  // namespace firstdiff
