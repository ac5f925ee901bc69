// The options that ask for only a part of a trace to be judged.
#pragma once

#include <optional>

#include "harness/trace/ranges.h"

namespace firstdiff {

// A part is what all of these leave. One that is empty, or 0, leaves everything.
struct PartChoice {
  Ranges steps, positions;
  Ranges layers;              // the embedding goes with the first, and the head with the last
  int last = 0;               // tokens of each sequence
  int share = 0, shares = 0;  // from --part I/N, where I counts from 1

  bool operator==(const PartChoice&) const = default;
};

// From the options of those names. Throws InputError.
PartChoice parse_part_choice(const std::optional<std::string>& steps,
                             const std::optional<std::string>& positions,
                             const std::optional<std::string>& layers, std::optional<int> last,
                             const std::optional<std::string>& part);

}  // namespace firstdiff
