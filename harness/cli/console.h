// What differs when a person is watching.
#pragma once

#include "harness/report/terminal.h"

namespace firstdiff::cli {

// On only if stdout is a terminal that has colours, and NO_COLOR is unset or empty.
Colour stdout_colour();

// Writes a line to stderr.
void note(const std::string& text);
// The same, but only on a terminal, and over the last such line. Empty text wipes it.
void show_progress(const std::string& text);

// A model's output, which a terminal gets without its control characters, except line feeds and tabs.
std::string text_for_stdout(const std::string& text);

}  // namespace firstdiff::cli
