#include "core/interrupt.h"
#include "core/platform/machine.h"
#include "core/platform/process.h"
#include "core/platform/signals.h"
#include "harness/cli/command_line.h"

namespace {

struct Interrupted {};

}  // namespace

int main(int argc, char** argv) {
  using namespace firstdiff;
  // The judge frees and allocates the same large matrices for every window, so their pages are worth keeping.
  platform::keep_freed_pages();
  platform::catch_stop_requests();
  const InterruptScope interruptible([] {
    if (platform::stop_was_requested()) throw Interrupted();
  });
  try {
    return cli::run_command_line(
        argc, argv,
        {.home = platform::own_program().parent_path().parent_path() / "lib" / "firstdiff",
         .commit = cli::kCommit});
  } catch (const Interrupted&) {
    platform::die_of_stop_request();
  }
  return 2;
}
