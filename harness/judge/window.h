// A model is swept from its embedding to its head. At each depth the history's nodes go through in windows:
// runs of rows that span steps, so that decode steps become matrix products and memory stays bounded.
#pragma once

#include <vector>

#include "harness/judge/evidence.h"
#include "reference/pass.h"

namespace firstdiff {

using reference::Index;
using reference::Matrix;

// Rows of one node. Only the head's windows take part of a node.
struct Span {
  int node = 0;
  int first = 0;
  int rows = 0;
  bool joined = false;  // see Segment
};

struct Window {
  enum Part { embed, layer, final_norm, logits };  // `logits` includes the final norm

  Part part = layer;
  int index = kNoLayer;  // of the layer
  Phase phase = Phase::unknown;
  std::vector<Stage> tapped;  // the activations that the trace has, for each span of the window
  std::vector<Span> spans;
  std::vector<Stage> last_only;  // those of `tapped` that have only the last row of each span

  Index rows() const;
  bool has_last_only(Stage stage) const { return std::ranges::count(last_only, stage) > 0; }
  std::vector<Index> last_rows() const;  // of each span that has any
  // The layer whose output the window starts from; kNoLayer if there is none.
  int layer_before(const Schema& schema) const {
    return part == embed ? kNoLayer : (part == layer ? index : schema.layers()) - 1;
  }
  // The spans whose caches end in that of this node: it, and the run that it is joined to. Empty if the run
  // goes on.
  std::span<const Span> run_ending_in(int node) const;
  std::vector<reference::Segment> segments(const History& history) const;  // a segment's id is its node
  Tokens tokens(const History& history) const;                             // one for each row
  // Evaluates the window's part of the model on the residual stream.
  Matrix run(const Evidence& evidence, reference::Pass& pass, const Matrix& h) const;
};

std::vector<Window> embed_windows(const Evidence& evidence);
std::vector<Window> layer_windows(const Evidence& evidence, int layer, bool join = false);
std::vector<Window> without_joins(const Evidence& evidence, const Window& window);
// The rows whose final norm or logits are traced or chose a token, and the last of each eval if asked.
std::vector<Window> head_windows(const Evidence& evidence, bool last_rows);

// The engine's rows of a tapped activation, with zeros for those that the trace lacks. Any thread may call
// it.
Matrix read_rows(const Evidence& evidence, const Window& window, Stage stage);
// The same rows of Trace::size_of_terms.
Matrix read_size_of_terms(const Evidence& evidence, const Window& window, Stage stage);

// For each node, the last node that starts from it, or itself. After that its state is not needed.
std::vector<int> last_uses(const History& history);

}  // namespace firstdiff
