// One tensor name in two traces, read side by side.
#pragma once

#include <functional>

#include "harness/compare/alignment.h"

namespace firstdiff {

// How a stored tensor falls into rows. With no model, only its own shape and its step can tell.
struct RowLayout {
  int64_t rows = 1;
  Shape row;
  int64_t first = 0;  // the token of the step that row 0 is for: logits may be those of the last alone

  int64_t width() const { return element_count(row); }
};

// The values of one row in each trace.
struct RowPair {
  int64_t row = 0;  // a position, except in a state that has none
  int64_t width = 0;
  DType a_type, b_type;
  const std::byte *a, *b;
};

class PairedTensor {
 public:
  // Both traces must have the name somewhere.
  PairedTensor(const Side& a, const Side& b, const Alignment& alignment, const StageInfo& stage);

  RowLayout layout(int b_node) const { return layout_of(b_, b_node); }

  // Visits the rows of B's node that A has too, and says whether there is a counterpart at all. Of a cache,
  // those are the rows that have changed in either since the last visit. Nodes should come in order.
  // Only rows whose RowPair::row is `wanted` are read. Throws ShapeMismatch.
  using Visitor = std::function<void(const RowPair&)>;
  bool visit(int b_node, const Visitor& visitor, Trace::Rows wanted = {INT64_MIN, INT64_MAX});

  struct ShapeMismatch {
    Shape a, b;
  };

 private:
  struct Source {
    const Side& side;
    const std::vector<const Shape*>& shapes;
    std::unique_ptr<Trace::Reader> reader = side.trace.reader();
    // Most steps are like the one before, so an activation's last layout is kept, with what it follows from.
    const Shape* laid_out = nullptr;
    int tokens = 0;
    RowLayout layout;
  };
  // The last visit to one sequence's cache.
  struct Visit {
    int a_node = 0, b_node = 0;
    int64_t rows = 0;
  };

  RowLayout layout_of(const Source& source, int node) const;
  const RowLayout& activation_layout(Source& source, int node) const;
  void visit_rows(int a_node, int64_t a_first, int b_node, int64_t b_first, int64_t width, Trace::Rows rows,
                  const Visitor& visitor);
  std::vector<Trace::Rows> rows_due(const Visit& now, int64_t width);
  bool visit_tokens(int b_node, const Visitor& visitor);
  void visit_state(int a_node, int b_node, const Visitor& visitor);
  void visit_window(int a_node, int b_node, const Visitor& visitor);

  Source a_, b_;
  const Alignment& alignment_;
  TensorId id_;
  StageKind kind_;
  int reach_;                      // of a sliding cache, else 0
  int64_t width_;                  // of a row, as far as a schema tells
  int64_t narrowest_ = INT32_MAX;  // the last axis, over both traces
  std::map<int, Visit> visits_;    // by sequence
  Trace::Rows wanted_;             // in this visit
};

}  // namespace firstdiff
