#pragma once

#include "harness/result/report.h"

namespace firstdiff {

// GitHub's flavour, for a pull request or a job summary.
std::string to_markdown_text(const Report& report);

}  // namespace firstdiff
