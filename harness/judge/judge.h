// Scores every traced tensor. It sees only the model and the trace.
#pragma once

#include "harness/judge/comparison.h"
#include "harness/judge/free_run.h"
#include "harness/judge/replay.h"

namespace firstdiff {

struct Judgement {
  std::vector<Comparison> comparisons;  // by event, then dataflow order, then sequence
  // For the diagnosis: the window of a tensor's earliest divergence, from its node on. The first divergence
  // has one, then the first of each other stage, then those that follow.
  std::map<TensorId, Scene> scenes;
  std::vector<Detail> details;
  // The first generated token that the logits do not bear out.
  std::optional<Failure> wrong_token;
  // Of the untraced logits that each token was judged by; see Comparison::sensitivity.
  std::vector<double> token_sensitivities;

  const Comparison* first() const;
};

// Says whether a divergence is to be let pass. Its case is made only if asked for.
using Excuse = std::function<bool(const Comparison&, const std::function<Case()>&)>;

struct JudgeOptions {
  Excuse excuse;
  FreeRun* free_run = nullptr;  // goes through the embedding and the layers beside the judge
  size_t scenes = 1;
  bool details = false;
  bool no_shortcuts = false;  // all lanes run, attention too, and each step's caches are compared whole
  Progress progress;
  const Selection* selection = nullptr;  // null for everything, which a free run needs
};

Judgement judge(const Evidence& evidence, const JudgeOptions& options = {});

}  // namespace firstdiff
