#include "harness/adapters/llama/taps.h"

#include <fmt/format.h>
#include <ggml-backend.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "harness/adapters/llama/settings.h"

namespace firstdiff::llama {
namespace {

constexpr TensorId kLogits{kNoLayer, Stage::logits};

// A tensor of 4-byte elements, which may be a strided view and may lie on another device.
template <class T>
std::vector<T> dense_copy(const ggml_tensor& tensor) {
  std::vector<T> dense(ggml_nelements(&tensor));
  if (ggml_is_contiguous(&tensor)) {
    ggml_backend_tensor_get(&tensor, dense.data(), 0, dense.size() * sizeof(T));
    return dense;
  }
  std::vector<std::byte> bytes(ggml_nbytes(&tensor));
  ggml_backend_tensor_get(&tensor, bytes.data(), 0, bytes.size());
  for (size_t i = 0; i < dense.size(); ++i) {
    size_t offset = 0, rest = i;
    for (int axis = 0; axis < GGML_MAX_DIMS; ++axis) {
      offset += rest % tensor.ne[axis] * tensor.nb[axis];
      rest /= tensor.ne[axis];
    }
    std::memcpy(&dense[i], &bytes[offset], sizeof(T));
  }
  return dense;
}

// Whether the tensor's fastest axes make up one token's row, and its other axes the tokens.
bool has_rows(const ggml_tensor& tensor, int64_t rows, int64_t width) {
  int64_t leading = 1;
  for (int axis = 0; axis < GGML_MAX_DIMS && leading < width; ++axis) leading *= tensor.ne[axis];
  return leading == width && ggml_nelements(&tensor) == rows * width;
}

std::vector<float> columns_of(std::span<const float> all, int64_t stride, int64_t first, int64_t width) {
  std::vector<float> part;
  for (int64_t start = first; start < std::ssize(all); start += stride) {
    const auto more = all.subspan(start, width);
    part.insert(part.end(), more.begin(), more.end());
  }
  return part;
}

// [token, chosen] to [token, expert], with zero for an expert that was not chosen. Empty if they do not
// match.
std::vector<float> by_expert(std::span<const float> weights, std::span<const int32_t> experts, int64_t rows,
                             int64_t width) {
  if (experts.size() != weights.size() || std::ssize(weights) % rows != 0) return {};
  const int64_t chosen = std::ssize(weights) / rows;
  std::vector<float> dense(rows * width);
  for (int64_t i = 0; i < std::ssize(weights); ++i) {
    if (experts[i] < 0 || experts[i] >= width)
      throw std::runtime_error(fmt::format("llama.cpp chose expert {} of {}", experts[i], width));
    dense[i / chosen * width + experts[i]] += weights[i];
  }
  return dense;
}

bool same_bits(std::span<const float> a, std::span<const float> b) {
  return std::ranges::equal(std::as_bytes(a), std::as_bytes(b));
}

}  // namespace

bool Taps::callback(ggml_tensor* node, bool ask, void* taps) noexcept {
  Taps& self = *static_cast<Taps*>(taps);
  try {
    if (ask) {
      if (!runs(*node)) return false;
      if (self.watch) self.watch(*node);
      self.asked_ = self.reader_.taps_at(*node);
      return !self.asked_.empty();
    }
    for (const Tap& tap : self.asked_) self.capture(tap);
  } catch (...) {
    self.failure_ = std::current_exception();
  }
  return !ask;  // after a node has run, false would abandon the graph
}

void Taps::capture(const Tap& tap) {
  if (tap.form == Tap::tokens) runs_.push_back({dense_copy<int32_t>(*tap.tensor)});
  if (runs_.empty() || runs_.back().tokens.empty()) return;
  MicroBatch& run = runs_.back();
  if (tap.form == Tap::experts) run.experts = dense_copy<int32_t>(*tap.tensor);
  if (tap.tensor->type != GGML_TYPE_F32) return;

  const int64_t rows = std::ssize(run.tokens), width = table_.at(tap.id).width();
  // A node of another shape is not the stage that it seemed to be.
  if (tap.form == Tap::rows && !has_rows(*tap.tensor, rows, width)) return;
  if (tap.form == Tap::columns && !has_rows(*tap.tensor, rows, tap.row_width)) return;
  std::vector<float> values = dense_copy<float>(*tap.tensor);
  if (tap.form == Tap::rows_then_state && std::ssize(values) > rows * width) values.resize(rows * width);
  if (tap.form == Tap::columns) values = columns_of(values, tap.row_width, tap.first_column, width);
  if (tap.form == Tap::expert_weights)
    values = by_expert(values, std::exchange(run.experts, {}), rows, width);
  if (std::ssize(values) == rows * width) run.tensors[tap.id] = std::move(values);
}

std::span<const float> Taps::values(Row row, TensorId id) const {
  const auto found = row.from->tensors.find(id);
  if (found == row.from->tensors.end()) return {};
  const int64_t width = table_.at(id).width();
  return std::span(found->second).subspan(row.index * width, width);
}

// The callback is not told whose token a row is. But llama.cpp returns the logits in the batch's order, so
// a row is known by its token and the bits of its logits, however the batch was cut.
std::vector<Taps::Row> Taps::rows_in_batch_order(const std::vector<Evaluated>& batch,
                                                 bool one_sequence) const {
  std::vector<Row> rows;
  for (const MicroBatch& run : runs_) {
    for (int64_t i = 0; i < std::ssize(run.tokens); ++i) rows.push_back({&run, i});
  }
  if (rows.size() != batch.size())
    refuse_graph(
        fmt::format("it looks up {} tokens in token_embd for a batch of {}", rows.size(), batch.size()));
  if (one_sequence) return rows;

  auto next = rows.begin();
  for (const Evaluated& wanted : batch) {
    const auto found = std::find_if(next, rows.end(), [&](Row row) {
      return row.from->tokens[row.index] == wanted.token && same_bits(values(row, kLogits), wanted.logits);
    });
    if (found == rows.end()) {
      const auto computed = [&](Row row) { return same_bits(values(row, kLogits), wanted.logits); };
      if (std::ranges::none_of(rows, computed))
        refuse_graph("no node result_output holds the logits that it returns");
      throw std::runtime_error(fmt::format(
          "llama.cpp returned another row's logits for token {} of the batch", next - rows.begin()));
    }
    std::rotate(next++, found, found + 1);
  }
  return rows;
}

void Taps::send(const std::vector<Piece>& pieces, const std::vector<Evaluated>& batch, Sink& sink) {
  if (failure_) std::rethrow_exception(failure_);
  const std::vector<Row> rows = rows_in_batch_order(batch, pieces.size() == 1);
  size_t first = 0;
  for (const Piece& piece : pieces) {
    const int64_t count = std::ssize(piece.tokens);
    for (const StageInfo& stage : table_.all()) {
      if (stage.id == kLogits) continue;
      std::vector<float> tensor;
      for (const Row row : std::span(rows).subspan(first, count)) {
        const auto more = values(row, stage.id);
        tensor.insert(tensor.end(), more.begin(), more.end());
      }
      if (std::ssize(tensor) == count * stage.width())
        sink.tensor(piece.seq, stage.id,
                    {DType::f32, {count, stage.width()}, std::as_bytes(std::span(tensor))});
    }
    first += count;
  }
  forget();
}

}  // namespace firstdiff::llama
