// What the command line changes in its process, whichever program holds it.
#pragma once

namespace firstdiff::cli {

// A closed standard stream would give its number to the next file opened, which would then get our messages.
void fill_closed_streams();

// The host's handlers of SIGINT and SIGTERM make a job unwind when it next polls, and a long prefill does not
// poll for minutes. While this lives, such a signal also ends the process after two seconds. That is as safe
// as any kill: the next run removes the temporary files.
class StopDeadline {
 public:
  StopDeadline();
  StopDeadline(const StopDeadline&) = delete;
  StopDeadline& operator=(const StopDeadline&) = delete;
  ~StopDeadline();

  static bool is_running();  // whether such a signal has come
};

}  // namespace firstdiff::cli
