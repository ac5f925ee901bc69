// The standard streams, and the terminal that may be behind them.
#pragma once

#include <cstddef>
#include <cstdio>
#include <string_view>

namespace firstdiff::platform {

// A closed standard stream would give its number to the next file opened, which would then get our messages.
void fill_closed_streams();

bool is_terminal(std::FILE* stream);
size_t terminal_columns(std::FILE* stream);  // 0 if not known

// Text that cannot be written, to a full disk or a closed pipe, is dropped, and the process goes on.
void write_to_stderr(std::string_view text);

}  // namespace firstdiff::platform
