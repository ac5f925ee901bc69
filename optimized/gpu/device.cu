#include "optimized/gpu/device.h"

#include <stdexcept>

#include "core/engine.h"
#include "optimized/gpu/runtime.cuh"

namespace firstdiff::gpu {
namespace {

cudaDeviceProp properties() {
  cudaDeviceProp result{};
  require_success(cudaGetDeviceProperties(&result, 0), "cudaGetDeviceProperties");
  return result;
}

}  // namespace

void require_success(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  const std::string message = std::string(what) + ": " + cudaGetErrorString(status);
  if (status == cudaErrorMemoryAllocation) throw Unavailable(message);
  throw std::runtime_error(message);
}

void require_success(cublasStatus_t status, const char* what) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  const std::string message = std::string(what) + ": " + cublasGetStatusString(status);
  if (status == CUBLAS_STATUS_ALLOC_FAILED) throw Unavailable(message);
  throw std::runtime_error(message);
}

bool is_emulated() {
#ifdef FIRSTDIFF_EMULATED
  return true;
#else
  return false;
#endif
}

void require_device() {
  const std::string advice = "; --engine cuda-sim runs the same kernels without one";
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status != cudaSuccess || count == 0) {
    const std::string why = status == cudaSuccess ? "no device" : cudaGetErrorString(status);
    throw Unavailable("the cuda engine found no usable GPU (" + why + ")" + advice);
  }
  if (const cudaDeviceProp card = properties(); card.major < 8) {
    throw Unavailable("the cuda engine needs a GPU of compute capability 8.0 or more, not " +
                      std::string(card.name) + advice);
  }
}

Buffer::Buffer(int64_t bytes) : size_(bytes) {
  if (bytes == 0) return;
  void* data = nullptr;
  require_success(cudaMalloc(&data, bytes),
                  ("allocating " + std::to_string(bytes) + " device bytes").c_str());
  data_.reset(static_cast<std::byte*>(data));
}

void Buffer::Free::operator()(std::byte* data) const { cudaFree(data); }

HostBuffer::HostBuffer(int64_t bytes) {
  void* data = nullptr;
  require_success(cudaMallocHost(&data, bytes), ("pinning " + std::to_string(bytes) + " bytes").c_str());
  data_.reset(static_cast<std::byte*>(data));
}

void HostBuffer::Free::operator()(std::byte* data) const { cudaFreeHost(data); }

Device::Device(Switches switches) : handles_(std::make_unique<Handles>()), switches_(switches) {
  const cudaDeviceProp card = properties();
  name_ = is_emulated() ? "SIMT emulator on the CPU" : card.name;
  multiprocessors_ = card.multiProcessorCount;
  shared_limit_ = static_cast<int>(card.sharedMemPerBlockOptin);

  cudaStream_t stream = nullptr;
  require_success(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "cudaStreamCreateWithFlags");
  handles_->stream.reset(stream);

  cublasHandle_t blas = nullptr;
  require_success(cublasCreate(&blas), "cublasCreate");
  handles_->blas.reset(blas);
  require_success(cublasSetStream(blas, stream), "cublasSetStream");
  // The default mode has no TF32. The flag keeps split sums in f32 when the output is narrower.
  const int mode = CUBLAS_DEFAULT_MATH | CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
  require_success(cublasSetMathMode(blas, static_cast<cublasMath_t>(mode)), "cublasSetMathMode");
}

Device::~Device() = default;

void Device::start_upload(void* to, const void* host, int64_t bytes) const {
  if (bytes == 0) return;
  require_success(cudaMemcpyAsync(to, host, bytes, cudaMemcpyHostToDevice, stream_of(*this)), "upload");
}

void Device::start_download(void* host, const void* from, int64_t bytes) const {
  if (bytes == 0) return;
  require_success(cudaMemcpyAsync(host, from, bytes, cudaMemcpyDeviceToHost, stream_of(*this)), "download");
}

void Device::upload(void* to, const void* host, int64_t bytes) const {
  start_upload(to, host, bytes);
  synchronise();
}

void Device::download(void* host, const void* from, int64_t bytes) const {
  start_download(host, from, bytes);
  synchronise();
}

void Device::synchronise() const { require_success(cudaStreamSynchronize(stream_of(*this)), "device work"); }

struct Graph::Executable {
  Owned<cudaGraphExec_t, cudaGraphExecDestroy> handle;
};

Graph::Graph(const Device& device, const std::function<void()>& record)
    : device_(device), executable_(std::make_unique<Executable>()) {
  cudaStream_t stream = stream_of(device);
  require_success(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal), "cudaStreamBeginCapture");
  Owned<cudaGraph_t, cudaGraphDestroy> graph;
  const auto end_capture = [&] {
    cudaGraph_t captured = nullptr;
    const cudaError_t status = cudaStreamEndCapture(stream, &captured);
    graph.reset(captured);
    return status;
  };
  try {
    record();
  } catch (...) {
    end_capture();  // freeing memory is not allowed while the capture is open
    throw;
  }
  require_success(end_capture(), "cudaStreamEndCapture");
  cudaGraphExec_t executable = nullptr;
  require_success(cudaGraphInstantiate(&executable, graph.get(), 0), "cudaGraphInstantiate");
  executable_->handle.reset(executable);
}

Graph::~Graph() = default;

void Graph::replay() const {
  require_success(cudaGraphLaunch(executable_->handle.get(), stream_of(device_)), "cudaGraphLaunch");
}

}  // namespace firstdiff::gpu
