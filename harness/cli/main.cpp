#include <malloc.h>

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
  std::signal(SIGXFSZ, SIG_IGN);  // a limit on file size is then an error like any other
}

// The judge frees and allocates the same large matrices for every window, so their pages are worth keeping.
void keep_freed_pages() {
#ifdef __GLIBC__
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 256 << 20);
  mallopt(M_TOP_PAD, 64 << 20);
  mallopt(M_ARENA_MAX, 1);  // or each thread keeps the most that it ever had
#endif
}

}  // namespace

int main(int argc, char** argv) {
  keep_freed_pages();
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
