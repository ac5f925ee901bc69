#include "optimized/kernels/window.cuh"

namespace firstdiff::gpu {
namespace {

__global__ void store_windows(const StoreWindow p) {
  for_each_element(p.width, [&](int piece, int column) {
    const int last = p.batch.piece[piece].first_row + p.batch.piece[piece].length - 1;
    store_window(p.history, p.batch.row[last], last, column, p.next);
  });
}

}  // namespace

void enqueue(const StoreWindow& params, const Device& device) {
  launch_elements(store_windows, params.batch.pieces, params.width, device, params);
}

}  // namespace firstdiff::gpu
