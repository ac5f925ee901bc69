// Under ASan and UBSan, accesses that would pass unseen are reported, and correct kernels are not.
#include "tests/sim/support.h"

namespace firstdiff::sim_test {
namespace {

using SimAsanDeathTest = DeviceTest;

// Reads one cell each of global, shared and local memory, and drops the values.
__global__ void peek(const float* values, int global, int shared, int local) {
  volatile float cells[4] = {};
  __syncthreads();
  const volatile float* addresses[] = {values + global, dynamic_shared<float>() + shared, cells + local};
  for (const volatile float* address : addresses) gpu::warp_sum(*address);
}

cudaError_t run_peek(int global, int shared, int local) {
  launch(peek, 3, 64, 5 * sizeof(float), nullptr, allocate<float>(5), global, shared, local);
  return cudaDeviceSynchronize();
}

TEST_F(SimAsanDeathTest, ReadsPastTheEndAreReported) {
  in_every_order([] { EXPECT_EQ(run_peek(4, 4, 3), cudaSuccess); });
  EXPECT_DEATH(run_peek(5, 0, 0), "AddressSanitizer: use-after-poison");
  EXPECT_DEATH(run_peek(0, 5, 0), "AddressSanitizer: use-after-poison");
  EXPECT_DEATH(run_peek(0, 0, 4), "stack-buffer-overflow|insufficient space");
}

__global__ void load_vector(float* values, int first) {
  values[0] = reinterpret_cast<const float4*>(values + first)->y;
}

cudaError_t run_load(int first) {
  launch(load_vector, 1, 1, 0, nullptr, allocate<float>(8), first);
  return cudaDeviceSynchronize();
}

TEST_F(SimAsanDeathTest, MisalignedVectorLoadIsReported) {
  EXPECT_EQ(run_load(4), cudaSuccess);
  EXPECT_DEATH(run_load(1), "misaligned address");
}

TEST_F(SimAsanDeathTest, AnAbandonedBlockLeavesNoTrace) {
  launch(peek, 1, 48, 5 * sizeof(float), nullptr, allocate<float>(5), 0, 0, 0);
  EXPECT_TRUE(failed_with(cudaDeviceSynchronize(), cudaErrorLaunchFailure, "need all 32 lanes"));
  cudaDeviceReset();
  EXPECT_EQ(run_peek(0, 0, 0), cudaSuccess);
}

}  // namespace
}  // namespace firstdiff::sim_test
