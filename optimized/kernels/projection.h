#pragma once

#include "optimized/kernels/views.h"

namespace firstdiff::gpu {

enum class Activation { none, tanh, negative_exp };

// out = activation(weight · input + bias), and sum = addend + out if there is an addend.
struct Projection {
  Matrix weight;
  const float* bias = nullptr;
  Rows input;  // in decode f32, or absent for the kernel's own normalised row
  Activation activation = Activation::none;
  Output out;
  Rows addend;
  Output sum;
};

}  // namespace firstdiff::gpu
