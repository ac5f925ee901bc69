// The two halves of a layer. Each plans everything from its input norm on: a mixer up to its output
// projection, and a feed-forward network up to the residual stream.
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
MixerTail plan_mixer(PlanBuilder& b, const Mamba2& mixer, const Named<RmsNorm>& input);
MixerTail plan_mixer(PlanBuilder& b, const ShortConv& mixer, const Named<RmsNorm>& input);
MixerTail plan_mixer(PlanBuilder& b, const Rwkv7& mixer, const Named<RmsNorm>& input);

// sum = addend + scale · the value of a projection
struct Residual {
  Rows addend;
  Output sum;
  float scale = 1;

  Named<Projection> after(Named<Projection> projection) const {
    projection.params.addend = addend;
    projection.params.sum = sum;
    projection.params.residual_scale = scale;
    return projection;
  }
};

void plan_feed_forward(PlanBuilder& b, const Mlp& mlp, const Named<RmsNorm>& input, const Residual& residual);
void plan_feed_forward(PlanBuilder& b, const Experts& mlp, const Named<RmsNorm>& input,
                       const Residual& residual);
void plan_feed_forward(PlanBuilder& b, const ChannelMix& mlp, const Named<RmsNorm>& input,
                       const Residual& residual);

}  // namespace firstdiff::gpu
