#include "harness/cli/console.h"

#include <fmt/format.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <utility>

#include "core/text.h"

namespace firstdiff::cli {
namespace {

bool is_capable_terminal(int stream) {
  const char* kind = std::getenv("TERM");
  return isatty(stream) != 0 && (!kind || std::string_view(kind) != "dumb");
}

// A message that cannot be written, to a full disk or a closed pipe, must not change the result.
void write_to_stderr(const std::string& text) {
  struct sigaction ignore {
  }, before{};
  ignore.sa_handler = SIG_IGN;
  sigaction(SIGPIPE, &ignore, &before);
  std::fwrite(text.data(), 1, text.size(), stderr);
  sigaction(SIGPIPE, &before, nullptr);
}

}  // namespace

Colour stdout_colour() {
  const char* unwanted = std::getenv("NO_COLOR");
  return is_capable_terminal(STDOUT_FILENO) && (!unwanted || *unwanted == '\0') ? Colour::on : Colour::off;
}

void note(const std::string& text) {
  show_progress("");
  write_to_stderr("firstdiff: " + one_line(text) + "\n");
}

void show_progress(const std::string& text) {
  static size_t shown = 0;
  if (!is_capable_terminal(STDERR_FILENO) || (text.empty() && shown == 0)) return;
  // A line that wraps could not be wiped.
  winsize size{};
  const size_t columns = ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 8 ? size.ws_col : 80;
  const std::string line = printable(printable(text), columns - 8);
  write_to_stderr(fmt::format("\r{:{}}\r{}", "", std::exchange(shown, line.size()), line));
}

std::string text_for_stdout(const std::string& text) {
  if (isatty(STDOUT_FILENO) == 0) return text;
  std::string safe;
  for (size_t start = 0; start < text.size();) {
    const size_t end = std::min(text.find_first_of("\n\t", start), text.size());
    safe += printable(text.substr(start, end - start), text.size()) + text.substr(end, 1);
    start = end + 1;
  }
  return safe;
}

}  // namespace firstdiff::cli
