// Which part of a trace was judged, where that is not all of it.
//
// Blocks are the embedding, each layer and the head, in that order. The rows of all the history's nodes are
// numbered through as cells, and a node with no rows has one. So a part is a set of cells for each block.
#pragma once

#include "harness/result/waiver.h"
#include "harness/trace/ranges.h"

namespace firstdiff {

using CellsByBlock = std::vector<Ranges>;

int block_of(TensorId id, int layers);  // 0 for the embedding, layers + 1 for the head
CellsByBlock without(CellsByBlock cells, const CellsByBlock& others);
bool is_empty(const CellsByBlock& cells);

// Consecutive steps of one sequence, and the positions of the tokens that are meant. There may be none.
struct StepRun {
  int seq = 0;
  Ranges::Run steps, positions;
};

// The blocks that have the same cells.
struct Region {
  Ranges blocks;
  std::vector<StepRun> runs;
  bool has_every_step = false;
};

// Why the absence of a divergence would be no pass. Each may be empty.
struct Doubts {
  std::string gap;    // the trace does not show all that it must
  std::string other;  // such as taps that are too coarse
};

// What a part's result says beside its own findings, since a merge has neither the trace nor the model.
struct MergeFacts {
  Ranges kept;          // the cells that the trace was recorded for
  CellsByBlock wanted;  // what a merge must have to pass: all that the shares were cut from, or else `kept`
  std::vector<int> choices;  // the cell of each generated token
  Doubts doubts;
  std::string whole_gap, whole_unchecked;  // as a check of all the kept cells would find them
  std::vector<WaivedTensor> waived;
  // What the first divergence comes to if the layers of the other parts all diverge with it.
  Cause cause_if_everywhere = Cause::unexplained;
  std::string message_if_everywhere;  // empty if that would change nothing
  std::vector<Cause> candidates_if_everywhere;
};

struct JudgedPart {
  struct Piece {  // a node
    int event = 0, step = 0, seq = 0, position = 0, rows = 0;
    int cell = 0;  // its first

    int end_cell() const { return cell + std::max(rows, 1); }
  };

  std::vector<Piece> pieces;
  CellsByBlock judged;
  std::string share;     // "2/4", if --part chose it
  std::string replayed;  // says why it cost much more than its size, if it did
  MergeFacts for_merge;
  int reports = 0;  // that were merged into it

  int layers() const { return static_cast<int>(judged.size()) - 2; }
  int cells() const { return pieces.empty() ? 0 : pieces.back().end_cell(); }
  CellsByBlock omitted() const;
  bool has_every_block() const { return std::ranges::none_of(judged, &Ranges::empty); }
  int tokens_checked() const;
  bool is_whole() const { return is_empty(omitted()); }
  std::vector<Region> regions(const CellsByBlock& chosen) const;
  // Whether anything was left out that comes before this block's tensors in this step, or beside them.
  bool omits_up_to(int step, int block) const;
};

}  // namespace firstdiff
