#include <csignal>

#include "core/interrupt.h"
#include "harness/cli/command_line.h"

namespace {

volatile std::sig_atomic_t caught_signal = 0;

struct Interrupted {};

// The first such signal unwinds the job, which removes its temporary files. A second one kills at once.
void catch_signals() {
  struct sigaction action {};
  action.sa_handler = [](int signal) { caught_signal = signal; };
  action.sa_flags = SA_RESETHAND | SA_RESTART;
  for (const int signal : {SIGINT, SIGTERM}) sigaction(signal, &action, nullptr);
}

}  // namespace

int main(int argc, char** argv) {
  catch_signals();
  const firstdiff::InterruptScope interruptible([] {
    if (caught_signal != 0) throw Interrupted();
  });
  try {
    std::error_code ignored;
    const std::filesystem::path program = std::filesystem::read_symlink("/proc/self/exe", ignored);
    return firstdiff::cli::run_command_line(argc, argv,
                                            {program.parent_path().parent_path() / "lib" / "firstdiff"});
  } catch (const Interrupted&) {
    std::raise(caught_signal);
  }
  return 2;
}
