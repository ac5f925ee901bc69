#pragma once

#include "harness/result/report.h"

namespace firstdiff {

// A suite for each scenario, with a case for its verdict and one for each layer.
std::string to_junit_text(const Report& report);

// Lines of printable text, for an element or a quoted attribute of XML or HTML.
std::string xml_escaped(std::string_view text);

}  // namespace firstdiff
