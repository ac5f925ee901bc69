#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace firstdiff {

// "; did you mean 'x'?" for the choice nearest to a misspelt word, or nothing if none is near.
std::string suggest(std::string_view word, const std::vector<std::string>& choices);

}  // namespace firstdiff
