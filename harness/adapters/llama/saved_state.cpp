#include "harness/adapters/llama/saved_state.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <stdexcept>

#include "harness/adapters/llama/settings.h"
#include "harness/adapters/llama/types.h"

namespace firstdiff::llama {
namespace {

using Bytes = std::span<const std::byte>;
using Stages = std::vector<const StageInfo*>;

// The bytes do not have the layout that was tried.
struct Misfit : std::runtime_error {
  using std::runtime_error::runtime_error;
};

void require(bool holds, const char* otherwise) {
  if (!holds) throw Misfit(otherwise);
}

Tensor in_floats(const TensorView& stored) {
  return is_quantised(stored.dtype) ? Tensor::from_values(DType::f32, stored.shape, stored.values())
                                    : Tensor::copy_of(stored);
}

class Cursor {
 public:
  explicit Cursor(Bytes bytes) : rest_(bytes) {}

  size_t left() const { return rest_.size(); }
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
    const std::optional<DType> dtype = from_ggml(read());
    require(dtype.has_value(), "a type is unknown");
    return *dtype;
  }
  // A type and a row's size in bytes, then the rows.
  Tensor rows(int64_t count, int64_t width) {
    const DType dtype = type();
    require(width % info(dtype).block_elements == 0 && read<int64_t>() == byte_size(dtype, width),
            "a row has the wrong size");
    return in_floats({dtype, {count, width}, take(byte_size(dtype, count * width))});
  }
  // A type, an element's size and the width, then the columns.
  Tensor columns(int64_t count, int64_t width) {
    const DType dtype = type();
    require(info(dtype).block_elements == 1 && read() == byte_size(dtype, 1),
            "an element has the wrong size");
    require(read() == width, "a row has the wrong size");
    return in_floats({dtype, {width, count}, take(byte_size(dtype, count * width))});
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

// Every byte was understood, so these are llama.cpp's own mistakes.
void check_positions(std::vector<int32_t> positions) {
  std::ranges::sort(positions);
  if (positions[0] < 0) throw std::runtime_error("a cell of llama.cpp's cache has no position");
  if (std::ranges::adjacent_find(positions) != positions.end())
    throw std::runtime_error("two cells of llama.cpp's cache hold one position");
}

// A position that no cell holds stays zero, for the judge to find.
Tensor by_position(const Tensor& cells, const std::vector<int32_t>& positions, const StageInfo& stage) {
  const auto [least, greatest] = std::ranges::minmax(positions);
  const int64_t first = stage.reach > 0 ? least : 0, length = greatest + 1 - first;
  const int64_t row = byte_size(cells.dtype, stage.width());
  Tensor cache{cells.dtype, with_rows(length, stage.row), std::vector<std::byte>(length * row)};
  for (size_t cell = 0; cell < positions.size(); ++cell)
    std::memcpy(&cache.bytes[(positions[cell] - first) * row], &cells.bytes[cell * row], row);
  return cache;
}

Tensor columns_of(const Tensor& rows, int64_t first, int64_t count) {
  Tensor part{rows.dtype, {rows.shape[0], count}};
  for (int64_t row = 0; row < rows.shape[0]; ++row) {
    const Bytes run =
        Bytes(rows.bytes)
            .subspan(byte_size(rows.dtype, row * rows.shape[1] + first), byte_size(rows.dtype, count));
    part.bytes.insert(part.bytes.end(), run.begin(), run.end());
  }
  return part;
}

// One of llama.cpp's caches, whose layers share their cells.
struct Cache {
  std::map<int, Stages> keys;  // by layer, the stages that lie side by side in a row
  Stages values;
  std::vector<int32_t> positions;  // of its cells
  States cells;                    // each stage, with a row for each cell
};

struct Contents {
  std::vector<Cache> caches;
  States recurrent;
};

std::vector<int32_t> read_positions(Cursor& in, int cell_fields) {
  std::vector<int32_t> positions;
  for (uint32_t cells = in.read(); cells > 0; --cells) {
    positions.push_back(in.read<int32_t>());
    const size_t owners = in.read();
    require(owners <= 1, "a cell names several sequences");
    in.take((owners + cell_fields) * sizeof(int32_t));
  }
  return positions;
}

// Stream by stream, of which one at most has cells: their positions, every layer's keys, then the values.
void read_cache(Cursor& in, SavedLayout layout, Cache& cache) {
  for (uint32_t streams = in.read(); streams > 0; --streams) {
    std::vector<int32_t> positions = read_positions(in, layout.cell_fields);
    const int64_t cells = std::ssize(positions);
    if (cells == 0) continue;
    cache.positions = std::move(positions);
    const uint32_t by_column = in.read();
    require(by_column <= 1, "its values are stored in an unknown order");
    require(in.read() == cache.keys.size(), "its cache has the wrong number of layers");
    // Only the graph tells whether they are applied: latent attention has a size, and no rotation.
    for (int i = 0; i < (layout.rotations ? 2 : 0); ++i) {
      const uint32_t size = in.read();
      require(size == 0 || (size >= 32 && std::has_single_bit(size)), "a rotation has an unknown size");
    }
    for (const auto& [layer, stages] : cache.keys) {
      int64_t width = 0, first = 0;
      for (const StageInfo* stage : stages) width += stage->width();
      const Tensor rows = in.rows(cells, width);
      for (const StageInfo* stage : stages) {
        cache.cells[stage->id] = columns_of(rows, first, stage->width());
        first += stage->width();
      }
    }
    for (const StageInfo* stage : cache.values) {
      Tensor rows = by_column ? in.columns(cells, stage->width()) : in.rows(cells, stage->width());
      if (by_column) transpose(rows, stage->width(), cells);
      cache.cells[stage->id] = std::move(rows);
    }
  }
}

// Still empty. There are none if no layer attends.
std::vector<Cache> caches_of(const Schema& table, SavedLayout layout) {
  std::vector<Cache> caches;
  for (const StageInfo& stage : table.all()) {
    if (stage.kind != StageKind::cache) continue;
    if (stage.source && stage.source->layer != stage.id.layer) continue;  // it is another layer's
    const bool is_latent = stage.id.stage == Stage::latent_cache || stage.id.stage == Stage::rope_cache;
    const bool has_both = table.find({stage.id.layer, Stage::latent_cache}) != nullptr;
    if (has_both && is_latent != layout.latent) continue;
    caches.resize(layout.two_caches ? 2 : 1);
    Cache& cache = stage.reach > 0 ? caches.back() : caches.front();
    (stage.id.stage == Stage::v_cache ? cache.values : cache.keys[stage.id.layer]).push_back(&stage);
    cache.cells[stage.id] = {DType::f32, with_rows(0, stage.row)};
  }
  return caches;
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
  require(row.dtype == DType::f32, "a recurrent state is not in f32");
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
  const int64_t cells = std::ssize(read_positions(in, 0));
  require(cells <= 1, "it has several recurrent states");
  require(in.read() == 0, "its recurrent state is stored by column");
  in.read();  // the number of layers, of any kind
  for (const auto& [index, layer] : layers) read_row(in, cells, layer.windows, false, states);
  for (const auto& [index, layer] : layers) read_row(in, cells, layer.matrices, layer.by_value, states);
}

// Throws Misfit.
Contents parse(Cursor& in, const Model& model, const Schema& table, SavedLayout layout) {
  std::map<int, Recurrent> recurrent;
  for (const StageInfo& stage : table.all()) {
    if (stage.kind != StageKind::window && stage.kind != StageKind::accumulated) continue;
    Recurrent& layer = recurrent[stage.id.layer];
    (stage.kind == StageKind::window ? layer.windows : layer.matrices).push_back(&stage);
    layer.by_value = (model.layers[stage.id.layer].find<Rwkv6>() != nullptr) == layout.transposed;
  }

  // Some releases start with a magic number and the sequence's. Others start with a small count.
  if (Cursor(in).read() > UINT16_MAX) in.take(2 * sizeof(uint32_t));
  Contents contents{caches_of(table, layout)};
  for (Cache& cache : contents.caches) read_cache(in, layout, cache);
  if (!recurrent.empty()) read_recurrent(in, recurrent, contents.recurrent);
  require(in.left() == 0, "bytes are left over");
  return contents;
}

std::vector<SavedLayout> known_layouts() {
  std::vector<SavedLayout> layouts;
  for (const bool latent : {true, false}) {
    for (const bool two_caches : {false, true}) {
      for (const bool rotations : {false, true}) {
        for (const int cell_fields : {0, 2, 3})
          layouts.push_back({cell_fields, rotations, two_caches, latent});
      }
    }
  }
  return layouts;
}

}  // namespace

SavedLayout find_layout(Bytes saved, const Model& model, const Schema& table) {
  std::map<size_t, std::string> misfits;  // by the bytes left unread, so the first is of the best fit
  for (const SavedLayout layout : known_layouts()) {
    Cursor in(saved);
    try {
      parse(in, model, table, layout);
      return layout;
    } catch (const Misfit& misfit) {
      misfits.emplace(in.left(), misfit.what());
    }
  }
  refuse_saved_state(misfits.begin()->second);
}

States read_saved_state(Bytes saved, const Model& model, const Schema& table, SavedLayout layout) {
  Contents contents;
  try {
    Cursor in(saved);
    contents = parse(in, model, table, layout);
  } catch (const Misfit& misfit) {
    refuse_saved_state(misfit.what());
  }
  States states = std::move(contents.recurrent);
  for (Cache& cache : contents.caches) {
    if (!cache.positions.empty()) {
      check_positions(cache.positions);
      for (auto& [id, cells] : cache.cells) cells = by_position(cells, cache.positions, table.at(id));
    }
    states.merge(cache.cells);
  }
  return states;
}

}  // namespace firstdiff::llama
