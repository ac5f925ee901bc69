#pragma once

#include <nlohmann/json_fwd.hpp>

#include "harness/result/report.h"

namespace firstdiff {

// The schema firstdiff-report/1; see docs/report.schema.json. With more than `most_tensors` compared tensors,
// `timeline` and `tensors` are null, and `merge` is left out.
std::string to_json_text(const Report& report, size_t most_tensors = SIZE_MAX);

nlohmann::ordered_json to_json(const EngineFacts& engine);
nlohmann::ordered_json to_json(const std::string& scenario, const Finding& finding);

// Indented ASCII, with a last newline. NaN and infinity become null, and text that is not UTF-8 is mended.
std::string json_text(const nlohmann::ordered_json& json);

}  // namespace firstdiff
