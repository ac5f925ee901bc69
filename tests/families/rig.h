// The reference, made to round like a real engine and to take wrong turns, in front of the judge.
#pragma once

#include <functional>
#include <set>
#include <string>

#include "harness/jobs/check.h"
#include "tests/harness/memory_trace.h"

namespace firstdiff::test {

struct Simulated {
  DType precision = DType::bf16;
  std::string scenario = "basic";
  std::string departure;  // the text of one to take, in every layer
  uint64_t seed = 0;
  std::vector<Op> steps;  // in place of the scenario
  std::function<void(reference::Site, reference::Edits::Subject)> edit;
};

MemoryTrace simulate(const Model& model, const Simulated& how = {});

struct WrongTurn {
  std::string text, cause;
};
std::vector<WrongTurn> departures_of(const Model& model);

// With no stages, all of them.
ScenarioResult check_with(const Model& model, MemoryTrace trace, const std::set<Stage>& stages = {},
                          CheckOptions options = {});
// "step tensor cause", or the verdict
std::string outcome_of(const ScenarioResult& result);

}  // namespace firstdiff::test
