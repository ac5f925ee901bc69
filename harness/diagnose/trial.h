// Tries rivals against the first diverging tensor.
#pragma once

#include "harness/diagnose/rival.h"

namespace firstdiff {

// A rival under which the tensor is within noise.
struct Explanation {
  Cause cause = Cause::unexplained;
  std::string message;
  double mean_square = 0;  // of z, under the rival
  int merit = 0;        // other divergences of the window that it mends, less what it breaks in the same step
  bool direct = false;  // it edits the diverging stage itself
};

class Trial {
 public:
  // The case's first span is the divergence's node.
  Trial(const Case& whole, TensorId id);
  Trial(const Trial&) = delete;
  Trial& operator=(const Trial&) = delete;

  const NodeRows& target() const { return target_; }
  std::vector<Explanation> explanations() const;
  // Whether the tensor would be within noise, had all activations been declared in this type.
  bool passes_as(DType type) const;

 private:
  using Scores = std::map<StateKey, Comparison>;

  struct Screened {
    const Rival* rival;
    double factor;
    double misfit;  // what is left of the error
  };

  Matrix predict(const Rival& rival, double factor) const;
  double misfit(const Matrix& prediction) const;
  std::optional<Screened> screen(const Rival& rival) const;
  std::optional<Explanation> confirm(const Screened& screened, const Scores& before) const;
  bool holds_later(const Scores& before, const Scores& after, bool strong) const;

  const Case& whole_;
  Stage stage_;
  Case first_;
  Replay base_;
  NodeRows target_;
  Matrix weights_;  // of each element's squared error, for fits
};

}  // namespace firstdiff
