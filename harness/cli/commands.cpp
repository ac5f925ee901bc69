#include "harness/cli/commands.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "fixtures/models/presets.h"
#include "harness/cli/options.h"
#include "harness/jobs/model_source.h"
#include "harness/jobs/selftest.h"
#include "harness/jobs/shrink.h"
#include "harness/report/json.h"
#include "harness/report/terminal.h"
#include "harness/trace/hdf5_trace.h"
#include "harness/trace/staged_file.h"

namespace firstdiff::cli {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::ordered_json;

constexpr int kDefaultGenerated = 16;
constexpr double kSelftestTimeout = 5;  // the models are tiny, and some faults hang on purpose

void print(const std::string& text) {
  show_progress("");
  fmt::print("{}", text);
}

int print_report(const Arguments& a, const Report& report) {
  print(a.json ? to_json_text(report) : to_terminal_text(report));
  return exit_status(report.verdict());
}

std::optional<Finding> failure_of(const Recording& recording, const Model& model) {
  History history(model.vocab);
  for (const Event& event : recording.header.events) history.add(event);
  return control_failure(recording.header, history);
}

// For the commands that run an engine without judging it. `json` gets their common fields.
int finish_unjudged(const Arguments& a, const Recording& recording, const Model& model, Json json,
                    const std::string& text) {
  if (!recording.skipped.empty()) {
    note("skipped: " + recording.skipped);
    return exit_status(Verdict::skipped);
  }
  const std::optional<Finding> failure = failure_of(recording, model);
  const EngineFacts engine = engine_facts(recording.header, {}, a.fault);
  json["engine"] = to_json(engine);
  json["failure"] = failure ? to_json(recording.header.scenario, *failure) : Json();
  if (!a.json) note("engine " + describe(engine));
  if (failure) note(fmt::format("{}: {}: {}", place_of(*failure), name_of(failure->cause), failure->message));
  print(a.json ? json_text(json) : text);
  return exit_status(failure ? Verdict::diverged : Verdict::pass);
}

std::string shell_word(const std::string& word) {
  const auto plain = [](unsigned char c) {
    return std::isalnum(c) != 0 ||
           std::string_view("_-./:=+").find(static_cast<char>(c)) != std::string::npos;
  };
  if (std::ranges::all_of(word, plain)) return word;
  std::string quoted = "'";
  for (const char c : word) quoted += c == '\'' ? "'\\''" : std::string(1, c);
  return quoted + "'";
}

std::string replay_command(const Arguments& a, const Launcher& launcher, const fs::path& scenario) {
  std::vector<std::string> words{
      a.program,    "run",           "--model",     a.model,
      "--engine",   launcher.name(), "--precision", std::string(info(launcher.options().precision).name),
      "--scenario", scenario};
  if (!a.fault.empty()) words.insert(words.end(), {"--fault", a.fault});
  for (const std::string& option : a.engine_options) words.insert(words.end(), {"--engine-option", option});
  for (const std::string& name : a.conventions) words.insert(words.end(), {"--convention", name});
  if (a.no_conventions) words.emplace_back("--no-conventions");
  if (!a.waivers.empty()) words.insert(words.end(), {"--waivers", a.waivers});
  if (a.timeout) words.insert(words.end(), {"--timeout", fmt::format("{}", *a.timeout)});
  std::ranges::transform(words, words.begin(), shell_word);
  return fmt::format("{}", fmt::join(words, " "));
}

}  // namespace

int run_command(const Arguments& a) {
  Launcher launcher(engine_options(a));
  const Model model = open_model(a.model);
  const RunOptions options{check_options(a), a.out, a.require_all, show_progress};
  return print_report(a, run_scenarios(launcher, a.model, model, scenarios_of(a, model), options));
}

int record_command(const Arguments& a) {
  if (a.scenario == "all")
    throw InputError("record writes one trace, so it takes one scenario; `run --out DIR` keeps them all");
  Launcher launcher(engine_options(a));
  const Model model = open_model(a.model);
  const StageTable table(model);
  const Scenario scenario = scenarios_of(a, model).at(0);
  const Recording recording = record(launcher, model, scenario, *create_hdf5_trace(a.out, table));
  return finish_unjudged(a, recording, model, {{"schema", "firstdiff-record/1"}, {"trace", a.out}},
                         one_line("wrote " + a.out) + "\n");
}

int check_command(const Arguments& a) {
  const Model model = open_model(a.model);
  const auto trace = open_trace(a.subject, StageTable(model));
  const CheckOptions options = check_options(a);
  Report report = start_report(a.model, model, options);
  report.engine = engine_facts(trace->header(), options);
  report.scenarios.push_back(check_trace(model, *trace, options));
  if (!a.out.empty()) save_report(report, a.out);
  return print_report(a, report);
}

int shrink_command(const Arguments& a) {
  Launcher launcher(engine_options(a));
  const Model model = open_model(a.model);
  const std::vector<Scenario> scenarios = scenarios_of(a, model);
  const CheckOptions options = check_options(a);
  const auto attempt = [&](const Scenario& scenario) {
    show_progress(fmt::format("trying {} steps, {} tokens", scenario.steps.size(), token_count(scenario)));
    return try_scenario(launcher, model, scenario, options).scenarios[0].first;
  };
  Report all = start_report(a.model, model, options);
  for (const Scenario& scenario : scenarios) {
    const Report report = try_scenario(launcher, model, scenario, options);
    all.engine = report.engine;
    all.scenarios.push_back(report.scenarios[0]);
    if (!report.first_diverged()) continue;

    const fs::path file =
        fs::path(a.out).extension() == ".json" ? fs::path(a.out) : fs::path(a.out) / "shrunk.json";
    Scenario small = shrink(scenario, *report.scenarios[0].first, model.vocab, attempt);
    small.name = file.stem();
    write_whole_file(file, to_json_text(small));
    const Report last = run_scenarios(launcher, a.model, model, {small}, {options});
    const std::string command = replay_command(a, launcher, file);
    if (a.json) {
      Json json = Json::parse(to_json_text(last));
      json["shrunk"] = {{"file", file.string()},
                        {"steps", small.steps.size()},
                        {"tokens", token_count(small)},
                        {"command", command}};
      print(json_text(json));
    } else {
      print(fmt::format("{}  shrunk  from {} steps and {} tokens to {} and {}, in {}\n  replay  {}\n",
                        to_terminal_text(last), scenario.steps.size(), token_count(scenario),
                        small.steps.size(), token_count(small), one_line(file.string()), one_line(command)));
    }
    return exit_status(Verdict::diverged);
  }
  note("nothing diverged, so there is nothing to shrink");
  return print_report(a, all);
}

int generate_command(const Arguments& a) {
  if (!a.tokens) throw InputError("generate needs a prompt: --tokens 1,2,3");
  if (a.decode == 0) throw InputError("--decode must be 1 or more to generate");
  Launcher launcher(engine_options(a));
  const Model model = open_model(a.model);
  const Op op{OpKind::generate,
              0,
              0,
              a.decode.value_or(kDefaultGenerated),
              {{0, parse_tokens("--tokens", *a.tokens, model)}},
              a.stop ? parse_tokens("--stop", *a.stop, model) : Tokens()};
  struct : TraceSink {
    void add(const TensorKey&, const TensorView&) override {}
    void finish(const TraceHeader&) override {}
  } nowhere;
  const Recording recording = record(launcher, model, {"generate", {op}}, nowhere, false);
  const Tokens tokens = recording.header.events.empty() ? Tokens() : recording.header.events.back().generated;
  return finish_unjudged(a, recording, model, {{"schema", "firstdiff-generate/1"}, {"tokens", tokens}},
                         tokens.empty() ? "" : fmt::format("{}\n", fmt::join(tokens, ",")));
}

int selftest_command(const Arguments& a) {
  EngineOptions engine = engine_options(a);
  engine.timeout = a.timeout.value_or(kSelftestTimeout);
  std::vector<Scorecard> cards;
  for (const DType precision : a.precision.empty() ? std::vector{DType::f32, DType::f16, DType::bf16}
                                                   : std::vector{engine.precision}) {
    engine.precision = precision;
    cards.push_back(selftest(engine, a.seed, show_progress));
  }
  print(a.json ? to_json_text(cards) : to_terminal_text(cards));
  return std::ranges::all_of(cards, &Scorecard::sound) ? 0 : 1;
}

int make_model_command(const Arguments& a) {
  models::write_preset(a.subject, a.out, a.seed);
  print(one_line("wrote " + a.out) + "\n");
  return 0;
}

}  // namespace firstdiff::cli
