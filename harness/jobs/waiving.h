// Decides which divergences the user's waivers let pass. A waiver is written for one known bug, so it must
// not cover another that shows in the same place.
#pragma once

#include "harness/judge/judge.h"
#include "harness/result/report.h"

namespace firstdiff {

// Throws InputError for a waiver that names no tensor of the model.
void require_tensors(const std::vector<Waiver>& waivers, const Schema& schema);

class Waiving {
 public:
  Waiving(const Evidence& evidence, const std::vector<Waiver>& waivers);

  // As JudgeOptions::excuse.
  bool excuses(const Comparison& comparison, const std::function<Case()>& make_case);

  const std::vector<WaivedTensor>& waived() const { return waived_; }
  // Why a waiver for this tensor did not let it pass; empty if there is none.
  std::string refusal(const Comparison& comparison) const;

 private:
  const Evidence& evidence_;
  const std::vector<Waiver>& waivers_;
  std::vector<WaivedTensor> waived_;
  std::map<std::pair<int, TensorId>, std::string> refusals_;  // by node
};

}  // namespace firstdiff
