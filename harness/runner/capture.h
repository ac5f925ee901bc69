// Which of an engine's tensors go into its trace.
#pragma once

#include <optional>
#include <set>
#include <string>

#include "core/engine.h"

namespace firstdiff {

struct Capture {
  std::set<int> layers;    // empty for all; tensors outside the layers are always kept
  std::set<Stage> stages;  // empty for all
  int states_every = 1;    // in events, from the first, and after the last; 0 for never

  bool keeps(TensorId id) const;
  bool states_due(int event, bool last) const {
    return states_every > 0 && (last || event % states_every == 0);
  }
  // Throws InputError if a layer or a stage selects nothing of this model.
  void check(const Schema& table) const;
};

// From the options --layers 0,3-5 and --stages output,logits. Throws InputError.
Capture parse_capture(const std::optional<std::string>& layers, const std::optional<std::string>& stages,
                      int states_every);

}  // namespace firstdiff
