#include "core/model/bind.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstring>

#include "core/model/parts.h"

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
  Sublayer mixer{
      Sublayer::mixer,
      bind_norm(spec, scope, family.names.mixer_norm),
      {{kBinders.at(static_cast<size_t>(spec.layers[scope.index]))(spec, scope), spec.scales.residual}}};
  Sublayer mlp{Sublayer::mlp,
               bind_norm(spec, scope, family.names.mlp_norm),
               {{family.bind_feed_forward(spec, scope), spec.scales.residual}}};
  return {{std::move(mixer), std::move(mlp)}};
}

// The names depend on the class that saved the model, whatever config.json says.
std::string body_prefix(const Spec& spec, Weights& weights) {
  const auto found = std::ranges::find_if(spec.prefixes, [&](const std::string& prefix) {
    return weights.has_prefix(Scope{weights, prefix}.full(spec.family->names.layer) + ".");
  });
  return found == spec.prefixes.end() ? spec.prefixes.front() : *found;
}

// A tied model may store its one matrix under either name.
TensorView bind_embedding(const Spec& spec, const Scope& root, const Scope& body) {
  const Names& names = spec.family->names;
  const bool as_head =
      spec.own_head == Presence::absent && !body.has_weight(names.embedding) && root.has_weight(names.head);
  const std::string name = (as_head ? root.full(names.head) : body.full(names.embedding)) + ".weight";
  const Shape& stored = body.weights.stored(name).shape;
  const int64_t stored_rows = stored.empty() ? 1 : std::max<int64_t>(stored[0], 1);
  return body.weights.take(name, {spec.vocab ? *spec.vocab : stored_rows, spec.hidden});
}

bool is_copy(const TensorView& a, const TensorView& b) {
  return a.dtype == b.dtype && a.shape == b.shape &&
         std::memcmp(a.bytes.data(), b.bytes.data(), a.bytes.size()) == 0;
}

// A stored head is the head even if config.json ties it, as in transformers and llama.cpp. Merging a LoRA
// leaves such files.
Linear bind_head(const Spec& spec, const Scope& root, const TensorView& embedding) {
  const Name& name = spec.family->names.head;
  if (spec.own_head != Presence::present && !root.has_weight(name)) return {embedding};
  const std::string weight = root.full(name) + ".weight";
  if (spec.own_head == Presence::absent && is_copy(root.weights.stored(weight), embedding)) {
    root.weights.skip(weight);
    return {embedding};
  }
  return root.linear(name, embedding.rows(), spec.hidden);
}

}  // namespace

Model bind_model(const Spec& spec, Weights& weights) {
  const Names& names = spec.family->names;
  const Scope root{weights}, body{weights, body_prefix(spec, weights)};
  Model model{.family = std::string(spec.family->name), .hidden = spec.hidden};
  model.embedding = bind_embedding(spec, root, body);
  model.vocab = static_cast<int>(model.embedding.rows());
  model.embedding_scale = spec.scales.embedding;
  if (body.knows(names.embedding_norm)) model.embedding_norm = bind_norm(spec, body, names.embedding_norm);
  for (int i = 0; i < std::ssize(spec.layers); ++i)
    model.layers.push_back(bind_layer(spec, {weights, fmt::format("{}.{}.", body.full(names.layer), i), i}));
  model.final_norm = bind_norm(spec, body, names.final_norm);
  model.head = bind_head(spec, root, model.embedding);
  model.logit_scale = spec.scales.logits;
  weights.refuse_unused(spec.skipped);
  model.storage = weights.storage();
  return model;
}

}  // namespace firstdiff::loader
