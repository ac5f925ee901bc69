// The operations that layers are made of, as sizes and weights. Every difference between families and file
// formats is reduced to data. Heads and channels keep the order of the checkpoint.
//
// D hidden size, F feed-forward width, H heads, G key/value heads, d head size.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "core/tensor.h"

namespace firstdiff {

using Parameters = std::vector<double>;  // a small weight, decoded at load

// Decodes a matrix that is not one stored tensor of a DType, such as integers with a tensor of scales.
class Codec {
 public:
  virtual ~Codec() = default;
  virtual std::string name() const = 0;  // for an engine that refuses it
  // Fills `out` with a run of one row, from column `first` on. Any thread may call it.
  virtual void decode(int64_t row, int64_t first, std::span<double> out) const = 0;
};

// y = W x + b
struct Linear {
  TensorView weight;                   // [out, in], in its stored type; with a codec, only its shape is set
  Parameters bias;                     // [out], or empty
  std::shared_ptr<const Codec> codec;  // null where `weight` has the bytes

  int outputs() const { return static_cast<int>(weight.shape[0]); }
  int inputs() const { return static_cast<int>(weight.shape[1]); }
};

enum class Activation { identity, sigmoid, silu, softplus, tanh, exp, gelu, gelu_tanh, relu };

// y = (offset + w) ⊙ x / sqrt(mean(x²) + ε) + b, with one mean for each run of group_size() channels
struct Norm {
  Parameters weight;  // repeats along the row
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

// Pair m of each head turns by position · frequencies[m]. R = 2 · frequencies.size() channels turn.
struct Rope {
  Parameters frequencies;    // θ^(-2m/R), with any scaling applied; none where nothing turns
  double theta = 0;          // θ
  bool interleaved = false;  // pairs are (2m, 2m+1) rather than (m, m+R/2)
};

// Which of `sources` shared heads each of `heads` heads reads.
struct HeadMap {
  int heads = 0;
  int sources = 0;
  bool tiled = false;  // 0 1 0 1 rather than 0 0 1 1

  int source(int head) const { return tiled ? head % sources : head / (heads / sources); }
};

struct Attention {
  HeadMap map;  // H query heads over G key/value heads
  int head_size = 0;
  bool gated = false;                  // each head of q has d query rows, then d gate rows
  Linear q;                            // [H·d, D], or [H·2d, D] if gated
  Linear k, v;                         // [G·d, D]
  Linear out;                          // [D, H·d]
  std::optional<Norm> q_norm, k_norm;  // [d]
  Rope rope;
  double scale = 0;  // of the scores; usually 1/√d
  int window = 0;    // a token sees only this many positions, its own among them; 0 for all

  bool rotates() const { return !rope.frequencies.empty(); }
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
  Norm norm;              // [I], after the gate; its group is I / Gm
  Linear out;             // [D, I]
  double least_step = 0;  // Δ is raised to this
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

// W_down (f(W_gate x) ⊙ W_up x), or without a gate, W_down f(W_up x)
struct Mlp {
  std::optional<Linear> gate;  // [F, D]
  Linear up;                   // [F, D]
  Linear down;                 // [D, F]
  Activation activation = Activation::silu;
  bool squared = false;  // f is the activation's square; only without a gate
};

// How a router's logits choose experts and weigh them. The scores are the softmax or the sigmoid of the
// logits. The experts with the largest score + bias are chosen, and each has its score as its weight.
struct RoutingRule {
  enum Scores { softmax, sigmoid };

  Scores scores = softmax;
  Parameters bias;        // [X], or empty; it changes the choice but not the weights
  bool normalise = true;  // the chosen weights are divided by their sum
  double scale = 1;       // and then multiplied by this

  bool operator==(const RoutingRule&) const = default;
};

// Σ_e p_e routed_e(x) + σ(W_shared_gate x) shared(x), where p is zero for all but `used` of the X experts
struct Experts {
  Linear router;  // [X, D]
  int used = 0;
  std::vector<Mlp> routed;  // X of one shape, without biases
  std::optional<Mlp> shared;
  std::optional<Linear> shared_gate;  // [1, D]
  RoutingRule rule;
};

// Each has one file in reference/ops/, with its tensors and its equations.
using Operation =
    std::variant<Attention, GatedDeltaNet, Rwkv6, Mamba2, ShortConv, Rwkv7, Mlp, Experts, ChannelMix>;

}  // namespace firstdiff
