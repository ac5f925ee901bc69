// Which of an engine's tensors go into its trace.
#pragma once

#include <optional>
#include <set>
#include <string>

#include "core/schema.h"
#include "harness/scenario/history.h"
#include "harness/scenario/scenario.h"
#include "harness/trace/ranges.h"

namespace firstdiff {

struct Capture {
  std::set<int> layers;    // empty for all; tensors outside the layers are always kept
  std::set<Stage> stages;  // empty for all
  int states_every = 1;    // in events, from the first, and after the last; 0 for never
  Ranges steps;            // empty for all
  int last = 0;            // if not 0, only the steps with so many last tokens of each sequence
  Ranges starts;           // the steps whose states those start from

  // With `steps` and `starts` worked out. Throws InputError if that leaves no step.
  Capture for_scenario(const Scenario& scenario) const;

  bool keeps(TensorId id) const;
  bool keeps_step(int step) const { return steps.empty() || steps.contains(step); }
  bool keeps(const StageInfo& stage, int step) const {
    return keeps(stage.id) && (keeps_step(step) || (stage.is_state() && starts.contains(step)));
  }
  // In a step that the kept ones start from, the newest row of a sliding cache shows how a ring is turned.
  bool keeps_last_row(const Schema& table, TensorId id, int step) const;
  // An event is `inner` if more of its step follows.
  bool states_due(int event, bool is_last, int step, bool inner) const {
    return states_every > 0 && ((keeps_step(step) && (is_last || event % states_every == 0)) ||
                                (!inner && starts.contains(step)));
  }
  // Throws InputError if a layer or a stage selects nothing of this model.
  void check(const Schema& table) const;
};

// For each node on the way to one of the last `count` tokens of a sequence, the first such position. It is
// Ranges::kNoEnd for any other.
std::vector<int> where_last_tokens_start(const History& history, int count);

// These throw InputError. The first is for a choice of --steps among so many.
void require_steps(const Ranges& chosen, int steps, const std::string& scenario);
int parse_last(std::optional<int> last);

// From the options --layers 0,3-5, --stages output,logits, --steps 9- and so on.
Capture parse_capture(const std::optional<std::string>& layers, const std::optional<std::string>& stages,
                      int states_every, const std::optional<std::string>& steps = {},
                      std::optional<int> last = {});

}  // namespace firstdiff
