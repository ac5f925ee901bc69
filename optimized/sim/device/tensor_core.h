// The emulated bodies of ldmatrix, mma.sync and cp.async. Memory is touched here, in the kernel's own code,
// so that a sanitizer sees it.
#pragma once

#include "optimized/sim/device/intrinsics.h"

namespace firstdiff::sim {

struct MatrixLoad {
  uint4 row;  // row lane mod 8 of matrix lane / 8
  unsigned* registers;
};

// d += a b, for m16n8k16.
struct MatrixProduct {
  float* d;
  const unsigned* a;
  unsigned b[2];
};

void combine_matrix_load(void* const* operands, unsigned arrived);
void combine_transposed_matrix_load(void* const* operands, unsigned arrived);
void combine_bf16_product(void* const* operands, unsigned arrived);
void combine_f16_product(void* const* operands, unsigned arrived);

// One thread's copies. Each lands as late as it may, and its destination is poison until then.
class CopyQueue {
 public:
  // A null source gives zeros.
  void start(uint4* to, const uint4* from) {
    if (started_ - landed_ == kCapacity) fail_kernel("too many asynchronous copies are in flight");
    if (reinterpret_cast<uintptr_t>(to) % sizeof(uint4) != 0) fail_misaligned(to);
    *to = {~0U, ~0U, ~0U, ~0U};
    copies_[started_++ % kCapacity] = {to, from, groups_};
  }

  void commit() { ++groups_; }

  void wait(int pending) {
    for (; landed_ < started_ && copies_[landed_ % kCapacity].group < groups_ - pending; ++landed_) {
      const Copy& copy = copies_[landed_ % kCapacity];
      *copy.to = copy.from != nullptr ? __ldg(copy.from) : uint4{};
    }
  }

 private:
  static constexpr int kCapacity = 128;

  struct Copy {
    uint4* to;
    const uint4* from;
    int group;
  };

  Copy copies_[kCapacity];
  int started_ = 0, landed_ = 0, groups_ = 0;
};

}  // namespace firstdiff::sim
