// A rival changes one operation, and the products before it are then those of the plain replay.
#pragma once

#include "harness/judge/replay.h"

namespace firstdiff {

class KnownProducts {
 public:
  // Both are for ReplayOptions::multiply. `learn` is for one replay at a time, and `recall` for any number.
  Matrix learn(reference::Site site, const reference::Weights& weights, const Matrix& x) {
    Known known{weights.stored, weights.rounded_to, x, weights.apply(x)};
    return known_.insert_or_assign(site, std::move(known)).first->second.y;
  }

  Matrix recall(reference::Site site, const reference::Weights& weights, const Matrix& x) const {
    const auto found = known_.find(site);
    return found != known_.end() && found->second.is(weights, x) ? found->second.y : weights.apply(x);
  }

 private:
  struct Known {
    TensorView stored;
    std::optional<DType> rounded_to;
    Matrix x, y;

    bool is(const reference::Weights& weights, const Matrix& input) const {
      const TensorView& other = weights.stored;
      return other.bytes.data() == stored.bytes.data() && other.codec == stored.codec &&
             other.first_line == stored.first_line && other.dtype == stored.dtype &&
             other.shape == stored.shape && weights.rounded_to == rounded_to && input.rows() == x.rows() &&
             input.cols() == x.cols() && input == x;
    }
  };

  std::map<reference::Site, Known> known_;
};

}  // namespace firstdiff
