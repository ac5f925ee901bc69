#include "core/model/rearranged.h"

#include <algorithm>
#include <array>
#include <atomic>

namespace firstdiff::loader {
namespace {

// The narrowest floating-point type that holds the values of all.
DType common_type(const std::vector<TensorView>& pieces) {
  for (const DType type : {DType::bf16, DType::f16, DType::f32}) {
    if (std::ranges::all_of(pieces, [&](const TensorView& piece) { return holds(type, piece.dtype); }))
      return type;
  }
  return DType::f64;
}

class JoinedRows : public Codec {
 public:
  explicit JoinedRows(std::vector<TensorView> pieces) : pieces_(std::move(pieces)) {
    for (const TensorView& piece : pieces_) starts_.push_back(starts_.back() + piece.rows());
  }

  int64_t rows() const { return starts_.back(); }

  void decode(int64_t row, int64_t first, std::span<double> out) const override {
    const size_t index = piece_of(row);
    pieces_[index].decode(row - starts_[index], first, out);
  }

  // Pieces that are quantised in different ways have no one description.
  const Quantisation* quantisation() const override {
    const Quantisation* first = pieces_[0].quantisation();
    const auto is_alike = [&](const TensorView& piece) {
      const Quantisation* own = piece.quantisation();
      return own == first ||
             (own && own->name == first->name && own->group == first->group && own->groups == first->groups);
    };
    return first && std::ranges::all_of(pieces_, is_alike) ? first : nullptr;
  }

  void take_apart(int64_t row, int64_t first, std::span<QuantisedValue> out) const override {
    const size_t index = piece_of(row);
    pieces_[index].take_apart(row - starts_[index], first, out);
  }

 private:
  size_t piece_of(int64_t row) const { return std::ranges::upper_bound(starts_, row) - starts_.begin() - 1; }

  std::vector<TensorView> pieces_;
  std::vector<int64_t> starts_{0};
};

class SpacedRows : public Codec {
 public:
  SpacedRows(TensorView matrix, int64_t first, int64_t step)
      : matrix_(std::move(matrix)), first_(first), step_(step) {}

  void decode(int64_t row, int64_t first, std::span<double> out) const override {
    matrix_.decode(first_ + row * step_, first, out);
  }

  const Quantisation* quantisation() const override { return matrix_.quantisation(); }

  void take_apart(int64_t row, int64_t first, std::span<QuantisedValue> out) const override {
    matrix_.take_apart(first_ + row * step_, first, out);
  }

 private:
  TensorView matrix_;
  int64_t first_, step_;
};

class JoinedColumns : public Codec {
 public:
  JoinedColumns(std::vector<TensorView> pieces, int64_t first, int64_t count, int64_t step)
      : pieces_(std::move(pieces)), first_(first), count_(count), step_(step) {}

  // The blocks that hold the column are put side by side, and decoded in one call.
  void decode(int64_t row, int64_t first, std::span<double> out) const override {
    const TensorView& piece = pieces_[row / count_];
    const int64_t column = first_ + row % count_ * step_;
    if (piece.codec) return decode_from_strip(row / count_, column, first, out);
    const DTypeInfo& type = info(piece.dtype);
    const int64_t stride = piece.row_bytes();
    const std::byte* block = &piece.bytes[first * stride + column / type.block_elements * type.block_bytes];
    std::vector<std::byte> blocks(out.size() * type.block_bytes);
    for (size_t i = 0; i < out.size(); ++i)
      std::copy_n(block + i * stride, type.block_bytes, &blocks[i * type.block_bytes]);
    std::vector<double> values(out.size() * type.block_elements);
    firstdiff::decode(piece.dtype, blocks, values);
    for (size_t i = 0; i < out.size(); ++i)
      out[i] = values[i * type.block_elements + column % type.block_elements];
  }

 private:
  // A call to a codec costs as much as dozens of values, so each thread keeps the column's neighbours too.
  void decode_from_strip(int64_t index, int64_t column, int64_t first, std::span<double> out) const {
    constexpr int64_t kWidth = 64;
    thread_local std::array<int64_t, 5> held{};
    thread_local std::vector<double> strip;
    const TensorView& piece = pieces_[index];
    const int64_t left = column / kWidth * kWidth, width = std::min(kWidth, piece.shape[1] - left);
    if (const std::array<int64_t, 5> wanted{id_, index, left, first, std::ssize(out)}; held != wanted) {
      held = {};
      strip.resize(out.size() * width);
      for (int64_t i = 0; i < std::ssize(out); ++i)
        piece.decode(first + i, left, std::span(strip).subspan(i * width, width));
      held = wanted;
    }
    for (int64_t i = 0; i < std::ssize(out); ++i) out[i] = strip[i * width + column - left];
  }

  static inline std::atomic<int64_t> last_id{0};  // an address could be that of a codec that is gone

  std::vector<TensorView> pieces_;
  int64_t first_, count_, step_;
  int64_t id_ = ++last_id;
};

}  // namespace

Linear joined_rows(std::vector<TensorView> pieces) {
  const DType dtype = common_type(pieces);
  const int64_t inputs = pieces.at(0).shape.at(1);
  const auto codec = std::make_shared<JoinedRows>(std::move(pieces));
  return {.weight = {dtype, {codec->rows(), inputs}, {}, codec}};
}

std::vector<TensorView> rows_of_each_run(const TensorView& matrix, int64_t runs, int64_t first,
                                         int64_t count) {
  std::vector<TensorView> pieces;
  pieces.reserve(runs);
  for (int64_t run = 0; run < runs; ++run)
    pieces.push_back(matrix.slice_rows(run * (matrix.rows() / runs) + first, count));
  return pieces;
}

Linear spaced_rows(const TensorView& matrix, int64_t first, int64_t count, int64_t step) {
  const Shape shape{count, matrix.shape.at(1)};
  return {.weight = {common_type({matrix}), shape, {}, std::make_shared<SpacedRows>(matrix, first, step)}};
}

Linear joined_columns(std::vector<TensorView> pieces, int64_t first, int64_t count, int64_t step) {
  const DType dtype = common_type(pieces);
  const Shape shape{std::ssize(pieces) * count, pieces.at(0).rows()};
  return {
      .weight = {dtype, shape, {}, std::make_shared<JoinedColumns>(std::move(pieces), first, count, step)}};
}

}  // namespace firstdiff::loader
