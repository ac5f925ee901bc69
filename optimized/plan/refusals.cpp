// All that a Model can express and the plans do not implement. A new setting belongs here until they do.
#include "optimized/plan/refusals.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/error.h"
#include "optimized/kernels/mamba1_scan.h"
#include "optimized/plan/mixers.h"

namespace firstdiff::gpu {
namespace {

using Lack = std::string_view;  // what the engine lacks; empty if nothing

Lack first_lack(std::initializer_list<std::pair<bool, Lack>> cases) {
  for (const auto& [present, lack] : cases) {
    if (present && !lack.empty()) return lack;
  }
  return {};
}

bool is_bare(const Linear& linear) { return linear.bias.empty() && linear.scale.empty(); }

// The gate and the norm of a scan's output are one kernel.
Lack lack_for_gated(const Norm& norm) {
  return norm.centred || !norm.bias.empty() ? "a gated norm that is centred or has a bias" : "";
}

Lack lack_for_positions(const Rope& rope, const ScoreGrowth& growth) {
  return first_lack({{rope.context > 0, "a RoPE whose frequencies change with the length"},
                     {growth.rate != 0, "attention scores that grow with the position"}});
}

Lack lack_for(const Attention& m) {
  return first_lack({
      {m.lender.has_value(), "attention to another layer's cache"},
      {m.values_from_keys, "values that are taken from the keys"},
      {m.v_norm.has_value(), "a norm of the values"},
      {m.value_size() != m.head_size, "values of another size than the keys"},
      {m.chunked, "chunked attention"},
      {m.norms_follow_rope && (m.q_norm || m.k_norm), "norms of q and k that follow RoPE"},
      {m.gate.has_value(), "a gate on attention with a projection of its own"},
      {m.gated && m.gate_activation != firstdiff::Activation::sigmoid,
       "a gate on attention other than a sigmoid"},
      {m.gated && m.q_norm && !is_plain_head_norm(*m.q_norm, m.head_size),
       "gated queries with a norm other than one RMS norm for each head"},
      {true, lack_for_positions(m.rope, m.growth)},
  });
}

Lack lack_for(const LatentAttention& m) {
  return first_lack({
      {!is_bare(m.k) || !is_bare(m.v),
       "a bias or a multiplier on keys or values that come from a latent vector"},
      {!is_plain_head_norm(m.kv_norm, m.rank()), "a norm of the latent vector other than one RMS norm"},
      {true, lack_for_positions(m.rope, m.growth)},
  });
}

Lack lack_for(const GatedDeltaNet& m) {
  return first_lack({{m.gate != firstdiff::Activation::silu && m.gate != firstdiff::Activation::sigmoid,
                      "a gate on the delta net other than SiLU or a sigmoid"},
                     {true, lack_for_gated(m.norm)}});
}

Lack lack_for(const Mamba1& m) {
  static_assert(Mamba1Scan::kMostStates == 256);
  return m.state_size > Mamba1Scan::kMostStates ? "a Mamba-1 state of more than 256 numbers a channel" : "";
}

Lack lack_for(const Mamba2& m) { return m.gating == Mamba2::gate_alone ? "" : lack_for_gated(m.norm); }
Lack lack_for(const ShortConv&) { return {}; }
Lack lack_for(const Rwkv6&) { return {}; }
Lack lack_for(const Rwkv7&) { return {}; }
Lack lack_for(const ChannelMix&) { return {}; }
Lack lack_for(const EmbeddingGate&) { return "per-layer embeddings"; }

Lack lack_for(const Mlp& m) {
  return first_lack({{m.xielu.has_value(), "the activation xIELU"},
                     {m.clamped && !m.gate, "a clamped activation without a gate"},
                     {m.clamped && m.clamped->sharpness == 0, "a clamped gate with a sharpness of 0"},
                     {!m.clamped && !activation_of(m),
                      "an activation other than SiLU, GELU, ReLU, its square, a sigmoid or tanh"}});
}

// Whether two experts can share stacks of weights, and kernels.
bool are_alike(const Mlp& a, const Mlp& b) {
  const auto alike = [](const Linear& x, const Linear& y) {
    return x.weight.shape == y.weight.shape && x.bias.size() == y.bias.size() &&
           x.scale.size() == y.scale.size();
  };
  const auto clamp_of = [](const Mlp& m) {
    const ClampedGate clamp = m.clamped.value_or(ClampedGate());
    return std::pair(clamp.limit, clamp.sharpness);
  };
  return a.gate.has_value() == b.gate.has_value() && (!a.gate || alike(*a.gate, *b.gate)) &&
         alike(a.up, b.up) && alike(a.down, b.down) && activation_of(a) == activation_of(b) &&
         clamp_of(a) == clamp_of(b);
}

Lack lack_for(const Experts& m) {
  const Mlp& first = m.routed.at(0);
  return first_lack({
      {m.weighs_input, "experts whose input is weighted"},
      {m.router_norm || m.input_norm, "norms of their own for the router or the routed experts"},
      {!m.rule.factors.empty(), "a factor for each expert's weight"},
      {m.rule.softcap != 0, "a softcap on the router's logits"},
      {m.latent_out && m.shared_gate, "latent experts beside a gated shared one"},
      {!std::ranges::all_of(m.routed, [&](const Mlp& each) { return are_alike(first, each); }),
       "routed experts that differ in their form"},
      {true, lack_for(first)},
      {true, m.shared ? lack_for(*m.shared) : ""},
  });
}

Lack lack_for(const Sublayer& sublayer) {
  if (sublayer.kind == Sublayer::ple) return "per-layer embeddings";
  if (sublayer.branches.size() > 2) return "more than two branches in one sublayer";
  for (const Branch& branch : sublayer.branches) {
    const firstdiff::Operation& op = branch.operation;
    const bool shifts = std::holds_alternative<Rwkv6>(op) || std::holds_alternative<Rwkv7>(op) ||
                        std::holds_alternative<ChannelMix>(op);
    const Lack lack = first_lack({
        {branch.before || branch.after, "a branch with norms of its own"},
        {shifts && (!sublayer.before || &branch != &sublayer.branches.front()),
         "a token shift that does not directly follow a norm"},
        {true, std::visit([](const auto& each) { return lack_for(each); }, op)},
    });
    if (!lack.empty()) return lack;
  }
  return {};
}

Lack lack_for(const Layer& layer) {
  for (const Sublayer& sublayer : layer.sublayers) {
    if (const Lack lack = lack_for(sublayer); !lack.empty()) return lack;
  }
  return layer.scale != 1 ? "a multiplier of the residual stream" : "";
}

}  // namespace

void require_plannable(const Model& model) {
  const auto refuse = [&](const std::string& holder, Lack lack) {
    throw InputError(
        fmt::format("the CUDA engine cannot run this {} model, as it lacks what {} has: {}; choose another "
                    "engine with --engine",
                    model.family, holder, lack));
  };
  if (model.layer_embeddings) refuse("the embedding", "per-layer embeddings");
  for (size_t i = 0; i < model.layers.size(); ++i) {
    if (const Lack lack = lack_for(model.layers[i]); !lack.empty()) refuse(fmt::format("layer {}", i), lack);
  }
}

}  // namespace firstdiff::gpu
