#pragma once

#include "harness/jobs/requests.h"

namespace firstdiff::cli {

// Returns the exit status. A std::exception becomes a message and status 2; anything else passes through.
int run_command_line(int argc, const char* const* argv, Host host);

}  // namespace firstdiff::cli
