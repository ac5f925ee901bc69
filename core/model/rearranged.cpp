#include "core/model/rearranged.h"

#include <algorithm>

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
      return piece.quantisation() && piece.quantisation()->name == first->name;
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

class JoinedColumns : public Codec {
 public:
  JoinedColumns(std::vector<TensorView> pieces, int64_t first, int64_t count, int64_t step)
      : pieces_(std::move(pieces)), first_(first), count_(count), step_(step) {}

  // The blocks that hold the column are put side by side, and decoded in one call.
  void decode(int64_t row, int64_t first, std::span<double> out) const override {
    const TensorView& piece = pieces_[row / count_];
    const int64_t column = first_ + row % count_ * step_;
    if (piece.codec) {
      for (int64_t i = 0; i < std::ssize(out); ++i) piece.decode(first + i, column, out.subspan(i, 1));
      return;
    }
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
  std::vector<TensorView> pieces_;
  int64_t first_, count_, step_;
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

Linear joined_columns(std::vector<TensorView> pieces, int64_t first, int64_t count, int64_t step) {
  const DType dtype = common_type(pieces);
  const Shape shape{std::ssize(pieces) * count, pieces.at(0).rows()};
  return {
      .weight = {dtype, shape, {}, std::make_shared<JoinedColumns>(std::move(pieces), first, count, step)}};
}

}  // namespace firstdiff::loader
