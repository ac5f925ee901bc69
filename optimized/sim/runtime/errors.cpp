#include "optimized/sim/runtime/errors.h"

#include <utility>

namespace firstdiff::sim {
namespace {

thread_local cudaError_t last_error = cudaSuccess;

ErrorTexts& texts() {
  static ErrorTexts instance;
  return instance;
}

const char* summary(cudaError_t code) {
  static constexpr std::pair<cudaError_t, const char*> kSummaries[] = {
      {cudaSuccess, "no error"},
      {cudaErrorInvalidValue, "invalid argument"},
      {cudaErrorMemoryAllocation, "out of memory"},
      {cudaErrorInvalidConfiguration, "invalid configuration argument"},
      {cudaErrorInvalidPitchValue, "invalid pitch argument"},
      {cudaErrorInvalidMemcpyDirection, "invalid copy direction for memcpy"},
      {cudaErrorInsufficientDriver, "CUDA driver version is insufficient for CUDA runtime version"},
      {cudaErrorNoDevice, "no CUDA-capable device is detected"},
      {cudaErrorInvalidDevice, "invalid device ordinal"},
      {cudaErrorInvalidResourceHandle, "invalid resource handle"},
      {cudaErrorIllegalState, "the operation cannot be performed in the present state"},
      {cudaErrorNotReady, "device not ready"},
      {cudaErrorIllegalAddress, "an illegal memory access was encountered"},
      {cudaErrorMisalignedAddress, "misaligned address"},
      {cudaErrorLaunchFailure, "unspecified launch failure"},
      {cudaErrorStreamCaptureUnsupported, "operation not permitted when stream is capturing"},
      {cudaErrorStreamCaptureInvalidated, "operation failed due to a previous error during capture"},
      {cudaErrorStreamCaptureImplicit,
       "operation would make the legacy stream depend on a capturing blocking stream"},
  };
  for (const auto& [known, text] : kSummaries) {
    if (known == code) return text;
  }
  return "unrecognized error code";
}

}  // namespace

void ErrorTexts::set(int code, std::string text) {
  const std::lock_guard lock(mutex_);
  latest_[code] = texts_.insert(std::move(text)).first->c_str();
}

const char* ErrorTexts::get(int code, const char* fallback) {
  const std::lock_guard lock(mutex_);
  const auto found = latest_.find(code);
  return found == latest_.end() ? fallback : found->second;
}

cudaError_t record(const char* call, const Failure& failure) {
  texts().set(failure.code, fmt::format("{} ({}: {})", summary(failure.code),
                                        call != nullptr ? call : "emulator", failure.what()));
  return last_error = failure.code;
}

}  // namespace firstdiff::sim

using namespace firstdiff::sim;

cudaError_t cudaPeekAtLastError() {
  runtime_call(__func__, [](Device& /*device*/) {});
  return last_error;
}

cudaError_t cudaGetLastError() {
  cudaPeekAtLastError();
  return std::exchange(last_error, cudaSuccess);
}

const char* cudaGetErrorString(cudaError_t code) { return texts().get(code, summary(code)); }
