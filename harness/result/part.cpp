#include "harness/result/part.h"

#include <map>

namespace firstdiff {
namespace {

std::vector<StepRun> step_runs_of(const std::vector<JudgedPart::Piece>& pieces, const Ranges& cells) {
  std::vector<StepRun> all;
  std::map<int, size_t> open;  // by sequence, the run that reaches the end of its latest piece
  for (const JudgedPart::Piece& piece : pieces) {
    const Ranges own = cells.within(piece.cell, piece.end_cell());
    for (const auto& [first, end] : own.runs()) {
      const int position = piece.position + first - piece.cell;
      const Ranges::Run positions(position, position + std::min(end - first, piece.rows));
      const auto last = open.find(piece.seq);
      if (first == piece.cell && last != open.end() && all[last->second].positions.second == position) {
        all[last->second].steps.second = piece.step + 1;
        all[last->second].positions.second = positions.second;
      } else {
        open[piece.seq] = all.size();
        all.push_back({piece.seq, {piece.step, piece.step + 1}, positions});
      }
    }
    if (!own.contains(piece.end_cell() - 1)) open.erase(piece.seq);
  }
  return all;
}

}  // namespace

int block_of(TensorId id, int layers) {
  return id.layer != kNoLayer ? id.layer + 1 : id.stage == Stage::embed ? 0 : layers + 1;
}

CellsByBlock without(CellsByBlock cells, const CellsByBlock& others) {
  for (size_t block = 0; block < cells.size(); ++block) cells[block] = cells[block].without(others.at(block));
  return cells;
}

bool is_empty(const CellsByBlock& cells) { return std::ranges::all_of(cells, &Ranges::empty); }

CellsByBlock JudgedPart::omitted() const {
  return without(CellsByBlock(judged.size(), Ranges(0, cells())), judged);
}

int JudgedPart::tokens_checked() const {
  return static_cast<int>(
      std::ranges::count_if(for_merge.choices, [&](int cell) { return judged.back().contains(cell); }));
}

std::vector<Region> JudgedPart::regions(const CellsByBlock& chosen) const {
  std::vector<Region> all;
  for (int block = 0; block < std::ssize(chosen); ++block) {
    const Ranges& own = chosen[block];
    if (own.empty()) continue;
    const auto alike =
        std::ranges::find_if(all, [&](const Region& region) { return chosen[region.blocks.first()] == own; });
    if (alike != all.end()) {
      alike->blocks.add(block);
    } else {
      all.push_back({Ranges(block, block + 1), step_runs_of(pieces, own), own == Ranges(0, cells())});
    }
  }
  return all;
}

bool JudgedPart::omits_up_to(int step, int block) const {
  const auto cells_before = [&](int later_step) {
    const auto piece = std::ranges::lower_bound(pieces, later_step, {}, &Piece::step);
    return piece == pieces.end() ? cells() : piece->cell;
  };
  for (int each = 0; each < std::ssize(judged); ++each) {
    if (!Ranges(0, cells_before(each <= block ? step + 1 : step)).without(judged[each]).empty()) return true;
  }
  return false;
}

}  // namespace firstdiff
