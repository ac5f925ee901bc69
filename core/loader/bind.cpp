#include "core/loader/bind.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/loader/parts.h"

namespace firstdiff::loader {
namespace {

// A norm of the residual stream.
Norm bind_norm(const Spec& spec, const Scope& scope, const Name& name) {
  return spec.family->layer_norm ? scope.layer_norm(name, spec.hidden, spec.eps)
                                 : scope.norm(name, spec.hidden, spec.norm_offset, spec.eps);
}

Layer bind_layer(const Spec& spec, const Scope& scope) {
  // By MixerKind
  constexpr std::array kBinders{bind_attention, bind_delta_net,  bind_rwkv6,
                                bind_mamba2,    bind_short_conv, bind_rwkv7};
  const Family& family = *spec.family;
  return {bind_norm(spec, scope, family.names.mixer_norm),
          kBinders.at(static_cast<size_t>(spec.layers[scope.index]))(spec, scope),
          bind_norm(spec, scope, family.names.mlp_norm), family.bind_feed_forward(spec, scope),
          spec.scales.residual};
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
  // Only for models that have them, so that the others keep the fingerprints that their traces hold.
  if (spec.experts.used > 0) hash.add_numbers(spec.experts.used);
  if (spec.mamba2.map.heads > 0) {
    hash.add_numbers(spec.mamba2.map.sources, spec.attention_scale.value_or(0), spec.scales.embedding,
                     spec.scales.residual, spec.scales.logits);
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
  model.embedding_scale = spec.scales.embedding;
  if (body.knows(names.embedding_norm)) model.embedding_norm = bind_norm(spec, body, names.embedding_norm);
  for (int i = 0; i < std::ssize(spec.layers); ++i)
    model.layers.push_back(bind_layer(spec, {weights, fmt::format("{}.{}.", body.full(names.layer), i), i}));
  model.final_norm = bind_norm(spec, body, names.final_norm);
  model.head = bind_head(spec, root, model.embedding);
  model.logit_scale = spec.scales.logits;
  weights.refuse_unused(spec.skipped);
  model.fingerprint = fingerprint_of(spec, weights.fingerprint());
  model.storage = weights.storage();
  return model;
}

}  // namespace firstdiff::loader
