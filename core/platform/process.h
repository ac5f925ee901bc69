// Child processes, from both sides, and the files that hold a process's code.
#pragma once

#include <atomic>
#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "core/platform/files.h"

namespace firstdiff::platform {

// A child in a process group of its own, with a socket to it.
class Process {
 public:
  enum class Killer {
    none,     // It exited, or crashed by a mistake of its own.
    outside,  // A user or a limit stopped it.
    forced,   // It was killed outright, which is also what the system does when memory runs out.
  };
  struct Ending {
    std::string how;  // "was killed by signal 11 (...)"
    Killer killer = Killer::none;
  };

  // What the child prints is copied to stderr, so its own writes succeed even when stderr is full or its
  // reader has gone. Throws InputError if the program cannot be started.
  explicit Process(const std::vector<std::string>& command);
  // This child finds `input` at inherited_input(), and shares our stderr.
  Process(const std::vector<std::string>& command, const InputFile& input);
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();

  int socket() const { return socket_.number(); }
  bool has_ended() const;
  // Kills what is left of the group, and says how the child ended.
  Ending stop();

 private:
  void start(const std::vector<std::string>& command, int input, int output);

  int pid_ = 0;
  Descriptor socket_, output_;
  std::atomic<bool> is_over_ = false;  // tells the copier to end
  std::thread copier_;
};

// False if the other side has gone, or with errno at EFAULT, if the bytes are not readable memory.
bool send_all(int socket, std::span<const std::byte> bytes);
// False if the other side has gone, or `keep_waiting` says no. That is asked at least every 50 ms, and is
// told whether nothing came in that time.
bool receive_all(int socket, std::span<std::byte> bytes, const std::function<bool(bool idle)>& keep_waiting);

// The child's side of a Process.
constexpr int kParentSocket = 3;
bool adopt_parent_socket();  // False if there is none. The child's own children will not inherit it.
void await_parents_end();    // However the parent ends, its side of the socket closes.
std::filesystem::path inherited_input();
[[noreturn]] void end_own_group();  // Ends this process, and every child that it has started.

// The program that this process runs, with no links in its path.
std::filesystem::path own_program();
// The shared library that holds this variable or function.
std::filesystem::path library_holding(const void* address);
// The mangled name of a function, which may be local to its file. Empty if that has been stripped.
std::string symbol_at(const void* function);
// Loads a shared library for good, and looks a name up in it. Null if the name is absent. Throws
// std::runtime_error with the loader's message.
void* load_symbol(const std::filesystem::path& library, const char* name);

}  // namespace firstdiff::platform
