#include "bench/engine/timer.h"

#include <cmath>

#include "optimized/kernels/matmul.h"
#include "optimized/kernels/views.cuh"

namespace firstdiff::bench {
namespace {

using namespace gpu;

// Reading leaves L2 full of clean lines. Writing would leave the timed kernel to write them back.
__global__ void read_all(uint4* words) {
  uint4& word = words[blockIdx.x * blockDim.x + threadIdx.x];
  if (word.x + word.y + word.z + word.w == 1) word.x = 0;
}

// Uniform on [-1, 1). A GPU multiplies zeros faster, since they draw less power.
__global__ void fill_randomly(Rows rows) {
  unsigned bits = (blockIdx.x * blockDim.x + threadIdx.x) * 0x9e3779b9U;
  bits = (bits ^ bits >> 15) * 0x85ebca6bU;
  store(rows, blockIdx.x, threadIdx.x, static_cast<float>(static_cast<int>(bits ^ bits >> 13)) * 0x1p-31f);
}

std::shared_ptr<Buffer> random_bf16(int64_t count, const Device& device) {
  auto buffer = std::make_shared<Buffer>(byte_size(DType::bf16, count));
  launch(fill_randomly, count / kBlockThreads, kBlockThreads, 0, stream_of(device),
         Rows{buffer->data(), kBlockThreads, DType::bf16});
  return buffer;
}

int64_t flush_bytes() {
  constexpr int kBlockBytes = kBlockThreads * sizeof(uint4);
  cudaDeviceProp card{};
  require_success(cudaGetDeviceProperties(&card, 0), "cudaGetDeviceProperties");
  return ceil_div(int64_t{4} * card.l2CacheSize, kBlockBytes) * kBlockBytes;
}

Owned<cudaEvent_t, cudaEventDestroy> make_event() {
  cudaEvent_t event = nullptr;
  require_success(cudaEventCreate(&event), "cudaEventCreate");
  return Owned<cudaEvent_t, cudaEventDestroy>(event);
}

}  // namespace

Timer::Timer(const Device& device) : device_(device), flushed_(flush_bytes()) {
  require_success(cudaMemsetAsync(flushed_.data(), 0, flushed_.size(), stream_of(device)), "cudaMemsetAsync");
}

double Timer::seconds(Kind kind, const std::function<void()>& work) const {
  const auto start = make_event(), end = make_event();
  launch(read_all, flushed_.size() / sizeof(uint4) / kBlockThreads, kBlockThreads, 0, stream_of(device_),
         flushed_.as<uint4>());
  if (kind == kPass) device_.synchronise();
  require_success(cudaEventRecord(start.get(), stream_of(device_)), "cudaEventRecord");
  work();
  require_success(cudaEventRecord(end.get(), stream_of(device_)), "cudaEventRecord");
  require_success(cudaEventSynchronize(end.get()), "timed work");
  float milliseconds = 0;
  require_success(cudaEventElapsedTime(&milliseconds, start.get(), end.get()), "cudaEventElapsedTime");
  return is_emulated() ? NAN : milliseconds / 1e3;
}

Ceiling copy_ceiling(const Device& device) {
  const int64_t count = is_emulated() ? 1 << 12 : 1 << 29;
  const auto from = random_bf16(count, device), to = random_bf16(count, device);
  return {2.0 * static_cast<double>(from->size()), [from, to, &device] {
            require_success(cudaMemcpyAsync(to->data(), from->data(), from->size(), cudaMemcpyDeviceToDevice,
                                            stream_of(device)),
                            "copying");
          }};
}

Ceiling gemm_ceiling(const Device& device) {
  const int n = is_emulated() ? 64 : 8192;
  const auto w = random_bf16(int64_t{n} * n, device), x = random_bf16(int64_t{n} * n, device);
  const auto y = std::make_shared<Buffer>(x->size());
  return {2.0 * n * n * n, [w, x, y, n, &device] {
            const Projection projection{.weight = {w->data(), byte_size(DType::bf16, n), n, n, DType::bf16},
                                        .input = {x->data(), n, DType::bf16},
                                        .out = {DType::bf16, {y->data(), n, DType::bf16}}};
            enqueue(MatMul{n, projection}, device);
          }};
}

}  // namespace firstdiff::bench
