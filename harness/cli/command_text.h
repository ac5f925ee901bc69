#pragma once

#include "harness/cli/arguments.h"

namespace firstdiff::cli {

// One line for a shell that gives the same verdict again. It leaves out --out and --json.
std::string command_text(const Arguments& a);

}  // namespace firstdiff::cli
