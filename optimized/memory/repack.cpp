#include "optimized/memory/repack.h"

#include <array>
#include <cstring>

namespace firstdiff::gpu {
namespace {

constexpr int kChunkValues = 32;
constexpr int kSectorBytes = 32;  // the unit in which a GPU reads memory

Coding coding_of(DType type) {
  // clang-format off
  switch (type) {
    case DType::q4_0: return {4, false, false};
    case DType::q4_1: return {4, true, false};
    case DType::q5_0: return {5, false, false};
    case DType::q5_1: return {5, true, false};
    case DType::q8_0: return {8, false, false};
    case DType::q4_k: return {4, true, true};
    case DType::q5_k: return {5, true, true};
    case DType::q6_k: return {6, false, true};
    default: return {};
  }
  // clang-format on
}

int factor_bytes(const Coding& coding) { return coding.minimum ? 4 : 2; }
int high_bytes(const Coding& coding) { return 4 * (coding.bits - 4); }

uint32_t word_at(const uint8_t* bytes, int index) {
  uint32_t word = 0;
  std::memcpy(&word, bytes + 4 * index, sizeof(word));
  return word;
}

constexpr uint32_t in_each_byte(uint32_t byte) { return byte * 0x01010101U; }

// A chunk's entry in each plane.
struct Entries {
  std::array<uint32_t, 4> low{}, high{};
  const uint8_t* factors = nullptr;
  std::array<uint8_t, 2> groups{};

  // From 32 bytes that have the low bits of one value each, `shift` bits up.
  void take_nibbles(const uint8_t* bytes, int shift) {
    const auto nibbles = [&](int word) { return word_at(bytes, word) >> shift & in_each_byte(15); };
    for (int word = 0; word < 4; ++word) low[word] = nibbles(word) | nibbles(word + 4) << 4;
  }
  // Likewise, for the `count` bits above those.
  void take_high_bits(const uint8_t* bytes, int shift, int count) {
    for (int word = 0; word < 8; ++word) {
      const uint32_t bits = word_at(bytes, word) >> shift & in_each_byte((1 << count) - 1);
      high[word * count / 8] |= bits << (word * count % 8);
    }
  }
};

// Q4_0, Q4_1, Q5_0, Q5_1: d, [m], [32 fifth bits], 16 bytes of nibbles. Q8_0: d, 32 signed bytes.
Entries from_small_block(const uint8_t* block, const Coding& coding) {
  Entries entries{.factors = block};
  const uint8_t* next = block + factor_bytes(coding);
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

// Q4_K, Q5_K: d, m, 12 bytes of 6-bit multipliers, [32 bytes of fifth bits], 128 bytes of nibbles.
Entries from_grouped_block(const uint8_t* block, int j, const Coding& coding) {
  Entries entries{.factors = block};
  const uint8_t* s = block + 4;
  entries.groups[0] = j < 4 ? s[j] & 63 : (s[j + 4] & 15) | (s[j - 4] >> 6) << 4;
  entries.groups[1] = j < 4 ? s[j + 4] & 63 : s[j + 4] >> 4 | (s[j] >> 6) << 4;
  if (coding.bits == 5) entries.take_high_bits(block + 16, j, 1);
  entries.take_nibbles(block + (coding.bits == 5 ? 48 : 16) + j / 2 * 32, j % 2 * 4);
  return entries;
}

// Q6_K: 128 bytes of nibbles, 64 bytes of bit pairs, 16 signed multipliers, d.
Entries from_six_bit_block(const uint8_t* block, int j) {
  Entries entries{.factors = block + 208, .groups = {block[192 + 2 * j], block[193 + 2 * j]}};
  entries.take_nibbles(block + j / 4 * 64 + j % 2 * 32, j % 4 / 2 * 4);
  entries.take_high_bits(block + 128 + j / 4 * 32, j % 4 * 2, 2);
  return entries;
}

void repack_row(const uint8_t* in, const Matrix& layout, std::byte* out) {
  const Coding& coding = layout.coding;
  const int block_bytes = info(layout.type).block_bytes;
  for (int chunk = 0; chunk < layout.columns / kChunkValues; ++chunk) {
    const int index = coding.grouped ? chunk / 8 : chunk;
    const uint8_t* block = in + index * block_bytes;
    const Entries entries = !coding.grouped  ? from_small_block(block, coding)
                            : coding.minimum ? from_grouped_block(block, chunk % 8, coding)
                                             : from_six_bit_block(block, chunk % 8);
    const auto put = [&](int plane, int entry, const void* from, int bytes) {
      std::memcpy(out + plane + entry * bytes, from, bytes);
    };
    put(0, chunk, entries.low.data(), sizeof(entries.low));
    if (coding.bits > 4) put(layout.planes.high, chunk, entries.high.data(), high_bytes(coding));
    put(layout.planes.factors, index, entries.factors, factor_bytes(coding));
    if (coding.grouped) put(layout.planes.groups, chunk, entries.groups.data(), sizeof(entries.groups));
  }
}

}  // namespace

Matrix device_layout(const TensorView& weight) {
  Matrix layout{.row_bytes = weight.row_bytes(),
                .rows = static_cast<int>(weight.rows()),
                .columns = static_cast<int>(weight.row_elements()),
                .type = weight.dtype,
                .coding = coding_of(weight.dtype)};
  const Coding& coding = layout.coding;
  if (coding.bits == 0) return layout;

  const int chunks = layout.columns / kChunkValues;
  Planes& planes = layout.planes;
  planes.high = 16 * chunks;
  planes.factors = planes.high + high_bytes(coding) * chunks;
  planes.groups = planes.factors + factor_bytes(coding) * (coding.grouped ? chunks / 8 : chunks);
  const int used = planes.groups + (coding.grouped ? 2 * chunks : 0);
  layout.row_bytes = (used + kSectorBytes - 1) / kSectorBytes * kSectorBytes;
  return layout;
}

void repack(const TensorView& weight, const Matrix& layout, std::span<std::byte> out) {
  const auto* in = reinterpret_cast<const uint8_t*>(weight.bytes.data());
  const int64_t stored_bytes = weight.row_bytes();
  for (int64_t row = 0; row < weight.rows(); ++row) {
    repack_row(in + row * stored_bytes, layout, &out[row * layout.row_bytes]);
  }
}

}  // namespace firstdiff::gpu
