#pragma once

#include "harness/report/report.h"

namespace firstdiff {

// One fact a line, the verdict last.
std::string to_terminal_text(const Report& report);

std::string describe(const EngineFacts& engine);  // says where the kernels ran
std::string place_of(const Finding& finding);  // "step 2 (decode, position 22), layer 1 (attention), output"

// Text from an engine or a file, made safe for one line of a terminal.
std::string one_line(std::string_view text);

}  // namespace firstdiff
