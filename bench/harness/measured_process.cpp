#include "bench/harness/measured_process.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <fstream>
#include <stdexcept>
#include <thread>

namespace firstdiff::bench {
namespace {

double anonymous_gb(pid_t pid) {
  const std::string folder = "/proc/" + std::to_string(pid);
  double total = 0;
  std::ifstream status(folder + "/status");
  for (std::string word; status >> word;) {
    if (double kb = 0; (word == "RssAnon:" || word == "RssShmem:") && status >> kb) total += kb * 1024 / 1e9;
  }
  std::ifstream children(folder + "/task/" + std::to_string(pid) + "/children");
  for (pid_t child = 0; children >> child;) total += anonymous_gb(child);
  return total;
}

}  // namespace

Cost run_measured(const std::vector<std::string>& command, int exit_status, const std::string& output) {
  std::vector<char*> words;
  words.reserve(command.size() + 1);
  for (const std::string& word : command) words.push_back(const_cast<char*>(word.c_str()));
  words.push_back(nullptr);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, output.c_str(), O_WRONLY | O_CREAT | O_TRUNC,
                                   0666);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, "/dev/null", O_WRONLY, 0);

  const auto start = std::chrono::steady_clock::now();
  pid_t pid = 0;
  const bool started = posix_spawnp(&pid, words[0], &actions, nullptr, words.data(), environ) == 0;
  int status = 0;
  posix_spawn_file_actions_destroy(&actions);
  Cost cost;
  rusage usage{};
  while (started && wait4(pid, &status, WNOHANG, &usage) == 0) {
    cost.peak_gb = std::max(cost.peak_gb, anonymous_gb(pid));
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  cost.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  for (const timeval& time : {usage.ru_utime, usage.ru_stime})
    cost.cpu_seconds += static_cast<double>(time.tv_sec) + static_cast<double>(time.tv_usec) / 1e6;
  if (!started || !WIFEXITED(status) || WEXITSTATUS(status) != exit_status) {
    std::string line = "this failed:";
    for (const std::string& word : command) line += " " + word;
    throw std::runtime_error(line);
  }
  return cost;
}

}  // namespace firstdiff::bench
