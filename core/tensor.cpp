#include "core/tensor.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <functional>
#include <numeric>
#include <stdexcept>

namespace firstdiff {

int64_t element_count(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
}

std::string to_string(const Shape& shape) { return fmt::format("[{}]", fmt::join(shape, ", ")); }

int64_t TensorView::row_elements() const {
  if (shape.empty()) return 1;
  return std::accumulate(shape.begin() + 1, shape.end(), int64_t{1}, std::multiplies());
}

TensorView TensorView::slice_rows(int64_t first, int64_t count) const {
  if (shape.empty() || first < 0 || count < 0 || count > rows() - first) {
    throw std::out_of_range(
        fmt::format("slice_rows: {} rows from row {} of shape {}", count, first, to_string(shape)));
  }
  if (codec) {
    TensorView slice = *this;
    slice.first_line += first * (row_elements() / shape.back());
    slice.shape[0] = count;
    return slice;
  }
  if (row_elements() % info(dtype).block_elements != 0) {
    throw std::invalid_argument("slice_rows: the rows of " + to_string(shape) + " are not whole blocks");
  }
  TensorView slice{dtype, shape, bytes.subspan(first * row_bytes(), count * row_bytes())};
  slice.shape[0] = count;
  return slice;
}

std::vector<double> TensorView::values() const {
  std::vector<double> out(element_count(shape));
  if (!codec) firstdiff::decode(dtype, bytes, out);
  for (int64_t line = 0; codec && line * shape.back() < std::ssize(out); ++line)
    decode(line, 0, std::span(out).subspan(line * shape.back(), shape.back()));
  return out;
}

void TensorView::decode(int64_t line, int64_t first, std::span<double> out) const {
  if (codec) return codec->decode(first_line + line, first, out);
  firstdiff::decode(dtype, bytes.subspan(byte_size(dtype, line * shape.back() + first)), out);
}

const Quantisation* TensorView::quantisation() const {
  return codec ? codec->quantisation() : quantisation_of(dtype);
}

void TensorView::take_apart(int64_t line, int64_t first, std::span<QuantisedValue> out) const {
  if (codec) return codec->take_apart(first_line + line, first, out);
  take_blocks_apart(dtype, bytes.subspan(byte_size(dtype, line * shape.back() + first)), out);
}

void Codec::take_apart(int64_t /*line*/, int64_t /*first*/, std::span<QuantisedValue> /*out*/) const {
  throw std::invalid_argument("take_apart: the tensor is not quantised");
}

Tensor Tensor::copy_of(const TensorView& view) {
  if (view.codec) return from_values(view.dtype, view.shape, view.values());
  return {view.dtype, view.shape, {view.bytes.begin(), view.bytes.end()}};
}

Tensor Tensor::from_values(DType dtype, Shape shape, std::span<const double> values) {
  if (element_count(shape) != std::ssize(values)) {
    throw std::invalid_argument(
        fmt::format("from_values: {} values for shape {}", values.size(), to_string(shape)));
  }
  Tensor tensor{dtype, std::move(shape), std::vector<std::byte>(byte_size(dtype, std::ssize(values)))};
  encode(dtype, values, tensor.bytes);
  return tensor;
}

}  // namespace firstdiff
