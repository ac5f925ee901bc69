//   h = embed(token);   h = layer(h) for each layer;   logits = head(final_norm(h))
#pragma once

#include <cstdint>

#include "reference/pass.h"

namespace firstdiff::reference {

Matrix embed(Pass& pass, const Model& model, std::span<const int32_t> tokens);
Matrix layer(Pass& pass, const Layer& layer, const Matrix& input);
Matrix final_norm(Pass& pass, const Model& model, const Matrix& h);
Matrix head(Pass& pass, const Model& model, const Matrix& x);

// One file each. They take `mixer_norm` and return `mixer_out`.
Matrix mix(Pass& pass, const Attention& m, const Matrix& x);
Matrix mix(Pass& pass, const GatedDeltaNet& m, const Matrix& x);
Matrix mix(Pass& pass, const Rwkv6& m, const Matrix& x);
Matrix mix(Pass& pass, const Mamba2& m, const Matrix& x);
Matrix mix(Pass& pass, const ShortConv& m, const Matrix& x);
Matrix mix(Pass& pass, const Rwkv7& m, const Matrix& x);

// These take `mlp_norm` and return `mlp_out`.
Matrix feed_forward(Pass& pass, const Mlp& m, const Matrix& x);
Matrix feed_forward(Pass& pass, const Experts& m, const Matrix& x);
Matrix feed_forward(Pass& pass, const ChannelMix& m, const Matrix& x);

// The part of `experts_out` that has a row for each token that one expert was given.
constexpr std::string_view kExpertOutput = "each expert's output";

}  // namespace firstdiff::reference
