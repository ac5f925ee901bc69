// A model is swept from its embedding to its head. At each depth the history's nodes go through in windows:
// runs of rows that span steps, so that decode steps become matrix products and memory stays bounded.
#pragma once

#include <vector>

#include "harness/judge/selection.h"
#include "reference/pass.h"

namespace firstdiff {

using reference::Index;
using reference::Matrix;

// Rows of one node. A long step is taken in pieces, each in a window of its own.
struct Span {
  int node = 0;
  int first = 0;
  int rows = 0;
  bool appends = false;  // see Segment

  int end() const { return first + rows; }
  bool ends_step(const History& history) const { return end() == history[node].rows(); }
  bool is_piece(const History& history) const { return rows < history[node].rows(); }
  int length(const History& history) const { return history[node].position + end(); }  // of the sequence
};

struct Window {
  enum Part { embed, layer, final_norm, logits };  // `logits` includes the final norm

  Part part = layer;
  int index = kNoLayer;  // of the layer
  Phase phase = Phase::unknown;
  std::vector<Stage> tapped;  // the activations that the trace has, for each span of the window
  std::vector<Span> spans;
  std::vector<Stage> last_only;  // those of `tapped` that have only the last row of each span

  bool lead_in = false;  // it is not judged, but others start from it

  Index rows() const;
  bool has(int node) const { return std::ranges::binary_search(spans, node, {}, &Span::node); }
  const Span& span_of(int node) const;
  bool is_long(const History& history) const;  // its attention goes in tiles
  int block(const Schema& schema) const {      // see Selection
    return part == embed ? 0 : 1 + (part == layer ? index : schema.layers());
  }
  bool has_last_only(Stage stage) const { return std::ranges::count(last_only, stage) > 0; }
  std::vector<Index> last_rows() const;  // of each span that has any
  // The layer whose output the window starts from; kNoLayer if there is none.
  int layer_before(const Schema& schema) const {
    return part == embed ? kNoLayer : (part == layer ? index : schema.layers()) - 1;
  }
  std::vector<reference::Segment> segments(const History& history) const;  // a segment's id is its node
  Tokens tokens(const History& history) const;                             // one for each row
  // Evaluates the window's part of the model on the residual stream.
  Matrix run(const Evidence& evidence, reference::Pass& pass, const Matrix& h) const;
};

// The most rows of one step that a layer's window takes.
int piece_rows(const Evidence& evidence);

// For the embedding or a layer. Windows with rows that are replayed but not judged are lead-ins.
std::vector<Window> block_windows(const Evidence& evidence, int block, const RowsByNode& replayed,
                                  const RowsByNode& judged,
                                  const std::function<bool(const Span&)>& appends = {});
// Windows for these spans, in the block of `like`.
std::vector<Window> windows_like(const Evidence& evidence, const Window& like, std::span<const Span> spans);
// The rows whose final norm or logits are traced or chose a token, and the last of each eval if asked.
std::vector<Window> head_windows(const Evidence& evidence, bool last_rows, const RowsByNode* among = nullptr);

// The engine's rows of a tapped activation, with zeros for those that the trace lacks. Any thread may call
// it.
Matrix read_rows(const Evidence& evidence, const Window& window, Stage stage);
// The same rows of Trace::size_of_terms.
Matrix read_size_of_terms(const Evidence& evidence, const Window& window, Stage stage);

}  // namespace firstdiff
