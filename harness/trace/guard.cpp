#include "harness/trace/guard.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <climits>
#include <cmath>
#include <csignal>
#include <fstream>

namespace firstdiff {
namespace {

constexpr char kEnded = '+', kThrew = '-';

void confine(size_t bytes) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  prctl(PR_SET_DUMPABLE, 0);
  for (const int signal : {SIGSEGV, SIGBUS, SIGFPE, SIGABRT, SIGILL, SIGPROF, SIGINT, SIGTERM})
    std::signal(signal, SIG_DFL);
  dup2(open("/dev/null", O_WRONLY), STDERR_FILENO);  // malloc has last words
  rlim_t pages = 0;
  if (std::ifstream("/proc/self/statm") >> pages) {
    const rlim_t most = pages * sysconf(_SC_PAGESIZE) + bytes;
    const rlimit memory{most, most};
    setrlimit(RLIMIT_AS, &memory);
  }
}

[[noreturn]] void be_child(int pipe, double seconds, size_t bytes,
                           const std::function<void(const Progressed&)>& work) {
  const Progressed restart = [seconds] {
    const itimerval timer{
        {}, {static_cast<time_t>(seconds), static_cast<suseconds_t>(std::fmod(seconds, 1) * 1e6)}};
    setitimer(ITIMER_PROF, &timer, nullptr);
  };
  std::string answer(1, kEnded);
  try {
    confine(bytes);
    restart();
    work(restart);
  } catch (const std::bad_alloc&) {
    _exit(1);
  } catch (const std::exception& error) {
    answer = kThrew + std::string(error.what());
  } catch (...) {
    _exit(1);
  }
  _exit(write(pipe, answer.data(), std::min<size_t>(answer.size(), PIPE_BUF)) < 0 ? 1 : 0);
}

}  // namespace

std::optional<Mishap> try_in_child(double seconds, size_t bytes,
                                   const std::function<void(const Progressed&)>& work) {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC | O_NONBLOCK) != 0) return std::nullopt;
  const pid_t child = fork();
  if (child == 0) be_child(ends[1], seconds, bytes, work);
  // The answer comes by the pipe, since a host that ignores SIGCHLD gets no status.
  while (child > 0 && waitpid(child, nullptr, 0) < 0 && errno == EINTR) continue;
  std::string answer(PIPE_BUF, 0);
  answer.resize(std::max<ssize_t>(0, read(ends[0], answer.data(), answer.size())));
  for (const int end : ends) close(end);
  if (child < 0 || answer.starts_with(kEnded)) return std::nullopt;
  return answer.empty() ? Mishap() : Mishap{answer.substr(1)};
}

}  // namespace firstdiff
