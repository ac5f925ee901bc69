#include "harness/trace/guard.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cmath>
#include <csignal>
#include <cstdint>
#include <fstream>

namespace firstdiff {
namespace {

// The outcome comes by the pipe as well, since a host that ignores SIGCHLD gets no status.
struct Envelope {
  enum Kind : uint32_t { message, ended, threw } kind;
  uint32_t size;
};

constexpr size_t kLargestMessage = 64 << 20;
constexpr size_t kBatchBytes = 1 << 15;  // each write wakes the listener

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

template <class Byte, class Call>
bool transfer(Call call, int pipe, Byte* bytes, size_t size) {
  for (size_t done = 0; done < size;) {
    const ssize_t more = call(pipe, bytes + done, size - done);
    if (more == 0 || (more < 0 && errno != EINTR)) return false;
    if (more > 0) done += more;
  }
  return true;
}

[[noreturn]] void be_child(int pipe, double seconds, size_t bytes, const Guarded::Work& work) {
  const auto restart_clock = [seconds] {
    const itimerval timer{
        {}, {static_cast<time_t>(seconds), static_cast<suseconds_t>(std::fmod(seconds, 1) * 1e6)}};
    setitimer(ITIMER_PROF, &timer, nullptr);
  };
  std::string batch;
  const auto post = [&](Envelope::Kind kind, std::string_view text) {
    const Envelope envelope{kind, static_cast<uint32_t>(text.size())};
    batch.append(reinterpret_cast<const char*>(&envelope), sizeof envelope).append(text);
    if (kind == Envelope::message && batch.size() < kBatchBytes) return;
    if (!transfer(write, pipe, batch.data(), batch.size())) _exit(1);
    batch.clear();
  };
  try {
    try {
      confine(bytes);
      restart_clock();
      work([&](std::string_view message) {
        post(Envelope::message, message);
        restart_clock();
      });
      post(Envelope::ended, {});
    } catch (const std::bad_alloc&) {
      throw;
    } catch (const std::exception& error) {
      post(Envelope::threw, error.what());
    }
  } catch (...) {
    _exit(1);
  }
  _exit(0);
}

}  // namespace

Guarded::Guarded(double seconds, size_t bytes, Work work) : work_(std::move(work)) {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) return;
  pipe_ = ends[0];
  child_ = fork();
  if (child_ == 0) be_child(ends[1], seconds, bytes, work_);
  close(ends[1]);
}

Guarded::~Guarded() {
  if (child_ > 0 && waitpid(child_, nullptr, WNOHANG) == 0) {
    kill(child_, SIGKILL);
    while (waitpid(child_, nullptr, 0) < 0 && errno == EINTR) continue;
  }
  if (pipe_ >= 0) close(pipe_);
}

std::optional<Mishap> Guarded::listen(const Send& receive) {
  if (child_ < 0) {
    work_(receive);
    return std::nullopt;
  }
  Envelope envelope{};
  std::string text;
  while (transfer(read, pipe_, reinterpret_cast<char*>(&envelope), sizeof envelope) &&
         envelope.size <= kLargestMessage) {
    text.resize(envelope.size);
    if (!transfer(read, pipe_, text.data(), text.size())) break;
    if (envelope.kind == Envelope::ended) return std::nullopt;
    if (envelope.kind != Envelope::message) return Mishap{text};
    receive(text);
  }
  return Mishap();
}

}  // namespace firstdiff
