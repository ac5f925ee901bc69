// What the emulator's tests share.
#pragma once

#include <cuda_runtime.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <string>
#include <vector>

#include "optimized/gpu/launch.h"

#ifdef FIRSTDIFF_EMULATED
#include "optimized/sim/order.h"
#include "optimized/sim/sanitizers.h"
#endif

namespace firstdiff::sim_test {

using gpu::dynamic_shared;
using gpu::launch;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsNan;

// Every test starts and ends with a fresh device.
class DeviceTest : public testing::Test {
 protected:
  void TearDown() override { cudaDeviceReset(); }
};

// For kernels that overrun memory. Under a sanitizer, its own report would end the process.
class OverrunTest : public DeviceTest {
#ifdef FIRSTDIFF_EMULATED
  void SetUp() override {
    if (sim::under_sanitizer()) GTEST_SKIP() << "the sanitizer reports these itself";
  }
#endif
};

// Runs `body` on a fresh device in each order.
template <class Body>
void in_every_order(Body body) {
#ifdef FIRSTDIFF_EMULATED
  for (const char* order : {"forward", "reverse", "shuffled:1", "shuffled:2"}) {
    SCOPED_TRACE(order);
    sim::set_order(sim::parse_order(order));
    body();
    cudaDeviceReset();
  }
  sim::set_order(std::nullopt);
#else
  body();
#endif
}

// These allocations last until the device is reset.
template <class T>
T* allocate(size_t count) {
  T* pointer = nullptr;
  EXPECT_EQ(cudaMalloc(&pointer, count * sizeof(T)), cudaSuccess);
  return pointer;
}

template <class T>
T* pinned(T value) {
  T* pointer = nullptr;
  EXPECT_EQ(cudaMallocHost(&pointer, sizeof(T)), cudaSuccess);
  if (pointer != nullptr) *pointer = value;
  return pointer;
}

template <class T>
T* upload(const std::vector<T>& values) {
  T* pointer = allocate<T>(values.size());
  EXPECT_EQ(cudaMemcpy(pointer, values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice),
            cudaSuccess);
  EXPECT_EQ(cudaDeviceSynchronize(), cudaSuccess);
  return pointer;
}

template <class T>
std::vector<T> download(const T* pointer, size_t count) {
  std::vector<T> values(count);
  const cudaError_t status = cudaMemcpy(values.data(), pointer, count * sizeof(T), cudaMemcpyDeviceToHost);
  EXPECT_EQ(status, cudaSuccess) << cudaGetErrorString(status);
  return values;
}

inline cudaStream_t make_stream(unsigned flags = cudaStreamDefault) {
  cudaStream_t stream = nullptr;
  EXPECT_EQ(cudaStreamCreateWithFlags(&stream, flags), cudaSuccess);
  return stream;
}

inline testing::AssertionResult failed_with(cudaError_t status, cudaError_t code, const std::string& words) {
  const std::string text = cudaGetErrorString(status);
  if (status == code && text.find(words) != std::string::npos) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "got " << status << ": " << text;
}

}  // namespace firstdiff::sim_test
