// What differs when a person is watching.
#pragma once

#include <optional>

#include "core/interrupt.h"
#include "harness/report/terminal.h"

namespace firstdiff::cli {

// On only if stdout is a terminal that has colours, and NO_COLOR is unset or empty.
Colour stdout_colour();

// Writes a line to stderr.
void note(const std::string& text);
// Says on stderr what the job is doing now; any thread may call it. A terminal shows the text over the last
// one, and empty text wipes it. Anything else gets the lines of a ProgressLog.
void show_progress(const std::string& text);

// Lives as long as a command. Each poll_interrupt then shows what is due, so that a log goes on while one
// step takes minutes.
class ProgressScope {
 public:
  ProgressScope();

 private:
  InterruptScope polled_;
};

// A short job has no line. A long one has its first after 10 s, and the gaps then double up to a minute.
class ProgressLog {
 public:
  std::optional<std::string> line_at(double seconds, const std::string& text);

 private:
  static constexpr double kFirst = 10, kLongestGap = 60;

  double due_ = kFirst;
};

// A model's output, which a terminal gets without its control characters, except line feeds and tabs.
std::string text_for_stdout(const std::string& text);

}  // namespace firstdiff::cli
