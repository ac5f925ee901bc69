// A set of whole numbers, such as steps or positions, held as its runs.
#pragma once

#include <algorithm>
#include <climits>
#include <string>
#include <utility>
#include <vector>

namespace firstdiff {

// The engine's worker does not link this library, so what it uses is defined here.
class Ranges {
 public:
  using Run = std::pair<int, int>;  // the first number, and the one after the last
  static constexpr int kNoEnd = INT_MAX;

  Ranges() = default;
  Ranges(int first, int end) { add(first, end); }
  explicit Ranges(const std::vector<Run>& runs) {
    for (const auto& [first, end] : runs) add(first, end);
  }
  // From "0,3-5,9-". `noun` is what one number stands for. Throws InputError, starting with `origin`.
  static Ranges parse(const std::string& list, const std::string& noun, const std::string& origin);

  void add(int first, int end) {
    if (first >= end) return;
    const auto from = std::ranges::lower_bound(runs_, first, {}, &Run::second);
    const auto to = std::ranges::upper_bound(runs_, end, {}, &Run::first);
    const Run joined =
        from < to ? Run(std::min(first, from->first), std::max(end, (to - 1)->second)) : Run(first, end);
    runs_.insert(runs_.erase(from, to), joined);
  }
  void add(int number) { add(number, number + 1); }
  void add(const Ranges& more);

  const std::vector<Run>& runs() const { return runs_; }  // in order, with gaps between them
  bool empty() const { return runs_.empty(); }
  bool contains(int number) const {
    const auto run = std::ranges::upper_bound(runs_, number, {}, &Run::second);
    return run != runs_.end() && run->first <= number;
  }
  int first() const { return runs_.front().first; }  // these two need a number
  int end() const { return runs_.back().second; }

  Ranges within(int first, int end) const;
  Ranges without(const Ranges& other) const;
  std::string text() const;  // as `parse` takes it

  bool operator==(const Ranges&) const = default;

 private:
  std::vector<Run> runs_;
};

// The words of a list that was typed, or pasted from Python. Throws InputError if there are none.
std::vector<std::string> items_of(std::string list, const std::string& origin);

}  // namespace firstdiff
