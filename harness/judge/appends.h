// Finds the spans that only append to a layer's caches. They share one copy of each cache and are judged on
// their new rows, where otherwise every step would copy and compare all rows again.
#pragma once

#include "harness/judge/case.h"

namespace firstdiff {

class Appends {
 public:
  Appends(const Evidence& evidence, int layer, const RowsByNode& replayed);

  // The trace shows no change to the older rows of any cache, or does not have that cache there. Short caches
  // are left out, as there is nothing to gain.
  bool allows(const Span& span) const;
  // Fills in Scene::caches. It lets go of those that only earlier windows use.
  void provide(Scene& scene);

 private:
  // A traced cache of one node.
  struct Link {
    bool keeps_old_rows = false;
    int last = kEmpty;  // of the nodes that go on from this one and keep its rows, or itself
  };

  const Evidence& evidence_;
  const RowsByNode& replayed_;
  std::vector<const StageInfo*> caches_;
  std::map<StateKey, Link> links_;
  std::map<StateKey, std::shared_ptr<const Matrix>> held_;  // by Link::last
};

}  // namespace firstdiff
