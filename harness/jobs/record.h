// From an engine and a scenario to a trace, which is not judged here.
#pragma once

#include <functional>
#include "core/interrupt.h"

#include "harness/result/report.h"
#include "harness/runner/recorder.h"

namespace firstdiff {

struct Recorded {
  Recording recording;
  std::optional<Finding> failure;  // that shows without judging any tensor
  std::filesystem::path file;      // where the trace went
  std::filesystem::path spared;    // an earlier trace that it did not replace

  Recorded(Recording made, const ModelFacts& model);
  std::string describe_failure() const;  // empty if there is none
};

// The type of most of the stages, in the phase where that is the narrower.
DType working_type(const Precision& precision);

// Throws InputError if the engine works in a narrower type than it was asked to. It would pass with errors
// that the wider type was chosen to show.
void require_precision(const Launcher& launcher, const std::string& engine, const Precision& precision);

// Writes a trace to a file that is still staged. If the scenario has a second run, that is made too.
Recording record_scenario(Launcher& launcher, const ModelFacts& model, const Scenario& scenario,
                          const std::filesystem::path& file, const Loaded& loaded);

// The trace of a run that fails never replaces a whole one, but goes beside it as NAME.failed.h5. `confirm`
// is called last, and throws if the trace is not to be kept.
Recorded record_to_file(Launcher& launcher, const ModelFacts& model, const Scenario& scenario,
                        const std::filesystem::path& file, const Progress& note,
                        const std::function<void()>& confirm = {});

}  // namespace firstdiff
