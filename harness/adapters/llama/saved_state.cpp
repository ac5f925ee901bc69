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

// What a layer without a cache keeps. llama.cpp gives it one row for its windows, and one for its matrices.
struct Recurrent {
  Stages windows, matrices;
  bool by_value = false;  // a matrix is [value, key]
};

// One row, or none if there is no cell, that holds the stages one after another.
void read_row(Cursor& in, int64_t cells, const Stages& stages, bool by_value, States& states) {
  int64_t width = 0;
  for (const StageInfo* stage : stages) width += stage->rows * stage->width();
  const Tensor row = in.rows(cells, width);
  if (cells == 0) return;
  Cursor parts(row.bytes);
  for (const StageInfo* stage : stages) {
    Tensor state = Tensor::copy_of({row.dtype, with_rows(stage->rows, stage->row),
                                    parts.take(byte_size(row.dtype, stage->rows * stage->width()))});
    if (stage->kind == StageKind::window) {
      transpose(state, stage->width(), stage->rows);  // from [channel, tap]
    } else if (by_value) {
      transpose(state, stage->row[1], stage->row[0]);
    }
    states[stage->id] = std::move(state);
  }
}

// One cell at most: every layer's windows, then every layer's matrices, of which LFM2 has none.
void read_recurrent(Cursor& in, const std::map<int, Recurrent>& layers, States& states) {
  const int64_t cells = std::ssize(read_positions(in, false));
  require(cells <= 1, "it has several recurrent states");
  require(in.read() == 0, "its recurrent state is stored by column");
  in.read();  // the number of layers, of any kind
  for (const auto& [index, layer] : layers) read_row(in, cells, layer.windows, false, states);
  for (const auto& [index, layer] : layers) read_row(in, cells, layer.matrices, layer.by_value, states);
}

}  // namespace

States read_saved_state(Bytes saved, const Model& model, const StageTable& table, bool planar) {
  Stages keys, values;
  std::map<int, Recurrent> recurrent;
  for (const StageInfo& stage : table.all()) {
    if (stage.kind == StageKind::cache) (stage.id.stage == Stage::k_cache ? keys : values).push_back(&stage);
    if (stage.kind != StageKind::window && stage.kind != StageKind::accumulated) continue;
    Recurrent& layer = recurrent[stage.id.layer];
    (stage.kind == StageKind::window ? layer.windows : layer.matrices).push_back(&stage);
    layer.by_value = !std::holds_alternative<Rwkv6>(model.layers[stage.id.layer].mixer);
  }

  Cursor in(saved);
  // Some releases start with a magic number and the sequence's. Others start with a small count.
  if (Cursor(saved).read() > UINT16_MAX) in.take(2 * sizeof(uint32_t));
  States states;
  if (!keys.empty()) read_caches(in, keys, values, planar, states);
  if (!recurrent.empty()) read_recurrent(in, recurrent, states);
  require(in.done(), "bytes are left over");
  return states;
}

}  // namespace firstdiff::llama
