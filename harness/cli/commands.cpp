#include "harness/cli/commands.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/text.h"
#include "fixtures/models/presets.h"
#include "harness/cli/console.h"
#include "harness/jobs/command_text.h"
#include "harness/jobs/selftest.h"
#include "harness/jobs/shrink.h"
#include "harness/report/json.h"
#include "harness/trace/staged_file.h"

namespace firstdiff::cli {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::ordered_json;

constexpr size_t kPrintedTensors =
    2000;  // about 400 kB of JSON; report.json lists them however many there are

void print(const std::string& text) {
  show_progress("");
  fmt::print("{}", text);
}

// A narrower type than --precision has been refused by then.
void note_wider_type(const Arguments& a, const EngineFacts& engine) {
  if (!a.engine.precision || engine.precision.empty()) return;
  const DType declared = working_type(Precision::parse(nlohmann::json::parse(engine.precision), "precision"));
  if (declared == a.engine.precision) return;
  note(fmt::format(
      "--precision {0} was asked for, but engine {2} declares {1} activations, and is held to {1}",
      info(*a.engine.precision).name, info(declared).name, engine.name));
}

int print_report(const Arguments& a, const Report& report) {
  note_wider_type(a, report.engine);
  print(a.json ? to_json_text(report, kPrintedTensors) : to_terminal_text(report, stdout_colour()));
  return exit_status(report.verdict());
}

// For the commands that run an engine without judging it. `json` gets their common fields.
int finish_unjudged(const Arguments& a, const Recorded& recorded, Json json, const std::string& text) {
  const Recording& recording = recorded.recording;
  const std::optional<Finding>& failure = recorded.failure;
  if (!recording.skipped.empty()) {
    note("skipped: " + recording.skipped);
    return exit_status(Verdict::skipped);
  }
  const EngineFacts engine = engine_facts(recording.header, a.engine.fault);
  json["engine"] = to_json(engine);
  json["failure"] = failure ? to_json(recording.header.scenario, *failure) : Json();
  note_wider_type(a, engine);
  if (!a.json) note("engine " + describe(engine));
  if (failure) note(recorded.describe_failure());
  print(a.json ? json_text(json) : text);
  return exit_status(failure ? Verdict::diverged : Verdict::pass);
}

}  // namespace

int run_command(const Arguments& a) {
  const RunRequest request{a.model,   a.engine, a.scenario,    a.allowances,
                           a.capture, a.max_kl, a.require_all, a.out};
  return print_report(a, run_job(request, *a.host));
}

int record_command(const Arguments& a) {
  const Recorded recorded =
      record_job({a.model, a.engine, a.scenario, a.capture, a.out, a.allowances.mapping}, *a.host);
  const std::string file = recorded.file;
  return finish_unjudged(a, recorded, {{"schema", "firstdiff-record/1"}, {"trace", file}},
                         one_line("wrote " + file) + "\n");
}

int check_command(const Arguments& a) {
  return print_report(
      a, check_job({a.model, a.traces, a.allowances, a.max_kl, a.out, a.part, a.scenario.prompt}, *a.host));
}

int merge_command(const Arguments& a) { return print_report(a, merge_job({a.traces, {}, a.out}, *a.host)); }

int diff_command(const Arguments& a) {
  const auto model = a.has_model() ? std::optional(a.model) : std::nullopt;
  return print_report(a, diff_job({a.subject, a.other, a.atol, a.rtol, model, a.out}, *a.host));
}

// The Python package's command takes this one before it comes here.
int import_command(const Arguments& a) { throw InputError(a.host->python.needed_for("import")); }

int weights_command(const Arguments& a) {
  const WeightsReport report = weights_job({a.subject, a.other}, *a.host);
  print(a.json ? to_json_text(report) : to_terminal_text(report, stdout_colour()));
  return exit_status(report.verdict());
}

int shrink_command(const Arguments& a) {
  const fs::path file =
      fs::path(a.out).extension() == ".json" ? fs::path(a.out) : fs::path(a.out) / "shrunk.json";
  require_replaceable(folder_of(file), {file.filename()}, is_shrunk_file);
  const auto [report, small, original, engine] =
      shrink_job({a.model, a.engine, a.scenario, a.allowances, file.stem()}, *a.host);
  if (!small) {
    note("nothing diverged, so there is nothing to shrink");
    return print_report(a, report);
  }
  write_whole_file(file, to_json_text(*small), is_shrunk_file);
  note_wider_type(a, report.engine);
  const RunRequest replay{a.model, engine, {file.string()}, a.allowances};
  const std::string command = reproduction(replay, *a.host).command;
  if (a.json) {
    Json json = Json::parse(to_json_text(report, kPrintedTensors));
    json["shrunk"] = {{"file", file.string()},
                      {"steps", small->steps.size()},
                      {"tokens", token_count(*small)},
                      {"command", command}};
    print(json_text(json));
  } else {
    print(fmt::format("{}  shrunk  from {} and {} to {} and {}, in {}\n  replay  {}\n",
                      to_terminal_text(report, stdout_colour()), counted(std::ssize(original.steps), "step"),
                      counted(token_count(original), "token"), small->steps.size(), token_count(*small),
                      one_line(file.string()), one_line(command)));
  }
  return exit_status(Verdict::diverged);
}

int generate_command(const Arguments& a) {
  const auto [recorded, tokens, text] = generate_job({a.model, a.engine, a.scenario.prompt, a.stop}, *a.host);
  Json json{{"schema", "firstdiff-generate/1"}, {"tokens", tokens}};
  if (text) json["text"] = *text;
  return finish_unjudged(
      a, recorded, json,
      tokens.empty() ? "" : text_for_stdout(text.value_or(fmt::format("{}", fmt::join(tokens, ",")))) + "\n");
}

int selftest_command(const Arguments& a) {
  EngineOptions engine = engine_options(a.engine, *a.host);
  std::vector<Scorecard> cards;
  for (const DType precision : a.engine.precision ? std::vector{engine.precision}
                                                  : std::vector{DType::f32, DType::f16, DType::bf16}) {
    engine.precision = precision;
    cards.push_back(selftest(engine, a.scenario.seed, show_progress));
  }
  print(a.json ? to_json_text(cards) : to_terminal_text(cards));
  return std::ranges::all_of(cards, &Scorecard::sound) ? 0 : 1;
}

int make_model_command(const Arguments& a) {
  if (a.model.name.empty()) {
    models::write_preset(a.subject, a.out, a.scenario.seed);
  } else if (a.host->make_model_like) {
    a.host->make_model_like(locate(a.model.name, a.host->python, Python::Files::config), a.out,
                            a.scenario.seed);
  } else {
    throw InputError(a.host->python.needed_for("--like", "transformers"));
  }
  print(one_line("wrote " + a.out) + "\n");
  return 0;
}

}  // namespace firstdiff::cli
