// Prefill's attention. A block has 64 queries of one head, and a warp 16 of them.
#include "optimized/tuned/attend.cuh"

namespace firstdiff::gpu {
namespace {

// The grid is [head, place]. Heads that share their keys run together, and the longest tiles start first.
template <DType kType, int kSize>
__global__ void __launch_bounds__(kTileThreads) attend_tiles(const Attend p) {
  const int head = static_cast<int>(blockIdx.x), first = warp_index() * kBlockSide;
  const BatchPiece tile = tile_in_place(p.batch, static_cast<int>(gridDim.y - 1 - blockIdx.y));
  if (tile.length <= 0) return;

  const Tile all_queries{dynamic_shared<uint16_t>(), kSize}, mine = all_queries.after(first);
  AsyncCopies copies;
  all_queries.fetch(copies, halves_at(p.q, tile.first_row, head * kSize), p.q.stride, tile.length);

  const auto visible = [&](int row) {
    return visible_end(p, p.batch.row[tile.first_row + min(row, tile.length - 1)]);
  };
  int end = max(visible(lane_index()), visible(lane_index() + kLanes));
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2) end = max(end, __shfl_xor_sync(~0U, end, step));
  OnlineSoftmax<kType, kSize, kSize / kBlockSide> softmax{
      {visible(first + Sums::row(0)), visible(first + Sums::row(2))}};
  softmax.run(p, {tile.slot, source_head(p.map, head), visible_begin(p, visible(0)), end}, copies, mine,
              all_queries.after(), 0);

  // The result takes the place of the warp's queries, so that it can leave 16 bytes at a time.
  const float inverse[2] = {1.0f / (softmax.total[0] + sink_weight(p, head, softmax.top[0])),
                            1.0f / (softmax.total[1] + sink_weight(p, head, softmax.top[1]))};
#pragma unroll
  for (int c = 0; c < kSize / kBlockSide; ++c) {
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
      const float *pair = softmax.weighted[c].x + i, factor = inverse[Sums::half(i)];
      *reinterpret_cast<unsigned*>(mine.at(Sums::row(i), c * kBlockSide + Sums::column(i))) =
          narrow_pair(kType, pair[0] * factor, pair[1] * factor);
    }
  }
  __syncwarp();
  for (int i = lane_index() * 8; i < min(tile.length - first, kBlockSide) * kSize; i += kLanes * 8) {
    const int row = tile.first_row + first + i / kSize, channel = i % kSize;
    const uint4 y = *reinterpret_cast<const uint4*>(mine.at(i / kSize, channel));
    emit_bits(p.out, row, head * kSize + channel, y);
    if (!p.gate.data) continue;
    emit_bits(p.gated, row, head * kSize + channel,
              open_gate(kType, y, halves_at(p.gate, row, head * p.gate_head_stride + channel)));
  }
}

}  // namespace

bool attend_in_tiles(const Attend& params, const Device& device) {
  const DType type = params.out.precision;
  const int shared_bytes = 3 * Tile::bytes(params.head_size);
  if (!has_tuned_cache(params) || shared_bytes > device.shared_limit() ||
      !are_wide(type, {params.q, params.gate, params.out.buffer, params.out.tap, params.gated.buffer,
                       params.gated.tap})) {
    return false;
  }
  const auto kernel = with_tuned_size(params.head_size, [&](auto size) {
    return type == DType::bf16 ? attend_tiles<DType::bf16, size> : attend_tiles<DType::f16, size>;
  });
  launch_with_shared(kernel, dim3(params.map.heads, tile_places(params.batch.rows, params.batch.pieces)),
                     kTileThreads, shared_bytes, device, params);
  return true;
}

}  // namespace firstdiff::gpu
