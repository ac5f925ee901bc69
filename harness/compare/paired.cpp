#include "harness/compare/paired.h"

#include <algorithm>
#include <cmath>
#include <cstring>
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

std::vector<double> values_of(const TensorView& view, int64_t first, int64_t rows, int64_t width) {
  const auto bytes = static_cast<size_t>(byte_size(view.dtype, rows * width));
  return TensorView{view.dtype, {rows, width}, {row_at(view, first, width), bytes}}.values();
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

void PairedTensor::apply(Source& source, int node, const std::vector<StoredRows>& pieces) const {
  Follower& follower = source.followers[source.side.history[node].seq];
  Tensor& tensor = follower.tensor;
  if (!pieces.empty() && pieces[0].values.dtype != tensor.dtype) tensor = {pieces[0].values.dtype};
  const auto kept = std::ssize(tensor.bytes);
  tensor.bytes.resize(byte_size(tensor.dtype, element_count(*source.shapes[node])));
  const int64_t row_bytes = byte_size(tensor.dtype, layout_of(source, node).width());
  for (const auto& [first, values] : pieces) {
    if (values.bytes.empty()) continue;
    const int64_t start = first * values.row_bytes(), size = std::ssize(values.bytes);
    // A dump has the whole cache at each step, so its changes have to be found.
    for (int64_t at = 0; kind_ == StageKind::cache && at < size; at += row_bytes) {
      if (start + at >= kept || std::memcmp(&tensor.bytes[start + at], &values.bytes[at], row_bytes) != 0)
        follower.changed.push_back((start + at) / row_bytes);
    }
    std::memcpy(&tensor.bytes[start], values.bytes.data(), size);
  }
}

TensorView PairedTensor::read(Source& source, int node) const {
  const History& history = source.side.history;
  Follower& follower = source.followers[history[node].seq];
  if (kind_ == StageKind::activation) {
    std::vector<StoredRows> pieces = source.reader->read_changes(source.side.key(node, id_));
    if (pieces.size() == 1 && element_count(pieces[0].values.shape) == element_count(*source.shapes[node]))
      return std::move(pieces[0].values);
    apply(source, node, pieces);
    return follower.tensor.view();
  }
  if (follower.next_node > node + 1) follower = {};
  for (int& n = follower.next_node; n <= node; ++n) {
    if (source.shapes[n] && history[n].seq == history[node].seq)
      apply(source, n, source.reader->read_changes(source.side.key(n, id_)));
  }
  return follower.tensor.view();
}

bool PairedTensor::visit_tokens(int b_node, const std::function<void(const RowPair&)>& visitor) {
  const RowLayout in_b = layout_of(b_, b_node);
  std::optional<TensorView> b;
  for (const Overlap& overlap : alignment_.overlaps[b_node]) {
    if (!a_.shapes[overlap.a_node]) continue;
    const RowLayout in_a = layout_of(a_, overlap.a_node);
    if (!are_alike(in_a.row, in_b.row)) throw ShapeMismatch{*a_.shapes[overlap.a_node], *b_.shapes[b_node]};
    const int64_t skipped = std::max({int64_t{0}, in_a.first - overlap.a_row, in_b.first - overlap.b_row});
    if (skipped >= overlap.rows || in_b.width() == 0) continue;
    if (!b) b = read(b_, b_node);
    const TensorView a = read(a_, overlap.a_node);
    for (int64_t i = skipped; i < overlap.rows; ++i) {
      visitor({b_.side.history[b_node].position + overlap.b_row + i, in_b.width(), a.dtype, b->dtype,
               row_at(a, overlap.a_row + i - in_a.first, in_b.width()),
               row_at(*b, overlap.b_row + i - in_b.first, in_b.width())});
    }
  }
  return b.has_value();
}

void PairedTensor::visit_state(int a_node, int b_node, const std::function<void(const RowPair&)>& visitor) {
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

  const TensorView a = read(a_, a_node), b = read(b_, b_node);
  std::vector<int64_t> due = std::exchange(a_.followers[node.seq].changed, {});
  for (const int64_t row : std::exchange(b_.followers[node.seq].changed, {})) due.push_back(row);
  for (int64_t row = cache ? std::exchange(visited_rows_[node.seq], rows) : 0; row < rows; ++row)
    due.push_back(row);
  std::ranges::sort(due);
  due.erase(std::unique(due.begin(), std::ranges::lower_bound(due, rows)), due.end());
  for (const int64_t row : due)
    visitor(
        {row, in_b.width(), a.dtype, b.dtype, row_at(a, row, in_b.width()), row_at(b, row, in_b.width())});
}

// One sliding cache is whole. The other has only its last rows, trimmed or in a ring.
void PairedTensor::visit_window(int a_node, int b_node, const std::function<void(const RowPair&)>& visitor) {
  const Node& node = b_.side.history[b_node];
  const RowLayout in_a = layout_of(a_, a_node), in_b = layout_of(b_, b_node);
  const int64_t length = node.length(), width = in_b.width(), size = std::min(in_a.rows, in_b.rows);
  const int64_t seen = std::min<int64_t>(reach_ - 1, length);  // by the next token
  if (size < seen || (seen > 0 && !are_alike(in_a.row, in_b.row)))
    throw ShapeMismatch{*a_.shapes[a_node], *b_.shapes[b_node]};
  if (seen == 0) return;

  const TensorView a = read(a_, a_node), b = read(b_, b_node);
  a_.followers[node.seq].changed.clear();
  b_.followers[node.seq].changed.clear();
  visited_rows_.erase(node.seq);
  const bool a_is_whole = in_a.rows > size;
  const int64_t newest = newest_row(values_of(a_is_whole ? b : a, 0, size, width),
                                    values_of(a_is_whole ? a : b, length - seen, seen, width), width);
  for (int64_t position = length - seen; position < length; ++position) {
    const int64_t row = (newest + size - (length - 1 - position)) % size;
    visitor({position, width, a.dtype, b.dtype, row_at(a, a_is_whole ? position : row, width),
             row_at(b, a_is_whole ? row : position, width)});
  }
}

bool PairedTensor::visit(int b_node, const std::function<void(const RowPair&)>& visitor) {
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
