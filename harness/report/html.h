#pragma once

#include "harness/result/report.h"

namespace firstdiff {

// One page that needs no other file. Its sources are in page/.
std::string to_html_text(const Report& report);

}  // namespace firstdiff
