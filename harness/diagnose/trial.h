// Tries rivals against the first diverging tensor.
#pragma once

#include "harness/diagnose/rival.h"

namespace firstdiff {

// What the rows of a tensor say of a factor that was fitted to them.
struct Factor {
  enum Kind {
    constant,
    varies,    // from row to row, by more than their noise
    unproven,  // a norm with a wrong sum of squares would vary too little for these rows to show it
  };

  Kind kind = constant;
  double value = 1;
  double least = 1, most = 1;  // of the rows' own factors
};

// A rival under which the tensor is within noise.
struct Explanation {
  Cause cause = Cause::unexplained;
  std::string message;
  double mean_square = 0;  // of z, under the rival
  int merit = 0;  // other divergences of the window that it mends, less what it breaks in the same step
  std::optional<Site> site;
  std::optional<Factor> factor;  // of a fitted rival, whose message is only what that multiplies
};

class Trial {
 public:
  // The case's first span is the divergence's node.
  Trial(const Case& whole, TensorId id);
  Trial(const Trial&) = delete;
  Trial& operator=(const Trial&) = delete;

  const NodeRows& target() const { return target_; }
  std::vector<Matrix> elementwise_inputs() const;  // those of the target that are tapped and have its shape
  std::vector<Explanation> explanations() const;
  std::vector<Explanation> explanations_of_choice() const;  // where only the choice of experts is wrong
  // The tensor's variance, had every stage been declared otherwise. None if it would diverge all the same.
  std::optional<Matrix> variance_if(const std::function<void(Arithmetic&)>& declare) const;
  std::optional<Matrix> variance_with(Arithmetics arithmetics) const;
  // The share of the squared error that is left by an exact replay with this edit.
  double misfit_of(const std::function<void(Site, Rival::Subject)>& edit) const;
  const Case& first_span() const { return first_; }

 private:
  using Scores = std::map<StateKey, Comparison>;

  struct Screened {
    const Rival* rival;
    double factor;
    double misfit;  // what is left of the error
  };

  Matrix predict(const Rival& rival, double factor, const NearTies& near_ties) const;
  double misfit(const Matrix& prediction) const;
  std::optional<Screened> screen(const Rival& rival, const NearTies& near_ties) const;
  bool foretells(const Rival& rival, double factor, const NearTies& near_ties) const;
  std::optional<Explanation> confirm(const Screened& screened, const Scores& before,
                                     const NearTies& near_ties) const;
  Factor factor_by_row(const Screened& screened, const Scores& before, const NearTies& near_ties) const;
  bool holds_later(const Scores& before, const Scores& after, bool strong) const;

  const Case& whole_;
  Stage stage_;
  Case first_;
  Replay base_;
  NodeRows target_;
  Matrix weights_;  // of each element's squared error, for fits
};

}  // namespace firstdiff
