#include "optimized/kernels/gather.h"

#include "optimized/kernels/formats.cuh"

namespace firstdiff::gpu {
namespace {

template <int N>
__global__ void gather(const Gather p) {
  for_each_pack<N>(p.table.columns, [&](int row, int column) {
    const int64_t source = p.batch.row ? p.batch.row[row].token : row;
    const Pack<N> x = decode_pack<N>(p.table, p.table.data + source * p.table.row_bytes, column);
    emit(p.out, row, column, pack_of<N>([&](int i) { return p.scale * x[i]; }));
  });
}

}  // namespace

void enqueue(const Gather& params, const Device& device) {
  launch_packs(takes_packs(device, params.table, params.out), gather<kPack>, gather<1>, params.batch.rows,
               params.table.columns, device, params);
}

}  // namespace firstdiff::gpu
