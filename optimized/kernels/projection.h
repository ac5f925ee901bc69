#pragma once

#include "optimized/kernels/views.h"

namespace firstdiff::gpu {

enum class Activation { none, tanh, negative_exp, sigmoid, squared_relu };

// In decode, makes a projection `count` of them: number i takes matrix chosen[i] of a stack and row i of the
// input, and gives row i of the output.
struct Choice {
  const int* chosen = nullptr;  // in device memory
  int count = 1;
};

// out = scale · activation(weight · input + bias), and with an addend, sum = addend + residual_scale · out.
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

  // Whether `out` is the product as it is.
  bool is_plain() const { return !bias && activation == Activation::none && scale == 1; }
};

}  // namespace firstdiff::gpu
