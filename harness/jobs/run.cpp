#include "harness/jobs/run.h"

#include <fmt/format.h>

#include "core/error.h"
#include "core/temp_dir.h"
#include "harness/jobs/repeat.h"
#include "harness/report/json.h"
#include "harness/trace/hdf5_trace.h"
#include "harness/trace/staged_file.h"

namespace firstdiff {
namespace {

namespace fs = std::filesystem;

constexpr std::array kTraces{"candidate.h5", "reference.h5"};

fs::path make_folder(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (error) throw InputError(folder, "cannot be made: " + error.message());
  return folder;
}

// Writes its traces into `work`.
ScenarioResult run_one(Launcher& launcher, const Model& model, const Scenario& scenario,
                       const RunOptions& options, const fs::path& work, EngineFacts& engine) {
  const StageTable table(model);
  const Recording recording = record(launcher, model, scenario, *create_hdf5_trace(work / kTraces[0], table));
  if (engine.name.empty() || recording.header.kernels != "unknown")
    engine = engine_facts(recording.header, options.check, launcher.options().fault);
  if (!recording.skipped.empty())
    return {scenario.name, Verdict::skipped, recording.skipped, recording.header.steps};

  const auto trace = open_hdf5_trace(work / kTraces[0]);
  const auto reference = options.out.empty() ? nullptr : create_hdf5_trace(work / kTraces[1], table);
  ScenarioResult result = check_trace(model, *trace, options.check, reference.get());
  if (scenario.repeat != Scenario::Repeat::none && !recording.header.failure) {
    record(launcher, model, scenario, *create_hdf5_trace(work / "repeat.h5", table),
           scenario.repeat == Scenario::Repeat::bitwise);
    compare_repeat(model, *trace, *open_hdf5_trace(work / "repeat.h5"), scenario.repeat, result);
  }
  return result;
}

// The old report goes first, so that it never stands beside traces that it does not describe.
void publish(const fs::path& work, const fs::path& folder, Report& report) {
  fs::remove(make_folder(folder) / "report.json");
  for (const char* name : kTraces) {
    if (fs::exists(work / name)) {
      fs::rename(work / name, folder / name);
    } else {
      fs::remove(folder / name);
    }
  }
  save_report(report, folder);
}

}  // namespace

void save_report(Report& report, const fs::path& folder) {
  report.file = folder / "report.json";
  write_whole_file(report.file, to_json_text(report));
}

Report run_scenarios(Launcher& launcher, const std::string& name, const Model& model,
                     const std::vector<Scenario>& scenarios, const RunOptions& options) {
  Report all = start_report(name, model, options.check);
  all.require_all = options.require_all;
  for (const Scenario& scenario : scenarios) {
    if (options.progress)
      options.progress(
          fmt::format("running {} ({} of {})", scenario.name, all.scenarios.size() + 1, scenarios.size()));
    const TempDir work(options.out.empty() ? fs::temp_directory_path() : make_folder(options.out));
    all.scenarios.push_back(run_one(launcher, model, scenario, options, work.path(), all.engine));
    if (options.out.empty()) continue;
    if (scenarios.size() == 1) {
      publish(work.path(), options.out, all);
    } else {
      Report one = all;
      one.scenarios = {all.scenarios.back()};
      fs::remove(options.out / "report.json");
      publish(work.path(), options.out / scenario.name, one);
    }
  }
  if (!options.out.empty() && scenarios.size() > 1) save_report(all, options.out);
  return all;
}

Report try_scenario(Launcher& launcher, const Model& model, const Scenario& scenario, CheckOptions options) {
  options.impact = false;
  return run_scenarios(launcher, model.path, model, {scenario}, {std::move(options)});
}

}  // namespace firstdiff
