// One diverging tensor beside its replay, for comparing other readings of the trace with that.
#pragma once

#include "harness/judge/judge.h"
#include "harness/judge/score.h"

namespace firstdiff {

class Focus {
 public:
  // `scene` is the judgement's for this tensor. With no lanes, there is no variance.
  Focus(const Evidence& evidence, Scene scene, TensorId id, int lanes);
  Focus(const Focus&) = delete;
  Focus& operator=(const Focus&) = delete;

  const Case& of() const { return case_; }
  const NearTies& near_ties() const { return replayed_.near_ties; }
  const StageInfo& stage() const { return *part_.check.stage; }
  TensorKey key() const { return case_.evidence->key(part_.node, stage().id); }

  // These have only the rows that are judged.
  Matrix engine() const { return seen(*part_.check.engine); }
  Matrix exact() const { return seen(part_.check.replayed()); }
  Matrix variance() const { return seen(part_.check.variance); }
  Matrix reach() const {  // of a quantised cache; else zero
    return part_.check.reach.size() > 0 ? seen(part_.check.reach) : Matrix::Zero(rows_, stage().width());
  }
  Matrix seen(const Matrix& of_replay) const { return of_replay.middleRows(first_, rows_); }
  // The same rows of the tensor as some trace has it, of any width. Those that it lacks stay as in `rows`.
  Matrix rows_of(const Tensor& tensor, Matrix rows) const;

 private:
  Case case_;
  Replay replayed_;
  NodeRows part_;
  Index first_, rows_;
  Index turn_ = 0;  // of a sliding cache that is a ring
};

}  // namespace firstdiff
