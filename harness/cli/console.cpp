#include "harness/cli/console.h"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <utility>

#include "core/platform/terminal.h"
#include "core/text.h"

namespace firstdiff::cli {
namespace {

bool is_capable_terminal(std::FILE* stream) {
  const char* kind = std::getenv("TERM");
  return platform::is_terminal(stream) && (!kind || std::string_view(kind) != "dumb");
}

// The one line of progress that a process has.
struct ProgressLine {
  using Clock = std::chrono::steady_clock;

  void show_if_due() {
    constexpr std::chrono::milliseconds kRedrawing(50);
    const Clock::time_point now = Clock::now();
    if (!on_terminal) {
      const auto line = log.line_at(std::chrono::duration<double>(now - start).count(), text);
      if (line) platform::write_to_stderr(*line);
    } else if (is_stale && (columns_used == 0 || now - drawn >= kRedrawing)) {
      // A line that wraps could not be wiped.
      const size_t known = platform::terminal_columns(stderr), columns = known > 8 ? known : 80;
      draw(printable(printable(text), columns - 8));
      drawn = now;
      is_stale = false;
    }
  }

  void draw(const std::string& line) {
    if (line.empty() && columns_used == 0) return;
    platform::write_to_stderr(fmt::format("\r{:{}}\r{}", "", std::exchange(columns_used, line.size()), line));
  }

  bool on_terminal = is_capable_terminal(stderr);
  Clock::time_point start = Clock::now(), drawn;
  std::string text = "starting";
  bool is_stale = false;  // the terminal has another text
  size_t columns_used = 0;
  ProgressLog log;
};

std::mutex progress_mutex;

ProgressLine& progress_line() {
  static ProgressLine line;
  return line;
}

}  // namespace

Colour stdout_colour() {
  const char* unwanted = std::getenv("NO_COLOR");
  return is_capable_terminal(stdout) && (!unwanted || *unwanted == '\0') ? Colour::on : Colour::off;
}

void note(const std::string& text) {
  const std::lock_guard lock(progress_mutex);
  progress_line().draw("");
  progress_line().is_stale = false;
  platform::write_to_stderr("firstdiff: " + one_line(text) + "\n");
}

void show_progress(const std::string& text) {
  const std::lock_guard lock(progress_mutex);
  ProgressLine& line = progress_line();
  line.text = text;
  line.is_stale = !text.empty();
  if (text.empty()) line.draw("");
  line.show_if_due();
}

ProgressScope::ProgressScope()
    : polled_([] {
        const std::lock_guard lock(progress_mutex);
        progress_line().show_if_due();
      }) {
  const std::lock_guard lock(progress_mutex);
  progress_line() = {};
}

std::optional<std::string> ProgressLog::line_at(double seconds, const std::string& text) {
  if (seconds < due_ || text.empty()) return std::nullopt;
  due_ = seconds + std::min(due_, kLongestGap);
  const auto whole = static_cast<int64_t>(seconds);
  return fmt::format("firstdiff: [{}:{:02}] {}\n", whole / 60, whole % 60, one_line(text));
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
