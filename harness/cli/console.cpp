#include "harness/cli/console.h"

#include <fmt/format.h>

#include <cstdio>
#include <cstdlib>
#include <utility>

#include "core/platform/terminal.h"
#include "core/text.h"

namespace firstdiff::cli {
namespace {

bool is_capable_terminal(std::FILE* stream) {
  const char* kind = std::getenv("TERM");
  return platform::is_terminal(stream) && (!kind || std::string_view(kind) != "dumb");
}

}  // namespace

Colour stdout_colour() {
  const char* unwanted = std::getenv("NO_COLOR");
  return is_capable_terminal(stdout) && (!unwanted || *unwanted == '\0') ? Colour::on : Colour::off;
}

void note(const std::string& text) {
  show_progress("");
  platform::write_to_stderr("firstdiff: " + one_line(text) + "\n");
}

void show_progress(const std::string& text) {
  static size_t shown = 0;
  if (!is_capable_terminal(stderr) || (text.empty() && shown == 0)) return;
  // A line that wraps could not be wiped.
  const size_t known = platform::terminal_columns(stderr), columns = known > 8 ? known : 80;
  const std::string line = printable(printable(text), columns - 8);
  platform::write_to_stderr(fmt::format("\r{:{}}\r{}", "", std::exchange(shown, line.size()), line));
}

std::string text_for_stdout(const std::string& text) {
  if (!platform::is_terminal(stdout)) return text;
  std::string safe;
  for (size_t start = 0; start < text.size();) {
    const size_t end = std::min(text.find_first_of("\n\t", start), text.size());
    safe += printable(text.substr(start, end - start), text.size()) + text.substr(end, 1);
    start = end + 1;
  }
  return safe;
}

}  // namespace firstdiff::cli
