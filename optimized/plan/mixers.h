// The operations that a sublayer can have. Each plans everything from the norm of its input on: a mixer up to
// its output projection, and a feed-forward network up to the residual stream.
#pragma once

#include "optimized/kernels/attention.h"
#include "optimized/kernels/rope.h"
#include "optimized/plan/builder.h"

namespace firstdiff::gpu {

// The output projection, which the layer completes with the residual, and what it takes.
struct MixerTail {
  Input input;
  Named<Projection> out;
};

MixerTail plan_mixer(PlanBuilder& b, const Attention& mixer, const Input& input);
MixerTail plan_mixer(PlanBuilder& b, const LatentAttention& mixer, const Input& input);
MixerTail plan_mixer(PlanBuilder& b, const GatedDeltaNet& mixer, const Input& input);
MixerTail plan_mixer(PlanBuilder& b, const Mamba1& mixer, const Input& input);
MixerTail plan_mixer(PlanBuilder& b, const Mamba2& mixer, const Input& input);
MixerTail plan_mixer(PlanBuilder& b, const ShortConv& mixer, const Input& input);
// The input of these two, and of the channel mix, must have a norm.
MixerTail plan_mixer(PlanBuilder& b, const Rwkv6& mixer, const Input& input);
MixerTail plan_mixer(PlanBuilder& b, const Rwkv7& mixer, const Input& input);

// sum = addend + scale · the value of a projection. Without an addend, the projection's value goes on alone.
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

  // For a kernel that makes the stage `result` without a product.
  Projection finishing(PlanBuilder& b, Stage result) const {
    return after({{}, {.out = addend.data ? b.tap_only(result) : b.stage(result)}}).params;
  }
};

void plan_feed_forward(PlanBuilder& b, const Mlp& mlp, const Input& input, const Residual& residual);
void plan_feed_forward(PlanBuilder& b, const Experts& mlp, const Input& input, const Residual& residual);
void plan_feed_forward(PlanBuilder& b, const ChannelMix& mlp, const Input& input, const Residual& residual);

// The kernels' form of an MLP's activation; nothing if they lack it.
std::optional<Activation> activation_of(const Mlp& mlp);

// Whether RopeAndCache can apply this norm to heads of `size` channels.
inline bool is_plain_head_norm(const Norm& norm, int size) {
  return std::ssize(norm.weight) == size && norm.group_size() == size && norm.bias.empty() && !norm.centred;
}

// For heads that start with `first_channel` channels that do not turn. It has no heads or caches yet.
RopeAndCache rotation(const PlanBuilder& b, const Rope& rope, int head_size, int first_channel = 0);

// Lets decode share a head's positions among blocks. A token sees `window` of them, or with 0, all.
AttentionSplit split_for_decode(PlanBuilder& b, const HeadMap& map, int head_size, int window = 0);

}  // namespace firstdiff::gpu
