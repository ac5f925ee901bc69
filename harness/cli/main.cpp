#include <csignal>
#include <cstdio>
#include <map>

#include "core/error.h"
#include "core/interrupt.h"
#include "harness/cli/commands.h"
#include "harness/cli/options.h"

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
  using namespace firstdiff::cli;
  const std::map<std::string, int (*)(const Arguments&)> commands{{"run", run_command},
                                                                  {"record", record_command},
                                                                  {"check", check_command},
                                                                  {"shrink", shrink_command},
                                                                  {"generate", generate_command},
                                                                  {"selftest", selftest_command},
                                                                  {"make-model", make_model_command},
                                                                  {"list", list_command}};
  catch_signals();
  const firstdiff::InterruptScope interruptible([] {
    if (caught_signal != 0) throw Interrupted();
  });
  try {
    const auto arguments = parse_arguments(argc, argv);
    const int status = arguments ? commands.at(arguments->command)(*arguments) : 0;
    if (std::fflush(stdout) != 0) throw firstdiff::InputError("the output could not be written");
    return status;
  } catch (const Interrupted&) {
    std::raise(caught_signal);
  } catch (const std::bad_alloc&) {
    note("out of memory");
  } catch (const std::exception& error) {
    note(error.what());
  }
  return 2;
}
