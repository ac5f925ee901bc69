// How far the noisy lanes of one check are from its exact value.
#pragma once

#include <mutex>

#include "harness/judge/replay.h"

namespace firstdiff {

// The check has its variance only after `finish`.
class Spread {
 public:
  // With `closed_form`, the variance before the result is rounded, no lane is heeded.
  Spread(Check& check, DType type, const Matrix& direction, std::optional<Matrix> closed_form);

  // From any thread, with lanes counted from 1. They are summed in their order, so that the result does not
  // depend on the threads; only one that comes early is kept.
  void add(int lane, Matrix noisy);

  // Whether `enough` holds even if the rest of these lanes add nothing. More can only add to the variance,
  // so then it stays so, and the check is finished with the lanes that it has.
  bool settle(int lanes, const std::function<bool(const Check&)>& enough);
  void finish();
  bool is_final() const { return is_final_; }  // no lane is heeded any more

 private:
  Check& check_;
  DType type_;
  const Matrix& direction_;  // that each lane's error is projected on
  bool is_final_, settled_ = false;
  std::mutex mutex_;
  int added_ = 0;
  std::map<int, Matrix> early_;
  Matrix squares_;
  Matrix projections_;
};

}  // namespace firstdiff
