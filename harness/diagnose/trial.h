// Tries rivals against the first diverging tensor.
#pragma once

#include "harness/diagnose/known_products.h"
#include "harness/diagnose/survey.h"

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
  double misfit = 0;             // the share of the squared error that it leaves
  bool is_fitted = false, is_loose = false;
  const Rival* rival = nullptr;  // for as long as the list that it is in
  std::string suffix;            // of the message, which says where the mistake is
  std::vector<int> layers;       // that have the mistake, if it lies before the tensor's own

  bool varies() const { return factor && factor->kind == Factor::varies; }
};

class Stretch;

// The same with its first `spans` alone.
Case first_spans_of(Case c, size_t spans = 1);

class Trial {
 public:
  // A rival, with the share of the squared error that an exact replay of it leaves.
  struct Screened {
    const Rival* rival;
    double factor;
    double misfit;
  };

  // The case's first span is the divergence's node. With a stretch, a rival also changes the blocks before.
  Trial(const Case& whole, TensorId id, const Stretch* stretch = nullptr) : Trial(whole, id, stretch, 0) {}
  // For an error that shows only when pooled, over this many spans.
  Trial(const Case& whole, TensorId id, size_t pooled) : Trial(whole, id, nullptr, pooled) {}
  Trial(const Trial&) = delete;
  Trial& operator=(const Trial&) = delete;

  const NodeRows& target() const { return target_; }
  const Case& whole() const { return whole_; }
  const Case& first_span() const { return first_; }
  std::vector<Matrix> elementwise_inputs() const;  // those of the target that are tapped and have its shape
  // Whether the tensor is beyond its noise in another node. Nothing if the case does not have that.
  std::optional<bool> diverges_in(int node) const;

  Survey rivals(Survey::Part part) const { return survey(first_, whole_, target_, stage_, part); }
  std::vector<Screened> screen(
      std::span<const Rival> rivals) const;  // those that lessen the error, best first
  std::vector<Screened> screen(std::span<const Rival* const> rivals) const;
  std::vector<Explanation> confirm(std::span<const Screened> screened) const;  // those that leave only noise
  Matrix predict(const Screened& screened) const {
    return predict(*screened.rival, screened.factor, base_.near_ties);
  }

  std::vector<Explanation> explanations_of_choice(
      bool further) const;  // where only the choice of experts is wrong
  // The tensor's variance, had every stage been declared otherwise. None if it would diverge all the same.
  std::optional<Matrix> variance_if(const std::function<void(Arithmetic&)>& declare) const;
  std::optional<Matrix> variance_with(Arithmetics arithmetics) const;
  // An exact replay with this edit, and the share of the squared error that it leaves.
  Matrix predict(const std::function<void(Site, Rival::Subject)>& edit) const;
  double misfit_of(const std::function<void(Site, Rival::Subject)>& edit) const {
    return misfit(predict(edit));
  }

 private:
  using Scores = std::map<StateKey, Comparison>;

  // The whole case with no rival.
  struct Plain {
    Scores scores;
    NearTies near_ties;
  };

  Trial(const Case& whole, TensorId id, const Stretch* stretch, size_t pooled);

  template <class Use>
  auto under(const Case& c, const Rival& rival, double factor, ReplayOptions options, Use use) const;
  NodeRows part_of(const Case& c, const Replay& replayed) const;
  const Plain& plain() const;
  Matrix predict(const Rival& rival, double factor, const NearTies& near_ties) const;
  double misfit(const Matrix& prediction) const;
  std::pair<double, Matrix> fit(const Rival& rival, const NearTies& near_ties) const;
  std::optional<Screened> screen(const Rival& rival, const NearTies& near_ties) const;
  bool foretells(const Rival& rival, double factor, const NearTies& near_ties) const;
  std::optional<Explanation> confirm(const Screened& screened) const;
  Factor factor_by_row(const Screened& screened) const;
  Scores scores_under(const Screened& screened, bool all) const;
  bool holds_later(const Scores& after, bool strong) const;

  const Case& whole_;
  Stage stage_;
  const Stretch* stretch_;
  bool is_pooled_;
  Case first_;
  Replay base_;
  NodeRows target_;
  Matrix weights_;  // of each element's squared error, for fits
  mutable std::optional<Plain> plain_;
  mutable std::optional<KnownProducts> products_;  // of the first span, once rivals are screened
};

}  // namespace firstdiff
