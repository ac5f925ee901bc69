// What sets one family of models apart from the others.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "core/model/model.h"
#include "core/model/names.h"
#include "core/model/settings.h"

namespace firstdiff::loader {

struct Scope;
struct Spec;

enum class MixerKind { attention, delta_net, rwkv6, mamba2, short_conv, rwkv7 };

using Reader = void (*)(const Settings&, Spec&);  // one of parts.h

// Whether some linear maps have a bias: by a key of config.json if there is one, else always `usual`.
struct BiasRule {
  std::string_view key;
  bool usual = false;
};

// What makes transformers slide the attention window, where config.json has no layer_types.
enum class Sliding { never, by_window, by_switch };  // sliding_window, or use_sliding_window

struct Family {
  std::string_view name;          // model_type
  std::string_view text_type;     // model_type of the text part, where a release also has other parts
  std::string_view architecture;  // general.architecture
  MixerKind mixer = MixerKind::attention;
  Operation (*bind_feed_forward)(const Spec&, const Scope&) = nullptr;
  std::vector<Reader> hf_readers, gguf_readers;  // in order; none where the format is not read

  // In a hybrid, where the layers that do not have `mixer` have attention:
  std::vector<std::string_view> mixer_types;  // what layer_types calls the mixer
  std::string_view layer_types_alias;         // another key for layer_types, which wins over it
  int attention_interval = 0;      // the default distance between attention layers, if there is one
  bool gguf_marks_layers = false;  // the mixer's layers have 0 key/value heads

  int head_size = 0;  // the default; 0 for D/H
  int kv_heads = 0;   // the default; 0 for H
  BiasRule qkv_bias, out_bias, mlp_bias;
  bool qk_norm = false;
  bool gated_attention = false;
  double rotary_fraction = 1;  // the default; a family with 1 takes no other
  double theta = 10000;        // the default
  Sliding sliding = Sliding::never;
  bool layer_norm = false;  // the residual stream's norms are centred, and have a bias

  double hf_norm_offset = 0;           // GGUF has it added in
  bool gguf_interleaves_rope = false;  // the converter shuffles the rows of q and k
  Names names;
  std::vector<Fixed> hf_fixed, gguf_fixed;
  std::vector<std::string_view> own_keys;    // those that other families have fixed, in either format
  std::vector<std::string_view> hf_skipped;  // prefixes of tensors that play no part in text
};

// By the model_type of config.json, or by general.architecture. Throw InputError.
const Family& hf_family(const Settings& config);
const Family& gguf_family(const Settings& keys);

// Refuses what `all` families leave unimplemented, except the family's own keys, and what it does itself.
void require_fixed(const Settings& settings, const Family& family, std::span<const Fixed> all,
                   std::span<const Fixed> own);

}  // namespace firstdiff::loader
