// When queued work takes effect, and what copies accept.
#include <thread>

#include "tests/sim/support.h"

namespace firstdiff::sim_test {
namespace {

using SimStream = DeviceTest;

__global__ void append_digit(int* value, int digit) { *value = *value * 10 + digit; }

TEST_F(SimStream, PinnedDownloadNeedsASynchronize) {
  cudaStream_t stream = make_stream();
  int* value = upload<int>({1});
  int* result = pinned(0);
  launch(append_digit, 1, 1, 0, stream, value, 2);
  cudaMemcpyAsync(result, value, sizeof(int), cudaMemcpyDeviceToHost, stream);
  EXPECT_EQ(*result, 0);
  cudaStreamSynchronize(stream);
  EXPECT_EQ(*result, 12);
}

TEST_F(SimStream, AnEventHasATimeOnceItsStreamGetsThere) {
  cudaStream_t stream = make_stream();
  cudaEvent_t start = nullptr, end = nullptr;
  for (cudaEvent_t* event : {&start, &end}) ASSERT_EQ(cudaEventCreate(event), cudaSuccess);
  int* value = pinned(1);
  float milliseconds = -1;
  cudaEventRecord(start, stream);
  EXPECT_EQ(cudaEventElapsedTime(&milliseconds, start, end), cudaErrorInvalidResourceHandle);
  launch(append_digit, 1, 1, 0, stream, value, 2);
  cudaEventRecord(end, stream);
  EXPECT_EQ(cudaEventElapsedTime(&milliseconds, start, end), cudaErrorNotReady);
  EXPECT_EQ(cudaEventSynchronize(end), cudaSuccess);
  EXPECT_EQ(*value, 12);
  EXPECT_EQ(cudaEventElapsedTime(&milliseconds, start, end), cudaSuccess);
  EXPECT_GT(milliseconds, 0);
}

TEST_F(SimStream, PageableDownloadWaits) {
  cudaStream_t stream = make_stream();
  int* value = upload<int>({1});
  int result = 0;
  launch(append_digit, 1, 1, 0, stream, value, 2);
  cudaMemcpyAsync(&result, value, sizeof(int), cudaMemcpyDeviceToHost, stream);
  EXPECT_EQ(result, 12);
}

TEST_F(SimStream, UploadReadsPageableMemoryAtOnceAndPinnedMemoryLate) {
  cudaStream_t stream = make_stream();
  for (const size_t count : {1, 1 << 20}) {
    std::vector<int> pageable(count, 1);
    int* values = allocate<int>(count);
    cudaMemcpyAsync(values, pageable.data(), count * sizeof(int), cudaMemcpyHostToDevice, stream);
    pageable.back() = 2;
    EXPECT_EQ(download(values, count).back(), 1);
  }
  int* value = allocate<int>(1);
  int* source = pinned(1);
  cudaMemcpyAsync(value, source, sizeof(int), cudaMemcpyHostToDevice, stream);
  *source = 2;
  EXPECT_THAT(download(value, 1), Each(2));
}

TEST_F(SimStream, OnlyBlockingStreamsAreOrderedWithTheDefaultStream) {
  for (const unsigned flags : {cudaStreamDefault, cudaStreamNonBlocking}) {
    const bool blocking = flags == cudaStreamDefault;
    cudaStream_t stream = make_stream(flags);
    int* value = pinned(0);
    launch(append_digit, 1, 1, 0, nullptr, value, 1);
    launch(append_digit, 1, 1, 0, stream, value, 2);
    cudaStreamSynchronize(stream);
    EXPECT_EQ(*value, blocking ? 12 : 2);
    launch(append_digit, 1, 1, 0, stream, value, 3);
    launch(append_digit, 1, 1, 0, nullptr, value, 4);
    cudaStreamSynchronize(nullptr);
    EXPECT_EQ(*value, blocking ? 1234 : 214);
  }
}

TEST_F(SimStream, MemsetAndPageableUploadCanTrailANonBlockingStream) {
  cudaStream_t stream = make_stream(cudaStreamNonBlocking);
  int* values = allocate<int>(2);
  const int five = 5;
  cudaMemcpy(values, &five, sizeof five, cudaMemcpyHostToDevice);
  cudaMemset(values + 1, 0, sizeof(int));
  int seen[2] = {};
  cudaMemcpyAsync(seen, values, sizeof seen, cudaMemcpyDeviceToHost, stream);
  EXPECT_THAT(seen, ElementsAre(-1, -1));
  EXPECT_THAT(download(values, 2), ElementsAre(5, 0));
}

TEST_F(SimStream, WorkOutlivesItsStreamAndFreeWaitsForIt) {
  cudaStream_t stream = make_stream();
  int* value = pinned(0);
  launch(append_digit, 1, 1, 0, stream, value, 1);
  cudaStreamSynchronize(make_stream());
  EXPECT_EQ(cudaStreamDestroy(stream), cudaSuccess);
  EXPECT_EQ(cudaStreamSynchronize(stream), cudaErrorInvalidResourceHandle);
  EXPECT_EQ(*value, 0);
  cudaFree(allocate<int>(1));
  EXPECT_EQ(*value, 1);
}

TEST_F(SimStream, HostThreadsShareTheDevice) {
  int* values = upload<int>({0, 0});
  const auto work = [values](int index) {
    cudaStream_t stream = make_stream();
    for (int i = 0; i < 8; ++i) {
      launch(append_digit, 1, 1, 0, stream, values + index, index + 1);
      cudaStreamSynchronize(stream);
    }
  };
  std::thread other(work, 1);
  work(0);
  other.join();
  EXPECT_THAT(download(values, 2), ElementsAre(11111111, 22222222));
}

TEST_F(SimStream, PitchedCopiesKeepTheGaps) {
  int* grid = upload(std::vector<int>(8));
  const int rows[] = {1, 2, 9, 3, 4};
  ASSERT_EQ(cudaMemcpy2DAsync(grid, 16, rows, 12, 8, 2, cudaMemcpyHostToDevice), cudaSuccess);
  ASSERT_EQ(cudaMemcpy2DAsync(grid + 3, 16, grid, 16, 4, 2, cudaMemcpyDeviceToDevice), cudaSuccess);
  EXPECT_THAT(download(grid, 8), ElementsAre(1, 2, 0, 1, 3, 4, 0, 3));
  EXPECT_EQ(cudaMemcpy2DAsync(grid, 4, rows, 12, 8, 2, cudaMemcpyHostToDevice), cudaErrorInvalidPitchValue);
  EXPECT_EQ(cudaMemcpy2DAsync(grid, 28, rows, 12, 8, 2, cudaMemcpyHostToDevice), cudaErrorInvalidValue);
}

TEST_F(SimStream, CopiesCheckTheirPointers) {
  int host[4] = {1, 2, 3, 4};
  int* device = allocate<int>(3);
  const auto refused = [](cudaError_t status, const char* why) {
    return failed_with(status, cudaErrorInvalidValue, why);
  };
  EXPECT_TRUE(refused(cudaMemcpy(host, device, 4, cudaMemcpyHostToDevice), "destination is host memory"));
  EXPECT_TRUE(refused(cudaMemcpy(device, host, 4, cudaMemcpyDeviceToHost), "destination is device memory"));
  EXPECT_TRUE(refused(cudaMemcpy(device, host, 4, cudaMemcpyDeviceToDevice), "source is host memory"));
  EXPECT_TRUE(
      refused(cudaMemcpy(device, host, 16, cudaMemcpyHostToDevice), "16 bytes at byte 0 of a 12-byte"));
  EXPECT_TRUE(refused(cudaMemcpy(device, device + 1, 8, cudaMemcpyDeviceToDevice), "overlap"));
  EXPECT_TRUE(refused(cudaMemcpy(device, nullptr, 4, cudaMemcpyHostToDevice), "source is null"));
  EXPECT_TRUE(refused(cudaMemset(host, 0, 4), "host memory"));
  EXPECT_TRUE(refused(cudaMemset(device + 2, 0, 8), "8 bytes at byte 8"));
  EXPECT_EQ(cudaMemcpy(device, host, 12, cudaMemcpyDefault), cudaSuccess);
  EXPECT_THAT(download(device, 3), ElementsAre(1, 2, 3));
}

}  // namespace
}  // namespace firstdiff::sim_test
