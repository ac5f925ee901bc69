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

void copy_part(const Part& part, std::span<const float> from, std::span<float> to) {
  for (int64_t run = 0; run < part.runs; ++run) {
    std::ranges::copy(from.subspan(run * part.period + part.first, part.count),
                      to.subspan(part.target + run * part.stride).begin());
  }
}

// [token, chosen] to [token, expert], with zero for an expert that was not chosen. Empty if they do not
// match.
std::vector<float> by_expert(std::span<const float> weights, std::span<const int32_t> experts, int64_t rows,
                             int64_t width) {
  if (experts.empty() || experts.size() != weights.size() || std::ssize(weights) % rows != 0) return {};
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
      if (self.watch) self.watch(*node, self.reader_.layer());
      self.asked_ = self.reader_.taps_at(*node);
      return self.captures && !self.asked_.empty();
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
  // The last layer has fewer rows if the caller wants only some of the logits.
  if (tap.form == Tap::experts && tap.tensor->ne[1] == std::ssize(run.tokens))
    run.choices[tap.id].experts = dense_copy<int32_t>(*tap.tensor);
  if (tap.tensor->type != GGML_TYPE_F32) return;
  if (tap.form == Tap::expert_weights) run.choices[tap.id].weights = dense_copy<float>(*tap.tensor);
  if (tap.form == Tap::expert_factors) run.choices[tap.id].factors = dense_copy<float>(*tap.tensor);

  const int64_t rows = std::ssize(run.tokens), width = table_.at(tap.id).width();
  if (tap.form == Tap::rows_then_state && ggml_nelements(tap.tensor) >= rows * width) {
    run.tensors[tap.id] = {dense_copy<float>(*tap.tensor)};
    run.tensors[tap.id].values.resize(rows * width);
  }
  // A node of another shape is not the stage that it seemed to be.
  const int64_t node_width = tap.part ? tap.part->runs * tap.part->period : width;
  if (tap.form != Tap::rows || !has_rows(*tap.tensor, rows, node_width)) return;
  std::vector<float> values = dense_copy<float>(*tap.tensor);
  if (!tap.part) {
    run.tensors[tap.id] = {std::move(values)};
    return;
  }
  Captured& whole = run.tensors[tap.id];
  if (whole.values.empty()) whole = {std::vector<float>(rows * width), std::vector<bool>(width, true)};
  const Part& part = *tap.part;
  for (int64_t row = 0; row < rows; ++row)
    copy_part(part, std::span(values).subspan(row * node_width),
              std::span(whole.values).subspan(row * width));
  for (int64_t i = 0; i < part.runs && !whole.lacking.empty(); ++i)
    std::fill_n(whole.lacking.begin() + part.target + i * part.stride, part.count, false);
}

// Drops the stages that lack a part, and adds the experts' weights.
void Taps::complete(MicroBatch& run) const {
  std::erase_if(run.tensors,
                [](const auto& each) { return std::ranges::count(each.second.lacking, true) > 0; });
  for (auto& [id, choice] : run.choices) {
    if (!choice.factors.empty()) {
      if (choice.factors.size() != choice.weights.size()) continue;
      std::ranges::transform(choice.weights, choice.factors, choice.weights.begin(), std::multiplies());
    }
    std::vector<float> dense =
        by_expert(choice.weights, choice.experts, std::ssize(run.tokens), table_.at(id).width());
    if (!dense.empty()) run.tensors[id] = {std::move(dense)};
  }
}

std::span<const float> Taps::values(Row row, TensorId id) const {
  const auto found = row.from->tensors.find(id);
  if (found == row.from->tensors.end()) return {};
  const int64_t width = table_.at(id).width();
  return std::span(found->second.values).subspan(row.index * width, width);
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
  rethrow();
  for (MicroBatch& run : runs_) complete(run);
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
