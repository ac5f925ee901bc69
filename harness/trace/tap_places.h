// Where in its source an engine tapped each tensor, as "run.c:212". An engine often has other code for decode
// than for prefill, so a tensor's place may change from one event to the next.
#pragma once

#include <map>
#include <string>

#include "core/stage.h"
#include "core/text.h"

namespace firstdiff {

class TapPlaces {
 public:
  using Changes = std::map<std::pair<TensorId, int>, std::string>;  // from that event on

  // A tensor's events must come in order. An empty place is one that is not known.
  void note(TensorId id, int event, const std::string& place) {
    if (place.empty() && changes_.empty()) return;
    if (std::string kept = changes_.size() < kMost ? printable(place, kLongest) : ""; kept != at(id, event))
      changes_[{id, event}] = std::move(kept);
  }

  std::string at(TensorId id, int event) const {
    auto found = changes_.upper_bound({id, event});
    return found != changes_.begin() && (--found)->first.first == id ? found->second : "";
  }

  const Changes& changes() const { return changes_; }

 private:
  static constexpr size_t kLongest = 512;
  static constexpr size_t kMost =
      1 << 16;  // Past so many changes, places are dropped, to keep a header small.

  Changes changes_;
};

}  // namespace firstdiff
