#include "harness/cli/process_setup.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <csignal>

namespace firstdiff::cli {
namespace {

constexpr unsigned kSecondsToUnwind = 2;
constexpr std::array kStops{SIGINT, SIGTERM};

std::array<struct sigaction, kStops.size()> host_actions;
volatile std::sig_atomic_t stop_signal = 0;

void die_of_stop_signal(int) {
  std::signal(stop_signal, SIG_DFL);
  std::raise(stop_signal);
}

void start_deadline(int signal) {
  if (stop_signal == 0) {
    stop_signal = signal;
    std::signal(SIGALRM, die_of_stop_signal);
    alarm(kSecondsToUnwind);
  }
  host_actions[signal == kStops[0] ? 0 : 1].sa_handler(signal);
}

}  // namespace

void fill_closed_streams() {
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    // It gets the lowest free number. A report that nobody can read must still be an error.
    if (fcntl(stream, F_GETFD) < 0) open("/dev/null", stream == STDERR_FILENO ? O_WRONLY : O_RDONLY);
  }
}

StopDeadline::StopDeadline() {
  for (size_t i = 0; i < kStops.size(); ++i) {
    sigaction(kStops[i], nullptr, &host_actions[i]);
    struct sigaction action = host_actions[i];
    if (action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN || (action.sa_flags & SA_SIGINFO) != 0)
      continue;
    action.sa_handler = start_deadline;
    sigaction(kStops[i], &action, nullptr);
  }
}

StopDeadline::~StopDeadline() {
  for (size_t i = 0; i < kStops.size(); ++i) {
    struct sigaction current {};
    sigaction(kStops[i], nullptr, &current);
    if (current.sa_handler == start_deadline) sigaction(kStops[i], &host_actions[i], nullptr);
  }
  if (stop_signal != 0) alarm(0);
  stop_signal = 0;
}

bool StopDeadline::is_running() { return stop_signal != 0; }

}  // namespace firstdiff::cli
