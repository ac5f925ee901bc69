// Parts of a one-line message: text from a file, made safe, and figures.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace firstdiff {

// Control characters and bytes that are not UTF-8 become \xNN. Text past `limit` bytes becomes "...".
std::string printable(std::string_view text, size_t limit = 200);

// printable(text) in single quotes.
std::string quote(std::string_view text);

std::string percent(double share);  // "0.35 %", "160 %"

// "1 token", "2 tokens"
std::string counted(int64_t count, std::string_view noun);
// "1 token is", "2 tokens are"
std::string counted(int64_t count, std::string_view noun, std::string_view verb_for_one,
                    std::string_view verb);

}  // namespace firstdiff
