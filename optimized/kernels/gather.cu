#include "optimized/kernels/gather.h"

#include "optimized/kernels/dot.cuh"

namespace firstdiff::gpu {
namespace {

__global__ void gather(const Gather p) {
  const int row = static_cast<int>(blockIdx.x);
  decode_row(p.table, p.batch.row ? p.batch.row[row].token : row,
             [&](int column, float value) { emit(p.out, row, column, value); });
}

}  // namespace

void enqueue(const Gather& params, const Device& device) {
  const int threads = threads_for(params.table.columns, 16);
  launch(gather, dim3(params.batch.rows), dim3(threads), 0, stream_of(device), params);
}

}  // namespace firstdiff::gpu
