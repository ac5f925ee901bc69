// Makes text from a file safe to put in a one-line message.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace firstdiff {

// Control characters and bytes that are not UTF-8 become \xNN. Text past `limit` bytes becomes "...".
std::string printable(std::string_view text, size_t limit = 200);

// printable(text) in single quotes.
std::string quote(std::string_view text);

}  // namespace firstdiff
