#pragma once

#include "harness/jobs/requests.h"

namespace firstdiff::cli {

extern const char* const kCommit;  // for Host::commit; the library `commit` has it

// Returns the exit status. A std::exception becomes a message and status 2; anything else passes through.
int run_command_line(int argc, const char* const* argv, Host host);

}  // namespace firstdiff::cli
