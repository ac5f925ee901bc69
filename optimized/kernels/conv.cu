#include "optimized/kernels/conv.h"

#include "optimized/kernels/window.cuh"

namespace firstdiff::gpu {
namespace {

__global__ void conv(const Conv p) {
  for_each_element(p.width, [&](int row, int channel) {
    const BatchRow token = p.batch.row[row];
    float sum = 0;
    for (int j = 0; j < p.taps; ++j) {
      sum += p.weight[channel * p.channel_stride + j * p.tap_stride] *
             look_back(p.history, token, row, p.taps - 1 - j, channel);
    }
    emit(p.out, row, channel, silu(sum));
    store_window(p.history, token, row, channel, p.next);
  });
}

}  // namespace

void enqueue(const Conv& params, const Device& device) {
  launch_elements(conv, params.batch.rows, params.width, device, params);
}

}  // namespace firstdiff::gpu
