#include "harness/adapters/llama/taps.h"

#include <fmt/format.h>
#include <ggml-backend.h>

#include <algorithm>
#include <cstring>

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

bool same_bits(std::span<const float> a, std::span<const float> b) {
  return std::ranges::equal(std::as_bytes(a), std::as_bytes(b));
}

}  // namespace

bool Taps::callback(ggml_tensor* node, bool ask, void* taps) noexcept {
  Taps& self = *static_cast<Taps*>(taps);
  try {
    if (ask) {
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
  if (tap.id.stage == Stage::embed) runs_.push_back({dense_copy<int32_t>(*tap.tensor->src[1])});
  if (runs_.empty() || tap.tensor->type != GGML_TYPE_F32) return;
  const int64_t size = std::ssize(runs_.back().tokens) * table_.at(tap.id).width();
  const int64_t found = ggml_nelements(tap.tensor);
  if (tap.then_state ? found < size : found != size) return;  // not the stage that its name suggests
  auto& values = runs_.back().tensors[tap.id] = dense_copy<float>(*tap.tensor);
  values.resize(size);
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
  if (rows.size() != batch.size()) {
    throw std::runtime_error(
        fmt::format("llama.cpp's graph embedded {} tokens for a batch of {}", rows.size(), batch.size()));
  }
  if (one_sequence) return rows;

  auto next = rows.begin();
  for (const Evaluated& wanted : batch) {
    const auto found = std::find_if(next, rows.end(), [&](Row row) {
      return row.from->tokens[row.index] == wanted.token && same_bits(values(row, kLogits), wanted.logits);
    });
    if (found == rows.end()) {
      throw std::runtime_error(
          fmt::format("llama.cpp returned logits for token {} of the batch that its graph did not compute",
                      next - rows.begin()));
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
  runs_.clear();
}

}  // namespace firstdiff::llama
