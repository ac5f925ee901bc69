#include "optimized/memory/repack.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>

namespace firstdiff::gpu {
namespace {

constexpr int kChunkValues = 32;
constexpr int kSectorBytes = 32;  // the unit in which a GPU reads memory

// The size of an entry in each plane.
struct EntryBytes {
  int low, high, factors, groups;

  explicit EntryBytes(const Coding& coding)
      : low(coding.bits < 4 ? 8 : 16),
        high(4 * coding.bits - low),
        factors(coding.scales == Scales::e8m0                    ? 1
                : coding.minimum || coding.scales == Scales::f32 ? 4
                                                                 : 2),
        groups(coding.scales == Scales::by_half    ? 2
               : coding.scales == Scales::by_chunk ? 1 + coding.minimum
                                                   : 0) {}
};

// 2^this chunks share their factors.
int sharing_bits(const Matrix& layout) {
  return EntryBytes(layout.coding).groups > 0 ? 3 : layout.planes.run_bits;
}

uint32_t word_at(const uint8_t* bytes, int index) {
  uint32_t word = 0;
  std::memcpy(&word, bytes + 4 * index, sizeof(word));
  return word;
}

constexpr uint32_t in_each_byte(uint32_t byte) { return byte * 0x01010101U; }

using Words = std::array<uint32_t, 4>;

// Packs `count` bits of each of 32 bytes, which lie `shift` bits up.
Words packed_bits(const uint8_t* bytes, int shift, int count) {
  Words packed{};
  for (int word = 0; word < 8; ++word) {
    const uint32_t bits = word_at(bytes, word) >> shift & in_each_byte((1 << count) - 1);
    packed[word * count / 8] |= bits << (word * count % 8);
  }
  return packed;
}

// A chunk's entry in each plane.
struct Entries {
  Words low{}, high{};
  const void* factors = nullptr;
  std::array<uint8_t, 2> groups{};

  // From 32 bytes that have the low bits of one value each, `shift` bits up.
  void take_nibbles(const uint8_t* bytes, int shift) {
    const auto nibbles = [&](int word) { return word_at(bytes, word) >> shift & in_each_byte(15); };
    for (int word = 0; word < 4; ++word) low[word] = nibbles(word) | nibbles(word + 4) << 4;
  }
  // From 16 bytes whose low nibbles come first, for a table of levels.
  void take_table_codes(const uint8_t* bytes) {
    for (int i = 0; i < kChunkValues; ++i) low[i / 8] |= (bytes[i % 16] >> i / 16 * 4 & 15U) << i % 8 * 4;
  }

  void put(const Matrix& layout, int chunk, std::byte* row) const {
    const EntryBytes sizes(layout.coding);
    const auto put_entry = [&](int plane, int entry, const void* from, int bytes) {
      std::memcpy(row + plane + entry * bytes, from, bytes);
    };
    put_entry(0, chunk, low.data(), sizes.low);
    put_entry(layout.planes.high, chunk, high.data(), sizes.high);
    put_entry(layout.planes.factors, chunk >> sharing_bits(layout), factors, sizes.factors);
    put_entry(layout.planes.groups, chunk, groups.data(), sizes.groups);
  }
};

// Q4_0, Q4_1, Q5_0, Q5_1: d, [m], [32 fifth bits], 16 bytes of nibbles. Q8_0: d, 32 signed bytes.
Entries from_small_block(const uint8_t* block, const Coding& coding) {
  Entries entries{.factors = block};
  const uint8_t* next = block + EntryBytes(coding).factors;
  if (coding.bits == 5) {
    const uint32_t fifth = word_at(next, 0);
    for (int word = 0; word < 8; ++word) {  // the product moves bit j to byte j
      entries.high[0] |= ((fifth >> 4 * word & 15) * 0x204081 & in_each_byte(1)) << word;
    }
    next += sizeof(fifth);
  }
  const uint32_t signs = coding.bits == 8 ? in_each_byte(0x80) : 0;
  for (int word = 0; word < 4; ++word) {
    entries.low[word] = word_at(next, word) ^ signs;
    if (coding.bits == 8) entries.high[word] = word_at(next, word + 4) ^ signs;
  }
  return entries;
}

// Q2_K: 16 bytes of multipliers, 64 bytes of bit pairs, d, m.
Entries from_two_bit_block(const uint8_t* block, int j) {
  return {.low = packed_bits(block + 16 + j / 4 * 32, j % 4 * 2, 2),
          .factors = block + 80,
          .groups = {block[2 * j], block[2 * j + 1]}};
}

// Q3_K: 32 bytes of third bits, 64 bytes of bit pairs, 12 bytes of 6-bit multipliers that are 32 too large,
// d.
Entries from_three_bit_block(const uint8_t* block, int j) {
  const auto multiplier = [&](int i) {
    const int low = block[96 + i % 8] >> i / 8 * 4 & 15, top = block[104 + i % 4] >> i / 4 * 2 & 3;
    return static_cast<uint8_t>(16 * top + low - 32);
  };
  return {packed_bits(block + 32 + j / 4 * 32, j % 4 * 2, 2),
          packed_bits(block, j, 1),
          block + 108,
          {multiplier(2 * j), multiplier(2 * j + 1)}};
}

// Q4_K, Q5_K: d, m, 12 bytes of 6-bit multipliers, [32 bytes of fifth bits], 128 bytes of nibbles.
Entries from_grouped_block(const uint8_t* block, int j, const Coding& coding) {
  Entries entries{.factors = block};
  const uint8_t* s = block + 4;
  entries.groups[0] = j < 4 ? s[j] & 63 : (s[j + 4] & 15) | (s[j - 4] >> 6) << 4;
  entries.groups[1] = j < 4 ? s[j + 4] & 63 : s[j + 4] >> 4 | (s[j] >> 6) << 4;
  if (coding.bits == 5) entries.high = packed_bits(block + 16, j, 1);
  entries.take_nibbles(block + (coding.bits == 5 ? 48 : 16) + j / 2 * 32, j % 2 * 4);
  return entries;
}

// Q6_K: 128 bytes of nibbles, 64 bytes of bit pairs, 16 signed multipliers, d.
Entries from_six_bit_block(const uint8_t* block, int j) {
  Entries entries{.factors = block + 208, .groups = {block[192 + 2 * j], block[193 + 2 * j]}};
  entries.take_nibbles(block + j / 4 * 64 + j % 2 * 32, j % 4 / 2 * 4);
  entries.high = packed_bits(block + 128 + j / 4 * 32, j % 4 * 2, 2);
  return entries;
}

// IQ4_NL and MXFP4: the scale, 16 bytes of nibbles. IQ4_XS: d, the top pairs and then the low nibbles of
// eight multipliers that are 32 too large, 128 bytes of nibbles.
Entries from_table_block(const uint8_t* block, int j, const Coding& coding) {
  Entries entries{.factors = block};
  if (coding.scales != Scales::by_chunk) {
    entries.take_table_codes(block + EntryBytes(coding).factors);
    return entries;
  }
  const int low = block[4 + j / 2] >> j % 2 * 4 & 15, top = block[2 + j / 4] >> j % 4 * 2 & 3;
  entries.groups[0] = 16 * top + low - 32;
  entries.take_table_codes(block + 8 + 16 * j);
  return entries;
}

// Chunk j of a GGUF block.
Entries from_block(const uint8_t* block, int j, const Coding& coding) {
  if (coding.levels != Levels::integers) return from_table_block(block, j, coding);
  if (coding.scales == Scales::f16) return from_small_block(block, coding);
  if (coding.bits == 2) return from_two_bit_block(block, j);
  if (coding.bits == 3) return from_three_bit_block(block, j);
  return coding.bits == 6 ? from_six_bit_block(block, j) : from_grouped_block(block, j, coding);
}

bool has_blocks(const TensorView& weight) { return !weight.codec && info(weight.dtype).block_elements > 1; }

void repack_blocks(const TensorView& weight, int64_t row, const Matrix& layout, std::byte* out) {
  const auto* in = reinterpret_cast<const uint8_t*>(weight.bytes.data()) + row * weight.row_bytes();
  const int bits = sharing_bits(layout), block_bytes = info(layout.type).block_bytes;
  for (int chunk = 0; chunk < layout.columns / kChunkValues; ++chunk) {
    from_block(in + (chunk >> bits) * block_bytes, chunk % (1 << bits), layout.coding)
        .put(layout, chunk, out);
  }
}

// The code of a finite level of a small floating-point type; nothing for any other number.
std::optional<uint32_t> float_code(Levels levels, double level) {
  struct Form {
    int bits, fraction_bits, bias;
    double largest, per_step;  // per_step is one over the least subnormal
  };
  const Form form = levels == Levels::e2m1   ? Form{4, 1, 1, 6, 2}
                    : levels == Levels::e4m3 ? Form{8, 3, 7, 448, 0x1p9}
                                             : Form{8, 2, 15, 57344, 0x1p16};
  const double size = std::abs(level), steps = size * form.per_step;
  if (!(size <= form.largest)) return std::nullopt;
  const uint32_t sign = std::signbit(level) ? 1U << (form.bits - 1) : 0;
  if (steps < 1 << form.fraction_bits) {
    const auto whole = static_cast<uint32_t>(steps);
    return whole == steps ? std::optional(sign | whole) : std::nullopt;
  }
  const int dropped = 52 - form.fraction_bits;
  const uint64_t bits = std::bit_cast<uint64_t>(size) - (static_cast<uint64_t>(1023 - form.bias) << 52);
  if (std::countr_zero(bits) < dropped) return std::nullopt;
  return sign | static_cast<uint32_t>(bits >> dropped);
}

// The bytes of a scale's entry, if they hold it exactly.
std::optional<uint32_t> scale_bits(Scales scales, double scale) {
  if (scales == Scales::e8m0) {
    int exponent = 0;
    if (std::frexp(scale, &exponent) != 0.5 || exponent < -126 || exponent > 128) return std::nullopt;
    return exponent + 126;
  }
  // The kernels multiply an e4m3's scale by 256.
  if (!(std::abs(scale) < 0x1p119) || static_cast<float>(scale) != scale) return std::nullopt;
  return std::bit_cast<uint32_t>(static_cast<float>(scale));
}

// FP4 and FP8, whatever the checkpoint's layout.
bool repack_factors(std::span<const QuantisedValue> row, const Matrix& layout, std::byte* out) {
  const Coding& coding = layout.coding;
  const int per_word = 32 / coding.bits, run_bits = layout.planes.run_bits;
  for (int chunk = 0; chunk < layout.columns / kChunkValues; ++chunk) {
    const double scale = row[(chunk >> run_bits << run_bits) * kChunkValues].scale;
    const std::optional<uint32_t> factor = scale_bits(coding.scales, scale);
    if (!factor) return false;
    Entries entries{.factors = &*factor};
    for (int i = 0; i < kChunkValues; ++i) {
      const QuantisedValue& value = row[chunk * kChunkValues + i];
      const std::optional<uint32_t> code = float_code(coding.levels, value.level);
      if (!code || value.scale != scale || value.offset != 0) return false;
      const int word = i / per_word;
      (word < 4 ? entries.low : entries.high)[word % 4] |= *code << i % per_word * coding.bits;
    }
    entries.put(layout, chunk, out);
  }
  return true;
}

// FP4 or FP8, if the weight has their levels and whole chunks share a scale.
std::optional<DType> small_float_type(const TensorView& weight) {
  const Quantisation* how = weight.quantisation();
  if (!how || how->group % kChunkValues != 0) return std::nullopt;
  for (const DType type : {DType::mxfp4, DType::f8_e4m3, DType::f8_e5m2}) {
    if (how->levels == quantisation_of(type)->levels) return type;
  }
  return std::nullopt;
}

}  // namespace

std::optional<Matrix> quantised_layout(const TensorView& weight) {
  const DType type = has_blocks(weight) ? weight.dtype : small_float_type(weight).value_or(DType::f32);
  Matrix layout{.rows = static_cast<int>(weight.rows()),
                .columns = static_cast<int>(weight.row_elements()),
                .type = type,
                .coding = coding_of(type)};
  if (layout.coding.bits == 0 || layout.columns % kChunkValues != 0) return std::nullopt;

  const int chunks = layout.columns / kChunkValues;
  Planes& planes = layout.planes;
  if (layout.coding.scales == Scales::f32) {
    const unsigned run = weight.quantisation()->group / kChunkValues;
    planes.run_bits = std::countr_zero(run > 0 ? run : std::bit_ceil<unsigned>(chunks));
  }
  const EntryBytes sizes(layout.coding);
  planes.high = sizes.low * chunks;
  planes.factors = planes.high + sizes.high * chunks;
  planes.groups = planes.factors + sizes.factors * (((chunks - 1) >> sharing_bits(layout)) + 1);
  const int used = planes.groups + sizes.groups * chunks;
  layout.row_bytes = (used + kSectorBytes - 1) / kSectorBytes * kSectorBytes;
  return layout;
}

bool repack(const TensorView& weight, const Matrix& layout, std::span<std::byte> out) {
  const bool blocks = has_blocks(weight);
  if (blocks ? weight.dtype != layout.type : small_float_type(weight) != layout.type) return false;
  std::vector<QuantisedValue> factors(blocks ? 0 : layout.columns);
  for (int64_t row = 0; row < weight.rows(); ++row) {
    std::byte* to = &out[row * layout.row_bytes];
    if (blocks) {
      repack_blocks(weight, row, layout, to);
    } else {
      weight.take_apart(row, 0, factors);
      if (!repack_factors(factors, layout, to)) return false;
    }
  }
  return true;
}

}  // namespace firstdiff::gpu
