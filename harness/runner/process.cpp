#include "harness/runner/process.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <poll.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <system_error>
#include <utility>

#include "core/error.h"
#include "harness/runner/channel.h"

namespace firstdiff {
namespace {

constexpr int kCopyPollMilliseconds = 50;
constexpr size_t kPipeBytes = 1 << 16;

// Ends with the pipe. A process that has left the child's group may hold that open, so after a request to
// stop only what the pipe holds is copied.
void copy_to_stderr(const std::stop_token& stop, int pipe) {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);  // for SIGPIPE, and so that the others reach the main thread
  std::array<char, kPipeBytes> text{};
  for (bool last = false; !last;) {
    last = stop.stop_requested();
    pollfd waiting{pipe, POLLIN, 0};
    if (poll(&waiting, 1, last ? 0 : kCopyPollMilliseconds) <= 0) continue;
    const ssize_t size = read(pipe, text.data(), text.size());
    if (size <= 0) return;
    for (ssize_t done = 0, step = 1; done < size && step > 0; done += step)
      step = write(STDERR_FILENO, text.data() + done, size - done);
  }
}

std::atomic<bool> exit_is_no_verdict = false;

void exit_with_no_verdict() {
  if (!exit_is_no_verdict) return;
  std::fputs("firstdiff: a library ended the program, so there is no verdict; is memory short?\n", stderr);
  _exit(2);
}

}  // namespace

NoVerdictOnExit::NoVerdictOnExit() {
  exit_is_no_verdict = true;
  std::atexit(exit_with_no_verdict);
}

NoVerdictOnExit::~NoVerdictOnExit() { exit_is_no_verdict = false; }

Process::Ends::~Ends() {
  if (ends[0] >= 0) close(ends[0]);
  close_second();
}

void Process::Ends::close_second() {
  if (ends[1] >= 0) close(std::exchange(ends[1], -1));
}

Process::Process(const std::vector<std::string>& command) {
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, socket_.ends) != 0 ||
      pipe2(output_.ends, O_CLOEXEC) != 0) {
    throw std::system_error(errno, std::generic_category(), "the engine's process cannot be started");
  }
  copier_ = std::jthread(copy_to_stderr, output_.ends[0]);
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_adddup2(&files, output_.ends[1], STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&files, output_.ends[1], STDERR_FILENO);
  posix_spawn_file_actions_adddup2(&files, socket_.ends[1], kWorkerSocket);
  posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);

  std::vector<char*> argv;
  argv.reserve(command.size() + 1);
  for (const std::string& word : command) argv.push_back(const_cast<char*>(word.c_str()));
  argv.push_back(nullptr);
  const int error = posix_spawn(&pid_, argv[0], &files, &attributes, argv.data(), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&files);
  socket_.close_second();
  output_.close_second();
  if (error != 0) throw InputError(command[0], std::string("cannot be started: ") + std::strerror(error));
}

Process::~Process() { stop(); }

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
  if (WIFEXITED(status)) return {fmt::format("exited with status {}", WEXITSTATUS(status))};
  const int signal = WTERMSIG(status);
  return {fmt::format("was killed by signal {} ({})", signal, strsignal(signal)), signal};
}

}  // namespace firstdiff
