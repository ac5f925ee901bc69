// From what was typed to what the jobs take.
#pragma once

#include "harness/cli/arguments.h"
#include "harness/jobs/check.h"
#include "harness/runner/launcher.h"
#include "harness/scenario/builtin.h"

namespace firstdiff::cli {

EngineOptions engine_options(const Arguments& a);
CheckOptions check_options(const Arguments& a);
std::vector<Scenario> scenarios_of(const Arguments& a, const ModelFacts& model, const Reference* reference);

// "1,2,3", "1 2 3" or "[1, 2, 3]", checked against the vocabulary.
Tokens parse_tokens(const std::string& option, const std::string& text, const ModelFacts& model);

}  // namespace firstdiff::cli
