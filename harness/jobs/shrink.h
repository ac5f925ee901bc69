#pragma once

#include <functional>

#include "harness/result/report.h"
#include "harness/scenario/scenario.h"

namespace firstdiff {

// The first divergence of a scenario, if it has one.
using Attempt = std::function<std::optional<Finding>(const Scenario&)>;

// Takes steps, sequences and tokens out of a scenario for as long as it diverges at the same tensor with
// the same cause as `failure`. No single step, piece or last token of the result can go.
Scenario shrink(Scenario scenario, const Finding& failure, int vocab, const Attempt& attempt);

int token_count(const Scenario& scenario);

// Whether the file is a scenario exactly as `shrink` spells one. One that a user has edited is the user's.
bool is_shrunk_file(const std::filesystem::path& file);

}  // namespace firstdiff
