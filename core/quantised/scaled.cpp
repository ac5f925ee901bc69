// A run of one row is decoded in three passes, each a loop that vectorises: its codes become levels, its
// groups' numbers become a scale and an offset, and the two are multiplied out.
#include "core/quantised/scaled.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <stdexcept>
#include <utility>

#include "core/load_value.h"
#include "core/quantised/eights.h"
#include "core/simd.h"

namespace firstdiff {
namespace {

constexpr int64_t kRun = 1024;  // columns at a time

using Ints = eights::EightInts;

const uint8_t* data_of(std::span<const std::byte> bytes) {
  return reinterpret_cast<const uint8_t*>(bytes.data());
}

int64_t words_for(int64_t count, int bits) { return (count * bits + 31) / 32; }

// Where AWQ keeps a row among the eight of its word.
int awq_place(int64_t row) { return static_cast<int>(row % 8 / 2 + row % 2 * 4); }

// The columns of a matrix of 32-bit words, as contiguous runs. Walking down one column would take a line of
// the processor's cache for each word, so each thread keeps the neighbours of the column that it last read.
class WordColumns {
 public:
  WordColumns(const uint8_t* words, int64_t height, int64_t width)
      : words_(words), height_(height), width_(width) {}

  // The result is valid until this thread's next call.
  const uint32_t* read(int64_t column, int64_t first, int64_t count) const {
    thread_local std::array<Tile, 2> tiles;  // two matrices are often compared row by row
    if (tiles[0].owner != id_) std::swap(tiles[0], tiles[1]);
    Tile& tile = tiles[0];
    const int64_t left = column / kWidth * kWidth, stride = height_ + kPadding;
    if (tile.owner != id_ || tile.left != left) {
      tile.owner = id_;
      tile.left = left;
      tile.words.resize(std::max<size_t>(tile.words.size(), kWidth * stride));
      tile.is_filled.assign(height_ / kPiece + 1, 0);
    }
    for (int64_t piece = first / kPiece; piece * kPiece < first + count; ++piece) {
      if (!std::exchange(tile.is_filled[piece], 1)) fill(tile, piece * kPiece, stride);
    }
    return &tile.words[(column - left) * stride + first];
  }

 private:
  static constexpr int64_t kWidth = 16, kPiece = 128, kPadding = 16, kAhead = 24;

  struct Tile {
    uint64_t owner = 0;
    int64_t left = 0;
    std::vector<uint32_t> words;     // [kWidth, height]
    std::vector<uint8_t> is_filled;  // for each kPiece of the height
  };

  // Four rows by four columns at a time, but for the matrix's edges.
  void fill(Tile& tile, int64_t top, int64_t stride) const {
    using Four = uint32_t __attribute__((vector_size(16)));
    const int64_t width = std::min(kWidth, width_ - tile.left), end = std::min(top + kPiece, height_);
    const int64_t row_bytes = 4 * width_;
    const uint8_t* in = words_ + 4 * tile.left;
    uint32_t* out = tile.words.data();
    int64_t row = top;
    for (; width == kWidth && row + 4 <= end; row += 4) {
      for (int64_t ahead = row + kAhead; ahead < std::min(row + kAhead + 4, height_); ++ahead) {
        __builtin_prefetch(in + ahead * row_bytes);
        __builtin_prefetch(in + ahead * row_bytes + 4 * kWidth - 1);
      }
      for (int64_t column = 0; column < kWidth; column += 4) {
        const auto load = [&](int i) { return load_value<Four>(in + (row + i) * row_bytes + 4 * column); };
        const auto low = [](Four a, Four b) { return __builtin_shufflevector(a, b, 0, 4, 1, 5); };
        const auto high = [](Four a, Four b) { return __builtin_shufflevector(a, b, 2, 6, 3, 7); };
        const Four a = low(load(0), load(2)), b = low(load(1), load(3));
        const Four c = high(load(0), load(2)), d = high(load(1), load(3));
        const Four columns[] = {low(a, b), high(a, b), low(c, d), high(c, d)};
        for (int i = 0; i < 4; ++i) std::memcpy(out + (column + i) * stride + row, &columns[i], sizeof(Four));
      }
    }
    for (; row < end; ++row) {
      for (int64_t column = 0; column < width; ++column)
        out[column * stride + row] = load_value<uint32_t>(in + row * row_bytes + 4 * column);
    }
  }

  static inline std::atomic<uint64_t> last_id{0};  // an address could be that of a matrix that is gone

  const uint8_t* words_;
  int64_t height_, width_;
  uint64_t id_ = ++last_id;
};

// Eight fields at a time. It reads up to 8 bytes beyond them.
template <bool kWide, bool kE2m1>
FIRSTDIFF_ALSO_AVX512 void unpack_fields(const uint8_t* __restrict in, int bits, int lowest, int64_t count,
                                         float* __restrict out) {
  const Ints shifts = (kWide ? Ints{0, 1, 2, 3, 0, 1, 2, 3} : Ints{0, 1, 2, 3, 4, 5, 6, 7}) * bits;
  const int mask = (1 << bits) - 1;
  for (int64_t i = 0; i < count; i += 8, in += bits) {
    Ints words = Ints{} + load_value<int32_t>(in);
    if constexpr (kWide) {  // the last four fields start half way through the bytes of the eight
      const Ints upper = (Ints{} + load_value<int32_t>(in + bits / 2)) >> bits % 2 * 4;
      words = eights::first_and_last_four(words, upper);
    }
    const Ints code = words >> shifts & mask;
    if constexpr (kE2m1) {  // as the bits of a float; the magnitudes below 2 stand for 0 and 0.5
      const Ints magnitude = code & 7, is_normal = magnitude > 1;
      const Ints level = ((magnitude << 22 & is_normal) + (0x3f00'0000 & (magnitude > 0))) |
                         ((code > 7) & std::numeric_limits<int32_t>::min());
      std::memcpy(out + i, &level, sizeof level);
    } else {
      const eights::EightFloats level = eights::as_floats(code + lowest);
      std::memcpy(out + i, &level, sizeof level);
    }
  }
}

// As from_e4m3, in fewer steps. Read as if it were normal, a subnormal x comes out as (x + 2^-6) / 2.
float load_e4m3(const uint8_t* in) {
  const int32_t byte = *in, magnitude = (byte & 0x7f) << 20;
  const auto normal = std::bit_cast<float>(magnitude + (120 << 23));
  const float subnormal = normal + normal - 0x1p-6F;
  const int32_t nan = magnitude == 0x07f0'0000 ? -1 : 0, sign = (byte & 0x80) << 24;
  return std::bit_cast<float>(std::bit_cast<int32_t>(subnormal < normal ? subnormal : normal) | nan | sign);
}

FIRSTDIFF_ALSO_AVX512 void unpack_nibble_of_each(const uint32_t* __restrict words, int place, int64_t count,
                                                 float* __restrict out) {
  for (int64_t i = 0; i < count; ++i) out[i] = static_cast<int32_t>(words[i] >> 4 * place & 15);
}

float from_signed_byte(int32_t byte) { return static_cast<int8_t>(byte); }

float from_e8m0(int32_t byte) {
  return std::bit_cast<float>(byte == 0 ? 0x0040'0000 : byte == 255 ? 0x7fc0'0000 : byte << 23);
}

template <auto kConvert>
float load_byte(const uint8_t* in) {
  return kConvert(*in);
}

template <auto kLoad, int kBytes>
FIRSTDIFF_ALSO_AVX512 void load_floats(const uint8_t* __restrict in, int64_t step, int64_t count,
                                       float* __restrict out) {
  if (step == 1) {
    for (int64_t i = 0; i < count; ++i) out[i] = kLoad(in + i * kBytes);
  } else {
    for (int64_t i = 0; i < count; ++i) out[i] = kLoad(in + i * step * kBytes);
  }
}

int size_of(GroupNumbers::Type type) {
  return type == GroupNumbers::f32 ? 4 : type <= GroupNumbers::bf16 ? 2 : 1;
}

void load_numbers(const GroupNumbers& numbers, int64_t first, int64_t step, int64_t count, float* out) {
  const uint8_t* in = data_of(numbers.bytes) + first * size_of(numbers.type);
  // clang-format off
  switch (numbers.type) {
    case GroupNumbers::f32:  return load_floats<load_value<float>, 4>(in, step, count, out);
    case GroupNumbers::f16:  return load_floats<load_f16, 2>(in, step, count, out);
    case GroupNumbers::bf16: return load_floats<load_bf16, 2>(in, step, count, out);
    case GroupNumbers::e4m3: return load_floats<load_e4m3, 1>(in, step, count, out);
    case GroupNumbers::e8m0: return load_floats<load_byte<from_e8m0>, 1>(in, step, count, out);
    case GroupNumbers::i8:   return load_floats<load_byte<from_signed_byte>, 1>(in, step, count, out);
  }
  // clang-format on
}

// The numbers of some groups of one row. `shifts` are zero points, or else offsets.
struct Factors {
  float *scales, *shifts;
};

// Each product is exact in float64, so it makes no difference whether it is fused with the sum.
template <bool kOffsets>
double weight_of(float level, float scale, float shift) {
  return kOffsets ? double{scale} * level + shift : double{scale} * (level - shift);
}

// The first group has `head` columns left.
template <bool kOffsets>
FIRSTDIFF_ALSO_AVX512 void multiply_groups(const float* __restrict levels, Factors factors, int64_t head,
                                           int64_t group, int64_t count, double* __restrict out) {
  for (int64_t g = 0, i = 0; i < count; ++g) {
    const int64_t end = std::min(count, head + g * group);
    const float scale = factors.scales[g], shift = factors.shifts[g];
    for (; i + 16 <= end; i += 16) {
#pragma GCC unroll 1
      for (int j = 0; j < 16; ++j) out[i + j] = weight_of<kOffsets>(levels[i + j], scale, shift);
    }
#pragma GCC unroll 1
    for (; i < end; ++i) out[i] = weight_of<kOffsets>(levels[i], scale, shift);
  }
}

// A group's scale and offset, which one load fetches together.
using Pair = double __attribute__((vector_size(16)));

FIRSTDIFF_ALSO_AVX512 void multiply_scattered(const float* __restrict levels, const Pair* __restrict pairs,
                                              const int32_t* __restrict groups, int64_t count,
                                              double* __restrict out) {
  using Doubles = double __attribute__((vector_size(32)));
  int64_t i = 0;
  for (; i + 4 <= count; i += 4) {
    const Doubles even = __builtin_shufflevector(pairs[groups[i]], pairs[groups[i + 2]], 0, 1, 2, 3);
    const Doubles odd = __builtin_shufflevector(pairs[groups[i + 1]], pairs[groups[i + 3]], 0, 1, 2, 3);
    const Doubles own{levels[i], levels[i + 1], levels[i + 2], levels[i + 3]};
    const Doubles values =
        __builtin_shufflevector(even, odd, 0, 4, 2, 6) * own + __builtin_shufflevector(even, odd, 1, 5, 3, 7);
    std::memcpy(out + i, &values, sizeof values);
  }
  for (; i < count; ++i) out[i] = pairs[groups[i]][0] * levels[i] + pairs[groups[i]][1];
}

class ScaledCodec : public Codec {
 public:
  ScaledCodec(ScaledMatrix matrix, std::shared_ptr<const Quantisation> quantisation)
      : m_(std::move(matrix)),
        quantisation_(std::move(quantisation)),
        scattered_(quantisation_->groups),
        groups_(m_.groups()),
        row_groups_(m_.row_groups()),
        line_bytes_(std::ssize(m_.codes) / (m_.matrices * m_.rows)),
        columns_(data_of(m_.codes), m_.packing == M::awq ? m_.columns : words_for(m_.columns, m_.bits),
                 m_.packing == M::awq ? m_.rows / 8 : m_.rows) {}

  const ScaledMatrix& matrix() const { return m_; }
  const Quantisation* quantisation() const override { return quantisation_.get(); }

  void decode(int64_t line, int64_t first, std::span<double> out) const override {
    std::vector<Pair> pairs;
    for_each_run(line, first, std::ssize(out), [&](const Run& run) {
      double* values = &out[run.first - first];
      if (!scattered_.empty()) {
        pairs.resize(groups_);
        for (int64_t g = 0; g < groups_; ++g)
          pairs[g] = Pair{run.factors.scales[g], -double{run.factors.shifts[g]} * run.factors.scales[g]};
        return multiply_scattered(run.levels, pairs.data(), &scattered_[run.first], run.count, values);
      }
      const auto multiply = m_.offsets.bytes.empty() ? multiply_groups<false> : multiply_groups<true>;
      multiply(run.levels, run.factors, m_.group - run.first % m_.group, m_.group, run.count, values);
    });
  }

  void take_apart(int64_t line, int64_t first, std::span<QuantisedValue> out) const override {
    for_each_run(line, first, std::ssize(out), [&](const Run& run) {
      for (int64_t i = 0, g = 0, next = m_.group - run.first % m_.group; i < run.count; ++i) {
        if (!scattered_.empty()) {
          g = scattered_[run.first + i];
        } else if (i == next) {
          ++g;
          next += m_.group;
        }
        const double scale = run.factors.scales[g], shift = run.factors.shifts[g];
        const double offset = !m_.offsets.bytes.empty() ? shift : shift == 0 ? 0 : -shift * scale;
        out[run.first - first + i] = {run.levels[i], scale, offset};
      }
    });
  }

 private:
  using M = ScaledMatrix;

  struct Run {
    int64_t first, count;
    const float* levels;
    Factors factors;  // from the group of `first` on; of the whole row if the groups are scattered
  };

  template <class Use>
  void for_each_run(int64_t line, int64_t first, int64_t count, Use use) const {
    if (line < 0 || line >= m_.matrices * m_.rows || first < 0 || count > m_.columns - first)
      throw std::out_of_range("decode: no such part of a quantised matrix");
    alignas(64) std::array<float, kRun + 40> levels;
    alignas(64) std::array<float, kRun> scales, shifts;
    Factors factors{scales.data(), shifts.data()};
    const bool is_scattered = !scattered_.empty();
    std::vector<float> many(is_scattered && groups_ > kRun ? 2 * groups_ : 0);
    if (!many.empty()) factors = {many.data(), &many[groups_]};
    if (is_scattered) read_factors(line, 0, groups_, factors);
    for (int64_t at = first; at < first + count; at += kRun) {
      const int64_t size = std::min(kRun, first + count - at), group = at / m_.group;
      if (!is_scattered) read_factors(line, group, (at + size - 1) / m_.group - group + 1, factors);
      use(Run{at, size, read_levels(line, at, size, levels.data()), factors});
    }
  }

  // Returns where in `out` the first of them is.
  const float* read_levels(int64_t line, int64_t first, int64_t count, float* out) const {
    if (m_.packing == M::awq) {
      unpack_nibble_of_each(columns_.read(line / 8, first, count), awq_place(line), count, out);
      return out;
    }
    // Whatever their width, 32 fields start a word.
    const bool is_bytes = m_.code != M::integer && m_.code != M::e2m1;
    const int64_t skipped = is_bytes ? 0 : first % 32, start = (first - skipped) * m_.bits / 8;
    const int64_t size = ((skipped + count) * m_.bits + 7) / 8;
    const uint8_t* in =
        m_.packing == M::by_rows
            ? row_bytes(line, start, size)
            : reinterpret_cast<const uint8_t*>(columns_.read(line, start / 4, (size + 3) / 4));
    if (m_.code == M::e4m3) load_floats<load_e4m3, 1>(in, 1, count, out);
    if (m_.code == M::e5m2) load_floats<load_byte<from_e5m2>, 1>(in, 1, count, out);
    if (m_.code == M::signed_byte) load_floats<load_byte<from_signed_byte>, 1>(in, 1, count, out);
    if (is_bytes) return out;

    constexpr int kBeyond = 16;  // that unpack_fields may read; a tile of columns_ has as much padding
    std::array<uint8_t, kRun + 32 + kBeyond> padded;
    if (m_.packing == M::by_rows && size + kBeyond > data_of(m_.codes) + m_.codes.size() - in) {
      std::fill_n(std::copy_n(in, size, padded.begin()), kBeyond, 0);
      in = padded.data();
    }
    const auto unpack = m_.code == M::e2m1 ? unpack_fields<false, true>
                        : m_.bits > 4      ? unpack_fields<true, false>
                                           : unpack_fields<false, false>;
    unpack(in, m_.bits, m_.lowest, skipped + count, out);
    return out + skipped;
  }

  // Callers go down the rows, and the processor does not foresee pieces that are a whole row apart.
  const uint8_t* row_bytes(int64_t line, int64_t start, int64_t size) const {
    constexpr int64_t kAhead = 3;
    const uint8_t* in = data_of(m_.codes) + line * line_bytes_ + start;
    for (int64_t at = 0; at < size && line + kAhead < m_.matrices * m_.rows; at += 64)
      __builtin_prefetch(in + kAhead * line_bytes_ + at);
    return in;
  }

  void read_factors(int64_t line, int64_t first, int64_t count, Factors out) const {
    const int64_t matrix = m_.matrices == 1 ? 0 : line / m_.rows, row = line - matrix * m_.rows;
    const int64_t step = m_.packing == M::by_rows ? 1 : m_.rows;
    int64_t at = first * step + row;
    if (m_.packing == M::by_rows)
      at = (matrix * row_groups_ + (m_.group_rows == 1 ? row : row / m_.group_rows)) * groups_ + first;
    if (std::ssize(m_.scales.bytes) == size_of(m_.scales.type)) at = 0;
    load_numbers(m_.scales, at, step, count, out.scales);
    if (!m_.global_scales.empty()) {
      const float global = m_.global_scales[matrix];
      for (float& scale : std::span(out.scales, count))
        scale = m_.global_divides ? scale / global : scale * global;
    }
    if (const GroupNumbers& shifts = m_.offsets.bytes.empty() ? m_.zero_points : m_.offsets;
        !shifts.bytes.empty())
      return load_numbers(shifts, at, step, count, out.shifts);
    if (!m_.packed_zero_points.empty()) return unpack_zero_points(matrix, row, first, count, out.shifts);
    std::fill_n(out.shifts, count, 0);
  }

  // GPTQ's first format has 1 subtracted from every field of a word at once, so a zero point of 0 borrows
  // from its neighbour, and adding the ones back carries. Fields of 3 bits wrap each by itself.
  void unpack_zero_points(int64_t matrix, int64_t row, int64_t first, int64_t count, float* out) const {
    const int64_t words = words_for(m_.rows, m_.bits);
    const int64_t bit = (m_.packing == M::awq ? row / 8 * 8 + awq_place(row) : row) * m_.bits;
    const int64_t word_step = m_.packing == M::by_rows ? groups_ : 1;
    const int64_t group_step = m_.packing == M::by_rows ? 1 : words;
    const uint8_t* in = data_of(m_.packed_zero_points) +
                        4 * (matrix * words * groups_ + bit / 32 * word_step + first * group_step);
    const uint32_t mask = (1U << m_.bits) - 1, shift = bit % 32;
    const bool carries = m_.zero_points_less_one && 32 % m_.bits == 0, straddles = shift + m_.bits > 32;
    const uint32_t to_word = carries ? ~0U / mask : 0, to_field = m_.zero_points_less_one && !carries ? 1 : 0;
    for (int64_t g = 0; g < count; ++g, in += g < count ? 4 * group_step : 0) {
      uint32_t field = (load_value<uint32_t>(in) + to_word) >> shift;
      if (straddles) field |= load_value<uint32_t>(in + 4 * word_step) << (32 - shift);
      out[g] = static_cast<int32_t>((field + to_field) & mask) + m_.lowest;
    }
  }

  ScaledMatrix m_;
  std::shared_ptr<const Quantisation> quantisation_;
  std::span<const int32_t> scattered_;
  int64_t groups_, row_groups_, line_bytes_;
  WordColumns columns_;
};

// The extremes of the exponent's range are left out of account: no real weight comes near them.
DType narrowest_type(const ScaledMatrix& m) {
  if (!m.offsets.bytes.empty() || !m.global_scales.empty() || m.scales.type == GroupNumbers::f32)
    return DType::f64;
  const bool is_float = m.code != ScaledMatrix::integer && m.code != ScaledMatrix::signed_byte;
  return is_float && size_of(m.scales.type) == 1 ? DType::bf16 : DType::f32;
}

}  // namespace

bool are_finite(const GroupNumbers& numbers) {
  const int64_t count = std::ssize(numbers.bytes) / size_of(numbers.type);
  std::array<float, kRun> run;
  int faults = 0;
  for (int64_t first = 0; first < count && faults == 0; first += kRun) {
    const int64_t size = std::min(kRun, count - first);
    load_numbers(numbers, first, 1, size, run.data());
    for (int64_t i = 0; i < size; ++i) faults += std::isfinite(run[i]) ? 0 : 1;
  }
  return faults == 0;
}

TensorView scaled_view(ScaledMatrix matrix, bool is_stack, std::shared_ptr<const Quantisation> quantisation) {
  TensorView view{narrowest_type(matrix), {matrix.rows, matrix.columns}};
  if (is_stack) view.shape.insert(view.shape.begin(), matrix.matrices);
  view.codec = std::make_shared<ScaledCodec>(std::move(matrix), std::move(quantisation));
  return view;
}

Quantisation describe(const ScaledMatrix& m, std::string name) {
  static const std::vector<double> kE4m3 = float8_levels(DType::f8_e4m3),
                                   kE5m2 = float8_levels(DType::f8_e5m2);
  Quantisation result{std::move(name), Quantisation::floats};
  if (m.code == ScaledMatrix::integer || m.code == ScaledMatrix::signed_byte) {
    result.kind = Quantisation::integers;
    result.levels = whole_levels(m.lowest, m.lowest + (1 << m.bits) - 1);
  } else {
    result.levels = m.code == ScaledMatrix::e2m1   ? e2m1_levels()
                    : m.code == ScaledMatrix::e4m3 ? kE4m3
                                                   : kE5m2;
  }
  result.group = m.groups() == 1 ? 0 : static_cast<int>(m.group);
  result.group_rows = m.row_groups() == 1 && m.group_rows > 1 ? 0 : static_cast<int>(m.group_rows);
  result.has_offsets = !m.offsets.bytes.empty();
  result.has_zero_points = !m.zero_points.bytes.empty() || !m.packed_zero_points.empty();
  return result;
}

const ScaledMatrix* scaled_matrix_of(const TensorView& view) {
  const auto* codec = dynamic_cast<const ScaledCodec*>(view.codec.get());
  return codec ? &codec->matrix() : nullptr;
}

}  // namespace firstdiff
