#include "optimized/kernels/swiglu.h"

#include "optimized/kernels/math.cuh"
#include "optimized/kernels/views.cuh"

namespace firstdiff::gpu {
namespace {

__global__ void swiglu(const SwiGlu p) {
  for_each_element(p.width, [&](int row, int column) {
    emit(p.out, row, column, silu(load(p.gate, row, column)) * load(p.up, row, column));
  });
}

}  // namespace

void enqueue(const SwiGlu& params, const Device& device) {
  launch_elements(swiglu, params.rows, params.width, device, params);
}

}  // namespace firstdiff::gpu
