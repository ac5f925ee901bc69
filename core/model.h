// A model as both engines see it: sizes and weights, with every difference between families and file
// formats reduced to data. Heads and channels keep the order of the checkpoint.
//
// D hidden size, F feed-forward width, H heads, G key/value heads, d head size.
#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "core/tensor.h"

namespace firstdiff {

using Parameters = std::vector<double>;  // a small weight, decoded at load

// y = W x + b
struct Linear {
  TensorView weight;  // [out, in], in its stored type
  Parameters bias;    // [out], or empty

  int outputs() const { return static_cast<int>(weight.shape[0]); }
  int inputs() const { return static_cast<int>(weight.shape[1]); }
};

// y = (offset + w) ⊙ x / sqrt(mean(x²) + ε), over each run of weight.size() channels
struct Norm {
  Parameters weight;
  double offset = 0;  // 1 where the checkpoint stores w - 1
  double eps = 0;
};

// Pair m of each head turns by position · frequencies[m]. R = 2 · frequencies.size() channels turn.
struct Rope {
  Parameters frequencies;    // θ^(-2m/R), with any scaling applied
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
};

// C = 2·Hk·dk + Hv·dv channels: all q heads, all k heads, all v heads.
struct GatedDeltaNet {
  static constexpr double kL2Eps = 1e-6;  // q and k are divided by sqrt(Σx² + kL2Eps)

  HeadMap map;         // Hv value heads over Hk key heads
  int key_size = 0;    // dk
  int value_size = 0;  // dv
  int conv_taps = 0;   // K
  Linear qkv;          // [C, D]
  Linear z;            // [Hv·dv, D]
  Linear b, a;         // [Hv, D]
  Parameters conv;     // [C, K]; the last tap multiplies the current token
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

using Mixer = std::variant<Attention, GatedDeltaNet, Rwkv6>;

struct Mlp {
  Linear gate, up;  // [F, D]
  Linear down;      // [D, F]
};

struct Layer {
  Norm mixer_norm;
  Mixer mixer;
  Norm mlp_norm;
  Mlp mlp;
};

// Copies are cheap, and share the mapped files.
struct Model {
  std::filesystem::path path;
  std::string family;       // qwen3_5, rwkv6qwen2, qwen3, qwen2 or llama
  std::string fingerprint;  // 16 hex digits, from the settings and a sample of every weight
  int hidden = 0;
  int vocab = 0;
  TensorView embedding;  // [vocab, D]
  std::vector<Layer> layers;
  Norm final_norm;
  Linear head;                          // [vocab, D]; the bytes of `embedding` when tied
  std::shared_ptr<const void> storage;  // keeps every view valid
};

// Maps a Hugging Face folder or a GGUF file. Throws InputError.
Model load_model(const std::filesystem::path& path);

}  // namespace firstdiff
