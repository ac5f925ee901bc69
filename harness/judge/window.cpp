#include "harness/judge/window.h"

#include <algorithm>
#include <numeric>
#include <set>

namespace firstdiff {
namespace {

// What a window may hold, unless one span alone has more. Each value is kept as the engine's, the exact one
// and a variance, in float64.
constexpr int64_t kWindowValues = 8 << 20;
constexpr int kUntracedStateWeight = 3;  // every lane keeps its own until the window ends
// With fewer rows, decoding the weights would cost more than the products. More would save nothing.
constexpr int kShortestPiece = 64, kLongestPiece = 512;

// Cuts a list of spans wherever the taps or the arithmetic change, or a window is full.
class Cutter {
 public:
  Cutter(const Evidence& evidence, int index) : evidence_(evidence), index_(index) {}

  void add(Window::Part part, Span span, const std::vector<Stage>& tapped, int64_t values,
           bool lead_in = false) {
    const Phase phase = evidence_.phase(span.node);
    std::vector<Stage> last_only = tapped;
    std::erase_if(last_only, [&](Stage stage) {
      return evidence_.rows(span.node, {index_, stage}) >= span.rows;
    });
    const bool alone = part <= Window::layer && span.is_piece(evidence_.history());
    if (windows.empty() || alone || values_ + values > kWindowValues || windows.back().lead_in != lead_in ||
        !fits(windows.back(), part, span, tapped, last_only)) {
      windows.push_back({.part = part, .index = index_, .lead_in = lead_in});
      values_ = 0;
    }
    Window& window = windows.back();
    if (span.rows > 0 && window.rows() == 0) {
      window.phase = phase;
      window.tapped = tapped;
      window.last_only = std::move(last_only);
    }
    window.spans.push_back(span);
    values_ += alone ? kWindowValues + 1 : values;
  }

  // A span of the embedding or of a layer.
  void add(Span span, bool lead_in) {
    const History& history = evidence_.history();
    const Schema& schema = evidence_.schema;
    std::vector<Stage> tapped;
    int64_t values = 0;
    for (const StageInfo& stage : index_ == kNoLayer ? schema.embedding() : schema.layer(index_)) {
      const bool has = evidence_.has(span.node, stage.id);
      if (!stage.is_state() && has &&
          (span.ends_step(history) || evidence_.rows(span.node, stage.id) >= history[span.node].rows()))
        tapped.push_back(stage.id.stage);
      const int rows = stage.kind == StageKind::cache ? (span.appends ? span.rows : span.length(history))
                       : stage.is_state()             ? stage.rows
                                                      : span.rows;
      values += stage.width() * rows * (stage.is_state() && !has ? kUntracedStateWeight : 1);
    }
    add(index_ == kNoLayer ? Window::embed : Window::layer, span, tapped, values, lead_in);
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

// `read` takes a tensor, its first row and a count.
Matrix rows_from(const Evidence& evidence, const Window& window, Stage stage,
                 const std::function<Tensor(const TensorKey&, Index, Index)>& read) {
  const TensorId id{window.index, stage};
  Matrix all(window.rows(), evidence.schema.at(id).width());
  Index next = 0;
  for (const Span& span : window.spans) {
    if (span.rows == 0) continue;
    // The span's first row, among the tensor's. It is negative where only the last row is there.
    const Index first = span.first - (evidence.history()[span.node].rows() - evidence.rows(span.node, id));
    const Index lacking = std::max<Index>(0, -first);
    all.middleRows(next, lacking).setZero();
    const Tensor rows = read(evidence.key(span.node, id), first + lacking, span.rows - lacking);
    decode(rows.dtype, rows.bytes, reference::elements(all.middleRows(next + lacking, span.rows - lacking)));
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

const Span& Window::span_of(int node) const {
  return *std::ranges::lower_bound(spans, node, {}, &Span::node);
}

bool Window::is_long(const History& history) const {
  return std::ranges::any_of(spans,
                             [&](const Span& span) { return span.length(history) > reference::kLongCache; });
}

std::vector<reference::Segment> Window::segments(const History& history) const {
  std::vector<reference::Segment> all;
  Index first = 0;
  for (const Span& span : spans) {
    const Node& node = history[span.node];
    all.push_back({span.node, first, span.rows, node.position + span.first, span.first,
                   node.rows() - span.end(), span.appends});
    all.back().goes_on =
        span.appends && all.size() > 1 && all.rbegin()[1].appends && all.rbegin()[1].id == node.parent;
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

// A power of two, so that the edges of an engine's own chunks are edges of pieces too.
int piece_rows(const Evidence& evidence) {
  std::map<int, int64_t> widths;  // by layer
  for (const StageInfo& stage : evidence.schema.all()) {
    if (!stage.is_state() && !stage.in_head) widths[stage.id.layer] += stage.width();
  }
  int rows = kLongestPiece;
  for (const auto& [layer, width] : widths) {
    while (rows > kShortestPiece && rows * width > kWindowValues) rows /= 2;
  }
  const int grain = row_grain(evidence);
  return (rows + grain - 1) / grain * grain;
}

std::vector<Window> block_windows(const Evidence& evidence, int block, const RowsByNode& replayed,
                                  const RowsByNode& judged, const std::function<bool(const Span&)>& appends) {
  const int piece = piece_rows(evidence);
  Cutter cutter(evidence, block == 0 ? kNoLayer : block - 1);
  for (int n = 0; n < evidence.history().size(); ++n) {
    const std::optional<RowRange>&rows = replayed[n], &chosen = judged[n];
    if (!rows) continue;
    int first = rows->first;
    do {
      int end = std::min(rows->end, (first / piece + 1) * piece);
      const bool is_judged = chosen && first >= chosen->first && (first < chosen->end || end == 0);
      if (is_judged) end = std::min(end, chosen->end);
      if (chosen && first < chosen->first) end = std::min(end, chosen->first);
      Span span{n, first, end - first};
      span.appends = appends && appends(span);
      cutter.add(span, !is_judged);
      first = end;
    } while (first < rows->end);
  }
  return std::move(cutter.windows);
}

std::vector<Window> windows_like(const Evidence& evidence, const Window& like, std::span<const Span> spans) {
  Cutter cutter(evidence, like.index);
  for (const Span& span : spans) cutter.add({span.node, span.first, span.rows}, like.lead_in);
  return std::move(cutter.windows);
}

std::vector<Window> head_windows(const Evidence& evidence, bool last_rows, const RowsByNode* among) {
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
    const RowRange chosen = among ? (*among)[n].value_or(RowRange()) : RowRange{0, node.rows()};
    for (int row = chosen.first; row < chosen.end; ++row) {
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
      if (!joined.empty() && joined.back().node == span.node && joined.back().end() == span.first) {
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
  const Index width = evidence.schema.at({window.index, stage}).width();
  return rows_from(evidence, window, stage, [&](const TensorKey& key, Index first, Index count) {
    return reader->read_rows(key, width, first, count);
  });
}

Matrix read_size_of_terms(const Evidence& evidence, const Window& window, Stage stage) {
  const Index width = evidence.schema.at({window.index, stage}).width();
  return rows_from(evidence, window, stage, [&](const TensorKey& key, Index first, Index count) {
    const Tensor all = evidence.trace.size_of_terms(key);
    const TensorView rows{all.dtype, {element_count(all.shape) / width, width}, all.bytes};
    return Tensor::copy_of(rows.slice_rows(first, count));
  });
}

}  // namespace firstdiff
