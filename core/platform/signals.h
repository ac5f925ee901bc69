// Requests to stop (Ctrl-C and SIGTERM), and the faults that a process can meet.
#pragma once

#include <csignal>
#include <memory>

namespace firstdiff::platform {

// From now on the first request to stop is only noted, so that the job can unwind and remove its temporary
// files. A second one kills at once. A limit on file size becomes an error like any other.
void catch_stop_requests();
bool stop_was_requested();
// Ends the process by the signal that was noted, so that the shell sees why it ended.
void die_of_stop_request();

// The host's handlers of those requests make a job unwind when it next polls, and a long prefill does not
// poll for minutes. While this lives, a request also ends the process after two seconds. That is as safe as
// any kill: the next run removes the temporary files.
class StopDeadline {
 public:
  StopDeadline();
  StopDeadline(const StopDeadline&) = delete;
  StopDeadline& operator=(const StopDeadline&) = delete;
  ~StopDeadline();

  static bool is_running();  // whether a request has come
};

// A library may end the program by itself, as torch's OpenMP does with exit(1) when there is no memory for a
// thread. That status would read as a verdict. While this lives, any exit has the status 2.
class NoVerdictOnExit {
 public:
  NoVerdictOnExit();
  NoVerdictOnExit(const NoVerdictOnExit&) = delete;
  NoVerdictOnExit& operator=(const NoVerdictOnExit&) = delete;
  ~NoVerdictOnExit();
};

// Reading a mapped file that has been cut short kills a process. While this lives, the lost pages read as
// zeros instead.
class LostPages {
 public:
  LostPages();
  LostPages(const LostPages&) = delete;
  LostPages& operator=(const LostPages&) = delete;
  ~LostPages();

  bool any_was_read() const;

 private:
  struct Before;
  std::unique_ptr<Before> before_;
};

// From now on a crash or the end of the CPU time kills this process with no message and no core dump,
// whichever signals its parent ignored or blocked.
void crash_quietly();

// Of a SIGSEGV, SIGBUS or SIGFPE. x86 gives no address for a misaligned vector or a very wild pointer.
enum class FaultOrigin { sent, address, no_address };
FaultOrigin origin_of(const siginfo_t& fault);

// Ends the process as reading a wild pointer would.
void raise_memory_fault();

}  // namespace firstdiff::platform
