// How a built-in scenario is made for a model.
#pragma once

#include "harness/scenario/builtin.h"
#include "harness/scenario/script.h"

namespace firstdiff {

// Engines want this much room after a sequence's last token, for those that they sample or draft.
constexpr int kSparePositions = 2;

struct Recipe {
  struct Context {
    int vocab;
    const ScenarioOptions& options;
  };

  BuiltinScenario about;
  std::function<void(Script&, const Context&)> write;
  std::string_view set = "all";  // the smallest that has it
};

std::vector<Recipe> long_recipes();

}  // namespace firstdiff
