#pragma once

#include "optimized/kernels/activation.h"
#include "optimized/kernels/views.h"

namespace firstdiff::gpu {

// In decode, makes a projection `count` of them: number i takes matrix chosen[i] of a stack and row
// i / sharing of the input, and gives row i of the output. The bias and the factors are stacks too.
struct Choice {
  const int* chosen = nullptr;  // in device memory
  int count = 1;
  int sharing = 1;
};

// out = softcap(scale · activation((weight · input + bias) ⊙ factors)), and with an addend,
// sum = addend + residual_scale · out.
struct Projection {
  Matrix weight;
  const float* bias = nullptr;
  Rows input;  // in decode f32, or absent for the kernel's own normalised row
  Activation activation = Activation::none;
  Output out;
  Rows addend;
  Output sum;
  float scale = 1;
  float residual_scale = 1;
  Output linear;  // the argument of the activation, where that is a stage too
  Choice choice;
  const float* factors = nullptr;
  float softcap = 0;  // y becomes softcap · tanh(y / softcap); 0 for none

  // Whether `out` is the product as it is.
  bool is_plain() const {
    return !bias && !factors && activation == Activation::none && scale == 1 && softcap == 0;
  }
};

}  // namespace firstdiff::gpu
