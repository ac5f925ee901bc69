// The operations that several families share. Each has a struct of settings, which a family fills in, mostly
// by calling a reader, and may change from layer to layer. A binder then takes and records the weights. Names
// in a folder follow the struct's `module`. Symbols are those of operations.h.
#pragma once

#include "core/model/loader.h"

namespace firstdiff::loader {

// attention.cpp

struct Llama3Scaling {
  double factor = 1, low_frequency_factor = 0, high_frequency_factor = 0, original_context = 0;

  bool operator==(const Llama3Scaling&) const = default;
};

struct RopeSettings {
  int width = 0;  // R; 0 where nothing turns
  double theta = 0;
  bool interleaved = false;
  std::optional<Llama3Scaling> llama3;
  double linear_factor = 1;  // divides every frequency

  bool operator==(const RopeSettings&) const = default;
};

// How a family's RoPE is to be read.
struct RopeRule {
  double theta = 10000;  // the default in a folder
  std::string_view theta_key = "rope_theta";
  double fraction = 1;  // the default share of a head that turns; a family with 1 takes no other
  bool takes_linear_scaling = false;
  bool gguf_interleaves = false;  // llama.cpp's converter shuffles the rows of q and k
};

struct AttentionSettings {
  HeadMap map;
  int head_size = 0;
  bool gated = false;
  bool qk_norm = false;
  Presence qkv_bias = Presence::absent, out_bias = Presence::absent;
  RopeSettings rope;
  std::optional<double> scale;  // where it is not 1/√d
  int window = 0;

  std::string_view module = "self_attn.";
  Name out{"o_proj", "attn_output"};
  Name q_norm{"q_norm", "attn_q_norm"}, k_norm{"k_norm", "attn_k_norm"};
};

constexpr std::string_view kGgufKvHeads = "attention.head_count_kv";

// Fills in `map` and `head_size`. In a `hybrid`, GGUF gives the layers without attention 0 key/value heads.
AttentionSettings read_heads(Loader& m, bool hybrid = false);
std::vector<bool> read_gguf_attention_layers(const Loader& m);  // of such a hybrid
HeadMap read_gguf_head_map(const Settings& keys, int heads);

RopeSettings read_rope(Loader& m, int head_size, const RopeRule& rule = {});
// The same from `rope`, one object of rotary settings in config.json.
RopeSettings read_rope_object(const Loader& m, const Settings& rope, int head_size, const RopeRule& rule);

// The sliding_window of each layer, or 0. The layers that slide are those that layer_types lists as
// "sliding_attention", or without that key, those that `slides` picks. A GGUF file has none.
std::vector<int> read_windows(Loader& m, const std::function<bool(int layer)>& slides);
// The same for Qwen2 and Qwen3, which have a switch and a first sliding layer.
std::vector<int> read_switched_windows(Loader& m);
// A window that is as long as the model's context never leaves a token out, and becomes 0.
std::vector<int> without_idle_windows(const Loader& m, std::vector<int> windows);

Attention bind_attention(const Scope& layer, const AttentionSettings& settings);

// mlp.cpp

struct MlpSettings {
  int width = 0;  // F
  bool gated = true;
  Activation activation = Activation::silu;
  bool squared = false;
  Presence bias = Presence::absent;

  std::string_view module = "mlp.";
  Name gate{"gate_proj", "ffn_gate"}, up{"up_proj", "ffn_up"}, down{"down_proj", "ffn_down"};
  Name gate_up;  // where a format holds the two as one matrix
};

struct ExpertsSettings {
  int count = 0, used = 0;
  RoutingRule rule;     // without its bias
  Name selection_bias;  // empty if there is none
  MlpSettings routed;   // its module and its bias play no part
  std::optional<MlpSettings> shared;
  Name shared_gate;  // empty if there is none

  std::string_view module = "mlp.";
};

int read_mlp_width(const Loader& m);
// Sets `activation` and `squared` by transformers' name for the function.
void read_activation(const Settings& config, std::string_view key, MlpSettings& mlp);
// Fills in `count` and `used`. `count_key` is that of config.json.
ExpertsSettings read_expert_counts(const Loader& m, std::string_view count_key);

Mlp bind_mlp(const Scope& layer, const MlpSettings& settings);
Experts bind_experts(const Scope& layer, const ExpertsSettings& settings);

// attention.cpp again: a model in which each layer is attention, with its own window, and then an MLP.
void bind_plain_layers(Loader& m, AttentionSettings attention, const std::vector<int>& windows,
                       const MlpSettings& mlp);

// scans.cpp

// A convolution, then a state of [key_size, value_size] for each head: the delta net, or Mamba-2.
struct ScanSizes {
  HeadMap map;
  int key_size = 0, value_size = 0, conv_taps = 0;

  int64_t values() const { return int64_t{map.heads} * value_size; }
  int64_t channels() const { return 2 * int64_t{map.sources} * key_size + values(); }
};

struct Mamba2Settings {
  ScanSizes sizes;
  Presence conv_bias = Presence::absent, bias = Presence::absent;
  double least_step = 0;

  std::string_view module = "mamba.";
};

// The heads and the groups that they share, by two keys.
HeadMap read_head_map(const Settings& config, std::string_view heads, std::string_view groups);
ScanSizes read_gguf_scan(const Settings& keys);
int read_gguf_rwkv_head_size(Loader& m);

GatedDeltaNet bind_delta_net(const Scope& layer, const ScanSizes& sizes);
Mamba2 bind_mamba2(const Scope& layer, const Mamba2Settings& settings);

}  // namespace firstdiff::loader
