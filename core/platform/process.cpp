#include "core/platform/process.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <stdexcept>
#include <utility>

#include "core/error.h"
#include "core/platform/system.h"

namespace firstdiff::platform {
namespace {

constexpr int kPollMilliseconds = 50;
constexpr size_t kPipeBytes = 1 << 16;

// Ends with the pipe. A process that has left the child's group may hold that open, so after a request to
// stop only what the pipe holds is copied.
void copy_to_stderr(const std::atomic<bool>& stop, int pipe) {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);  // for SIGPIPE, and so that the others reach the main thread
  std::array<char, kPipeBytes> text{};
  for (bool last = false; !last;) {
    last = stop;
    pollfd waiting{pipe, POLLIN, 0};
    if (poll(&waiting, 1, last ? 0 : kPollMilliseconds) <= 0) continue;
    const ssize_t size = read(pipe, text.data(), text.size());
    if (size <= 0) return;
    for (ssize_t done = 0, step = 1; done < size && step > 0; done += step)
      step = write(STDERR_FILENO, text.data() + done, size - done);
  }
}

InputError start_failure(const std::string& program, int code) {
  return {program, std::string("cannot be started: ") + std::strerror(code)};
}

// No mistake of a program's raises these signals.
Process::Killer killer_of(int signal) {
  if (signal == SIGKILL) return Process::Killer::forced;
  const bool sent =
      signal == SIGTERM || signal == SIGINT || signal == SIGHUP || signal == SIGXCPU || signal == SIGXFSZ;
  return sent ? Process::Killer::outside : Process::Killer::none;
}

}  // namespace

Process::Process(const std::vector<std::string>& command) {
  auto [own_end, childs_end] = system::open_pipe();
  if (own_end.number() < 0) throw start_failure(command[0], errno);
  output_ = std::move(own_end);
  start(command, -1, childs_end.number());
  try {
    copier_ = std::thread(copy_to_stderr, std::cref(is_over_), output_.number());
  } catch (...) {
    stop();
    throw;
  }
}

Process::Process(const std::vector<std::string>& command, const InputFile& input) {
  start(command, input.descriptor(), -1);
}

// Either descriptor may be negative, for none.
void Process::start(const std::vector<std::string>& command, int input, int output) {
  std::vector<char*> argv;
  argv.reserve(command.size() + 1);
  for (const std::string& word : command) argv.push_back(const_cast<char*>(word.c_str()));
  argv.push_back(nullptr);

  auto [own_end, childs_end] = system::open_socket_pair();
  if (own_end.number() < 0) throw start_failure(command[0], errno);
  socket_ = std::move(own_end);

  // In this order no descriptor is overwritten before it has been copied, even if our own streams are closed.
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  if (input >= 0) posix_spawn_file_actions_adddup2(&files, input, STDIN_FILENO);
  if (output >= 0) posix_spawn_file_actions_adddup2(&files, output, STDOUT_FILENO);
  if (output >= 0) posix_spawn_file_actions_adddup2(&files, output, STDERR_FILENO);
  posix_spawn_file_actions_adddup2(&files, childs_end.number(), kParentSocket);
  if (input < 0) posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
  const int error = posix_spawn(&pid_, argv[0], &files, &attributes, argv.data(), system::environment());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&files);
  if (error != 0) throw start_failure(command[0], error);
}

Process::~Process() {
  stop();
  is_over_ = true;
  if (copier_.joinable()) copier_.join();
}

bool Process::has_ended() const {
  siginfo_t about{};
  return waitid(P_PID, pid_, &about, WEXITED | WNOHANG | WNOWAIT) != 0 || about.si_pid != 0;
}

Process::Ending Process::stop() {
  if (pid_ == 0) return {"was stopped"};
  const pid_t pid = std::exchange(pid_, 0);
  kill(-pid, SIGKILL);  // before the child is reaped, while the number is still its own
  int status = 0;
  while (waitpid(pid, &status, 0) < 0 && errno == EINTR) continue;
  if (WIFEXITED(status)) return {"exited with status " + std::to_string(WEXITSTATUS(status))};
  const int signal = WTERMSIG(status);
  return {"was killed by signal " + std::to_string(signal) + " (" + strsignal(signal) + ")",
          killer_of(signal)};
}

bool send_all(int socket, std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t sent = send(socket, bytes.data(), bytes.size(), MSG_NOSIGNAL);
    if (sent < 0 && errno != EINTR) return false;
    if (sent > 0) bytes = bytes.subspan(sent);
  }
  return true;
}

bool receive_all(int socket, std::span<std::byte> bytes, const std::function<bool(bool)>& keep_waiting) {
  while (!bytes.empty()) {
    const ssize_t got = recv(socket, bytes.data(), bytes.size(), MSG_DONTWAIT);
    if (got == 0 || (got < 0 && errno != EAGAIN && errno != EINTR)) return false;
    if (got > 0) bytes = bytes.subspan(got);
    pollfd waiting{socket, POLLIN, 0};
    const bool idle = got < 0 && poll(&waiting, 1, kPollMilliseconds) == 0;
    if (!keep_waiting(idle)) return false;
  }
  return true;
}

bool adopt_parent_socket() { return fcntl(kParentSocket, F_SETFD, FD_CLOEXEC) == 0; }

std::filesystem::path inherited_input() { return system::path_of(STDIN_FILENO); }

// A process that firstdiff did not start may be in somebody else's group.
void end_own_group() {
  if (getpgrp() == getpid()) kill(0, SIGKILL);
  _exit(1);
}

std::filesystem::path library_holding(const void* address) {
  Dl_info about{};
  if (dladdr(address, &about) == 0) throw std::invalid_argument("no library holds this address");
  return std::filesystem::absolute(about.dli_fname);
}

void* load_symbol(const std::filesystem::path& library, const char* name) {
  void* loaded = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!loaded) throw std::runtime_error(dlerror());
  return dlsym(loaded, name);
}

}  // namespace firstdiff::platform
