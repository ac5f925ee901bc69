// Unwritten memory, overruns and other faults in kernels. Each bug stands beside its correct twin.
#include "tests/sim/support.h"

namespace firstdiff::sim_test {
namespace {

using SimMemory = DeviceTest;
using SimOverrun = OverrunTest;

__global__ void increment(float* values, int first, int count) {
  const int i = static_cast<int>(blockIdx.x * blockDim.x + threadIdx.x);
  if (i < count) values[first + i] += 1;
}

__global__ void copy(float* to, const float* from, int count) {
  if (static_cast<int>(threadIdx.x) < count) to[threadIdx.x] = from[threadIdx.x];
}

// Only the first `clearing_blocks` blocks zero the sum before they add to it.
__global__ void count_threads(float* out, unsigned clearing_blocks) {
  auto* sum = dynamic_shared<float>();
  if (threadIdx.x == 0 && blockIdx.x < clearing_blocks) *sum = 0;
  __syncthreads();
  atomicAdd(sum, 1.0F);
  __syncthreads();
  if (threadIdx.x == 0) out[blockIdx.x] = *sum;
}

__global__ void touch_shared(float* out, int index, bool write) {
  auto* cells = dynamic_shared<float>();
  if (write) cells[index] = 5;
  *out = cells[index];
}

TEST_F(SimMemory, UnwrittenGlobalMemoryIsNan) {
  in_every_order([] {
    auto* values = allocate<float>(100);
    launch(increment, 2, 64, 0, nullptr, values, 0, 100);
    EXPECT_THAT(download(values, 100), Each(IsNan()));
    cudaMemset(values, 0, 100 * sizeof(float));
    launch(increment, 2, 64, 0, nullptr, values, 0, 100);
    EXPECT_THAT(download(values, 100), Each(1));
  });
}

TEST_F(SimMemory, UnwrittenSharedMemoryIsNanInEveryBlock) {
  in_every_order([] {
    auto* out = allocate<float>(3);
    launch(count_threads, 3, 70, sizeof(float), nullptr, out, 1);
    EXPECT_THAT(download(out, 3), ElementsAre(70, IsNan(), IsNan()));
    launch(count_threads, 3, 70, sizeof(float), nullptr, out, 3);
    EXPECT_THAT(download(out, 3), Each(70));
  });
}

TEST_F(SimOverrun, GlobalWriteIsAnError) {
  // 100 floats end in a guard zone, and 128 at a fence.
  for (const int size : {100, 128}) {
    for (const int first : {-2000, -1, 0, size - 1, size, size + 50000}) {
      in_every_order([&] {
        launch(increment, 1, 32, 0, nullptr, upload(std::vector<float>(size)), first, 1);
        const cudaError_t status = cudaDeviceSynchronize();
        if (first >= 0 && first < size) {
          EXPECT_EQ(status, cudaSuccess);
        } else {
          const std::string place = "of a " + std::to_string(4 * size) + "-byte device allocation";
          EXPECT_TRUE(failed_with(status, cudaErrorIllegalAddress, place)) << first;
        }
      });
    }
  }
}

TEST_F(SimOverrun, TheErrorNamesThePlaceTheThreadAndTheKernel) {
  launch(increment, 3, 64, 0, nullptr, allocate<float>(128), 0, 129);
  EXPECT_TRUE(
      failed_with(cudaDeviceSynchronize(), cudaErrorIllegalAddress,
                  "at byte 512 of a 512-byte device allocation, in thread (0, 0, 0) of block (2, 0, 0); "
                  "kernel void (float*, int, int)"));
}

TEST_F(SimOverrun, CopyFromOneGuardZoneToAnotherIsAnError) {
  launch(copy, 1, 32, 0, nullptr, allocate<float>(10), allocate<float>(10), 11);
  EXPECT_TRUE(failed_with(cudaDeviceSynchronize(), cudaErrorIllegalAddress, "write at byte 40 of a 40-byte"));
}

TEST_F(SimOverrun, GlobalReadGivesNanOrAnError) {
  auto* out = allocate<float>(100);
  launch(copy, 1, 128, 0, nullptr, out, upload<float>({3, 4}), 3);
  EXPECT_THAT(download(out, 3), ElementsAre(3, 4, IsNan()));
  launch(copy, 1, 128, 0, nullptr, out, upload<float>({3, 4}), 65);
  EXPECT_TRUE(failed_with(cudaDeviceSynchronize(), cudaErrorIllegalAddress, "at byte 256 of a 8-byte"));
}

TEST_F(SimOverrun, SharedWriteIsAnError) {
  for (const int index : {-2000, -1, 0, 4, 5, 8, 20000}) {
    in_every_order([&] {
      auto* out = allocate<float>(1);
      launch(touch_shared, 2, 1, 5 * sizeof(float), nullptr, out, index, true);
      if (index >= 0 && index < 5) {
        EXPECT_THAT(download(out, 1), Each(5));
      } else {
        EXPECT_TRUE(
            failed_with(cudaDeviceSynchronize(), cudaErrorIllegalAddress,
                        "at byte " + std::to_string(4 * index) + " of a 20-byte block of shared memory"));
      }
    });
  }
}

TEST_F(SimOverrun, SharedReadGivesNanOrAnError) {
  auto* out = allocate<float>(1);
  launch(touch_shared, 1, 1, 6 * sizeof(float), nullptr, out, 5, true);
  launch(touch_shared, 1, 1, 5 * sizeof(float), nullptr, out, 5, false);
  EXPECT_THAT(download(out, 1), Each(IsNan()));
  launch(touch_shared, 1, 1, 0, nullptr, out, 0, false);
  EXPECT_TRUE(failed_with(cudaDeviceSynchronize(), cudaErrorIllegalAddress, "0-byte block of shared memory"));
}

struct Target {
  float* values;
  int index;
};

__global__ void write_target(Target target) { target.values[target.index] = 1; }
__global__ void write_stored_target(const Target* target) { target->values[target->index] = 1; }

TEST_F(SimOverrun, WriteThroughAStructOrAStoredPointerIsAnError) {
  launch(write_target, 1, 1, 0, nullptr, Target{allocate<float>(3), 3});
  EXPECT_TRUE(
      failed_with(cudaDeviceSynchronize(), cudaErrorIllegalAddress, "12-byte device allocation; kernel"));
  cudaDeviceReset();
  launch(write_stored_target, 1, 1, 0, nullptr, upload<Target>({{allocate<float>(3), 3}}));
  EXPECT_TRUE(failed_with(cudaDeviceSynchronize(), cudaErrorIllegalAddress, "write at byte 12 of a 12-byte"));
}

TEST_F(SimOverrun, FreedAndNullPointersAreErrors) {
  auto* values = allocate<float>(3);
  cudaFree(values);
  allocate<float>(3);
  launch(write_target, 1, 1, 0, nullptr, Target{values, 0});
  EXPECT_TRUE(failed_with(cudaDeviceSynchronize(), cudaErrorIllegalAddress, "has been freed"));
  cudaDeviceReset();
  launch(write_target, 1, 1, 0, nullptr, Target{nullptr, 0});
  EXPECT_TRUE(failed_with(cudaDeviceSynchronize(), cudaErrorIllegalAddress, "outside every allocation"));
}

TEST_F(SimOverrun, TheErrorSticksUntilTheDeviceIsReset) {
  launch(increment, 1, 1, 0, nullptr, allocate<float>(1), 1, 1);
  EXPECT_EQ(cudaGetLastError(), cudaSuccess);
  EXPECT_EQ(cudaDeviceSynchronize(), cudaErrorIllegalAddress);
  EXPECT_EQ(cudaGetLastError(), cudaErrorIllegalAddress);
  EXPECT_EQ(cudaGetLastError(), cudaErrorIllegalAddress);
  float* values = nullptr;
  EXPECT_EQ(cudaMalloc(&values, 4), cudaErrorIllegalAddress);
  EXPECT_THROW(launch(increment, 1, 1, 0, nullptr, nullptr, 0, 0), std::runtime_error);
  cudaDeviceReset();
  EXPECT_EQ(cudaMalloc(&values, 4), cudaSuccess);
}

__global__ void load_vector(float* out, const float* from) {
  *out = __ldg(reinterpret_cast<const float4*>(from)).w;
}

TEST_F(SimMemory, MisalignedVectorLoadIsAnError) {
  auto* out = allocate<float>(1);
  const float* values = upload<float>({0, 1, 2, 3, 4, 5, 6, 7});
  launch(load_vector, 1, 1, 0, nullptr, out, values + 4);
  EXPECT_THAT(download(out, 1), Each(7));
  launch(load_vector, 1, 1, 0, nullptr, out, values + 2);
  EXPECT_TRUE(failed_with(cudaDeviceSynchronize(), cudaErrorMisalignedAddress, "at byte 8 of a 32-byte"));
}

// Recursion spills registers, which is an error in the nvcc build.
#ifdef FIRSTDIFF_EMULATED
__device__ int descend(const volatile int* depth) {
  const volatile int next = *depth - 1;
  return next <= 0 ? 0 : descend(&next) + next;
}

__global__ void recurse(int* value) { *value = descend(value); }

TEST_F(SimOverrun, StackOverflowIsAnError) {
  int* value = upload<int>({4});
  launch(recurse, 1, 1, 0, nullptr, value);
  EXPECT_THAT(download(value, 1), Each(3 + 2 + 1));
  launch(recurse, 1, 1, 0, nullptr, upload<int>({1 << 20}));
  EXPECT_TRUE(failed_with(cudaDeviceSynchronize(), cudaErrorLaunchFailure, "overflowed its stack"));
}
#endif

TEST_F(SimMemory, AllocationAndReleaseAreChecked) {
  auto* values = allocate<float>(5);
  EXPECT_EQ(reinterpret_cast<uintptr_t>(values) % 256, 0U);
  EXPECT_EQ(cudaFree(values + 1), cudaErrorInvalidValue);
  EXPECT_EQ(cudaFreeHost(values), cudaErrorInvalidValue);
  EXPECT_EQ(cudaFree(pinned(1)), cudaErrorInvalidValue);
  EXPECT_EQ(cudaFree(values), cudaSuccess);
  EXPECT_TRUE(failed_with(cudaFree(values), cudaErrorInvalidValue, "has been freed"));
  EXPECT_EQ(cudaFree(nullptr), cudaSuccess);
  EXPECT_EQ(cudaMalloc(&values, ~size_t{0}), cudaErrorMemoryAllocation);
  EXPECT_EQ(cudaGetLastError(), cudaErrorMemoryAllocation);
  EXPECT_EQ(cudaGetLastError(), cudaSuccess);
}

}  // namespace
}  // namespace firstdiff::sim_test
