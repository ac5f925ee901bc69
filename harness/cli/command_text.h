#pragma once

#include "harness/cli/arguments.h"
#include "harness/report/postable.h"

namespace firstdiff::cli {

// One line for a shell that gives the same verdict again. It leaves out --out and --json.
std::string command_text(const Arguments& a);

// What the reports that get posted must leave out, and the command as they show it.
PrivateTexts private_texts(Arguments a);

}  // namespace firstdiff::cli
