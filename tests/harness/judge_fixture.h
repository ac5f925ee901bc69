// A real trace of the emulated engine, for a test to change one thing in.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "harness/jobs/model_source.h"
#include "harness/jobs/run.h"
#include "harness/report/wording.h"
#include "harness/scenario/builtin.h"
#include "tests/harness/memory_trace.h"
#include "tests/support/on_model.h"
#include "tests/support/support.h"

namespace firstdiff {

using test::MemoryTrace;
using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using Values = std::vector<double>;

constexpr TensorId kLogits{kNoLayer, Stage::logits};

class Judge : public testing::Test {
 protected:
  void record_on(const std::string& preset, DType precision, const std::string& fault = "",
                 const std::string& scenario = "basic") {
    model = open_model(preset);
    trace = {};
    Launcher launcher({test::build_dir() / "lib/firstdiff", "cuda-sim", precision, fault});
    record(launcher, model, select_scenarios(scenario, model, {}).at(0), trace);
  }
  void keep_stages(const std::set<Stage>& stages) {
    trace.keep([&](const TensorKey& key) { return stages.contains(key.id.stage); });
  }
  void scale(const TensorKey& key, double factor) {
    trace.change(key, [&](Values& v) {
      for (double& x : v) x *= factor;
    });
  }
  ScenarioResult check(CheckOptions options = {}) const {
    options.impact = false;
    return check_trace(model, trace, options);
  }
  // "step tensor cause", or the verdict
  std::string first(const CheckOptions& options = {}) const {
    const ScenarioResult result = check(options);
    if (!result.first) return std::string(name_of(result.verdict));
    return std::to_string(result.first->step) + " " + name_of(*result.first->tensor) + " " +
           std::string(name_of(result.first->cause));
  }

  // The line that a report of this trace begins with.
  std::string headline(const CheckOptions& options = {}) const {
    Report report = start_report("model", Builtin(model), options);
    report.engine = engine_facts(Builtin(model), trace.header(), "the trace", options);
    report.scenarios.push_back(check_trace(model, trace, options));
    return conclusion_of(report).headline;
  }

  Model model;
  MemoryTrace trace;
};

}  // namespace firstdiff
