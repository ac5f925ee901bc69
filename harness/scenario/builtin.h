// The scenarios that come with firstdiff.
#pragma once

#include <functional>
#include <optional>

#include "harness/scenario/scenario.h"

namespace firstdiff {

struct ScenarioOptions {
  uint64_t seed = 0;          // for every token that is not given, and the steps of `random`
  Tokens prompt;              // replaces the prompt of `basic`
  std::optional<int> decode;  // the decode steps of `basic` and `long-decode`
  // The likeliest tokens after a prompt, so that a stop token is one that comes. Without it, one is drawn.
  std::function<Tokens(const Tokens& prompt, int count)> greedy;
};

struct BuiltinScenario {
  std::string name;
  std::string summary;
};

std::vector<BuiltinScenario> builtin_scenarios();

// Throws InputError if the scenario `choice` would ignore the prompt or the number of decode steps.
void require_options_apply(const std::string& choice, const ScenarioOptions& options);

// `choice` is a built-in name, `all` or a file. Throws InputError.
std::vector<Scenario> select_scenarios(const std::string& choice, int vocab, const ScenarioOptions& options);

}  // namespace firstdiff
