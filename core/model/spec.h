// The settings of a model, checked, in one form for both formats. Symbols are those of core/model/model.h.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/model/family.h"
#include "core/model/settings.h"
#include "core/model/model.h"

namespace firstdiff::loader {

// GGUF has no keys for biases or a tied head: the tensors tell.
enum class Presence { absent, present, as_stored };
inline Presence presence(bool present) { return present ? Presence::present : Presence::absent; }

constexpr std::string_view kGgufKvHeads = "attention.head_count_kv";

struct Llama3Scaling {
  double factor = 1, low_frequency_factor = 0, high_frequency_factor = 0, original_context = 0;

  bool operator==(const Llama3Scaling&) const = default;
};

struct RopeSpec {
  int width = 0;  // R; 0 where nothing turns
  double theta = 0;
  bool interleaved = false;
  std::optional<Llama3Scaling> llama3;

  bool operator==(const RopeSpec&) const = default;
};

// A convolution, then a state of [key_size, value_size] for each head: the delta net, or Mamba-2.
struct ScanSpec {
  HeadMap map;
  int key_size = 0, value_size = 0, conv_taps = 0;

  int64_t values() const { return int64_t{map.heads} * value_size; }
  int64_t channels() const { return 2 * int64_t{map.sources} * key_size + values(); }
};

struct Rwkv6Spec {
  int shift_rank = 0, decay_rank = 0;  // M, Z
};

struct Rwkv7Spec {
  int decay_rank = 0, a_rank = 0, value_rank = 0, gate_rank = 0;
};

struct ExpertsSpec {
  int count = 0, used = 0, width = 0;
};

struct Scales {
  double embedding = 1, residual = 1, logits = 1;
};

// Release 0.1.0 read a few settings otherwise than transformers does. The first half of the fingerprint
// hashes them as it read them, so that its traces are still recognised.
struct FirstHalf {
  std::optional<double> rotary_width, original_context, attention_scale;
};

struct Spec {
  const Family* family = nullptr;
  std::vector<MixerKind> layers;
  int hidden = 0;            // D
  int feed_forward = 0;      // F, or the width of a shared expert
  std::optional<int> vocab;  // GGUF may leave it to the embedding
  double eps = 0;
  double norm_offset = 0;
  Presence own_head = Presence::as_stored;  // absent where config.json ties it
  Presence qkv_bias = Presence::absent, out_bias = Presence::absent, mlp_bias = Presence::absent;
  Presence conv_bias = Presence::absent, mixer_bias = Presence::absent;  // of Mamba-2 or a short convolution
  Scales scales;

  HeadMap map;  // of attention, or of RWKV
  int head_size = 0;
  RopeSpec rope;
  std::optional<double> attention_scale;  // where it is not 1/√d
  std::optional<int> window;              // see Model
  ScanSpec delta_net, mamba2;
  Rwkv6Spec rwkv6;
  Rwkv7Spec rwkv7;
  int short_conv_taps = 0;
  ExpertsSpec experts;

  FirstHalf first_half;

  std::vector<std::string> prefixes{
      ""};                           // every tensor but the head has one of these; the usual one is first
  std::vector<std::string> skipped;  // prefixes of the vision and draft tensors
};

// Throw InputError for a setting that is missing, inconsistent or not implemented.
Spec hf_spec(const Settings& root);
Spec gguf_spec(const Settings& root);

// By a flag of config.json. Python takes a null for false, whatever the default.
inline Presence read_bias(const Settings& config, const BiasRule& rule) {
  return presence(rule.key.empty() ? rule.usual
                                   : config.flag(rule.key, rule.usual && !config.is_null(rule.key)));
}

// Layer i is attention where `interval` divides i + 1, and `mixer` elsewhere. An interval of 0 is never.
inline std::vector<MixerKind> layer_pattern(int count, MixerKind mixer, int interval) {
  std::vector<MixerKind> layers(count, mixer);
  for (int i = interval - 1; interval > 0 && i < count; i += interval) layers[i] = MixerKind::attention;
  return layers;
}

}  // namespace firstdiff::loader
