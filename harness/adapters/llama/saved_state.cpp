#include "harness/adapters/llama/saved_state.h"

#include <fmt/format.h>
#include <ggml.h>

#include <algorithm>
#include <cstring>
#include <stdexcept>

namespace firstdiff::llama {
namespace {

using Bytes = std::span<const std::byte>;
using Stages = std::vector<const StageInfo*>;
using States = std::map<TensorId, Tensor>;

void require(bool holds, std::string_view what) {
  if (!holds) throw std::runtime_error(fmt::format("cannot read llama.cpp's saved sequence: {}", what));
}

class Cursor {
 public:
  explicit Cursor(Bytes bytes) : rest_(bytes) {}

  bool done() const { return rest_.empty(); }
  Bytes take(size_t size) {
    require(size <= rest_.size(), "it ends too soon");
    const Bytes taken = rest_.first(size);
    rest_ = rest_.subspan(size);
    return taken;
  }
  template <class T = uint32_t>
  T read() {
    T value;
    std::memcpy(&value, take(sizeof(T)).data(), sizeof(T));
    return value;
  }
  DType type() {
    const auto type = read();
    require(type == GGML_TYPE_F32 || type == GGML_TYPE_F16 || type == GGML_TYPE_BF16, "a type is unknown");
    return type == GGML_TYPE_F32 ? DType::f32 : type == GGML_TYPE_F16 ? DType::f16 : DType::bf16;
  }
  // A type and a row's size in bytes, then the rows.
  Tensor rows(int64_t count, int64_t width) {
    const DType dtype = type();
    require(read<int64_t>() == byte_size(dtype, width), "a row has the wrong size");
    return Tensor::copy_of({dtype, {count, width}, take(byte_size(dtype, count * width))});
  }
  // A type, an element's size and the width, then the columns.
  Tensor columns(int64_t count, int64_t width) {
    const DType dtype = type();
    require(read() == byte_size(dtype, 1), "an element has the wrong size");
    require(read() == width, "a row has the wrong size");
    return Tensor::copy_of({dtype, {width, count}, take(byte_size(dtype, count * width))});
  }

 private:
  Bytes rest_;
};

// Each run of [rows, columns] becomes [columns, rows].
void transpose(Tensor& tensor, int64_t rows, int64_t columns) {
  const std::vector<std::byte> from = tensor.bytes;
  const int64_t size = byte_size(tensor.dtype, 1);
  for (int64_t run = 0; run < std::ssize(from); run += rows * columns * size) {
    for (int64_t r = 0; r < rows; ++r) {
      for (int64_t c = 0; c < columns; ++c)
        std::memcpy(&tensor.bytes[run + (c * rows + r) * size], &from[run + (r * columns + c) * size], size);
    }
  }
}

Shape with_rows(int64_t rows, Shape row) {
  row.insert(row.begin(), rows);
  return row;
}

// A position that no cell holds stays zero, for the judge to find.
Tensor by_position(const Tensor& cells, const std::vector<int32_t>& positions, const StageInfo& stage) {
  const int64_t length = *std::ranges::max_element(positions) + 1,
                row = byte_size(cells.dtype, stage.width());
  Tensor cache{cells.dtype, with_rows(length, stage.row), std::vector<std::byte>(length * row)};
  for (size_t cell = 0; cell < positions.size(); ++cell)
    std::memcpy(&cache.bytes[positions[cell] * row], &cells.bytes[cell * row], row);
  return cache;
}

std::vector<int32_t> read_positions(Cursor& in, bool planar) {
  std::vector<int32_t> positions;
  for (uint32_t cells = in.read(); cells > 0; --cells) {
    positions.push_back(in.read<int32_t>());
    const size_t owners = in.read();
    in.take((owners + (planar ? 2 : 0)) * sizeof(int32_t));
  }
  std::vector<int32_t> sorted = positions;
  std::ranges::sort(sorted);
  require(sorted.empty() || sorted[0] >= 0, "a cell has no position");
  require(std::ranges::adjacent_find(sorted) == sorted.end(), "two cells hold one position");
  return positions;
}

// Stream by stream, of which one at most has cells: their positions, every layer's keys, then the values.
void read_caches(Cursor& in, const Stages& keys, const Stages& values, bool planar, States& states) {
  for (const Stages& stages : {keys, values}) {
    for (const StageInfo* stage : stages) states[stage->id] = {DType::f32, with_rows(0, stage->row)};
  }
  for (uint32_t streams = in.read(); streams > 0; --streams) {
    const std::vector<int32_t> positions = read_positions(in, planar);
    const int64_t cells = std::ssize(positions);
    if (cells == 0) continue;
    const bool by_column = in.read() != 0;
    require(in.read() == keys.size(), "its cache has the wrong number of layers");
    for (const StageInfo* stage : keys)
      states[stage->id] = by_position(in.rows(cells, stage->width()), positions, *stage);
    for (const StageInfo* stage : values) {
      Tensor rows = by_column ? in.columns(cells, stage->width()) : in.rows(cells, stage->width());
      if (by_column) transpose(rows, stage->width(), cells);
      states[stage->id] = by_position(rows, positions, *stage);
    }
  }
}

// One cell at most: every layer's window, then every layer's matrices.
void read_recurrent(Cursor& in, const Stages& windows, const Stages& matrices, States& states) {
  const int64_t cells = std::ssize(read_positions(in, false));
  require(cells <= 1, "it has several recurrent states");
  require(in.read() == 0, "its recurrent state is stored by column");
  in.read();  // the number of layers, of any kind
  const bool delta_net = windows[0]->id.stage == Stage::conv_state;
  for (const Stages& stages : {windows, matrices}) {
    for (const StageInfo* stage : stages) {
      Tensor state = in.rows(cells, stage->rows * stage->width());
      if (cells == 0) continue;
      // llama.cpp has [channel, tap], and the delta net's [head, value, key].
      if (stage->kind == StageKind::window) {
        transpose(state, stage->width(), stage->rows);
      } else if (delta_net) {
        transpose(state, stage->row[1], stage->row[0]);
      }
      state.shape = with_rows(stage->rows, stage->row);
      states[stage->id] = std::move(state);
    }
  }
}

}  // namespace

States read_saved_state(Bytes saved, const StageTable& table, bool planar) {
  Stages keys, values, windows, matrices;
  for (const StageInfo& stage : table.all()) {
    if (stage.kind == StageKind::cache) (stage.id.stage == Stage::k_cache ? keys : values).push_back(&stage);
    if (stage.kind == StageKind::window) windows.push_back(&stage);
    if (stage.kind == StageKind::accumulated) matrices.push_back(&stage);
  }

  Cursor in(saved);
  // Some releases start with a magic number and the sequence's. Others start with a small count.
  if (Cursor(saved).read() > UINT16_MAX) in.take(2 * sizeof(uint32_t));
  States states;
  if (!keys.empty()) read_caches(in, keys, values, planar, states);
  if (!windows.empty()) read_recurrent(in, windows, matrices, states);
  require(in.done(), "bytes are left over");
  return states;
}

}  // namespace firstdiff::llama
