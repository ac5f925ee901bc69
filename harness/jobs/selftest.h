// Scores the harness: plants each catalogued fault, and compares the verdict with the fault's own account.
#pragma once

#include "harness/jobs/run.h"

namespace firstdiff {

struct Planting {
  FaultInfo fault;
  std::optional<Finding> found;

  bool placed() const { return found && found->step == fault.step && found->tensor == fault.tensor; }
  bool named() const { return found && found->cause != Cause::unexplained; }
  bool cause_right() const { return named() && found->cause == fault.cause; }
  bool cause_wrong() const { return named() && found->cause != fault.cause; }
};

struct Scorecard {
  EngineFacts engine;
  DType precision = DType::f32;
  std::vector<Planting> plantings;
  int clean_runs = 0;                     // each fault's model and scenario, without the fault
  std::vector<std::string> false_alarms;  // those that did not pass

  // No false alarm and no wrong cause; in f32, every fault is placed exactly as well.
  bool sound() const;
};

// The time that a step gets with this fault planted. Only one that is meant to hang gets less than `timeout`,
// and even that has longer than the whole run took without it, so that a slow start is not taken for a hang.
double timeout_for(const FaultInfo& fault, double timeout, double clean_seconds);

// With `engine.fault` set, only that fault is planted.
Scorecard selftest(EngineOptions engine, uint64_t seed, const Progress& progress);

std::string to_terminal_text(const std::vector<Scorecard>& cards);
std::string to_json_text(const std::vector<Scorecard>& cards);

}  // namespace firstdiff
