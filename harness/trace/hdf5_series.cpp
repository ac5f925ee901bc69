#include "harness/trace/hdf5_series.h"

#include <algorithm>

namespace firstdiff::hdf5 {

bool Series::admits(const Run& run) const {
  if (runs_.empty()) return true;
  const Run& last = runs_.back();
  if (run.event != last.event) return run.event > last.event;
  return run.rows == last.rows && run.dtype == last.dtype && run.first >= last.first + last.count &&
         run.offset >= last.offset + last.count;
}

void Series::add(const Run& run) {
  if (run.count > 0) {
    const Run* last = writes_.empty() ? nullptr : &runs_[writes_.back().run];
    const bool follows = last && last->dtype == run.dtype && run.first >= last->first + last->count;
    const auto own = static_cast<uint32_t>(writes_.size());
    writes_.push_back({static_cast<uint32_t>(runs_.size()), follows ? writes_.back().stretch : own});
  }
  runs_.push_back(run);
}

std::span<const Run> Series::of(int event) const {
  return {std::ranges::lower_bound(runs_, event, {}, &Run::event),
          std::ranges::upper_bound(runs_, event, {}, &Run::event)};
}

Shape Series::shape(int64_t rows) const {
  Shape whole(1 + row.size(), rows);
  std::ranges::copy(row, whole.begin() + 1);
  return whole;
}

// It goes back from the event, a stretch at a time, until no row is missing.
std::vector<Series::Piece> Series::latest(int since, int event, Trace::Rows rows) const {
  const auto event_of = [&](Write write) { return runs_[write.run].event; };
  const auto end_of = [&](Write write) { return runs_[write.run].first + runs_[write.run].count; };
  const int64_t dtype = of(event).front().dtype;
  const auto oldest = std::ranges::upper_bound(writes_, since, {}, event_of);
  std::vector<Piece> pieces;
  std::vector<Trace::Rows> missing, left;
  if (rows.first < rows.end) missing.push_back(rows);
  for (auto end = std::ranges::upper_bound(writes_, event, {}, event_of); end > oldest && !missing.empty();) {
    const auto begin = std::max(oldest, writes_.begin() + end[-1].stretch);
    if (runs_[begin->run].dtype != dtype) break;  // A change of type writes every row.
    left.clear();
    for (auto [next, last] : missing) {
      for (auto write = std::ranges::upper_bound(begin, end, next, {}, end_of); write != end && next < last;
           ++write) {
        const Run& run = runs_[write->run];
        if (run.first >= last) break;
        if (run.first > next) left.push_back({next, run.first});
        const int64_t first = std::max(next, run.first);
        next = std::min(last, end_of(*write));
        pieces.push_back({first, next - first, run.offset + first - run.first});
      }
      if (next < last) left.push_back({next, last});
    }
    std::swap(missing, left);
    end = begin;
  }
  std::ranges::sort(pieces, {}, &Piece::offset);
  return pieces;
}

}  // namespace firstdiff::hdf5
