// Scores every traced tensor. It sees only the model and the trace.
#pragma once

#include "harness/judge/comparison.h"
#include "harness/judge/replay.h"

namespace firstdiff {

struct Judgement {
  std::vector<Comparison> comparisons;  // by event, then dataflow order, then sequence
  // The first divergence's window, from its node on, for the diagnosis.
  std::optional<Case> first_case;
  // The first generated token that the logits do not bear out.
  std::optional<Failure> wrong_token;
  // Of the untraced logits that each token was judged by; see Comparison::sensitivity.
  std::vector<double> token_sensitivities;

  const Comparison* first() const;
};

// Says whether a divergence is to be let pass. Its case is made only if asked for.
using Excuse = std::function<bool(const Comparison&, const std::function<Case()>&)>;

Judgement judge(const Evidence& evidence, const Excuse& excuse = nullptr);

}  // namespace firstdiff
