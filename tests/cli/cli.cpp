#include "tests/cli/cli.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include "core/plugin.h"
#include "tests/support/support.h"

namespace firstdiff::test {

const nlohmann::json& Outcome::json() const {
  if (out.empty()) throw std::runtime_error("no output; stderr: " + err);
  if (parsed.is_null()) parsed = nlohmann::json::parse(out);
  return parsed;
}

std::string Outcome::first() const {
  const nlohmann::json &report = json(), &found = report.at("first");
  if (found.is_null()) return report.at("verdict");
  std::string text = "step " + found.at("step").dump();
  if (!found.at("layer").is_null()) text += ", layer " + found["layer"].dump();
  if (!found.at("stage").is_null()) text += ", " + found["stage"].get<std::string>();
  return text + ": " + found.at("cause").get<std::string>();
}

Started::Started(const Words& command) {
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_addopen(&files, STDOUT_FILENO, (streams_.path() / "out").c_str(),
                                   O_WRONLY | O_CREAT, 0600);
  posix_spawn_file_actions_addopen(&files, STDERR_FILENO, (streams_.path() / "err").c_str(),
                                   O_WRONLY | O_CREAT, 0600);
  const int error = posix_spawnp(&pid_, command[0].c_str(), &files, nullptr,
                                 const_cast<char* const*>(c_strings(command).data()), environ);
  posix_spawn_file_actions_destroy(&files);
  if (error != 0) throw std::runtime_error("cannot start " + command[0]);
}

Outcome Started::wait() const {
  int status = 0;
  waitpid(pid_, &status, 0);
  return {WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status),
          read_file(streams_.path() / "out"), read_file(streams_.path() / "err")};
}

std::string program() { return build_dir() / "bin/firstdiff"; }

Outcome firstdiff(Words arguments) {
  arguments.insert(arguments.begin(), program());
  return Started(arguments).wait();
}

}  // namespace firstdiff::test
