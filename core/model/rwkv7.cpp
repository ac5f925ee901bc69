// RWKV-7, from GGUF alone: Hugging Face layouts differ between publishers.
#include "core/model/parts.h"

namespace firstdiff::loader {
namespace {

constexpr double kHeadNormEps = 64e-5;

Rwkv7::LowRank bind_low_rank(const Scope& layer, const Names::Rwkv7::LowRank& names, int64_t rank,
                             int64_t hidden) {
  Rwkv7::LowRank pair{{layer.tensor(names.down, {rank, hidden})}, {layer.tensor(names.up, {hidden, rank})}};
  if (layer.knows(names.bias)) pair.up.bias = layer.parameters(names.bias, {hidden});
  return pair;
}

}  // namespace

void read_gguf_rwkv7(const Settings& keys, Spec& spec) {
  spec.rwkv7 = {keys.size("attention.decay_lora_rank"), keys.size("attention.iclr_lora_rank"),
                keys.size("attention.value_residual_mix_lora_rank"), keys.size("attention.gate_lora_rank")};
}

Operation bind_rwkv7(const Spec& spec, const Scope& layer) {
  const Names::Rwkv7& names = spec.family->names.rwkv7;
  const int64_t hidden = spec.hidden;
  Rwkv7 mixer{.heads = spec.map.heads, .head_size = spec.head_size};
  const TensorView mixes = layer.tensor(names.mix, {Rwkv7::kInputs, hidden});
  for (int s = 0; s < Rwkv7::kInputs; ++s) mixer.mix[s] = entry(mixes, s).values();
  mixer.r = layer.linear(names.r, hidden, hidden);
  mixer.k = layer.linear(names.k, hidden, hidden);
  mixer.v = layer.linear(names.v, hidden, hidden);
  mixer.decay = bind_low_rank(layer, names.decay, spec.rwkv7.decay_rank, hidden);
  mixer.a = bind_low_rank(layer, names.a, spec.rwkv7.a_rank, hidden);
  mixer.gate = bind_low_rank(layer, names.gate, spec.rwkv7.gate_rank, hidden);
  if (layer.index > 0) {
    mixer.value_mix = bind_low_rank(layer, names.value_mix, spec.rwkv7.value_rank, hidden);
  } else {  // the converter fills these in, and nothing reads them
    for (const Name& unused : {names.value_mix.down, names.value_mix.up, names.value_mix.bias})
      layer.weights.skip(layer.full(unused));
  }
  mixer.k_k = layer.parameters(names.k_k, {hidden});
  mixer.k_a = layer.parameters(names.k_a, {hidden});
  mixer.r_k = layer.parameters(names.r_k, {hidden});
  mixer.norm = layer.layer_norm(names.norm, hidden, kHeadNormEps);
  mixer.norm.group = spec.head_size;
  mixer.out = layer.linear(names.out, hidden, hidden);
  return mixer;
}

Operation bind_channel_mix(const Spec& spec, const Scope& layer) {
  const Names::ChannelMix& names = spec.family->names.channel_mix;
  return ChannelMix{layer.parameters(names.mix, {spec.hidden}),
                    layer.linear(names.up, spec.feed_forward, spec.hidden),
                    layer.linear(names.down, spec.hidden, spec.feed_forward)};
}

}  // namespace firstdiff::loader
