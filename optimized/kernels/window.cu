#include "optimized/kernels/window.cuh"

namespace firstdiff::gpu {
namespace {

template <int N>
__global__ void store_windows(const StoreWindow p) {
  for_each_pack<N>(p.width, [&](int piece, int column) {
    const int last = p.batch.piece[piece].first_row + p.batch.piece[piece].length - 1;
    const BatchRow token = p.batch.row[last];
    store_window<N>(p.history, token, last, column, p.next);
  });
}

}  // namespace

void enqueue(const StoreWindow& params, const Device& device) {
  launch_packs(takes_packs(device, params.width, params.history, params.next), store_windows<kPack>,
               store_windows<1>, params.batch.pieces, params.width, device, params);
}

}  // namespace firstdiff::gpu
