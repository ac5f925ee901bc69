#pragma once

#include <string>

#include "core/stage.h"
#include "harness/result/measure.h"

namespace firstdiff {

constexpr double kBlind = 0.5;  // If an error of this share of a tensor could pass, the run is inconclusive.

// One traced tensor of one sequence after one event, against its replay.
struct Comparison {
  // The test that gave the score.
  enum Test {
    noise,
    copy,     // values that must be copied exactly are not
    narrow,   // an accumulated state fits a narrower type than declared
    bias,     // a state's error keeps its sign from step to step
    choice,   // an expert was chosen over a clearly better one
    dropped,  // a sliding cache lacks rows that the next token sees
    pooled,   // each element is within noise, but the errors of many rows lean one way
  };

  int node = 0;
  int step = 0;
  int seq = 0;
  TensorId id;
  Test test = noise;
  double score = 0;
  double mean_square = 0;  // of z
  double sensitivity = 0;  // the relative error, in every element, that would have raised the alarm
  std::string note;        // what a test other than `noise` found
  bool waived = false;
  std::optional<int> row;  // the first of its step that is beyond the noise, in an activation or a cache
  ErrorSums errors;

  bool diverged() const { return !(score <= kAlarm) && !waived; }
  Measured measured() const {
    return Measured::of(node, id,
                        waived       ? Measured::waived
                        : diverged() ? Measured::diverged
                                     : Measured::pass,
                        score, errors);
  }
};

}  // namespace firstdiff
