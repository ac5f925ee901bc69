#include "core/loader/bind.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numbers>
#include <stdexcept>

namespace firstdiff::loader {
namespace {

// Fast pairs keep their frequency, slow ones are slowed by `factor`, and those between are blended.
double llama3_frequency(double frequency, const Llama3Scaling& scaling) {
  const double turns = scaling.original_context * frequency / (2 * std::numbers::pi);
  const double band = scaling.high_frequency_factor - scaling.low_frequency_factor;
  const double kept = std::clamp((turns - scaling.low_frequency_factor) / band, 0.0, 1.0);
  return frequency * (kept + (1 - kept) / scaling.factor);
}

Rope bind_rope(const Spec& spec, Weights& weights) {
  const int pairs = spec.rope.width / 2;
  Rope rope{Parameters(pairs), spec.rope.theta, spec.rope.interleaved};
  for (int m = 0; m < pairs; ++m) {
    const double frequency = std::pow(rope.theta, -static_cast<double>(m) / pairs);
    rope.frequencies[m] = spec.rope.llama3 ? llama3_frequency(frequency, *spec.rope.llama3) : frequency;
  }
  const Scope root{weights};
  const Name& name = spec.family->names.rope_divisors;
  if (root.is_gguf() && weights.has(root.full(name))) {
    const Parameters divisors = root.parameters(name, {pairs});
    for (int m = 0; m < pairs; ++m) {
      if (!(divisors[m] > 0)) weights.fail(root.full(name), "must be positive");
      rope.frequencies[m] /= divisors[m];
    }
  }
  return rope;
}

Attention bind_attention(const Spec& spec, const Scope& layer) {
  const Names::Attention& names = spec.family->names.attention;
  const bool gated = spec.family->gated_attention;
  const int64_t d = spec.head_size, q_width = spec.map.heads * d, kv_width = spec.map.sources * d;
  Attention mixer{.map = spec.map, .head_size = spec.head_size, .gated = gated};
  mixer.q = layer.linear(names.q, gated ? 2 * q_width : q_width, spec.hidden, spec.qkv_bias);
  mixer.k = layer.linear(names.k, kv_width, spec.hidden, spec.qkv_bias);
  mixer.v = layer.linear(names.v, kv_width, spec.hidden, spec.qkv_bias);
  mixer.out = layer.linear(names.out, spec.hidden, q_width, spec.out_bias);
  if (spec.family->qk_norm) {
    mixer.q_norm = layer.norm(names.q_norm, d, spec.norm_offset, spec.eps);
    mixer.k_norm = layer.norm(names.k_norm, d, spec.norm_offset, spec.eps);
  }
  mixer.rope = bind_rope(spec, layer.weights);
  mixer.scale = 1 / std::sqrt(d);
  return mixer;
}

GatedDeltaNet bind_delta_net(const Spec& spec, const Scope& layer) {
  const Names::DeltaNet& names = spec.family->names.delta_net;
  const auto& [map, key_size, value_size, taps] = spec.delta_net;
  const int64_t values = int64_t{map.heads} * value_size,
                channels = 2 * int64_t{map.sources} * key_size + values;
  GatedDeltaNet mixer{.map = map, .key_size = key_size, .value_size = value_size};
  mixer.qkv = layer.linear(names.qkv, channels, spec.hidden);
  mixer.z = layer.linear(names.z, values, spec.hidden);
  mixer.b = layer.linear(names.b, map.heads, spec.hidden);
  mixer.a = layer.linear(names.a, map.heads, spec.hidden);
  mixer.conv = {taps, layer.parameters(names.conv, {channels, 1, taps})};
  mixer.a_log = layer.parameters(names.a_log, {map.heads});
  if (layer.is_gguf()) {
    for (double& a : mixer.a_log) {
      if (!(a < 0))
        layer.weights.fail(layer.full(names.a_log), "must be negative: it stands for -exp(A_log)");
      a = std::log(-a);
    }
  }
  mixer.dt_bias = layer.parameters(names.dt_bias, {map.heads});
  mixer.norm = layer.norm(names.norm, value_size, 0, spec.eps);  // never stored as an offset
  mixer.out = layer.linear(names.out, spec.hidden, values);
  return mixer;
}

Mixer bind_mixer(MixerKind kind, const Spec& spec, const Scope& layer) {
  switch (kind) {
    case MixerKind::attention:
      return bind_attention(spec, layer);
    case MixerKind::delta_net:
      return bind_delta_net(spec, layer);
    case MixerKind::rwkv6:
      return bind_rwkv6(spec, layer);
  }
  throw std::logic_error("unknown mixer");
}

Layer bind_layer(MixerKind kind, const Spec& spec, const Scope& scope) {
  const Names& names = spec.family->names;
  Layer layer;
  layer.mixer_norm = scope.norm(names.mixer_norm, spec.hidden, spec.norm_offset, spec.eps);
  layer.mixer = bind_mixer(kind, spec, scope);
  layer.mlp_norm = scope.norm(names.mlp_norm, spec.hidden, spec.norm_offset, spec.eps);
  Mlp& mlp = layer.mlp.emplace<Mlp>();
  mlp.gate = scope.linear(names.mlp.gate, spec.feed_forward, spec.hidden, spec.mlp_bias);
  mlp.up = scope.linear(names.mlp.up, spec.feed_forward, spec.hidden, spec.mlp_bias);
  mlp.down = scope.linear(names.mlp.down, spec.hidden, spec.feed_forward, spec.mlp_bias);
  return layer;
}

TensorView bind_embedding(const Spec& spec, const Scope& body) {
  const Name& name = spec.family->names.embedding;
  const Shape& stored = body.weights.shape_of(body.full(name) + ".weight");
  const int64_t stored_rows = stored.empty() ? 1 : std::max<int64_t>(stored[0], 1);
  return body.linear(name, spec.vocab ? *spec.vocab : stored_rows, spec.hidden).weight;
}

Linear bind_head(const Spec& spec, const Scope& root, const TensorView& embedding) {
  const Name& name = spec.family->names.head;
  const std::string weight = root.full(name) + ".weight";
  if (spec.own_head == Presence::present ||
      (spec.own_head == Presence::as_stored && root.weights.has(weight))) {
    return root.linear(name, embedding.rows(), spec.hidden);
  }
  root.weights.skip(weight);  // some exports store a tied head a second time
  return {embedding};
}

// Adds the settings that the shapes of the weights do not give away.
std::string fingerprint_of(const Spec& spec, Fingerprint hash) {
  hash.add_bytes(std::as_bytes(std::span(spec.family->name)));
  hash.add_numbers(spec.eps, spec.norm_offset, spec.head_size, spec.delta_net.key_size,
                   spec.delta_net.map.tiled, spec.rope.width, spec.rope.theta, spec.rope.interleaved);
  if (const auto& scaling = spec.rope.llama3) {
    hash.add_numbers(scaling->factor, scaling->low_frequency_factor, scaling->high_frequency_factor,
                     scaling->original_context);
  }
  return fmt::format("{:016x}", hash.value());
}

}  // namespace

Model bind_model(const Spec& spec, Weights& weights) {
  const Names& names = spec.family->names;
  const Scope root{weights}, body{weights, spec.prefix};
  Model model{.family = std::string(spec.family->name), .hidden = spec.hidden};
  model.embedding = bind_embedding(spec, body);
  model.vocab = static_cast<int>(model.embedding.rows());
  for (size_t i = 0; i < spec.layers.size(); ++i) {
    const Scope layer{weights, fmt::format("{}.{}.", body.full(names.layer), i)};
    model.layers.push_back(bind_layer(spec.layers[i], spec, layer));
  }
  model.final_norm = body.norm(names.final_norm, spec.hidden, spec.norm_offset, spec.eps);
  model.head = bind_head(spec, root, model.embedding);
  weights.refuse_unused(spec.skipped);
  model.fingerprint = fingerprint_of(spec, weights.fingerprint());
  model.storage = weights.storage();
  return model;
}

}  // namespace firstdiff::loader
