// The operations that layers are made of, as sizes and weights. Every difference between families and file
// formats is reduced to data. Heads and channels keep the order of the checkpoint.
//
// D hidden size, F feed-forward width, H heads, G key/value heads, d head size.
#pragma once

#include <array>
#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "core/tensor.h"

namespace firstdiff {

using Parameters = std::vector<double>;  // a small weight, decoded at load

// y = (W x + b) ⊙ scale
struct Linear {
  TensorView weight;  // [out, in], as it is stored
  Parameters bias;    // [out], or empty
  Parameters scale;   // [out], or empty

  int outputs() const { return static_cast<int>(weight.shape[0]); }
  int inputs() const { return static_cast<int>(weight.shape[1]); }
};

enum class Activation { identity, sigmoid, silu, softplus, tanh, exp, gelu, gelu_tanh, relu };

// y = (offset + w) ⊙ x / sqrt(mean(x²) + ε) + b, with one mean for each run of group_size() channels
struct Norm {
  Parameters weight;  // repeats along the row; empty for none, which needs `group`
  double offset = 0;  // 1 where the checkpoint stores w - 1
  double eps = 0;
  Parameters bias;       // as long as the weight, or empty
  bool centred = false;  // LayerNorm: x first loses its run's mean
  int group = 0;         // 0 for weight.size()

  int group_size() const { return group > 0 ? group : static_cast<int>(weight.size()); }
};

// y_t[c] = Σ_j kernel[c, j] · u_{t-(K-1)+j}[c] + bias[c], so the last tap multiplies the current token
struct Convolution {
  int taps = 0;       // K
  Parameters kernel;  // [C, K]
  Parameters bias;    // [C], or empty
};

// YaRN leaves fast pairs as they are, and slows the slow ones by `factor`. Its blend runs from the pair that
// makes `fast` turns in the original context to the one that makes `slow`.
struct Yarn {
  double factor = 1, context = 0, fast = 32, slow = 1;
  bool truncate = true;  // the blend starts and ends at whole pairs

  Parameters frequencies(double theta, int pairs) const;
  bool operator==(const Yarn&) const = default;
};

// Pair m of each head turns by position · frequencies[m]. R = 2 · frequencies.size() channels turn.
struct Rope {
  Parameters frequencies;    // θ^(-2m/R), with any scaling applied; none where nothing turns
  double theta = 0;          // θ
  bool interleaved = false;  // pairs are (2m, 2m+1) rather than (m, m+R/2)
  double amplitude = 1;      // multiplies each pair: the attention factor of YaRN and LongRoPE

  // A step that takes its sequence past `context` positions has other frequencies. 0 for none.
  int context = 0;
  Parameters long_frequencies;  // LongRoPE's; or if empty, θ grows with the length, by dynamic_factor
  double dynamic_factor = 1;

  std::optional<Yarn> yarn;  // how `frequencies` came about, which engines differ on
  int scaled_from = 0;       // the original context of Llama 3's scaling, where the checkpoint states it

  bool operator==(const Rope&) const = default;
};

// The scores of the token at position p are multiplied by 1 + rate · ln(1 + ⌊(p + offset) / period⌋).
struct ScoreGrowth {
  double rate = 0;
  int period = 1;
  int offset = 0;
};

// Which of `sources` shared heads each of `heads` heads reads.
struct HeadMap {
  int heads = 0;
  int sources = 0;
  bool tiled = false;  // 0 1 0 1 rather than 0 0 1 1

  int source(int head) const { return tiled ? head % sources : head / (heads / sources); }
};

// Values have dv channels, which is usually d.
struct Attention {
  HeadMap map;  // H query heads over G key/value heads
  int head_size = 0;
  bool gated = false;                  // each head of q has d query rows, then d gate rows
  Linear q;                            // [H·d, D], or [H·2d, D] if gated
  Linear k, v;                         // [G·d, D] and [G·dv, D]; not set where the caches are borrowed
  Linear out;                          // [D, H·dv]
  std::optional<Norm> q_norm, k_norm;  // of each head, or of all heads together
  Rope rope;
  double scale = 0;  // of the scores; usually 1/√d
  int window = 0;    // a token sees only this many positions, its own among them; 0 for all

  bool chunked = false;  // the window starts at the last multiple of its size, and does not slide
  double softcap = 0;    // a scaled score s becomes softcap · tanh(s / softcap); 0 for none
  ScoreGrowth growth;
  Parameters sinks;  // [H], or empty: one more score in each head's softmax, whose value is zero
  bool norms_follow_rope = false;
  bool values_from_keys = false;  // k's result serves as v's, which is not set
  std::optional<Norm> v_norm;
  std::optional<int> lender;   // an earlier layer, whose keys and values this one attends to
  std::optional<Linear> gate;  // [H·dv, D] or [H, D]; its activation multiplies the heads' results
  Activation gate_activation = Activation::sigmoid;

  bool rotates() const { return !rope.frequencies.empty(); }
  int value_size() const { return out.inputs() / map.heads; }
};

// Attention whose keys and values are expanded from one latent vector of r channels for each token. A query
// or key has dn channels of its head's own, then R rotary ones. The rotary key is shared by all H heads.
struct LatentAttention {
  int heads = 0;
  std::optional<Linear> q_down;  // [rank, D]
  std::optional<Norm> q_norm;    // [rank], with q_down
  Linear q;                      // [H·(dn + R), rank or D]
  Linear kv_down;                // [r + R, D]: the latent vector, then the rotary key
  Norm kv_norm;                  // [r]
  Linear k, v;                   // [H·dn, r] and [H·dv, r]
  Linear out;                    // [D, H·dv]
  Rope rope;                     // of all R channels, or of none
  double scale = 0;              // of the scores
  ScoreGrowth growth;

  bool rotates() const { return !rope.frequencies.empty(); }
  int rank() const { return k.inputs(); }                         // r
  int own_size() const { return k.outputs() / heads; }            // dn
  int rotary_size() const { return kv_down.outputs() - rank(); }  // R
  int value_size() const { return v.outputs() / heads; }          // dv
};

// C = 2·Hk·dk + Hv·dv channels: all q heads, all k heads, all v heads.
struct GatedDeltaNet {
  static constexpr double kL2Eps = 1e-6;  // q and k are divided by sqrt(Σx² + kL2Eps)

  HeadMap map;         // Hv value heads over Hk key heads
  int key_size = 0;    // dk
  int value_size = 0;  // dv
  Linear qkv;          // [C, D]
  Linear z;            // [Hv·dv, D]
  Linear b, a;         // [Hv, D]
  Convolution conv;    // over C channels
  Parameters a_log;    // [Hv]; the log decay is -exp(a_log) · softplus(W_a x + dt_bias)
  Parameters dt_bias;  // [Hv]
  Norm norm;           // [dv]
  Linear out;          // [D, Hv·dv]

  double beta_scale = 1;               // β = beta_scale · σ(W_b x)
  Activation gate = Activation::silu;  // of z
  // Kimi's. z and a take these results in place of x, and a and dt_bias have Hv·dk rows: each row of the
  // state decays at its own rate.
  std::optional<Linear> z_down, a_down;  // [rank, D]

  bool decays_by_channel() const { return a.outputs() != map.heads; }
};

// M is the rank of the token shift, Z that of the decay.
struct Rwkv6 {
  // x_s = x + δ ⊙ (base + up · tanh(down · (x + δ ⊙ mix_x))),  δ = x_{t-1} - x_t
  struct Mix {
    Parameters base;  // [D]
    Linear down;      // [M, D]
    Linear up;        // [D, M]
  };
  enum Input { kR, kK, kV, kW, kG, kInputs };

  HeadMap map;  // H heads over G key/value heads
  int head_size = 0;
  Parameters mix_x;  // [D]
  std::array<Mix, kInputs> mix;
  Linear decay_down;  // [Z, D]
  Linear decay_up;    // [D, Z], with time_decay as its bias; the log decay is -exp(up · tanh(down · x_w))
  Linear r, gate;     // [D, D]
  Linear k, v;        // [G·d, D]
  Linear out;         // [D, D]
};

// I = Hm·P channels. The convolution has C = I + 2·Gm·N: all heads of u, all groups of B, all groups of C.
struct Mamba2 {
  enum Gating { gate_then_norm, norm_then_gate, gate_alone };

  HeadMap map;         // Hm heads over Gm groups
  int head_size = 0;   // P
  int state_size = 0;  // N
  Linear z;            // [I, D]; checkpoints stack these three as one matrix, in this order
  Linear conv_in;      // [C, D]
  Linear dt;           // [Hm, D]
  Convolution conv;
  Parameters a_log;       // [Hm]; the log decay is -exp(a_log) · Δ, with Δ = softplus(W_dt x + dt_bias)
  Parameters dt_bias;     // [Hm]
  Parameters skip;        // [Hm]; D, the share of u that goes round the state
  Norm norm;              // [I], unless the gate is alone; its group is I / Gm
  Linear out;             // [D, I]
  double least_step = 0;  // Δ is raised to this
  double greatest_step = std::numeric_limits<double>::infinity();
  Gating gating = gate_then_norm;
};

// Each of I channels keeps N numbers, and each of those has its own rate of decay.
struct Mamba1 {
  int state_size = 0;  // N
  Linear conv_in, z;   // [I, D]; checkpoints stack the two, in this order
  Convolution conv;
  Linear select;            // [rank + 2N, I]: the input of dt, then B, then C
  std::vector<Norm> norms;  // of those three parts
  Linear dt;                // [I, rank]
  Parameters dt_bias;       // [I]; Δ = softplus(W_dt · + dt_bias)
  Parameters a_log;         // [I, N]; the log decay is -exp(a_log) · Δ
  Parameters skip;          // [I]
  Linear out;               // [D, I]
};

// W_out (c ⊙ conv(b ⊙ u))
struct ShortConv {
  Linear in;  // [3D, D]: b, c, u
  Convolution conv;
  Linear out;  // [D, D]
};

// H·d = D. Input s is x_s = x + (x_{t-1} - x) ⊙ mix[s].
struct Rwkv7 {
  static constexpr double kL2Floor = 1e-12;  // κ is divided by max(‖κ‖, kL2Floor)

  struct LowRank {
    Linear down;  // [rank, D]
    Linear up;    // [D, rank], with w0, a0 or v0 as its bias
  };
  enum Input { kR, kW, kK, kV, kA, kG, kInputs };

  int heads = 0;
  int head_size = 0;
  std::array<Parameters, kInputs> mix;  // [D]
  Linear r, k, v;                       // [D, D]
  LowRank decay;                        // ln w = -e^(-1/2) σ(up tanh(down x_w))
  LowRank a;                            // a = σ(up down x_a)
  LowRank gate;                         // g = up σ(down x_g)
  std::optional<LowRank> value_mix;  // v += (v⁰ - v) ⊙ σ(up down x_v); none in layer 0, whose v is v⁰
  Parameters k_k, k_a, r_k;          // [D]
  Norm norm;                         // [D], centred, with a group of d
  Linear out;                        // [D, D]
};

// RWKV-7's W_down relu(W_up (x + (x_{t-1} - x) ⊙ mix))²
struct ChannelMix {
  Parameters mix;  // [D]
  Linear up;       // [F, D]
  Linear down;     // [D, F]
};

// f(x) = positive · x² + beta · x above 0, and elsewhere negative · (exp(min(x, eps)) - 1 - x) + beta · x
struct Xielu {
  double positive = 0, negative = 0, beta = 0, eps = 0;
};

// gpt-oss's f(g) ⊙ u: with g cut at `limit` and u at ±limit, it is g · σ(sharpness · g) · (u + 1).
struct ClampedGate {
  double limit = 0, sharpness = 0;
};

// W_down (f(W_gate x) ⊙ W_up x), or without a gate, W_down f(W_up x)
struct Mlp {
  std::optional<Linear> gate;  // [F, D]
  Linear up;                   // [F, D]
  Linear down;                 // [D, F]
  Activation activation = Activation::silu;
  bool squared = false;  // f is the activation's square; only without a gate
  // Either takes the place of the activation.
  std::optional<ClampedGate> clamped;
  std::optional<Xielu> xielu;  // only without a gate
};

// How a router's logits choose experts and weigh them. The scores are the softmax or the sigmoid of the
// logits. The experts with the largest score + bias are chosen, and each has its score as its weight.
struct RoutingRule {
  enum Scores { softmax, sigmoid };

  Scores scores = softmax;
  Parameters bias;        // [X], or empty; it changes the choice but not the weights
  bool normalise = true;  // the chosen weights are divided by their sum
  double scale = 1;       // and then multiplied by this
  Parameters factors;     // [X], or empty; and each by its expert's
  double sum_offset = 0;  // is added to that sum
  double softcap = 0;     // a logit s first becomes softcap · tanh(s / softcap); 0 for none
  // The experts form equal runs. Only those of the `used_groups` best runs can be chosen, and a run counts
  // as the sum of its two largest biased scores.
  int groups = 1, used_groups = 1;

  bool operator==(const RoutingRule&) const = default;
};

// Σ_e p_e routed_e(x) + σ(W_shared_gate x) shared(x), where p is zero for all but `used` of the X experts
struct Experts {
  Linear router;  // [X, D]
  int used = 0;
  std::vector<Mlp> routed;  // X of one shape
  std::optional<Mlp> shared;
  std::optional<Linear> shared_gate;  // [1, D]
  RoutingRule rule;

  bool weighs_input = false;                    // the terms are routed_e(p_e x)
  std::optional<Norm> router_norm, input_norm;  // of x, for the router and for the routed experts
  std::optional<Linear> latent_in, latent_out;  // [L, D] before the routed experts, [D, L] after their sum
};

// W_out (f(W_gate x) ⊙ e), where e is this layer's P channels of Model::layer_embeddings
struct EmbeddingGate {
  int index = 0;  // of the layer
  Linear gate;    // [P, D]
  Linear out;     // [D, P]
  Activation activation = Activation::gelu_tanh;
};

// Each has one file in reference/ops/, with its tensors and its equations.
using Operation = std::variant<Attention, LatentAttention, GatedDeltaNet, Rwkv6, Mamba1, Mamba2, ShortConv,
                               Rwkv7, Mlp, Experts, ChannelMix, EmbeddingGate>;

}  // namespace firstdiff
