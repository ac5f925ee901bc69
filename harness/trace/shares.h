// How a tensor falls into sections, heads and channels: for cutting it among tensor-parallel ranks, and for
// taking it out of a tensor in which an engine has joined it with others.
#pragma once

#include <optional>

#include "core/schema.h"

namespace firstdiff {

// A line is one row of a tensor, or all of an accumulated state, whose rows are its heads.
int64_t line_width(const StageInfo& stage);

struct Columns {
  int64_t first = 0, count = 0;

  bool operator==(const Columns&) const = default;
};

// A part of a line that is cut by itself, such as the queries within q, k and v. A unit is a head, or else a
// channel.
struct Section {
  int64_t width = 0, units = 0;
};

// How the units of each section are dealt out. Where there are fewer than ranks, neighbours get the same one.
struct Cut {
  enum Kind {
    whole,
    chunks,  // every rank but the last has ⌈units / ranks⌉
    spread,  // the first ranks have one more than the others
    padded,  // every rank has `width` channels, of which those past the end mean nothing
  };

  Kind kind = whole;
  int64_t width = 0;
};

// What one rank holds of a tensor.
struct Share {
  StageInfo stage;                // with the rank's own shape
  std::vector<Section> sections;  // of its own line
  std::vector<Columns> columns;   // where they lie in the whole line. Two ranks' are equal or apart
};

// Nothing if the tensor cannot be cut in that way.
std::optional<Share> share_of(const Schema& schema, const StageInfo& stage, Cut cut = {}, int rank = 0,
                              int ranks = 1);
// The same for a run of units that is no tensor of the schema.
std::optional<Columns> units_of(int64_t units, Cut::Kind kind, int rank, int ranks);

// One tensor of an engine's, which may hold several of the schema's side by side.
struct Joint {
  static constexpr int kByHead = -1, kByChannel = -2;

  std::vector<TensorId> parts;
  int groups =
      1;  // each section is cut into so many pieces, and a row has the first of each, then the second
};

// The columns of a joined row that hold one part, in that part's order. Throws InputError, naming only the
// cause, if the parts do not fall into those groups.
std::vector<Columns> columns_of_part(std::span<const Share* const> parts, int groups, size_t part);

// Those columns of each line of `width` values, as a matrix.
Tensor take_columns(const TensorView& tensor, int64_t width, std::span<const Columns> columns);

}  // namespace firstdiff
