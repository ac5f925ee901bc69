// Prints what the emulator's own operations cost on this CPU. None of it says anything about a GPU.
#include <cublas_v2.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <ctime>

#include "optimized/gpu/launch.h"

namespace {

using namespace firstdiff::gpu;

constexpr int kThreads = 256, kBlocks = 100, kRounds = 100;
constexpr int kRows = 234376, kWidth = 576, kTokens = 64;  // 135M weights.

__global__ void nothing() {}

__global__ void barriers() {
  for (int round = 0; round < kRounds; ++round) __syncthreads();
}

__global__ void sums() {
  for (int round = 0; round < kRounds; ++round) warp_sum(1);
}

// One warp to a row, with the input in shared memory.
__global__ void matrix_vector(const __nv_bfloat16* weights, const __nv_bfloat16* input, float* out) {
  auto* shared = dynamic_shared<float>();
  for (unsigned i = threadIdx.x; i < kWidth; i += kThreads) shared[i] = __bfloat162float(input[i]);
  __syncthreads();
  const size_t row = (blockIdx.x * kThreads + threadIdx.x) / 32;
  float sum = 0;
  for (unsigned i = threadIdx.x % 32; i < kWidth; i += 32) {
    sum += __bfloat162float(weights[row * kWidth + i]) * shared[i];
  }
  sum = warp_sum(sum);
  if (threadIdx.x % 32 == 0) out[row] = sum;
}

void require(bool succeeded) {
  if (succeeded) return;
  std::fprintf(stderr, "a call failed: %s\n", cudaGetErrorString(cudaGetLastError()));
  std::exit(1);
}

template <class T>
T* filled(size_t count) {
  T* pointer = nullptr;
  require(cudaMalloc(&pointer, count * sizeof(T)) == cudaSuccess);
  require(cudaMemset(pointer, 0x3c, count * sizeof(T)) == cudaSuccess);
  return pointer;
}

// Prints the least processor time of five runs.
template <class Submit>
void report(const char* name, double units_per_second, const char* unit, Submit submit) {
  std::clock_t best = 0;
  for (int run = 0; run < 5; ++run) {
    const std::clock_t start = std::clock();
    submit();
    require(cudaDeviceSynchronize() == cudaSuccess);
    best = run == 0 ? std::clock() - start : std::min(best, std::clock() - start);
  }
  std::printf("%-42s %6.1f %s\n", name, units_per_second * best / CLOCKS_PER_SEC, unit);
}

}  // namespace

int main() {
  const auto* weights = filled<__nv_bfloat16>(size_t{kRows} * kWidth);
  const auto* input = filled<__nv_bfloat16>(size_t{kTokens} * kWidth);
  auto* out = filled<float>(size_t{kTokens} * kRows);
  cublasHandle_t handle = nullptr;
  require(cublasCreate(&handle) == CUBLAS_STATUS_SUCCESS);

  constexpr double kEach = 1e9 / (kBlocks * kThreads * kRounds);
  report("start and end a thread", kEach, "ns",
         [] { launch(nothing, kBlocks * kRounds, kThreads, 0, nullptr); });
  report("__syncthreads, per thread", kEach, "ns", [] { launch(barriers, kBlocks, kThreads, 0, nullptr); });
  report("warp_sum, per thread", kEach, "ns", [] { launch(sums, kBlocks, kThreads, 0, nullptr); });
  report("matrix-vector kernel, 135M bf16 weights", 1e3, "ms", [&] {
    launch(matrix_vector, kRows * 32 / kThreads, kThreads, kWidth * sizeof(float), nullptr, weights, input,
           out);
  });
  report("cublasGemmEx, the same weights, 64 tokens", 1e3, "ms", [&] {
    const float one = 1, zero = 0;
    require(cublasGemmEx(handle, CUBLAS_OP_T, CUBLAS_OP_N, kRows, kTokens, kWidth, &one, weights, CUDA_R_16BF,
                         kWidth, input, CUDA_R_16BF, kWidth, &zero, out, CUDA_R_32F, kRows,
                         CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT) == CUBLAS_STATUS_SUCCESS);
  });
}
