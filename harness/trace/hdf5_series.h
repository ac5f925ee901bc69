// The index of one tensor name and one sequence, which says where each row of each event is stored.
#pragma once

#include "harness/trace/hdf5.h"

namespace firstdiff::hdf5 {

class Series {
 public:
  // `count` rows of a tensor from `first` on, which are at `offset` in its values.
  struct Piece {
    int64_t first, count, offset;
  };

  // Events come in order, and the runs of one event describe one tensor, in the order of its rows.
  bool admits(const Run& run) const;
  void add(const Run& run);

  const std::vector<Run>& runs() const { return runs_; }
  std::span<const Run> of(int event) const;
  Shape shape(int64_t rows) const;

  // Where some rows of the tensor at `event` are, in the order of their offsets. Rows that have not been
  // written since the event `since` are left out.
  std::vector<Piece> latest(int since, int event, Trace::Rows rows) const;

  Shape row;

 private:
  // A run that has rows. A stretch is a list of them of which each lies behind the one before, as while a
  // cache only grows. It can be searched by halves, however many steps it spans.
  struct Write {
    uint32_t run, stretch;  // in runs_; where its stretch starts in writes_
  };

  std::vector<Run> runs_;
  std::vector<Write> writes_;
};

}  // namespace firstdiff::hdf5
