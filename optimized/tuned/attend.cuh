// Attention over tiles of 64 cache rows, with an online softmax. The scores never leave the registers.
#pragma once

#include "optimized/kernels/attention.cuh"
#include "optimized/tuned/tile.cuh"

namespace firstdiff::gpu {

constexpr float kLog2E = 1.44269504f;

inline bool has_tuned_cache(const Attend& p) {
  const DType type = p.out.precision;
  const DType stored = p.k_cache.coding.kind == CacheCoding::none ? type : DType::f32;
  return is_tuned_size(p.head_size) && type != DType::f32 && p.shared_key.size == 0 &&
         are_wide(stored, {p.k_cache.rows, p.v_cache.rows}) && p.k_cache.slot_stride % 8 == 0 &&
         p.v_cache.slot_stride % 8 == 0 && p.gate_head_stride % 8 == 0;
}

// What a head's sink adds to Σ p, where p = 2^(score - top).
__device__ __forceinline__ float sink_weight(const Attend& p, int head, float top) {
  return p.sinks ? exp2f(p.sinks[head] * kLog2E - top) : 0.0f;
}

// One key and value head, from position `begin` up to `end`.
struct CacheSpan {
  int slot, source, begin, end;
};

// A warp's 16 queries, and kBlocks · 16 channels of their result. Each lane has a part of two queries.
template <DType kType, int kSize, int kBlocks>
struct OnlineSoftmax {
  int visible[2];                         // each one's visible_end; it sees some of the first tile
  Sums weighted[kBlocks] = {};            // Σ p v, with p = 2^(score - top)
  float top[2] = {-INFINITY, -INFINITY};  // scores are in units of ln 2
  float total[2] = {};                    // Σ p

  // The whole block calls this. Its first barrier also makes `queries` ready, be they stored or on their way.
  __device__ __forceinline__ void run(const Attend& p, const CacheSpan& span, AsyncCopies& copies,
                                      const Tile& queries, const Tile& keys, int first_block) {
    const Tile values = keys.after();
    const auto fetch = [&](const Tile& tile, const SlotRows& cache, int first) {
      const uint16_t* from = halves_at(cache.rows, 0, span.slot * cache.slot_stride + span.source * kSize);
      if (first < span.end && cache.coding.kind == CacheCoding::none) {
        tile.fetch_round(copies, from, cache, row_of(cache, first), span.end - first);
      } else if (first < span.end) {
        tile.decode_round(kType, cache, span.slot, span.source * kSize, row_of(cache, first),
                          span.end - first);
      }
      copies.commit();
    };
    fetch(keys, p.k_cache, span.begin);
    fetch(values, p.v_cache, span.begin);

    // Keys arrive while the values are in use, and values while the keys are.
    for (int first = span.begin; first < span.end; first += kTileRows) {
      copies.wait<1>();
      __syncthreads();
      Sums scores[kTileBlocks] = {};
#pragma unroll
      for (int c = 0; c < kSize / kBlockSide; ++c) {
        const Left q = queries.block<Left>(0, c);
#pragma unroll
        for (int t = 0; t < kTileBlocks; ++t) multiply<kType>(scores[t], q, keys.block<Right>(t, c));
      }
      __syncthreads();
      fetch(keys, p.k_cache, first + kTileRows);

      to_weights(scores, p, first);
      copies.wait<1>();
      __syncthreads();
#pragma unroll
      for (int t = 0; t < kTileBlocks; ++t) {
        const Left weights = narrow_block(kType, scores[t]);
#pragma unroll
        for (int c = 0; c < kBlocks; ++c) {
          multiply<kType>(weighted[c], weights, values.block<Right, true>(t, first_block + c));
        }
      }
      __syncthreads();
      fetch(values, p.v_cache, first + kTileRows);
    }
#pragma unroll
    for (float& sum : total) {
      sum += __shfl_xor_sync(~0U, sum, 1);
      sum += __shfl_xor_sync(~0U, sum, 2);
    }
  }

 private:
  // Replaces the scores of the tile at `first` by p, and brings the earlier sums to the new top.
  __device__ __forceinline__ void to_weights(Sums (&scores)[kTileBlocks], const Attend& p, int first) {
    if (p.softcap > 0) {
#pragma unroll
      for (Sums& block : scores) {
#pragma unroll
        for (float& score : block.x) score = tanhf(score * (p.scale / p.softcap));
      }
    }
    const float scale = p.softcap > 0 ? p.softcap : p.scale;
    const auto reach = static_cast<unsigned>(visible_count(p));
    float highest[2] = {top[0], top[1]}, rescale[2];
#pragma unroll
    for (int t = 0; t < kTileBlocks; ++t) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        // A later key has a negative age, which is large when it is unsigned.
        const int age = visible[Sums::half(i)] - 1 - first - (t * kBlockSide + Sums::column(i));
        const bool seen = static_cast<unsigned>(age) < reach;
        scores[t].x[i] = seen ? scores[t].x[i] * (scale * kLog2E) : -INFINITY;
        highest[Sums::half(i)] = fmaxf(highest[Sums::half(i)], scores[t].x[i]);
      }
    }
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      highest[h] = fmaxf(highest[h], __shfl_xor_sync(~0U, highest[h], 1));
      highest[h] = fmaxf(highest[h], __shfl_xor_sync(~0U, highest[h], 2));
      rescale[h] = exp2f(top[h] - highest[h]);
      top[h] = highest[h];
      total[h] *= rescale[h];
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int h = Sums::half(i);
#pragma unroll
      for (Sums& block : scores) total[h] += block.x[i] = exp2f(block.x[i] - top[h]);
#pragma unroll
      for (Sums& block : weighted) block.x[i] *= rescale[h];
    }
  }
};

}  // namespace firstdiff::gpu
