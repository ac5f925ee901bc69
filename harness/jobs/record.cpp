#include "harness/jobs/record.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "core/error.h"
#include "harness/jobs/check.h"
#include "harness/jobs/repeat.h"
#include "harness/report/wording.h"
#include "harness/runner/trace_size.h"
#include "harness/trace/hdf5_trace.h"
#include "harness/trace/staged_file.h"

namespace firstdiff {
namespace {

namespace fs = std::filesystem;

constexpr std::array kNarrowestFirst{DType::bf16, DType::f16, DType::f32, DType::f64};

bool is_narrower_type(DType a, DType b) {
  return std::ranges::find(kNarrowestFirst, a) < std::ranges::find(kNarrowestFirst, b);
}

MakeSink trace_in(const fs::path& file) {
  return [&file](const Schema& schema) { return create_hdf5_trace(file, schema); };
}

bool is_whole_trace(const fs::path& file) {
  const auto header = own_trace_header(file);
  return header && !header->is_partial() && !header->second_run.failure;
}

}  // namespace

Recorded::Recorded(Recording made, const ModelFacts& model) : recording(std::move(made)) {
  History history(model.vocab);
  for (const Event& event : recording.header.events) history.add(event);
  failure = control_failure(recording.header, history);
  if (!failure) failure = second_run_finding(model, recording.header);
}

std::string Recorded::describe_failure() const {
  if (!failure) return {};
  return fmt::format("{}: {}: {}{}", place_of(*failure), name_of(failure->cause), failure->message,
                     spared.empty() ? ""
                                    : fmt::format("; {} still holds the earlier trace, and this one is in {}",
                                                  spared.string(), file.string()));
}

DType working_type(const Precision& precision) {
  const auto commonest = [&](Phase phase) {
    return std::ranges::max(kNarrowestFirst, {}, [&](DType type) {
      return std::ranges::count(precision.in(phase), type, &Arithmetic::type);
    });
  };
  return std::min(commonest(Phase::prefill), commonest(Phase::decode), is_narrower_type);
}

void require_precision(const Launcher& launcher, const std::string& engine, const Precision& precision) {
  const DType asked = launcher.options().precision, declared = working_type(precision);
  if (!is_narrower_type(declared, asked)) return;
  throw InputError(
      fmt::format("--precision {0} was asked for, but engine {2} declares {1}; make it compute in {0} and "
                  "declare that, or "
                  "check it with --precision {1}",
                  info(asked).name, info(declared).name, engine));
}

Recording record_scenario(Launcher& launcher, const ModelFacts& model, const Scenario& scenario,
                          const fs::path& file, const Loaded& loaded) {
  Recording recording = record(launcher, model, scenario, trace_in(file), true,
                               [&](const EngineInfo& info, const Precision& precision) {
                                 require_precision(launcher, info.name, precision);
                                 loaded(info, precision);
                               });
  if (scenario.repeat == Scenario::Repeat::none || !recording.skipped.empty() || recording.header.failure)
    return recording;
  const TempDir scratch(file.parent_path());
  const fs::path again = scratch.path() / "repeat.h5";
  record(launcher, model, scenario, trace_in(again), scenario.repeat == Scenario::Repeat::bitwise);
  SecondRun& second = recording.header.second_run;
  second =
      compare_runs(model.vocab, *open_hdf5_trace(file, true), *open_hdf5_trace(again, true), scenario.repeat);
  if (second.failure || !second.doubt.empty()) rewrite_hdf5_header(file, recording.header);
  return recording;
}

Recorded record_to_file(Launcher& launcher, const ModelFacts& model, const Scenario& scenario,
                        const fs::path& file, const Progress& note, const std::function<void()>& confirm) {
  const fs::path folder = folder_of(file);
  require_replaceable(folder, {file.filename()}, is_own_trace);
  const auto plan_room = [&](const EngineInfo&, const Precision& precision) {
    if (!model.is_known()) return;  // nothing says yet which tensors there will be
    const int64_t bytes = trace_bytes(model, scenario, capture_for(launcher, scenario), precision);
    require_room(fs::absolute(file).parent_path(),
                 scenario.repeat == Scenario::Repeat::bitwise ? 2 * bytes : bytes);
    if (note) note(fmt::format("the trace will take about {} in {}", size_text(bytes), file.string()));
  };
  std::optional<Recorded> recorded;
  replace_files(folder, is_own_trace, [&](StagedFolder& staged) {
    const fs::path fresh = staged.path() / file.filename();
    recorded.emplace(record_scenario(launcher, model, scenario, fresh, plan_room), model).file = file;
    if (confirm) confirm();
    if (recorded->failure && is_whole_trace(file)) {
      recorded->spared = file;
      recorded->file.replace_extension(".failed" + file.extension().string());
      fs::rename(fresh, staged.path() / recorded->file.filename());
    }
    staged.commit();
  });
  return *std::move(recorded);
}

}  // namespace firstdiff
