#include "harness/judge/window.h"

#include <numeric>
#include <set>

#include "harness/judge/appends.h"

namespace firstdiff {
namespace {

// What a window may hold, unless one node alone has more. Each value is kept as the engine's, the exact one
// and a variance, in float64.
constexpr int64_t kWindowValues = 5 << 20;
constexpr int kUntracedStateWeight = 3;  // every lane keeps its own until the window ends

// Cuts a list of spans wherever the taps or the arithmetic change, or a window is full.
class Cutter {
 public:
  Cutter(const Evidence& evidence, int index) : evidence_(evidence), index_(index) {}

  // `shared` is the part of `values` that a joined span has in common with the one before.
  void add(Window::Part part, Span span, const std::vector<Stage>& tapped, int64_t values,
           int64_t shared = 0) {
    const Phase phase = evidence_.phase(span.node);
    std::vector<Stage> last_only = tapped;
    std::erase_if(last_only, [&](Stage stage) {
      return evidence_.rows(span.node, {index_, stage}) >= span.rows;
    });
    if (windows.empty() || values_ + values - shared > kWindowValues ||
        !fits(windows.back(), part, span, tapped, last_only)) {
      windows.push_back({part, index_});
      values_ = shared = 0;
      span.joined = false;
    }
    Window& window = windows.back();
    if (span.rows > 0 && window.rows() == 0) {
      window.phase = phase;
      window.tapped = tapped;
      window.last_only = std::move(last_only);
    }
    window.spans.push_back(span);
    values_ += values - shared;
  }

  std::vector<Window> windows;

 private:
  bool fits(const Window& window, Window::Part part, Span span, const std::vector<Stage>& tapped,
            const std::vector<Stage>& last_only) const {
    if (span.rows == 0 || window.rows() == 0) return true;
    return window.part == part && window.tapped == tapped && window.last_only == last_only &&
           evidence_.arithmetics(window.phase, index_) ==
               evidence_.arithmetics(evidence_.phase(span.node), index_);
  }

  const Evidence& evidence_;
  int index_;
  int64_t values_ = 0;
};

// `joined` is by node, or empty.
std::vector<Window> cut_nodes(const Evidence& evidence, Window::Part part, int index,
                              std::span<const StageInfo> stages, int first, int end,
                              const std::vector<bool>& joined = {}) {
  Cutter cutter(evidence, index);
  for (int n = first; n < end; ++n) {
    const Node& node = evidence.history()[n];
    const Span span{n, 0, node.rows(), !joined.empty() && joined[n]};
    std::vector<Stage> tapped;
    int64_t values = 0, shared = 0;
    for (const StageInfo& stage : stages) {
      if (!stage.is_state() && evidence.has(n, stage.id)) tapped.push_back(stage.id.stage);
      const int rows = stage.kind == StageKind::cache ? node.length()
                       : stage.is_state()             ? stage.rows
                                                      : node.rows();
      const int64_t each =
          stage.width() * (stage.is_state() && !evidence.has(n, stage.id) ? kUntracedStateWeight : 1);
      values += each * rows;
      if (span.joined && stage.is_state()) shared += each * node.position;
    }
    cutter.add(part, span, tapped, values, shared);
  }
  return std::move(cutter.windows);
}

Matrix rows_from(const Evidence& evidence, const Window& window, Stage stage,
                 const std::function<Tensor(const TensorKey&)>& read) {
  const TensorId id{window.index, stage};
  const Index width = evidence.schema.at(id).width();
  Matrix all(window.rows(), width);
  Index next = 0;
  for (const Span& span : window.spans) {
    if (span.rows == 0) continue;
    const Tensor tensor = read(evidence.key(span.node, id));
    const TensorView rows{tensor.dtype, {evidence.rows(span.node, id), width}, tensor.bytes};
    // The span's first row, among the tensor's. It is negative where only the last row is there.
    const Index first = span.first - (evidence.history()[span.node].rows() - rows.rows());
    const Index lacking = std::max<Index>(0, -first);
    all.middleRows(next, lacking).setZero();
    decode(rows.dtype, rows.slice_rows(first + lacking, span.rows - lacking).bytes,
           reference::elements(all.middleRows(next + lacking, span.rows - lacking)));
    next += span.rows;
  }
  return all;
}

}  // namespace

Index Window::rows() const {
  return std::transform_reduce(spans.begin(), spans.end(), Index{0}, std::plus(),
                               [](const Span& span) { return span.rows; });
}

std::vector<Index> Window::last_rows() const {
  std::vector<Index> all;
  Index end = 0;
  for (const Span& span : spans) {
    end += span.rows;
    if (span.rows > 0) all.push_back(end - 1);
  }
  return all;
}

std::span<const Span> Window::run_ending_in(int node) const {
  const auto end = std::ranges::upper_bound(spans, node, {}, &Span::node);
  if (end != spans.end() && end->joined) return {};
  auto first = end - 1;
  while (first->joined) --first;
  return {first, end};
}

std::vector<reference::Segment> Window::segments(const History& history) const {
  std::vector<reference::Segment> all;
  Index first = 0;
  for (const Span& span : spans) {
    all.push_back({span.node, first, span.rows, history[span.node].position + span.first, span.joined});
    first += span.rows;
  }
  return all;
}

Tokens Window::tokens(const History& history) const {
  Tokens all;
  for (const Span& span : spans) {
    const auto first = history[span.node].tokens.begin() + span.first;
    all.insert(all.end(), first, first + span.rows);
  }
  return all;
}

Matrix Window::run(const Evidence& evidence, reference::Pass& pass, const Matrix& h) const {
  const Reference& model = evidence.model;
  if (part == layer) return model.layer(pass, index, h);
  if (part == final_norm) return model.final_norm(pass, h);
  if (part == logits) return model.head(pass, model.final_norm(pass, h));
  return model.embed(pass, tokens(evidence.history()));
}

std::vector<Window> embed_windows(const Evidence& evidence) {
  return cut_nodes(evidence, Window::embed, kNoLayer, evidence.schema.embedding(), 0,
                   evidence.history().size());
}

std::vector<Window> layer_windows(const Evidence& evidence, int layer, bool join) {
  return cut_nodes(evidence, Window::layer, layer, evidence.schema.layer(layer), 0, evidence.history().size(),
                   join ? only_appends(evidence, layer) : std::vector<bool>());
}

std::vector<Window> without_joins(const Evidence& evidence, const Window& window) {
  return cut_nodes(evidence, Window::layer, window.index, evidence.schema.layer(window.index),
                   window.spans.front().node, window.spans.back().node + 1);
}

std::vector<Window> head_windows(const Evidence& evidence, bool last_rows) {
  std::set<std::pair<int, int>> choosing;
  for (const Choice& choice : evidence.history().choices()) choosing.emplace(choice.node, choice.row);

  const int norm = evidence.schema.order({kNoLayer, Stage::final_norm});
  // Without layers, the schema has all that follows the embedding in its first block.
  const auto head =
      evidence.schema.layers() > 0 ? evidence.schema.head() : evidence.schema.embedding().subspan(1);
  Cutter norms(evidence, kNoLayer), heads(evidence, kNoLayer);
  for (int n = 0; n < evidence.history().size(); ++n) {
    const Node& node = evidence.history()[n];
    std::vector<std::pair<Stage, int>> traced;  // with how many of the last rows
    for (const StageInfo& stage : head) traced.emplace_back(stage.id.stage, evidence.rows(n, stage.id));
    for (int row = 0; row < node.rows(); ++row) {
      const int from_end = node.rows() - row;
      std::vector<Stage> tapped;
      for (const auto& [stage, rows] : traced) {
        if (from_end <= rows) tapped.push_back(stage);
      }
      const bool past_norm = !tapped.empty() && evidence.schema.order({kNoLayer, tapped.back()}) > norm;
      if (past_norm || choosing.contains({n, row}) ||
          (last_rows && from_end == 1 && node.kind == Node::eval)) {
        heads.add(Window::logits, {n, row, 1}, tapped, evidence.model.vocab);
      } else if (!tapped.empty()) {
        norms.add(Window::final_norm, {n, row, 1}, tapped, evidence.schema.hidden());
      }
    }
  }

  std::vector<Window> windows = std::move(norms.windows);
  windows.insert(windows.end(), heads.windows.begin(), heads.windows.end());
  for (Window& window : windows) {
    std::vector<Span> joined;
    for (const Span& span : window.spans) {
      if (!joined.empty() && joined.back().node == span.node &&
          joined.back().first + joined.back().rows == span.first) {
        ++joined.back().rows;
      } else {
        joined.push_back(span);
      }
    }
    window.spans = std::move(joined);
  }
  return windows;
}

Matrix read_rows(const Evidence& evidence, const Window& window, Stage stage) {
  const auto reader = evidence.trace.reader();
  return rows_from(evidence, window, stage, [&](const TensorKey& key) { return reader->read(key); });
}

Matrix read_size_of_terms(const Evidence& evidence, const Window& window, Stage stage) {
  return rows_from(evidence, window, stage,
                   [&](const TensorKey& key) { return evidence.trace.size_of_terms(key); });
}

std::vector<int> last_uses(const History& history) {
  std::vector<int> last(history.size());
  for (int n = 0; n < history.size(); ++n) {
    last[n] = n;
    if (history[n].parent != kEmpty) last[history[n].parent] = n;
  }
  return last;
}

}  // namespace firstdiff
