// The exponentials of an NVIDIA GPU. The host's are all but correctly rounded. These are out by up to 2 ulp
// and lean one way, which matters to a recurrence that multiplies its state by such a factor at every token.
#pragma once

namespace firstdiff::sim {

float gpu_exp2(float x);      // exp2f: the instruction ex2.approx.f32
float gpu_exp(float x);       // expf
float gpu_fast_exp(float x);  // __expf

}  // namespace firstdiff::sim
