// A choice of experts is discrete: at a near-tie rounding may turn it either way, and the result then differs
// by far more than rounding. So the lanes do not choose for themselves. They take
//  - the engine's choice, if it is traced. It must be within noise of the best scores;
//  - else, of the choices within noise, the one that best fits the layer's next traced tensor;
//  - else each of those choices in turn, which makes the doubt part of the noise.
// Where experts are chosen within the best groups, the groups may be at a near-tie too.
#pragma once

#include "harness/judge/replay.h"

namespace firstdiff {

// What a lane does at a choice.
struct Chooser {
  std::function<void(int lane, const Matrix& scores, reference::Routing&)> route;
  std::function<void(int column, const Matrix& result)> branch;
  std::function<void(int lane, reference::Contest&)> choose;  // without it, the best scores win
};

// The choices of one replay. It does nothing in a window that has none.
class Router {
 public:
  Router(const Case& c, const ReplayOptions& options);
  Router(const Router&) = delete;
  Router& operator=(const Router&) = delete;

  const Chooser& chooser() const { return chooser_; }  // the exact lane must come first
  // After the exact lane: by row, what is wrong with a traced choice.
  std::map<Index, std::string> wrong_choices();
  const Matrix& score_variance() const { return variance_; }  // empty unless it was needed

 private:
  using Flags = reference::Flags;

  void measure_scores();
  // The columns that a row may choose from, best first, for each choice of groups that is within noise.
  std::vector<std::vector<Index>> eligible(const Matrix& scores, reference::Groups groups, Index row) const;
  Flags contested(const Matrix& scores, const reference::Routing& best) const;
  std::string fault_in_choice(const std::vector<Index>& columns, Index row) const;
  void fit_to(Stage witness);
  void fit_by_trial(Stage witness);
  void route_exactly(const Matrix& scores, reference::Routing& routing);
  void route_noisily(int lane, reference::Routing& routing) const;

  const Case& case_;
  const ReplayOptions& options_;
  const StageInfo* stage_ = nullptr;
  Chooser chooser_;
  Matrix scores_, variance_;
  std::optional<Flags> fitted_, fitted_last_;  // the latter holds for the last row of each span
  reference::Routing exact_;
  std::map<Index, std::vector<Flags>> turns_;  // by row in doubt: its choice in each of kLanes lanes
};

}  // namespace firstdiff
