#include "optimized/kernels/cache.h"

#include "optimized/kernels/cache.cuh"

namespace firstdiff::gpu {
namespace {

__global__ void decode_cache(const DecodeCache p) {
  for_each_element(p.width, [&](int row, int column) {
    store(p.out, row, column, load_coded(p.cache, p.slot, row, column));
  });
}

}  // namespace

void enqueue(const DecodeCache& params, const Device& device) {
  if (params.rows > 0) launch_elements(decode_cache, params.rows, params.width, device, params);
}

}  // namespace firstdiff::gpu
