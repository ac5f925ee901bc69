#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

namespace firstdiff {

// A child in a process group of its own, with a socket to it. Its stdout goes to stderr.
class Process {
 public:
  explicit Process(const std::vector<std::string>& command);
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();

  int socket() const { return socket_; }
  bool has_ended() const;
  // Kills what is left of the group, and says how the child ended: "was killed by signal 11 (...)".
  std::string stop();

 private:
  pid_t pid_ = 0;
  int socket_ = -1;
};

}  // namespace firstdiff
