// How far logits are from the expected ones, and what that comes to over a run.
#pragma once

#include <span>

#include "harness/result/report.h"

namespace firstdiff {

struct LogitShift {
  double kl = 0;  // KL(expected ‖ actual) in nats; infinite where it is no number
  bool same_top = true;

  static LogitShift of(std::span<const double> actual, std::span<const double> expected);
};

class ImpactTally {
 public:
  explicit ImpactTally(std::vector<Moment>& moments) : moments_(moments) {}

  void add(int moment, LogitShift shift);  // one row; it also sets the moment's own figures
  const std::optional<Impact>& impact() const { return impact_; }

 private:
  struct Count {
    int rows = 0, agreeing = 0;

    double add(bool agrees);  // returns the share so far
  };

  std::vector<Moment>& moments_;
  std::optional<Impact> impact_;
  Count all_;
  std::map<int, Count> by_moment_;
};

}  // namespace firstdiff
