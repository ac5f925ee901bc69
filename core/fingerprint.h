// A model's fingerprint has two halves of 16 hex digits. The first is a hash of a sample of the weights, and
// the second of all their bytes. Traces of release 0.1.0 hold the first half alone.
#pragma once

#include <string_view>

namespace firstdiff {

inline bool is_first_half(std::string_view fingerprint) { return fingerprint.size() == 16; }

// Whether two fingerprints can be of one model. An empty one says nothing, and so fits any.
inline bool same_model(std::string_view a, std::string_view b) {
  if (is_first_half(a) || is_first_half(b)) a = a.substr(0, 16), b = b.substr(0, 16);
  return a.empty() || b.empty() || a == b;
}

}  // namespace firstdiff
