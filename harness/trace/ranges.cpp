#include "harness/trace/ranges.h"

#include <fmt/format.h>

#include <charconv>
#include <sstream>

#include "core/error.h"
#include "core/text.h"

namespace firstdiff {

std::vector<std::string> items_of(std::string list, const std::string& origin) {
  std::ranges::replace_if(
      list, [](char c) { return std::string_view(",[]()'\"").find(c) != std::string::npos; }, ' ');
  std::istringstream words(list);
  std::vector<std::string> items;
  for (std::string word; words >> word;) items.push_back(word);
  if (items.empty()) throw InputError(origin, "the list is empty");
  return items;
}

Ranges Ranges::parse(const std::string& list, const std::string& noun, const std::string& origin) {
  Ranges all;
  for (const std::string& item : items_of(list, origin)) {
    const char* end = item.data() + item.size();
    int first = -1;
    const char* next = std::from_chars(item.data(), end, first).ptr;
    int last = next == end ? first : -1;
    if (next != end && *next == '-') {
      if (++next == end) last = kNoEnd - 1;
      next = std::from_chars(next, end, last).ptr;
    }
    if (next != end || first < 0 || last < first || last == kNoEnd) {
      throw InputError(
          origin, fmt::format("{} is not a {} or a range such as 3-5, counted from 0", quote(item), noun));
    }
    all.add(first, last + 1);
  }
  return all;
}

void Ranges::add(const Ranges& more) {
  for (const auto& [first, end] : more.runs_) add(first, end);
}

Ranges Ranges::within(int first, int end) const {
  Ranges inside;
  for (auto run = std::ranges::upper_bound(runs_, first, {}, &Run::second);
       run != runs_.end() && run->first < end; ++run)
    inside.add(std::max(first, run->first), std::min(end, run->second));
  return inside;
}

Ranges Ranges::without(const Ranges& other) const {
  Ranges rest;
  for (auto [first, end] : runs_) {
    for (const Run& cut : other.within(first, end).runs_) {
      rest.add(first, cut.first);
      first = cut.second;
    }
    rest.add(first, end);
  }
  return rest;
}

std::string Ranges::text() const {
  std::string text;
  for (const auto& [first, end] : runs_) {
    text += fmt::format("{}{}", text.empty() ? "" : ",", first);
    if (end > first + 1) text += end == kNoEnd ? "-" : fmt::format("-{}", end - 1);
  }
  return text;
}

}  // namespace firstdiff
