#pragma once

#include <nlohmann/json_fwd.hpp>

#include "harness/report/report.h"

namespace firstdiff {

// The schema firstdiff-report/1; see docs/reports.md.
std::string to_json_text(const Report& report);

nlohmann::ordered_json to_json(const EngineFacts& engine);
nlohmann::ordered_json to_json(const std::string& scenario, const Finding& finding);

// Indented, with a last newline. NaN and infinity become null, and text that is not UTF-8 is mended.
std::string json_text(const nlohmann::ordered_json& json);

}  // namespace firstdiff
