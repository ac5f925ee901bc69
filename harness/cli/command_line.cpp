#include "harness/cli/command_line.h"

#include <cstdio>
#include <map>

#include "core/error.h"
#include "core/platform/signals.h"
#include "core/platform/terminal.h"
#include "harness/cli/commands.h"
#include "harness/cli/console.h"
#include "harness/jobs/command_text.h"

namespace firstdiff::cli {

int run_command_line(int argc, const char* const* argv, Host host) {
  const std::map<std::string, int (*)(const Arguments&)> commands{
      {"run", run_command},           {"record", record_command},     {"check", check_command},
      {"diff", diff_command},         {"weights", weights_command},   {"shrink", shrink_command},
      {"generate", generate_command}, {"selftest", selftest_command}, {"make-model", make_model_command},
      {"list", list_command},         {"import", import_command},     {"merge", merge_command}};
  host.program = argv[0];
  for (const char* word : std::span(argv, argc).subspan(1))
    host.python.arguments += (host.python.arguments.empty() ? "" : " ") + shell_word(word);
  host.progress = show_progress;
  host.note = note;
  platform::fill_closed_streams();
  const platform::StopDeadline deadline;
  const platform::NoVerdictOnExit guard;
  const ProgressScope progress;
  try {
    const auto arguments = parse_arguments(argc, argv, host);
    const int status = arguments ? commands.at(arguments->command)(*arguments) : 0;
    if (std::fflush(stdout) != 0) throw InputError("the output could not be written");
    return status;
  } catch (const std::bad_alloc&) {
    note("out of memory");
  } catch (const std::exception& error) {
    note(error.what());
  }
  return 2;
}

}  // namespace firstdiff::cli
