// PTX instructions of sm_80, each with an emulated body. tests/kernels/ptx_test.cu holds both to the ISA.
#pragma once

#include <cuda_runtime.h>

#include "core/dtype.h"

#ifdef FIRSTDIFF_EMULATED
#include "optimized/sim/device/tensor_core.h"
#endif

namespace firstdiff::gpu {

#ifndef FIRSTDIFF_EMULATED
__device__ __forceinline__ unsigned shared_address(const void* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}
#endif

// ldmatrix: four 8 × 8 matrices of 16-bit values from shared memory. Each lane names row lane mod 8 of matrix
// lane / 8. It gets in r[m] two elements of matrix m, or of its transpose: row lane / 4, from column
// 2 · (lane mod 4).
template <bool kTransposed>
__device__ __forceinline__ void load_matrices(unsigned (&r)[4], const void* row) {
#ifdef FIRSTDIFF_EMULATED
  sim::MatrixLoad operand{__ldg(static_cast<const uint4*>(row)), r};
  sim::warp_collective(sim::kAllLanes, &operand,
                       kTransposed ? sim::combine_transposed_matrix_load : sim::combine_matrix_load);
#else
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(shared_address(row))
                 : "memory");
  }
#endif
}

// mma.sync: D [16, 8] += A [16, 16] B [16, 8], in f32 from bf16 or f16. With g = lane / 4 and
// c = 2 · (lane mod 4), a register holds two neighbours along the summed axis:
//   a: A[g, c], A[g + 8, c], A[g, c + 8], A[g + 8, c + 8]      b: B[c, g], B[c + 8, g]
//   d: D[g, c], D[g, c + 1], D[g + 8, c], D[g + 8, c + 1]
template <DType kType>
__device__ __forceinline__ void mma(float* d, const unsigned (&a)[4], unsigned b0, unsigned b1) {
  static_assert(kType == DType::bf16 || kType == DType::f16);
#ifdef FIRSTDIFF_EMULATED
  sim::MatrixProduct operand{d, a, {b0, b1}};
  sim::warp_collective(sim::kAllLanes, &operand,
                       kType == DType::bf16 ? sim::combine_bf16_product : sim::combine_f16_product);
#else
  if constexpr (kType == DType::bf16) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  } else {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  }
#endif
}

// cp.async: a thread's copies from global to shared memory, in groups. A kernel has one of these.
class AsyncCopies {
 public:
  // 16 aligned bytes, or zeros if they are not `wanted`, in which case `from` is not read.
  __device__ __forceinline__ void start(void* to, const void* from, bool wanted = true) {
#ifdef FIRSTDIFF_EMULATED
    queue_.start(static_cast<uint4*>(to), wanted ? static_cast<const uint4*>(from) : nullptr);
#else
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :
                 : "r"(shared_address(to)), "l"(from), "r"(wanted ? 16 : 0)
                 : "memory");
#endif
  }

  // Ends a group, which may be empty.
  __device__ __forceinline__ void commit() {
#ifdef FIRSTDIFF_EMULATED
    queue_.commit();
#else
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
  }

  // Waits for all but the latest kPending groups. Other threads see the data after a barrier.
  template <int kPending>
  __device__ __forceinline__ void wait() {
#ifdef FIRSTDIFF_EMULATED
    queue_.wait(kPending);
#else
    asm volatile("cp.async.wait_group %0;" : : "n"(kPending) : "memory");
#endif
  }

#ifdef FIRSTDIFF_EMULATED
 private:
  sim::CopyQueue queue_;
#endif
};

}  // namespace firstdiff::gpu
