// Near-ties in a traced model, whose source may choose in any way and any number of times in a layer. As with
// routing.h, the lanes do not choose for themselves. But nothing is known of what follows a choice, so each
// swap that noise allows is tried in an exact replay. One that brings its token nearer to the trace is kept,
// and one that changes only what the trace lacks is made in some of the lanes, which turns the doubt into
// noise.
#pragma once

#include <set>

#include "harness/judge/replay.h"

namespace firstdiff {

class Ties {
 public:
  Ties(const Case& c, const ReplayOptions& options);  // does nothing in a window without choices

  void choose(int lane, reference::Contest& contest);  // the exact lane must come first
  const std::map<reference::Contest::Key, Matrix>& variances() const { return variances_; }
  const Swaps& swaps() const { return made_; }

 private:
  using Key = reference::Contest::Key;

  // A contest as the exact lane last had it.
  struct Seen {
    size_t order;
    Matrix scores;
    reference::Picks picks;
    std::vector<Index> tokens;
  };

  void measure_scores();
  // Of an exact replay with `made_`: how far each token is from each traced tensor, in dataflow order, and
  // what the layer hands on.
  std::pair<Matrix, Matrix> misfits();
  Swaps within_noise() const;
  void fit();

  const Case& case_;
  const ReplayOptions& options_;
  std::map<Key, Seen> seen_;
  std::map<Key, Matrix> variances_;
  Swaps made_, in_doubt_;
};

}  // namespace firstdiff
