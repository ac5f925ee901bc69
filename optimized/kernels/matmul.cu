#include "optimized/kernels/matmul.h"

#include "optimized/kernels/few_rows.h"
#include "optimized/kernels/gather.h"
#include "optimized/kernels/projection.cuh"

namespace firstdiff::gpu {
namespace {

template <int N>
__global__ void finish_products(const MatMul p) {
  for_each_pack<N>(p.projection.weight.rows, [&](int row, int column) {
    finish(p.projection, row, column, fetch<N>(p.products, row, column).values());
  });
}

cudaDataType_t blas_type(DType type) {
  if (type == DType::f32) return CUDA_R_32F;
  return type == DType::bf16 ? CUDA_R_16BF : CUDA_R_16F;
}

}  // namespace

void enqueue(const MatMul& params, const Device& device) {
  const Projection& projection = params.projection;
  const Matrix& weight = projection.weight;
  const Rows& x = projection.input;
  if (weight.type != x.type && !params.converted.data)
    return enqueue(FewRows{params.rows, 1, {projection}, x.type}, device);
  const void* w = weight.data;
  if (weight.type != x.type) {
    enqueue(Gather{{.rows = weight.rows}, weight, {x.type, params.converted}}, device);
    w = params.converted.data;
  }

  MatMul rest = params;
  const bool direct = !params.products.data;
  if (direct) rest.products = projection.out.buffer;
  const Rows& y = rest.products;

  // Row-major Y = X Wᵀ is column-major Yᵀ = W Xᵀ, and the bytes of W read as Wᵀ there.
  const float one = 1, zero = 0;
  require_success(
      cublasGemmEx(device.handles().blas.get(), CUBLAS_OP_T, CUBLAS_OP_N, weight.rows, params.rows,
                   weight.columns, &one, w, blas_type(x.type), weight.columns, x.data, blas_type(x.type),
                   static_cast<int>(x.stride), &zero, y.data, blas_type(y.type), static_cast<int>(y.stride),
                   CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT),
      "cublasGemmEx");
  if (direct) rest.projection.out.buffer = {};
  if (!direct || projection.out.tap.data || projection.addend.data) {
    const bool packed = takes_packs(device, weight.rows, y) && can_finish_packs(projection);
    launch_packs(packed, finish_products<kPack>, finish_products<1>, params.rows, weight.rows, device, rest);
  }
}

}  // namespace firstdiff::gpu
