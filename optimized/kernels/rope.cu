#include "optimized/kernels/rope.cuh"

namespace firstdiff::gpu {
namespace {

// One warp for each row and head: the query heads, then the key heads.
template <int N>
__global__ void rope_and_cache(const __grid_constant__ RopeAndCache p) {
  const bool is_key = static_cast<int>(blockIdx.y) >= p.q.count;
  prefetch_rope(p);
  await_inputs();
  rope_head<N>(p, static_cast<int>(blockIdx.x), is_key,
               static_cast<int>(blockIdx.y) - (is_key ? p.q.count : 0), dynamic_shared<float>(),
               /*publish=*/true);
}

}  // namespace

void enqueue(const RopeAndCache& params, const Device& device) {
  launch_overlapped(takes_packs(device, params) ? rope_and_cache<kPack> : rope_and_cache<1>,
                    dim3(params.batch.rows, params.q.count + params.k.count), dim3(kLanes),
                    params.head_size * sizeof(float), device, params);
}

}  // namespace firstdiff::gpu
