// Each mixer plans everything from its input norm up to its output projection.
#pragma once

#include "optimized/plan/builder.h"

namespace firstdiff::gpu {

// The output projection, which the layer completes with the residual, and a norm that comes before it.
struct MixerTail {
  std::optional<Named<RmsNorm>> norm;
  Named<Projection> out;
};

MixerTail plan_mixer(PlanBuilder& b, const Attention& mixer, const Named<RmsNorm>& input);
MixerTail plan_mixer(PlanBuilder& b, const GatedDeltaNet& mixer, const Named<RmsNorm>& input);
MixerTail plan_mixer(PlanBuilder& b, const Rwkv6& mixer, const Named<RmsNorm>& input);
template <class Other>
MixerTail plan_mixer(PlanBuilder&, const Other& mixer, const Named<RmsNorm>&) {
  throw std::invalid_argument("the CUDA engine has no " + std::string(mixer_name(mixer)));
}

}  // namespace firstdiff::gpu
