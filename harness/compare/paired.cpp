#include "harness/compare/paired.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace firstdiff {
namespace {

// A dump may join axes, but the same number of axes with other lengths is another layout.
bool are_alike(const Shape& a, const Shape& b) {
  if (a == b) return true;
  const Shape a_axes = without_ones(a), b_axes = without_ones(b);
  return a_axes.size() == b_axes.size() ? a_axes == b_axes : element_count(a) == element_count(b);
}

// The last axes of `shape` that hold one row, or one flat axis if none do.
Shape row_of(const Shape& shape, int64_t width) {
  for (auto first = shape.end(); first != shape.begin();) {
    if (Shape row(--first, shape.end()); element_count(row) == width) return row;
  }
  return {width};
}

const std::byte* row_at(const TensorView& view, int64_t row, int64_t width) {
  return view.bytes.data() + byte_size(view.dtype, row * width);
}

// The row of `ring` at which it best fits `last` to end, going round. A trimmed cache ends at its last row.
int64_t newest_row(const std::vector<double>& ring, const std::vector<double>& last, int64_t width) {
  const int64_t size = std::ssize(ring) / width, rows = std::ssize(last) / width;
  const auto distance = [&](int64_t newest, int64_t age) {
    const double *ours = &ring[(newest + size - age) % size * width],
                 *theirs = &last[(rows - 1 - age) * width];
    double sum = 0;
    for (int64_t c = 0; c < width; ++c) sum += (ours[c] - theirs[c]) * (ours[c] - theirs[c]);
    return std::isnan(sum) ? HUGE_VAL : sum;
  };
  // The likeliest goes first, so that most others are given up after one row.
  std::vector<std::pair<double, int64_t>> ends;
  for (int64_t row = size; row-- > 0;) ends.emplace_back(distance(row, 0), row);
  std::ranges::stable_sort(ends, {}, &std::pair<double, int64_t>::first);
  int64_t best = size - 1;
  double least = HUGE_VAL;
  for (auto [total, row] : ends) {
    for (int64_t age = 1; age < rows && total < least; ++age) total += distance(row, age);
    if (total < least) std::tie(least, best) = std::pair(total, row);
  }
  return best;
}

}  // namespace

PairedTensor::PairedTensor(const Side& a, const Side& b, const Alignment& alignment, const StageInfo& stage)
    : a_{a, a.shapes.at(stage.id)},
      b_{b, b.shapes.at(stage.id)},
      alignment_(alignment),
      id_(stage.id),
      kind_(stage.kind),
      reach_(stage.reach),
      width_(stage.width()) {
  for (const Source* source : {&a_, &b_}) {
    for (const Shape* shape : source->shapes) {
      if (shape && !shape->empty()) narrowest_ = std::min(narrowest_, shape->back());
    }
  }
}

RowLayout PairedTensor::layout_of(const Source& source, int n) const {
  const Node& node = source.side.history[n];
  const Shape& shape = *source.shapes[n];
  const int64_t count = element_count(shape);
  int64_t rows = node.kind == Node::eval ? node.rows() : 0;
  if (kind_ != StageKind::activation) {
    // Axes of length 1 in front of a state's own are a batch.
    auto axis = shape.begin();
    while (shape.end() - axis > (kind_ == StageKind::window || kind_ == StageKind::opaque ? 2 : 3) &&
           *axis == 1)
      ++axis;
    if (shape.end() - axis > 1) return {*axis, Shape(axis + 1, shape.end())};
    rows = kind_ == StageKind::cache ? node.length() : 1;
    if (count == 0) return {0, {0}};
  } else if (id_.stage == Stage::logits || id_.stage == Stage::final_norm) {
    if (count != rows * (shape.size() > 1 ? shape.back() : narrowest_)) return {1, {count}, rows - 1};
  } else if (count == width_ && rows > 1 && width_ > 1) {
    return {1, row_of(shape, count), rows - 1};
  }
  // What does not fall into a row for each token can only be compared with the same again.
  const auto lead = std::ranges::find_if(shape, [](int64_t length) { return length != 1; });
  if (rows == 0 || (lead == shape.end() ? count : *lead) % rows != 0) return {1, shape, rows - 1};
  return {rows, row_of(shape, count / rows)};
}

const RowLayout& PairedTensor::activation_layout(Source& source, int node) const {
  const int tokens = source.side.history[node].rows();  // Only nodes that evaluate tokens overlap.
  if (!source.laid_out || *source.laid_out != *source.shapes[node] || source.tokens != tokens) {
    source.layout = layout_of(source, node);
    source.laid_out = source.shapes[node];
    source.tokens = tokens;
  }
  return source.layout;
}

// The first of `rows` is row `a_first` of A's tensor, and `b_first` of B's. Each reader holds only a few.
void PairedTensor::visit_rows(int a_node, int64_t a_first, int b_node, int64_t b_first, int64_t width,
                              Trace::Rows rows, const Visitor& visitor) {
  const int64_t end = std::min(rows.end, wanted_.end);
  struct Held {
    TensorView rows;
    int64_t row_bytes = 0;
  } a, b;
  const auto next_of = [&](Source& source, int node, Held& held, int64_t index, int64_t left) {
    if (held.rows.bytes.empty()) {
      held.rows = source.reader->view_rows(source.side.key(node, id_), width, index, left);
      held.row_bytes = byte_size(held.rows.dtype, width);
    }
    return std::exchange(held.rows.bytes, held.rows.bytes.subspan(held.row_bytes)).data();
  };
  for (int64_t row = std::max(rows.first, wanted_.first); row < end && width > 0; ++row) {
    const std::byte* in_a = next_of(a_, a_node, a, a_first + row - rows.first, end - row);
    const std::byte* in_b = next_of(b_, b_node, b, b_first + row - rows.first, end - row);
    visitor({row, width, a.rows.dtype, b.rows.dtype, in_a, in_b});
  }
}

bool PairedTensor::visit_tokens(int b_node, const Visitor& visitor) {
  bool met = false;
  for (const Overlap& overlap : alignment_.overlaps[b_node]) {
    if (!a_.shapes[overlap.a_node]) continue;
    const RowLayout &in_a = activation_layout(a_, overlap.a_node), &in_b = activation_layout(b_, b_node);
    if (!are_alike(in_a.row, in_b.row)) throw ShapeMismatch{*a_.shapes[overlap.a_node], *b_.shapes[b_node]};
    const int64_t skipped = std::max({int64_t{0}, in_a.first - overlap.a_row, in_b.first - overlap.b_row});
    if (skipped >= overlap.rows || in_b.width() == 0) continue;
    met = true;
    const int64_t position = b_.side.history[b_node].position + overlap.b_row;
    visit_rows(overlap.a_node, overlap.a_row + skipped - in_a.first, b_node,
               overlap.b_row + skipped - in_b.first, in_b.width(),
               {position + skipped, position + overlap.rows}, visitor);
  }
  return met;
}

// Of a cache: those that are new since its last visit, or that either trace has changed.
std::vector<Trace::Rows> PairedTensor::rows_due(const Visit& now, int64_t width) {
  const int seq = b_.side.history[now.b_node].seq;
  const Visit last = std::exchange(visits_[seq], now);
  if (last.rows == 0 || width == 0 || now.a_node < last.a_node || now.b_node < last.b_node)
    return {{0, now.rows}};
  std::vector<Trace::Rows> due{{last.rows, now.rows}};
  const auto add_changes = [&](Source& source, int after, int until) {
    for (int n = after + 1; n <= until; ++n) {
      if (source.shapes[n] && source.side.history[n].seq == seq)
        std::ranges::copy(source.reader->changed_rows(source.side.key(n, id_), width),
                          std::back_inserter(due));
    }
  };
  add_changes(a_, last.a_node, now.a_node);
  add_changes(b_, last.b_node, now.b_node);
  return merged(std::move(due), now.rows);
}

void PairedTensor::visit_state(int a_node, int b_node, const Visitor& visitor) {
  const Node& node = b_.side.history[b_node];
  const Shape &a_shape = *a_.shapes[a_node], &b_shape = *b_.shapes[b_node];
  const RowLayout in_a = layout_of(a_, a_node), in_b = layout_of(b_, b_node);
  // What a cache holds past its last token is of no account.
  const bool cache = kind_ == StageKind::cache;
  const int64_t rows = cache ? std::min<int64_t>(in_b.rows, node.length()) : in_b.rows;
  const bool alike = cache ? std::min<int64_t>(in_a.rows, node.length()) == rows &&
                                 (rows == 0 || are_alike(in_a.row, in_b.row))
                           : are_alike(a_shape, b_shape);
  if (!alike) throw ShapeMismatch{a_shape, b_shape};

  for (const Trace::Rows due :
       cache ? rows_due({a_node, b_node, rows}, in_b.width()) : std::vector<Trace::Rows>{{0, rows}})
    visit_rows(a_node, due.first, b_node, due.first, in_b.width(), due, visitor);
}

// One sliding cache is whole. The other has only its last rows, trimmed or in a ring.
void PairedTensor::visit_window(int a_node, int b_node, const Visitor& visitor) {
  const Node& node = b_.side.history[b_node];
  const RowLayout in_a = layout_of(a_, a_node), in_b = layout_of(b_, b_node);
  const int64_t length = node.length(), width = in_b.width(), size = std::min(in_a.rows, in_b.rows);
  const int64_t seen = std::min<int64_t>(reach_ - 1, length);  // by the next token
  if (size < seen || (seen > 0 && !are_alike(in_a.row, in_b.row)))
    throw ShapeMismatch{*a_.shapes[a_node], *b_.shapes[b_node]};
  if (seen == 0) return;

  visits_.erase(node.seq);
  const bool a_is_whole = in_a.rows > size;
  const auto read = [&](Source& source, int n, bool is_whole) {
    return source.reader->read_rows(source.side.key(n, id_), width, is_whole ? length - seen : 0,
                                    is_whole ? seen : size);
  };
  const Tensor a = read(a_, a_node, a_is_whole), b = read(b_, b_node, !a_is_whole);
  const TensorView a_rows = a.view(), b_rows = b.view();
  const int64_t newest =
      newest_row((a_is_whole ? b_rows : a_rows).values(), (a_is_whole ? a_rows : b_rows).values(), width);
  for (int64_t position = std::max(length - seen, wanted_.first); position < std::min(length, wanted_.end);
       ++position) {
    const int64_t in_ring = (newest + size - (length - 1 - position)) % size,
                  in_whole = position - (length - seen);
    visitor({position, width, a.dtype, b.dtype, row_at(a_rows, a_is_whole ? in_whole : in_ring, width),
             row_at(b_rows, a_is_whole ? in_ring : in_whole, width)});
  }
}

bool PairedTensor::visit(int b_node, const Visitor& visitor, Trace::Rows wanted) {
  wanted_ = wanted;
  if (!b_.shapes[b_node]) return false;
  if (kind_ == StageKind::activation) return visit_tokens(b_node, visitor);
  const int a_node = alignment_.a_states[b_node];
  if (a_node == kEmpty || !a_.shapes[a_node]) return false;
  if (reach_ > 0) {
    const int64_t a_rows = layout_of(a_, a_node).rows, b_rows = layout_of(b_, b_node).rows;
    const int length = b_.side.history[b_node].length();
    if (std::min(a_rows, b_rows) < length && std::max(a_rows, b_rows) >= length) {
      visit_window(a_node, b_node, visitor);
      return true;
    }
    // Where both have dropped rows, nothing says which position a row is for. Attention's result still shows
    // any difference.
    const bool held_alike =
        a_rows == b_rows && a_.side.trace.header().engine == b_.side.trace.header().engine;
    if (a_rows < length && !held_alike) return false;
  }
  visit_state(a_node, b_node, visitor);
  return true;
}

}  // namespace firstdiff
