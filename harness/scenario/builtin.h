// The scenarios that come with firstdiff.
#pragma once

#include <functional>
#include <optional>

#include "harness/scenario/scenario.h"

namespace firstdiff {

// The lengths, in tokens, at which a model's behaviour changes. Each list is rising.
struct ModelLengths {
  std::vector<int> windows;            // of its sliding or chunked attention
  std::vector<int> original_contexts;  // as in ModelFacts
  int max_context = 0;                 // 0 if it is not known
  bool is_known = true;                // false if no reference can say what its windows are
};

struct ScenarioOptions {
  uint64_t seed = 0;          // for every token that is not given, and the steps of `random`
  Tokens prompt;              // replaces the prompt of `basic`
  std::optional<int> decode;  // the decode steps of `basic` and `long-decode`
  // The likeliest tokens after a prompt, so that a stop token is one that comes. Without it, one is drawn.
  std::function<Tokens(const Tokens& prompt, int count)> greedy;
  ModelLengths lengths = {};  // for the long scenarios
};

struct BuiltinScenario {
  std::string name;
  std::string summary;
};

// The sets are `all`, which has the short scenarios, `long`, and `longest`, which has those of `long` and
// more.
bool is_scenario_set(std::string_view name);
std::vector<BuiltinScenario> builtin_scenarios(const std::string& set = "all");  // throws InputError

// Throws InputError if the scenario `choice` would ignore the prompt or the number of decode steps.
void require_options_apply(const std::string& choice, const ScenarioOptions& options);

// `choice` is a built-in name, a set or a file. A set marks as left out what is too long for it or for the
// model. Throws InputError.
std::vector<Scenario> select_scenarios(const std::string& choice, int vocab, const ScenarioOptions& options);

}  // namespace firstdiff
