// Near-ties in a traced model, whose source may choose in any way and any number of times in a layer. As with
// routing.h, the lanes do not choose for themselves. But nothing is known of what follows a choice, so each
// swap that noise allows is tried in an exact replay. One that brings its token nearer to the trace is kept,
// and one that changes nothing in the trace is made in some of the lanes, which turns the doubt into noise.
#pragma once

#include <set>

#include "harness/judge/replay.h"

namespace firstdiff {

class Ties {
 public:
  Ties(const Case& c, const ReplayOptions& options);  // does nothing in a window without choices

  void choose(int lane, reference::Contest& contest);  // the exact lane must come first
  const std::map<reference::Contest::Key, Matrix>& variances() const { return variances_; }

 private:
  using Key = reference::Contest::Key;

  struct Swap {
    Key key;
    Index row, out, in;

    // NOLINTNEXTLINE(modernize-use-nullptr): clang-tidy takes the generated comparison with 0 for a pointer
    auto operator<=>(const Swap&) const = default;
  };
  using Swaps = std::map<Index, std::vector<Swap>>;  // by token

  // A contest as the exact lane last had it.
  struct Seen {
    size_t order;
    Matrix scores;
    reference::Picks picks;
    std::vector<Index> tokens;
  };

  void measure_scores();
  Eigen::VectorXd misfits();  // by token, of an exact replay with `made_`
  Swaps within_noise() const;
  void fit();

  const Case& case_;
  const ReplayOptions& options_;
  std::map<Key, Seen> seen_;
  std::map<Key, Matrix> variances_;
  Swaps made_, in_doubt_;
};

}  // namespace firstdiff
