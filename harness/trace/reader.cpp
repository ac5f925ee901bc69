// What every reader of a trace does, given a way to read a run of a tensor's values.
#include <algorithm>
#include <cstring>

#include "core/interrupt.h"
#include "harness/trace/trace.h"

namespace firstdiff {
namespace {

// So many rows are worth the cost of a call, and still fit in a core's cache.
int64_t rows_at_once(int64_t width) { return std::max<int64_t>(1, (1 << 16) / width); }

}  // namespace

std::unique_ptr<Trace::Reader> Trace::reader() const {
  struct Whole : Reader {
    explicit Whole(const Trace& trace) : Reader(trace), of(trace) {}
    Tensor read(const TensorKey& key) override { return of.read(key); }
    Tensor read_values(const TensorKey& key, int64_t first, int64_t count) override {
      return values_among_rows(element_count(of.shapes().at(key)), first, count,
                               [&](int64_t, int64_t) { return of.read(key); });
    }

    const Trace& of;
  };
  return std::make_unique<Whole>(*this);
}

Tensor Trace::Reader::read(const TensorKey& key) {
  const Shape& shape = trace_.shapes().at(key);
  Tensor tensor = read_values(key, 0, element_count(shape));
  tensor.shape = shape;
  return tensor;
}

Tensor Trace::Reader::read_rows(const TensorKey& key, int64_t width, int64_t first, int64_t count) {
  if (first < 0 || count < 0) throw std::out_of_range("read_rows: a negative row of " + name_of(key.id));
  poll_interrupt();
  const int64_t size = element_count(trace_.shapes().at(key));
  const int64_t begin = std::min(size, first * width), end = std::min(size, (first + count) * width);
  Tensor tensor = read_values(key, begin < end ? begin : 0, end - begin);
  tensor.shape = {count, width};
  tensor.bytes.resize(byte_size(tensor.dtype, count * width));
  return tensor;
}

TensorView Trace::Reader::view_rows(const TensorKey& key, int64_t width, int64_t first, int64_t most) {
  viewed_ = read_rows(key, width, first, std::min(most, rows_at_once(width)));
  return viewed_.view();
}

std::vector<Trace::Rows> Trace::Reader::changed_rows(const TensorKey& key, int64_t width) {
  const int64_t rows = element_count(trace_.shapes().at(key)) / width;
  const std::optional<TensorKey> before = previous(key);
  const int64_t shared = before ? std::min(rows, element_count(trace_.shapes().at(*before)) / width) : 0;
  std::vector<Rows> changed;
  const auto add = [&](int64_t first, int64_t end) {
    if (changed.empty() || changed.back().end < first) changed.push_back({first, first});
    changed.back().end = end;
  };
  for (int64_t first = 0; first < shared; first += rows_at_once(width)) {
    const int64_t count = std::min(rows_at_once(width), shared - first);
    const Tensor old = read_rows(*before, width, first, count), now = read_rows(key, width, first, count);
    if (old.dtype != now.dtype) return {{0, rows}};
    const int64_t size = byte_size(now.dtype, width);
    for (int64_t row = 0; row < count; ++row) {
      if (std::memcmp(&old.bytes[row * size], &now.bytes[row * size], size) != 0)
        add(first + row, first + row + 1);
    }
  }
  if (shared < rows) add(shared, rows);
  return changed;
}

std::vector<StoredRows> Trace::Reader::read_changes(const TensorKey& key) {
  const Shape& shape = trace_.shapes().at(key);
  const StageInfo* stage = trace_.header().schema.find(key.id);
  const StageKind kind = stage ? stage->kind : common_kind(key.id.stage);
  changes_.clear();
  if (kind == StageKind::activation || kind == StageKind::opaque || shape.empty() ||
      element_count(shape) == 0)
    return {{0, changes_.emplace_back(read(key)).view()}};
  const int64_t width = element_count(shape) / shape[0];
  std::vector<StoredRows> all;
  for (const auto [first, end] : changed_rows(key, width)) {
    Tensor& rows = changes_.emplace_back(read_rows(key, width, first, end - first));
    rows.shape = shape;
    rows.shape[0] = end - first;
    all.push_back({first, rows.view()});  // A tensor's bytes stay where they are when it is moved.
  }
  return all;
}

std::optional<TensorKey> Trace::Reader::previous(TensorKey key) const {
  while (--key.event >= 0) {
    if (trace_.has(key)) return key;
  }
  return std::nullopt;
}

Tensor values_among_rows(int64_t width, int64_t first, int64_t count,
                         const std::function<Tensor(int64_t, int64_t)>& read) {
  const int64_t row = count > 0 ? first / width : 0,
                end = count > 0 ? (first + count + width - 1) / width : 0;
  Tensor tensor = read(row, end - row);
  if (count > 0)
    tensor.bytes.erase(tensor.bytes.begin(),
                       tensor.bytes.begin() + byte_size(tensor.dtype, first - row * width));
  tensor.bytes.resize(byte_size(tensor.dtype, count));
  tensor.shape = {count};
  return tensor;
}

std::vector<Trace::Rows> merged(std::vector<Trace::Rows> rows, int64_t end) {
  std::ranges::sort(rows, {}, &Trace::Rows::first);
  std::vector<Trace::Rows> all;
  for (Trace::Rows each : rows) {
    each.end = std::min(each.end, end);
    if (each.first >= each.end) continue;
    if (all.empty() || all.back().end < each.first) all.push_back(each);
    all.back().end = std::max(all.back().end, each.end);
  }
  return all;
}

}  // namespace firstdiff
