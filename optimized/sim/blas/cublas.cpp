// cuBLAS calls: handles, and the checks of a product's arguments.
#include <cublas_v2.h>

#include <algorithm>

#include "optimized/sim/blas/gemm.h"
#include "optimized/sim/launch_log.h"
#include "optimized/sim/runtime/errors.h"

using namespace firstdiff::sim;

struct cublasContext {
  cudaStream_t stream = nullptr;
  bool tf32 = false;
};

namespace {

struct Unsupported : std::runtime_error {
  using std::runtime_error::runtime_error;
};

Handles<cublasContext>& constatus_texts() {
  static Handles<cublasContext> instance("cuBLAS handle");
  return instance;
}

ErrorTexts& status_texts() {
  static ErrorTexts instance;
  return instance;
}

const char* summary(cublasStatus_t status) {
  switch (status) {
    case CUBLAS_STATUS_SUCCESS:
      return "success";
    case CUBLAS_STATUS_NOT_INITIALIZED:
      return "the library was not initialized";
    case CUBLAS_STATUS_ALLOC_FAILED:
      return "the resource allocation failed";
    case CUBLAS_STATUS_INVALID_VALUE:
      return "an unsupported value or parameter was passed to the function";
    case CUBLAS_STATUS_EXECUTION_FAILED:
      return "the function failed to launch on the GPU";
    case CUBLAS_STATUS_NOT_SUPPORTED:
      return "the requested functionality is not supported";
  }
  return "<unknown>";
}

cublasStatus_t report(cublasStatus_t status, const char* call, const char* why) {
  status_texts().set(status, fmt::format("{} (emulated {}: {})", summary(status), call, why));
  return status;
}

template <class Body>
cublasStatus_t cublas_call(const char* call, Body body) {
  const LockedDevice locked = lock_device();
  try {
    body(locked.device);
    return CUBLAS_STATUS_SUCCESS;
  } catch (const Unsupported& error) {
    return report(CUBLAS_STATUS_NOT_SUPPORTED, call, error.what());
  } catch (const Failure& failure) {
    if (failure.code == cudaErrorInvalidValue)
      return report(CUBLAS_STATUS_INVALID_VALUE, call, failure.what());
    const bool bad_handle = failure.code == cudaErrorInvalidResourceHandle;
    return report(bad_handle ? CUBLAS_STATUS_NOT_INITIALIZED : CUBLAS_STATUS_EXECUTION_FAILED, call,
                  failure.what());
  }
}

// A column-major matrix as it is stored, before any transpose.
struct Stored {
  const char* name;
  const void* data;
  cudaDataType type;
  int64_t rows, columns, leading;

  void check_leading() const {
    if (leading >= std::max<int64_t>(1, rows)) return;
    throw Failure(cudaErrorInvalidValue, "{} has {} rows but a leading dimension of {}", name, rows, leading);
  }

  void check_memory(const Device& device) const {
    if (rows == 0 || columns == 0) return;
    const size_t element = type == CUDA_R_32F ? 4 : 2;
    if (device.memory.classify(data, ((columns - 1) * leading + rows) * element, name) == Space::kPageable) {
      throw Failure(cudaErrorInvalidValue, "{} is host memory", name);
    }
    if (reinterpret_cast<uintptr_t>(data) % element != 0) {
      throw Failure(cudaErrorInvalidValue, "{} is not aligned to its elements", name);
    }
  }

  GemmInput input(bool transposed) const {
    return transposed ? GemmInput{data, leading, 1} : GemmInput{data, 1, leading};
  }
};

bool is_transposed(cublasOperation_t operation) {
  if (operation > CUBLAS_OP_C) throw Failure(cudaErrorInvalidValue, "unknown operation {}", int{operation});
  return operation != CUBLAS_OP_N;
}

// The rows of cublasGemmEx's table of types that hold only f32, f16 and bf16 and compute in f32.
void check_types(cudaDataType a, cudaDataType b, cudaDataType c, cublasComputeType_t compute) {
  if (a != CUDA_R_32F && a != CUDA_R_16F && a != CUDA_R_16BF) throw Unsupported("A is not f32, f16 or bf16");
  if (a != b) throw Unsupported("A and B differ in type");
  if (c != a && c != CUDA_R_32F) throw Unsupported("C is neither f32 nor the type of A and B");
  if (compute == CUBLAS_COMPUTE_32F_FAST_TF32) {
    if (a != CUDA_R_32F) throw Unsupported("TF32 needs f32 inputs");
  } else if (compute != CUBLAS_COMPUTE_32F && compute != CUBLAS_COMPUTE_32F_PEDANTIC) {
    throw Unsupported("the emulator computes only in f32");
  }
}

float host_scalar(const Device& device, const void* pointer, const char* name) {
  if (device.memory.classify(pointer, sizeof(float), name) == Space::kDevice) {
    throw Failure(cudaErrorInvalidValue, "{} is device memory", name);
  }
  return *static_cast<const float*>(pointer);
}

}  // namespace

cublasStatus_t cublasCreate(cublasHandle_t* handle) {
  return cublas_call(__func__, [&](Device& device) {
    cublasHandle_t& result = output(handle);
    if (device.fault) throw Failure(*device.fault);
    device.refuse_unsafe_call();  // cuBLAS allocates here.
    result = constatus_texts().add({});
  });
}

cublasStatus_t cublasDestroy(cublasHandle_t handle) {
  return cublas_call(__func__, [&](Device& device) {
    constatus_texts().remove(handle);
    device.refuse_unsafe_call();
    device.synchronize_all();
  });
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
  return cublas_call(__func__, [&](Device& /*device*/) { constatus_texts().at(handle)->stream = stream; });
}

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t mode) {
  return cublas_call(__func__, [&](Device& /*device*/) {
    const int base = mode & ~CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
    if (base != CUBLAS_DEFAULT_MATH && base != CUBLAS_PEDANTIC_MATH && base != CUBLAS_TF32_TENSOR_OP_MATH) {
      throw Failure(cudaErrorInvalidValue, "unknown mode {}", base);
    }
    constatus_texts().at(handle)->tf32 = base == CUBLAS_TF32_TENSOR_OP_MATH;
  });
}

cublasStatus_t cublasSetWorkspace(cublasHandle_t handle, void* workspace, size_t bytes) {
  return cublas_call(__func__, [&](Device& device) {
    constatus_texts().at(handle);
    if (bytes == 0) return;
    if (device.memory.classify(workspace, bytes, "the workspace") != Space::kDevice ||
        reinterpret_cast<uintptr_t>(workspace) % 256 != 0) {
      throw Failure(cudaErrorInvalidValue, "the workspace must be device memory aligned to 256 bytes");
    }
  });
}

const char* cublasGetStatusString(cublasStatus_t status) {
  return status_texts().get(status, summary(status));
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b, int m,
                            int n, int k, const void* alpha, const void* a, cudaDataType a_type, int lda,
                            const void* b, cudaDataType b_type, int ldb, const void* beta, void* c,
                            cudaDataType c_type, int ldc, cublasComputeType_t compute,
                            cublasGemmAlgo_t /*algorithm*/) {
  return cublas_call(__func__, [&](Device& device) {
    const cublasContext& context = *constatus_texts().at(handle);
    if (device.fault) throw Failure(*device.fault);
    if (m < 0 || n < 0 || k < 0) throw Failure(cudaErrorInvalidValue, "m = {}, n = {}, k = {}", m, n, k);
    const bool flip_a = is_transposed(op_a), flip_b = is_transposed(op_b);
    const Stored stored_a{"A", a, a_type, flip_a ? k : m, flip_a ? m : k, lda};
    const Stored stored_b{"B", b, b_type, flip_b ? n : k, flip_b ? k : n, ldb};
    const Stored stored_c{"C", c, c_type, m, n, ldc};
    for (const Stored& matrix : {stored_a, stored_b, stored_c}) matrix.check_leading();
    check_types(a_type, b_type, c_type, compute);
    if (m == 0 || n == 0) return;

    const float scale = host_scalar(device, alpha, "alpha");
    const Gemm gemm{
        .m = m,
        .n = n,
        .k = scale == 0 ? 0 : k,  // With alpha = 0, A and B are not read.
        .alpha = scale,
        .beta = host_scalar(device, beta, "beta"),
        .a = stored_a.input(flip_a),
        .b = stored_b.input(flip_b),
        .input_type = a_type,
        .tf32 = compute == CUBLAS_COMPUTE_32F_FAST_TF32 || (compute == CUBLAS_COMPUTE_32F && context.tf32),
        .c = c,
        .ldc = ldc,
        .output_type = c_type,
    };
    const auto check_memory = [=, &device] {
      for (const Stored& matrix : {stored_a, stored_b, stored_c}) matrix.check_memory(device);
    };
    check_memory();
    device.submit(context.stream, [=] {
      check_memory();  // A graph can outlive its buffers.
      log_launch(nullptr, {});
      if (!is_dry_run()) run_gemm(gemm);
    });
  });
}
