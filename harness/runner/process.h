#pragma once

#include <sys/types.h>

#include <string>
#include <thread>
#include <vector>

namespace firstdiff {

// A child in a process group of its own, with a socket to it. What it prints is copied to stderr, so its
// own writes succeed even when stderr is full or its reader has gone.
class Process {
 public:
  struct Ending {
    std::string how;  // "was killed by signal 11 (...)"
    int signal = 0;
  };

  explicit Process(const std::vector<std::string>& command);
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();

  int socket() const { return socket_.ends[0]; }
  bool has_ended() const;
  // Kills what is left of the group, and says how the child ended.
  Ending stop();

 private:
  // The two ends of a pipe or of a pair of sockets. The second is for the child.
  struct Ends {
    Ends() = default;
    Ends(const Ends&) = delete;
    Ends& operator=(const Ends&) = delete;
    ~Ends();
    void close_second();

    int ends[2]{-1, -1};
  };

  pid_t pid_ = 0;
  Ends socket_, output_;
  std::jthread copier_;
};

// A library may end the program by itself, as OpenMP does with exit(1) when there is no memory for a thread.
// That status would read as a verdict. While this lives, any exit has the status 2.
class NoVerdictOnExit {
 public:
  NoVerdictOnExit();
  NoVerdictOnExit(const NoVerdictOnExit&) = delete;
  NoVerdictOnExit& operator=(const NoVerdictOnExit&) = delete;
  ~NoVerdictOnExit();
};

}  // namespace firstdiff
