#include "core/suggest.h"

#include <algorithm>
#include <cctype>
#include <numeric>

#include "core/text.h"

namespace firstdiff {
namespace {

bool same_letter(unsigned char a, unsigned char b) { return std::tolower(a) == std::tolower(b); }

// Insertions, deletions, replacements and swaps of neighbours that turn a into b, ignoring case.
size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<size_t> older(b.size() + 1), above(b.size() + 1), row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (size_t i = 1; i <= a.size(); ++i) {
    older.swap(above);
    above.swap(row);
    row[0] = i;
    for (size_t j = 1; j <= b.size(); ++j) {
      row[j] = std::min({above[j] + 1, row[j - 1] + 1, above[j - 1] + !same_letter(a[i - 1], b[j - 1])});
      if (i > 1 && j > 1 && same_letter(a[i - 1], b[j - 2]) && same_letter(a[i - 2], b[j - 1])) {
        row[j] = std::min(row[j], older[j - 2] + 1);
      }
    }
  }
  return row.back();
}

}  // namespace

std::string suggest(std::string_view word, const std::vector<std::string>& choices) {
  const std::string* nearest = nullptr;
  size_t too_far = std::max<size_t>(1, word.size() / 3) + 1;
  for (const std::string& choice : choices) {
    if (word.size() >= choice.size() + too_far) continue;
    if (const size_t distance = edit_distance(word, choice); distance < too_far) {
      too_far = distance;
      nearest = &choice;
    }
  }
  return nearest ? "; did you mean " + quote(*nearest) + "?" : "";
}

}  // namespace firstdiff
