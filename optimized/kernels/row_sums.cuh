// The inner loop of the tuned matrix-vector product: a block streams through consecutive rows of a matrix.
//
// Rows go in groups of four, which share each read of x from shared memory. An item is one quantised chunk,
// or two floating-point ones, of each row of a group. The block's threads take the items in order, so they
// read one contiguous stretch at a time whatever the length of a row: 640 threads have 80 KiB of bf16 or
// 45 KiB of Q4_0 in flight. Each team of eight threads leaves one partial sum for each of its rows.
#pragma once

#include "optimized/kernels/code_products.cuh"

namespace firstdiff::gpu {

constexpr int kGroupRows = Matrix::kSpareRows + 1;
constexpr int kTeam = 8;
// How far a block asks for weights ahead of its loads. On 132 multiprocessors that is 2 µs of an H100's
// bandwidth, which is about the gap between two kernels, and an eighth of its L2.
constexpr int kBytesAhead = 48 << 10;

// The items of one group. The host works these out, since a division costs a thread as much as 8 weights.
struct Items {
  unsigned places = 0;      // 0 if the rows are not made of whole items
  unsigned span = 0;        // `places`, raised to whole teams
  unsigned reciprocal = 0;  // i / span = i · reciprocal / 2^32, for any i in a block
  unsigned bytes = 0;       // of a group, for each of its span

  Items() = default;
  explicit Items(const Matrix& w) {
    const int values = w.coding.bits > 0 ? QuantisedChunk::kValues : w.type == DType::f32 ? 8 : 16;
    if (w.columns == 0 || w.columns % values != 0) return;
    places = w.columns / values;
    span = ceil_div(places, kTeam) * kTeam;
    reciprocal = UINT32_MAX / span + 1;
    bytes = ceil_div(kGroupRows * w.row_bytes, static_cast<int>(span));
  }
};

// A block's rows, which take less than 2 GiB.
struct RowRange {
  const std::byte* data;
  int rows;
  int row_bytes;
};

// One thread of the block asks for the first bytes of the range.
__device__ __forceinline__ void prefetch_rows(const RowRange& range) {
  if (thread_index() == 0) prefetch(range.data, min(range.rows * range.row_bytes, int{kBytesAhead}));
}

// Adds the products of one chunk of each row to `sums`.
template <class Format, int kRows>
__device__ __forceinline__ void add_products(const typename Format::Chunk (&chunks)[kRows], const float* x,
                                             Pack<kRows>& sums) {
  const auto add_quad = [&](int quad, Pack<kRows>& to) {
    const float4 v = reinterpret_cast<const float4*>(x)[quad];
    unrolled<kRows>([&](int r) {
      const Pack<4> w = Format::unscaled(chunks[r], quad);
      to[r] = to[r] + w[0] * v.x + w[1] * v.y + w[2] * v.z + w[3] * v.w;
    });
  };
  if constexpr (Format::kQuantised) {
    unrolled<2>([&](int part) {
      Pack<kRows> unscaled{};
      unrolled<4>([&](int quad) { add_quad(4 * part + quad, unscaled); });
      unrolled<kRows>([&](int r) { sums[r] += Format::scale(chunks[r], part) * unscaled[r]; });
    });
  } else {
    unrolled<Format::kChunk / 4>([&](int quad) { add_quad(quad, sums); });
  }
}

// Lanes 2 r and 2 r + 1 of a team get its total of sums[r]. Each step halves what a lane carries.
__device__ __forceinline__ float team_total(const Pack<kGroupRows>& sums) {
  const auto trade = [](int bit, float low, float high) {
    const bool upper = (lane_index() & bit) != 0;
    return (upper ? high : low) + __shfl_xor_sync(~0U, upper ? low : high, bit);
  };
  const float even = trade(4, sums[0], sums[2]), odd = trade(4, sums[1], sums[3]);
  const float sum = trade(2, even, odd);
  return sum + __shfl_xor_sync(~0U, sum, 1);
}

// The number by which check_kernels.py knows a format's loop. It has the same list.
template <class Format>
constexpr int kMarkOf = [] {
  using enum DType;
  constexpr DType kMarked[] = {q4_0, q4_1, q5_0, q5_1,   q8_0,   q2_k, q3_k,
                               q4_k, q5_k, q6_k, iq4_nl, iq4_xs, mxfp4};
  int number = 0;
  while (kMarked[number] != Format::kType) ++number;
  return number;
}();

// Row r of the range times x, which is spread in shared memory, is the sum of the span / kTeam values from
// partials[r · stride]. There must be room for whole groups, there and in the matrix. With kByCodes, x is as
// lift_and_sum left it.
template <class Format, bool kByCodes>
__device__ __forceinline__ void sum_rows(const Planes& planes, const Items& items, const RowRange& range,
                                         const float* x, float* partials, int stride) {
  constexpr int kChunks = Format::kQuantised ? 1 : 2;  // of a row in an item; two lie half a row apart
  // The rows that fit the registers together. Decoding a weight takes more of them than multiplying its code.
  constexpr int kRows = Format::kWide || (Format::kQuantised && !kByCodes) ? 2 : kGroupRows;
  const unsigned groups = ceil_div(range.rows, kGroupRows), row_bytes = range.row_bytes;
  const unsigned threads = thread_count(), all = groups * items.span;
  // Thread 0 asks for the range's bytes ahead of the loads, as many in each round as a round reads.
  const unsigned bytes = range.rows * row_bytes, round_bytes = threads * items.bytes;
  unsigned to_ask = thread_index() == 0 ? bytes : 0;
  // A span is whole teams, so a thread keeps its place in its team.
  float* own_partials = partials + thread_index() % kTeam / 2 * stride;
  const std::byte* data = range.data;
  if constexpr (kByCodes) {
    if constexpr (Format::kType == DType::q4_0 ||
                  Format::kType == DType::q4_1) {  // these have registers to spare
      to_ask = kept(to_ask);
      own_partials = kept_shared(own_partials);
      data = kept_global(data);
      x = kept_shared(x);
    }
  }

#pragma unroll 1
  for (unsigned first = 0, asked = kBytesAhead; first < all; first += threads, asked += round_bytes) {
    if constexpr (kByCodes) mark_code<kMarkOf<Format>>();
    const unsigned item = first + thread_index();
    const auto group = static_cast<unsigned>(uint64_t{item} * items.reciprocal >> 32);
    const unsigned top = group * kGroupRows, place = item - group * items.span;
    const auto chunk = [&](int c) { return place + c * items.places; };
    const auto chunk_of_x = [&](int c) {
      return x + (Format::kQuantised ? chunk(c) * spread<kPack>(Format::kChunk)
                                     : spread<kPack>(chunk(c) * Format::kChunk));
    };
    Pack<kGroupRows> sums{};
#pragma unroll 1
    for (int done = 0; done < kGroupRows && item < all && place < items.places; done += kRows) {
      typename Format::Chunk held[kChunks][kRows];
      unrolled<kRows>([&](int r) {
        const StreamedRow row{data, top + done + r, row_bytes};
        unrolled<kChunks>([&](int c) { held[c][r] = Format::read(planes, row, chunk(c)); });
      });
      // A quantised item takes as long to decode as to arrive, and meanwhile its thread has no load in
      // flight. This branch also keeps the compiler from putting off some loads until others have arrived.
      if (Format::kQuantised && done == 0 && asked < to_ask)
        prefetch(range.data + asked, static_cast<int>(min(bytes - asked, round_bytes)));
      Pack<kRows> fresh{};
      if constexpr (kByCodes) {
        fresh = code_products<Format>(held[0], chunk_of_x(0));
      } else {
        unrolled<kChunks>([&](int c) { add_products<Format>(held[c], chunk_of_x(c), fresh); });
      }
      sums = pack_of<kGroupRows>(
          [&](int r) { return r < kGroupRows - kRows ? sums[r + kRows] : fresh[r % kRows]; });
    }
    const float total = team_total(sums);
    if (item < all && thread_index() % 2 == 0) own_partials[top * stride + place / kTeam] = total;
  }
}

}  // namespace firstdiff::gpu
