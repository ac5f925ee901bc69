// Stream capture and replay.
#include <functional>

#include "tests/sim/support.h"

namespace firstdiff::sim_test {
namespace {

class SimGraph : public DeviceTest {
 protected:
  cudaGraphExec_t capture(const std::function<void()>& calls) {
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t executable = nullptr;
    EXPECT_EQ(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal), cudaSuccess);
    calls();
    EXPECT_EQ(cudaStreamEndCapture(stream, &graph), cudaSuccess);
    EXPECT_EQ(cudaGraphInstantiate(&executable, graph, 0), cudaSuccess);
    EXPECT_EQ(cudaGraphDestroy(graph), cudaSuccess);
    return executable;
  }

  cudaStream_t stream = make_stream();
  int* counts = upload<int>({0, 0, 0});
};

__global__ void count_at(int* counts, int position) { ++counts[position]; }
__global__ void count_at_stored(int* counts, const int* position) { ++counts[*position]; }

TEST_F(SimGraph, AnArgumentPassedByValueGoesStale) {
  int position = 0;
  cudaGraphExec_t graph = capture([&] { launch(count_at, 1, 1, 0, stream, counts, position); });
  EXPECT_THAT(download(counts, 3), Each(0));
  for (; position < 3; ++position) cudaGraphLaunch(graph, stream);
  EXPECT_EQ(cudaGraphExecDestroy(graph), cudaSuccess);
  EXPECT_THAT(download(counts, 3), ElementsAre(3, 0, 0));
  EXPECT_EQ(cudaGraphLaunch(graph, stream), cudaErrorInvalidResourceHandle);
}

TEST_F(SimGraph, AnArgumentInMemoryIsReadAtEachReplay) {
  int* position = pinned(0);
  int* on_device = allocate<int>(1);
  cudaGraphExec_t graph = capture([&] {
    cudaMemcpyAsync(on_device, position, sizeof(int), cudaMemcpyHostToDevice, stream);
    launch(count_at_stored, 1, 1, 0, stream, counts, on_device);
  });
  for (; *position < 3; ++*position) {
    cudaGraphLaunch(graph, stream);
    cudaStreamSynchronize(stream);
  }
  EXPECT_THAT(download(counts, 3), Each(1));
}

TEST_F(SimGraph, AGraphThatOutlivesItsBufferFails) {
  cudaGraphExec_t graph = capture([&] { cudaMemsetAsync(counts, 0, sizeof(int), stream); });
  cudaFree(counts);
  cudaGraphLaunch(graph, stream);
  EXPECT_TRUE(failed_with(cudaStreamSynchronize(stream), cudaErrorInvalidValue, "has been freed"));
}

TEST_F(SimGraph, IllegalCallsInvalidateTheCapture) {
  int host = 0;
  void* pointer = nullptr;
  const std::pair<std::function<cudaError_t()>, cudaError_t> cases[] = {
      {[&] { return cudaMalloc(&pointer, 4); }, cudaErrorStreamCaptureUnsupported},
      {[&] { return cudaFree(counts); }, cudaErrorStreamCaptureUnsupported},
      {[&] { return cudaStreamSynchronize(stream); }, cudaErrorStreamCaptureUnsupported},
      {[&] { return cudaDeviceSynchronize(); }, cudaErrorStreamCaptureUnsupported},
      {[&] { return cudaMemcpy(&host, counts, 4, cudaMemcpyDeviceToHost); }, cudaErrorStreamCaptureImplicit},
      {[&] { return cudaMemset(counts, 1, 4); }, cudaErrorStreamCaptureImplicit},
  };
  for (const auto& [call, expected] : cases) {
    ASSERT_EQ(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal), cudaSuccess);
    EXPECT_EQ(call(), expected);
    EXPECT_EQ(cudaMemsetAsync(counts, 1, 4, stream), cudaErrorStreamCaptureInvalidated);
    cudaGraph_t graph = nullptr;
    EXPECT_EQ(cudaStreamEndCapture(stream, &graph), cudaErrorStreamCaptureInvalidated);
    EXPECT_EQ(graph, nullptr);
  }
  launch(count_at, 1, 1, 0, stream, counts, 1);
  EXPECT_THAT(download(counts, 3), ElementsAre(0, 1, 0));
}

TEST_F(SimGraph, CaptureBeginsAndEndsOnceOnARealStream) {
  cudaGraph_t graph = nullptr;
  void* pointer = nullptr;
  EXPECT_EQ(cudaStreamBeginCapture(nullptr, cudaStreamCaptureModeGlobal), cudaErrorStreamCaptureUnsupported);
  EXPECT_EQ(cudaStreamEndCapture(stream, &graph), cudaErrorIllegalState);
  ASSERT_EQ(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed), cudaSuccess);
  EXPECT_EQ(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed), cudaErrorIllegalState);
  EXPECT_EQ(cudaMalloc(&pointer, 4), cudaSuccess);
  EXPECT_EQ(cudaStreamEndCapture(stream, &graph), cudaSuccess);
}

}  // namespace
}  // namespace firstdiff::sim_test
