// Indices, launch limits and pointer arguments.
#include <numeric>

#include "tests/sim/support.h"

namespace firstdiff::sim_test {
namespace {

using SimLaunch = DeviceTest;

static_assert(alignof(float2) == 8 && alignof(float4) == 16 && alignof(uint2) == 8 && alignof(uint4) == 16 &&
              alignof(int4) == 16);

__global__ void __launch_bounds__(1024) mark(int* __restrict__ out) {
  if (out != nullptr) *out = 1;
}

__global__ void number_threads(unsigned* out) {
  const unsigned block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  __syncthreads();
  const unsigned id =
      ((block * blockDim.z + threadIdx.z) * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  out[id] = id;
}

std::string refusal(dim3 grid, dim3 block, size_t shared_bytes, int* pointer = nullptr) {
  try {
    launch(mark, grid, block, shared_bytes, nullptr, pointer);
    return "";
  } catch (const std::runtime_error& error) {
    return error.what();
  }
}

TEST_F(SimLaunch, IndicesCoverThreeDimensions) {
  std::vector<unsigned> expected(size_t{2} * 3 * 4 * 5 * 3 * 7);
  std::iota(expected.begin(), expected.end(), 0);
  in_every_order([&] {
    auto* out = allocate<unsigned>(expected.size());
    launch(number_threads, dim3(2, 3, 4), dim3(5, 3, 7), 0, nullptr, out);
    EXPECT_EQ(download(out, expected.size()), expected);
  });
}

TEST_F(SimLaunch, BlockAndGridLimitsHold) {
  for (const dim3 block : {dim3(1024), dim3(1, 1024), dim3(4, 4, 64)}) EXPECT_EQ(refusal(1, block, 0), "");
  EXPECT_EQ(refusal(dim3(1, 65535), 1, 0), "");
  for (const dim3 block : {dim3(0), dim3(1025), dim3(33, 32), dim3(1, 1, 65), dim3(65536, 65536)}) {
    EXPECT_THAT(refusal(1, block, 0), HasSubstr("1 to 1024 threads"));
  }
  for (const dim3 grid : {dim3(0), dim3(1U << 31), dim3(1, 65536), dim3(1, 1, 65536)}) {
    EXPECT_THAT(refusal(grid, 1, 0), HasSubstr("invalid configuration"));
  }
  EXPECT_EQ(cudaGetLastError(), cudaSuccess);
  EXPECT_EQ(cudaDeviceSynchronize(), cudaSuccess);
}

TEST_F(SimLaunch, LargeSharedMemoryNeedsThatKernelToOptIn) {
  constexpr auto kAttribute = cudaFuncAttributeMaxDynamicSharedMemorySize;
  cudaDeviceProp properties{};
  ASSERT_EQ(cudaGetDeviceProperties(&properties, 0), cudaSuccess);
  const int most = static_cast<int>(properties.sharedMemPerBlockOptin);
  ASSERT_EQ(cudaFuncSetAttribute(number_threads, kAttribute, most), cudaSuccess);
  EXPECT_EQ(refusal(1, 1, 49152), "");
  EXPECT_THAT(refusal(1, 1, 49153), HasSubstr("limit is 49152"));
  EXPECT_EQ(cudaFuncSetAttribute(mark, kAttribute, most + 1), cudaErrorInvalidValue);
  ASSERT_EQ(cudaFuncSetAttribute(mark, kAttribute, most), cudaSuccess);
  EXPECT_EQ(refusal(1, 1, most), "");
  EXPECT_EQ(cudaDeviceSynchronize(), cudaSuccess);
}

TEST_F(SimLaunch, PointerArgumentsMustBeReachable) {
  int on_host = 0;
  EXPECT_THAT(refusal(1, 1, 0, &on_host), HasSubstr("argument 0 of kernel void (int*)"));
  int* freed = allocate<int>(1);
  cudaFree(freed);
  EXPECT_THAT(refusal(1, 1, 0, freed), HasSubstr("has been freed"));
  int* page_locked = pinned(0);
  EXPECT_EQ(refusal(1, 1, 0, page_locked), "");
  EXPECT_EQ(cudaDeviceSynchronize(), cudaSuccess);
  EXPECT_EQ(*page_locked, 1);
}

TEST_F(SimLaunch, TheOneDeviceSaysThatItIsEmulated) {
  int count = 0;
  EXPECT_EQ(cudaGetDeviceCount(&count), cudaSuccess);
  EXPECT_EQ(count, 1);
  EXPECT_EQ(cudaSetDevice(1), cudaErrorInvalidDevice);
  cudaDeviceProp properties{};
  ASSERT_EQ(cudaGetDeviceProperties(&properties, 0), cudaSuccess);
  EXPECT_THAT(properties.name, HasSubstr("emulator"));
}

}  // namespace
}  // namespace firstdiff::sim_test
