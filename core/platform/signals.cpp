#include "core/platform/signals.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <cstdint>
#include <cstdio>
#include <cstdlib>

#include "core/platform/system.h"

namespace firstdiff::platform {
namespace {

constexpr unsigned kSecondsToUnwind = 2;
constexpr std::array kStops{SIGINT, SIGTERM};

volatile std::sig_atomic_t caught_signal = 0;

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

std::atomic<bool> exit_is_no_verdict = false;

void exit_with_no_verdict() {
  if (!exit_is_no_verdict) return;
  std::fputs("firstdiff: a library ended the program, so there is no verdict; is memory short?\n", stderr);
  _exit(2);
}

std::atomic<int> lost_pages = 0;
const uintptr_t kPageBytes = sysconf(_SC_PAGESIZE);

// No exception can leave a signal handler, so the read is allowed to go on, and its result is thrown away.
void supply_zeros(int signal, siginfo_t* fault, void*) {
  char* address = static_cast<char*>(fault->si_addr);
  char* page = address - reinterpret_cast<uintptr_t>(address) % kPageBytes;
  if (fault->si_code == BUS_ADRERR &&
      mmap(page, kPageBytes, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != MAP_FAILED) {
    ++lost_pages;
    return;
  }
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

}  // namespace

NoVerdictOnExit::NoVerdictOnExit() {
  exit_is_no_verdict = true;
  std::atexit(exit_with_no_verdict);
}

NoVerdictOnExit::~NoVerdictOnExit() { exit_is_no_verdict = false; }

void catch_stop_requests() {
  struct sigaction action {};
  action.sa_handler = [](int signal) { caught_signal = signal; };
  action.sa_flags = SA_RESETHAND | SA_RESTART;
  for (const int signal : kStops) sigaction(signal, &action, nullptr);
  std::signal(SIGXFSZ, SIG_IGN);
}

bool stop_was_requested() { return caught_signal != 0; }

void die_of_stop_request() { std::raise(caught_signal); }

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

struct LostPages::Before {
  int count = lost_pages;
  struct sigaction action {};
};

LostPages::LostPages() : before_(std::make_unique<Before>()) {
  struct sigaction action {};
  action.sa_sigaction = supply_zeros;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGBUS, &action, &before_->action);
}

LostPages::~LostPages() { sigaction(SIGBUS, &before_->action, nullptr); }

bool LostPages::any_was_read() const { return lost_pages != before_->count; }

void crash_quietly() {
  system::forbid_core_dump();
  std::signal(SIGPROF, SIG_DFL);
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);
  dup2(open("/dev/null", O_WRONLY), STDERR_FILENO);  // The allocator prints a line when its heap is damaged.
}

void raise_memory_fault() { std::raise(SIGSEGV); }

}  // namespace firstdiff::platform
