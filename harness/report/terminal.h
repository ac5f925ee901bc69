#pragma once

#include "harness/report/wording.h"

namespace firstdiff {

enum class Colour { off, on };

// One fact a line, then the table of layers, and the verdict last.
std::string to_terminal_text(const Report& report, Colour colour = Colour::off);

// The two ends of that, for other kinds of report.
std::string setting_lines(const Facts& facts);
std::string verdict_lines(Verdict verdict, const Conclusion& conclusion, Colour colour);

// Text from an engine or a file, made safe for one line of a terminal.
std::string one_line(std::string_view text);

}  // namespace firstdiff
