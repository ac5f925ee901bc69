// The sentences of a report, which every format shares. They quote engines and files as they are, so each
// format must escape them.
#pragma once

#include "harness/result/report.h"

namespace firstdiff {

struct Fact {
  std::string label, text;
};
using Facts = std::vector<Fact>;

Facts setting_of(const Report& report);  // the model, the engine, what was declared, waived and tapped

// What follows the verdict's name, and the facts that bear it out.
struct Conclusion {
  std::string headline;
  Facts facts;
};

Conclusion conclusion_of(const Report& report);
Conclusion conclusion_of(const Report& report, const ScenarioResult& result, const Finding& finding);

// "output = mixer_residual + mlp_out"; empty if the reference has no formula for it
std::string formula_of(const Report& report, std::optional<TensorId> tensor);

std::string outline_of(const Report& report, const ScenarioResult& result);  // for a list of scenarios
std::string describe(const EngineFacts& engine);  // with where it ran, if that is known
std::string place_of(const Finding& finding);  // "step 2 (decode, position 22), layer 1 (attention), output"
std::string numbered(std::string_view noun, const std::vector<int>& numbers);  // "layers 0 to 5, 7 and 9"
std::string three_digits(double value);  // "214", "0.0312", "1.5e-07", "NaN", "inf"

// `first`, then the other independent divergences.
std::vector<const Finding*> divergences_of(const ScenarioResult& result);

}  // namespace firstdiff
