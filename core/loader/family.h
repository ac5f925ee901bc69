// What sets one family of models apart from the others.
#pragma once

#include <string_view>
#include <vector>

#include "core/loader/names.h"
#include "core/loader/settings.h"

namespace firstdiff::loader {

enum class MixerKind { attention, delta_net, rwkv6 };

// Whether some linear maps have a bias: by a key of config.json if there is one, else always `usual`.
struct BiasRule {
  std::string_view key;
  bool usual = false;
};

struct Family {
  std::string_view name;          // model_type
  std::string_view text_type;     // model_type of the text part, where a release also has other parts
  std::string_view architecture;  // general.architecture
  MixerKind mixer = MixerKind::attention;
  int attention_interval = 0;  // in a hybrid, the default distance between attention layers

  int head_size = 0;  // the default; 0 for D/H
  int kv_heads = 0;   // the default; 0 for H
  BiasRule qkv_bias, out_bias, mlp_bias;
  bool qk_norm = false;
  bool gated_attention = false;
  double rotary_fraction = 1;  // the default; a family with 1 takes no other

  double hf_norm_offset = 0;           // GGUF has it added in
  bool gguf_interleaves_rope = false;  // the converter shuffles the rows of q and k
  Names names;
  std::vector<Fixed> hf_fixed;
  std::vector<std::string_view> hf_skipped;  // prefixes of tensors that play no part in text
};

// By the model_type of config.json, or by general.architecture. Throw InputError.
const Family& hf_family(const Settings& config);
const Family& gguf_family(const Settings& keys);

}  // namespace firstdiff::loader
