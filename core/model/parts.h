// The operations that several families share. Each has a struct of settings, which a family fills in, mostly
// by calling a reader, and may change from layer to layer. A binder then takes and records the weights. Names
// in a folder follow the struct's `module`. Symbols are those of operations.h.
#pragma once

#include "core/model/loader.h"

namespace firstdiff::loader {

using LayerTest = std::function<bool(int layer)>;

// rope.cpp

struct RopeSettings {
  Rope rope;              // with no frequencies where nothing turns
  bool permuted = false;  // llama.cpp's converter has shuffled the rows of q and k into interleaved pairs
  bool takes_divisors = true;  // GGUF's tensors rope_freqs, or rope_factors_short and rope_factors_long
  int original_context = 0;
  double score_factor = 1;  // what latent attention multiplies its scores by, under YaRN
  double growth_rate = 0;   // Mistral's llama_4_scaling_beta, for a ScoreGrowth

  bool operator==(const RopeSettings&) const = default;
};

// How a family's RoPE is to be read.
struct RopeRule {
  enum Pairs { halves, interleaved, permuted_in_gguf };

  double theta = 10000;  // the default in a folder
  std::string_view theta_key = "rope_theta";
  std::optional<double> fraction;  // the default share of a head that turns, in a family that takes any
  Pairs pairs = halves;
  bool grows = false;                  // the family has a ScoreGrowth
  std::optional<double> forced_theta;  // in a folder, whatever the rotary settings say
};

RopeSettings read_rope(Loader& m, int head_size, const RopeRule& rule = {});

// For a family whose sliding layers have their own. Newer configs have an object for each type of layer.
// Older ones have a rope_scaling that only the global layers take, as in GGUF.
struct TwoRopes {
  RopeSettings global, sliding;
};
TwoRopes read_two_ropes(Loader& m, int global_head_size, const RopeRule& global, int sliding_head_size,
                        const RopeRule& sliding);

Rope bind_rope(const Scope& scope, const RopeSettings& settings);

// attention.cpp

struct AttentionSettings {
  enum QkNorm {
    none,
    by_head,
    whole,
    weightless
  };  // whole: all heads together. weightless: by head, after RoPE

  HeadMap map;
  int head_size = 0;
  int value_size = 0;  // 0 for head_size
  bool gated = false;
  QkNorm qk_norm = none;
  Presence qkv_bias = Presence::absent, out_bias = Presence::absent;
  RopeSettings rope;
  std::optional<double> scale;  // where it is not 1/√d
  int window = 0;
  bool chunked = false;
  double softcap = 0;
  ScoreGrowth growth;
  bool v_norm = false, values_from_keys = false;
  std::optional<int> lender;
  Activation gate_activation = Activation::sigmoid;
  bool gate_by_head = false;
  double input_scale = 1, key_scale = 1, value_scale = 1, output_scale = 1;
  double value_weight_scale = 1;  // unlike value_scale, it is on record as a part of v's weights

  std::string_view module = "self_attn.";
  Name qkv{"", "attn_qkv"};  // where a format may hold the three as one matrix
  Name out{"o_proj", "attn_output"};
  Name q_norm{"q_norm", "attn_q_norm"}, k_norm{"k_norm", "attn_k_norm"};
  Name gate, sinks;  // empty if there are none
};

constexpr std::string_view kGgufKvHeads = "attention.head_count_kv";
constexpr Name kSinks{"sinks", "attn_sinks.weight"};

// Fills in `map` and `head_size`. In a `hybrid`, GGUF gives the layers without attention 0 key/value heads.
AttentionSettings read_heads(Loader& m, bool hybrid = false);
// The same, with `rope`, and with all four biases as attention_bias says.
AttentionSettings read_attention(Loader& m, const RopeRule& rule = {}, bool hybrid = false);
std::vector<bool> read_gguf_attention_layers(const Loader& m);  // of such a hybrid
HeadMap read_gguf_head_map(const Settings& keys, int heads);
std::vector<HeadMap> read_gguf_head_maps(const Loader& m);  // where they differ by layer
// The heads of one layer, where they differ. `key` is what a message blames.
HeadMap checked_head_map(const Loader& m, std::string_view key, int heads, int sources);

// The window of each layer, or 0. The layers that slide are those that layer_types lists as
// "sliding_attention", or GGUF's sliding_window_pattern flags; without those, the ones that `slides` picks.
std::vector<int> read_windows(Loader& m, const LayerTest& slides);
LayerTest all_but_every(int period);  // the last of each `period` layers is left out
// The same for Qwen2 and Qwen3, which have a switch and a first sliding layer.
std::vector<int> read_switched_windows(Loader& m);
// The same where every layer slides, if there is a window at all.
std::vector<int> read_uniform_windows(Loader& m);
// A window that is as long as the model's context never leaves a token out, and becomes 0.
std::vector<int> without_idle_windows(const Loader& m, std::vector<int> windows);
// By no_rope_layers, in which 1 stands for a layer that does rotate, or else by no_rope_layer_interval.
std::vector<bool> read_rotating_layers(const Loader& m);

Attention bind_attention(const Scope& layer, const AttentionSettings& settings);

// latent_attention.cpp

struct LatentSettings {
  int heads = 0;
  int query_rank = 0;  // 0 where q is one matrix
  int rank = 0, own_size = 0, rotary_size = 0, value_size = 0;
  Presence bias = Presence::absent;
  RopeSettings rope;
};

LatentSettings read_latent_sizes(const Loader& m);  // all but `rope`
LatentAttention bind_latent_attention(const Scope& layer, const LatentSettings& settings);

// mlp.cpp

struct MlpSettings {
  int width = 0;  // F
  bool gated = true;
  Activation activation = Activation::silu;
  bool squared = false;
  std::optional<ClampedGate> clamped;
  Presence bias = Presence::absent;
  double gate_scale = 1, output_scale = 1;

  std::string_view module = "mlp.";
  Name gate{"gate_proj", "ffn_gate"}, up{"up_proj", "ffn_up"}, down{"down_proj", "ffn_down"};
  Name gate_up;  // where a format holds the two as one matrix
};

// Mixtral's names for an MLP's matrices, which others have taken over.
void name_by_numbers(MlpSettings& mlp);

int read_mlp_width(const Loader& m);
// Sets `activation` and `squared` by transformers' name for the function.
void read_activation(const Settings& config, std::string_view key, MlpSettings& mlp);
MlpSettings read_mlp_function(const Loader& m);  // only its activation, by hidden_act
MlpSettings read_mlp(const Loader& m);           // and its width
Mlp bind_mlp(const Scope& layer, const MlpSettings& settings);

// The rest are pieces of that, which experts need too. First, the stages that the three matrices help to
// compute.
struct MlpUses {
  Use gate, up, down;

  MlpUses(Stage of_gate, Stage of_up, Stage of_down)
      : gate{of_gate, "gate"}, up{of_up, "up"}, down{of_down, "down", WeightKind::output} {}
};

void record_activation(const Scope& scope, const MlpSettings& s);
Mlp without_weights(const MlpSettings& s);
Mlp bind_matrices(const Scope& scope, const MlpSettings& s, MlpUses uses,
                  int64_t hidden);  // its input's width

// experts.cpp

struct ExpertsSettings {
  // How a release holds the routed experts. The first two are both read, whichever this is.
  enum Storage { one_by_one, stacked, transposed, transposed_and_interleaved };

  int count = 0, used = 0;
  RoutingRule rule;            // without its bias and its factors
  Name selection_bias;         // empty if there is none
  Shape selection_bias_shape;  // in a folder, if it is not [X]
  Presence router_bias = Presence::absent;
  MlpSettings routed;  // its module plays no part
  std::optional<MlpSettings> shared;
  Name shared_gate;  // empty if there is none
  bool weighs_input = false;
  int latent_size = 0;
  Presence latent_bias = Presence::absent;

  std::string_view module = "mlp.";
  Name router{"gate", "ffn_gate_inp"};
  Storage storage = one_by_one;
  Name gate_up_stack{"experts.gate_up_proj", "ffn_gate_up_exps.weight"};
  Name down_stack{"experts.down_proj", "ffn_down_exps.weight"};
  bool shared_beside = false;  // in a folder, its module is the layer's own child
};

constexpr Name kSelectionBias{"gate.e_score_correction_bias", "exp_probs_b.bias|exp_probs_b"};

// `mlp`'s function with another width, under the names that shared experts usually have.
MlpSettings shared_expert(const MlpSettings& mlp, int64_t width);

// Fills in `count` and `used`, by these keys of config.json or by num_local_experts.
ExpertsSettings read_expert_counts(const Loader& m, std::string_view count_key,
                                   std::string_view used_key = "num_experts_per_tok");
// The same, and `routed` is `mlp`'s function with the width that moe_intermediate_size gives. In GGUF, `rule`
// is what holds where the file has no key of its own, and there is a shared expert if the file has its
// tensors.
ExpertsSettings read_experts(const Loader& m, const MlpSettings& mlp, std::string_view count_key,
                             const RoutingRule& rule = {}, std::string_view used_key = "num_experts_per_tok");
// DeepSeek's, which many have taken over: sigmoid scores with a selection bias, groups, and shared experts.
// Each key may also have the spelling that Kimi or EXAONE gives it.
ExpertsSettings read_deepseek_experts(const Loader& m, const MlpSettings& mlp);
void read_groups(const Loader& m, ExpertsSettings& experts);

Experts bind_experts(const Scope& layer, const ExpertsSettings& settings);

// decoder.cpp

// An MLP, or in some layers experts.
struct FeedForward {
  MlpSettings mlp;
  std::optional<ExpertsSettings> experts;
  LayerTest is_sparse;  // in a folder, if not every layer is. In GGUF the tensors tell.
};

bool has_experts(const Scope& layer, const FeedForward& settings);
Operation bind_feed_forward(const Scope& layer, const FeedForward& settings);
// By mlp_layer_types, or without that, every layer from the number under `dense_key` on.
LayerTest read_sparse_layers(const Loader& m, std::string_view dense_key = "first_k_dense_replace");
// Qwen's experts, with norm_topk_prob, mlp_only_layers and decoder_sparse_step.
FeedForward read_qwen_experts(const Loader& m, const MlpSettings& mlp);

// An empty name stands for no norm.
struct LayerNorms {
  Name before_mixer{"input_layernorm", "attn_norm"}, after_mixer;
  Name before_mlp{"post_attention_layernorm", "ffn_norm|post_attention_norm"}, after_mlp;
};
constexpr LayerNorms kNormsAfter{{},
                                 {"post_attention_layernorm", "post_attention_norm"},
                                 {},
                                 {"post_feedforward_layernorm", "post_ffw_norm"}};
constexpr LayerNorms kNormsOnBothSides{{"input_layernorm", "attn_norm"},
                                       kNormsAfter.after_mixer,
                                       {"pre_feedforward_layernorm", "ffn_norm"},
                                       kNormsAfter.after_mlp};

// The usual layer: a mixer, and then an MLP or experts.
void bind_layer(LayerBuilder& layer, const std::function<Operation()>& bind_mixer,
                const FeedForward& feed_forward, const LayerNorms& norms = {}, double residual_scale = 1);

// A model of such layers, whose mixers are all attention.
struct Decoder {
  AttentionSettings attention;
  FeedForward feed_forward;
  std::vector<int> windows;                                            // by layer, or empty
  std::optional<RopeSettings> sliding_rope;                            // where sliding layers have their own
  std::function<void(const Scope& layer, AttentionSettings&)> adjust;  // whatever else differs by layer
  LayerNorms norms;
  double residual_scale = 1;
  Frame frame;

  AttentionSettings attention_of(const Scope& layer) const;
};

// A softcap under this key; 0 if it is null.
double read_softcap(const Loader& m, const Name& key);

void bind_decoder(Loader& m, const Decoder& decoder);

// scans.cpp

// A convolution, then a state of [key_size, value_size] for each head: the delta net, or Mamba-2.
struct ScanSizes {
  HeadMap map;
  int key_size = 0, value_size = 0, conv_taps = 0;

  int64_t keys() const { return int64_t{map.sources} * key_size; }
  int64_t values() const { return int64_t{map.heads} * value_size; }
  int64_t channels() const { return 2 * keys() + values(); }
};

struct Mamba2Settings {
  ScanSizes sizes;
  Presence conv_bias = Presence::absent, bias = Presence::absent, out_bias = Presence::absent;
  double least_step = 0, greatest_step = std::numeric_limits<double>::infinity();
  Mamba2::Gating gating = Mamba2::gate_then_norm;
  double input_scale = 1, output_scale = 1;
  std::array<double, 5> part_scales{1, 1, 1, 1, 1};  // of z, u, B, C and dt

  std::string_view module = "mamba.";
};

// The heads and the groups that they share, by two keys.
HeadMap read_head_map(const Settings& config, std::string_view heads, std::string_view groups);
ScanSizes read_gguf_scan(const Settings& keys);
int read_gguf_rwkv_head_size(Loader& m);
void read_step_limits(const Settings& config, std::string_view key, Mamba2Settings& mamba);
// From GGUF, or by the keys that start with mamba_. `inner` is I, if that is not mamba_expand · D.
Mamba2Settings read_mamba2(const Loader& m, std::optional<int> inner = {});

// These serve every kind of scan. GGUF stores -exp(A_log).
Parameters bind_a_log(const Scope& scope, const Name& name, const Shape& shape, const Order& order = {});
Parameters bind_dt_bias(const Scope& scope, const Name& name, int64_t size, const Order& order = {});

// Qwen's. If it is `grouped`, each key head's rows of several projections lie side by side, as in Qwen3-Next.
GatedDeltaNet bind_delta_net(const Scope& layer, const ScanSizes& sizes, bool grouped = false);
// Sets `qkv` and `conv`, where q, k and v each have a matrix, and a convolution or a third of one.
void bind_separate_qkv(const Scope& scope, const ScanSizes& sizes, GatedDeltaNet& mixer);
Mamba2 bind_mamba2(const Scope& layer, const Mamba2Settings& settings);

}  // namespace firstdiff::loader
