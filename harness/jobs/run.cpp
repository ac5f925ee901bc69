#include "harness/jobs/run.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "harness/jobs/check_ranks.h"
#include "harness/jobs/repeat.h"
#include "harness/jobs/rotary.h"
#include "harness/runner/trace_size.h"
#include "harness/trace/hdf5_trace.h"

namespace firstdiff {
namespace {

namespace fs = std::filesystem;

// Holds the reference's trace to the capture of the candidate's.
class CapturedSink : public TraceSink {
 public:
  CapturedSink(const fs::path& file, const Schema& table, Capture capture, const TraceHeader& candidate)
      : file_(create_hdf5_trace(file, table)),
        table_(table),
        capture_(std::move(capture)),
        last_event_(static_cast<int>(candidate.events.size()) - 1) {}

  void add(const TensorKey& key, const TensorView& value) override {
    const bool due =
        !table_.at(key.id).is_state() || capture_.states_due(key.event, key.event == last_event_, 0, false);
    if (due && capture_.keeps(key.id)) file_->add(key, value);
  }
  void add_rows(const TensorKey& key, int64_t first, int64_t total, const TensorView& rows) override {
    if (capture_.keeps(key.id)) file_->add_rows(key, first, total, rows);
  }
  void finish(const TraceHeader& header) override {
    TraceHeader own = header;
    own.second_run = {};  // These two were the candidate's.
    own.taps = {};
    file_->finish(own);
  }

 private:
  std::unique_ptr<TraceSink> file_;
  const Schema& table_;
  Capture capture_;
  int last_event_;
};

class Runs {
 public:
  Runs(Launcher& launcher, const Reference& model, const std::vector<Scenario>& scenarios,
       const RunOptions& options)
      : launcher_(launcher),
        model_(model),
        table_(model.schema),
        scenarios_(scenarios),
        options_(options),
        mapping_(options.mapping.value_or(Mapping(as_mapped(model)))) {}

  fs::path part_of(const Scenario& scenario) const { return scenarios_.size() > 1 ? scenario.name : ""; }

  // With no `out`, each scenario's traces last only until it is judged.
  void run_all(Report& all, const fs::path* out) {
    std::vector<ScenarioResult> results;
    for (const Scenario& scenario : scenarios_) {
      if (options_.progress)
        options_.progress(
            fmt::format("running {} ({} of {})", scenario.name, results.size() + 1, scenarios_.size()));
      if (!out) {
        results.push_back(try_one(scenario, TempDir().path(), all.engine));
        continue;
      }
      const fs::path part = part_of(scenario);
      all.scenarios = {try_one(scenario, *out / part, all.engine)};
      all.file = options_.out / part / kReportFiles[0];
      write_report_files(all, options_.keeping.private_texts, *out / part);
      results.push_back(std::move(all.scenarios[0]));
    }
    all.scenarios = std::move(results);
    if (!out || scenarios_.size() == 1) return;
    all.file = options_.out / kReportFiles[0];
    write_report_files(all, options_.keeping.private_texts, *out);
  }

 private:
  // The reference then makes no run of its own, and so no trace.
  bool judges_a_part() const { return options_.check.part != PartChoice(); }

  // A divergence stands, even if a later scenario cannot be tested.
  ScenarioResult try_one(const Scenario& scenario, const fs::path& folder, EngineFacts& engine) {
    try {
      ScenarioResult result = run_one(scenario, folder, engine);
      diverged_ = diverged_ || result.verdict == Verdict::diverged;
      return result;
    } catch (const NoVerdict& error) {
      if (!diverged_) throw;
      fs::create_directories(folder);
      return {scenario.name, Verdict::inconclusive, error.what(), static_cast<int>(scenario.steps.size())};
    }
  }

  ScenarioResult run_one(const Scenario& scenario, const fs::path& folder, EngineFacts& engine) {
    const Recording recording = record_scenario(
        launcher_, model_, scenario, folder / kCandidate,
        [&](const EngineInfo& info, const Precision& precision) { plan_room(info, precision); });
    if (engine.name.empty() || recording.header.kernels != "unknown")
      engine = engine_facts(model_, recording.header, "engine " + recording.header.engine, options_.check,
                            launcher_.options().fault);
    if (!recording.skipped.empty()) {
      ScenarioResult skipped{scenario.name, Verdict::skipped, recording.skipped, recording.header.steps};
      // An engine that packs its batches lacks nothing, nor does one whose model a scenario does not suit.
      skipped.required = !has_padding(scenario) && scenario.left_out.empty();
      return skipped;
    }

    const Ranks trace(open_hdf5_trace(folder / kCandidate, true), mapping_);
    std::optional<CapturedSink> reference;
    if (!options_.out.empty() && !judges_a_part())
      reference.emplace(folder / kReference, table_, capture_for(launcher_, scenario), recording.header);
    ScenarioResult result = check_ranks(model_, trace, options_.check, reference ? &*reference : nullptr);
    weigh_second_run(model_, recording.header, result);
    if (options_.tokens && !std::exchange(has_told_tokens_, true)) options_.tokens->apply_to(result);
    if (result.first) result.replay = to_json_text(scenario);
    return result;
  }

  // Once, as soon as the engine has declared its types.
  void plan_room(const EngineInfo& info, const Precision& precision) {
    if (std::exchange(planned_, true)) return;
    const bool kept = !options_.out.empty();
    const Precision exact = Precision::of(DType::f64);
    int64_t candidates = 0, references = 0,
            passing = 0;  // `passing`: the most that is there only for a while
    for (const Scenario& scenario : scenarios_) {
      if (!unmet(needs_of(scenario, model_.vocab), info).empty()) continue;
      const Capture capture = capture_for(launcher_, scenario);
      const int64_t bytes = trace_bytes(model_, scenario, capture, precision);
      passing =
          std::max(passing, (kept ? 0 : bytes) + (scenario.repeat == Scenario::Repeat::bitwise ? bytes : 0));
      if (!kept) continue;
      candidates += bytes;
      if (!judges_a_part()) references += trace_bytes(model_, scenario, capture, exact);
    }
    const fs::path folder = kept ? options_.out : fs::temp_directory_path();
    require_room(folder, candidates + references + passing);
    if (!options_.note) return;
    if (kept && judges_a_part()) {
      options_.note(
          fmt::format("the trace will take about {} in {}", size_text(candidates), folder.string()));
      return;
    }
    options_.note(kept ? fmt::format("the traces will take about {} in {}: {} for {} and {} for {}",
                                     size_text(candidates + references), folder.string(),
                                     size_text(candidates), kCandidate, size_text(references), kReference)
                       : fmt::format("the trace will take about {} in {}, until it is judged",
                                     size_text(passing), folder.string()));
  }

  Launcher& launcher_;
  const Reference& model_;
  const Schema& table_;
  const std::vector<Scenario>& scenarios_;
  const RunOptions& options_;
  const Mapping mapping_;
  bool planned_ = false, diverged_ = false, has_told_tokens_ = false;
};

}  // namespace

Report run_scenarios(Launcher& launcher, const std::string& name, const Reference& model,
                     const std::vector<Scenario>& scenarios, const RunOptions& options) {
  Report all = start_report(name, model, options.check);
  all.require_all = options.require_all;
  all.command = options.command;
  all.prompt = options.prompt;
  all.versions = options.versions;
  if (options.tokens) all.token_check = options.tokens->check;
  Runs runs(launcher, model, scenarios, options);
  if (options.out.empty()) {
    runs.run_all(all, nullptr);
  } else {
    FileNames parts;
    for (const Scenario& scenario : scenarios) parts.insert(runs.part_of(scenario));
    require_result_names(options.out, parts);
    replace_result(options.out, options.keeping, [&](const fs::path& staged) { runs.run_all(all, &staged); });
  }
  return all;
}

Report try_scenario(Launcher& launcher, const Reference& model, const Scenario& scenario,
                    CheckOptions options, std::optional<Mapping> mapping) {
  options.impact = false;
  return run_scenarios(launcher, model.path, model, {scenario},
                       {.check = std::move(options), .mapping = std::move(mapping)});
}

}  // namespace firstdiff
