// The settings of a model, checked, in one form for both formats. Symbols are those of core/model.h.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/loader/family.h"
#include "core/loader/settings.h"
#include "core/model.h"

namespace firstdiff::loader {

// GGUF has no keys for biases or a tied head: the tensors tell.
enum class Presence { absent, present, as_stored };

struct Llama3Scaling {
  double factor = 1, low_frequency_factor = 0, high_frequency_factor = 0, original_context = 0;
};

struct RopeSpec {
  int width = 0;  // R
  double theta = 0;
  bool interleaved = false;
  std::optional<Llama3Scaling> llama3;
};

struct DeltaNetSpec {
  HeadMap map;
  int key_size = 0, value_size = 0, conv_taps = 0;
};

struct Rwkv6Spec {
  int shift_rank = 0, decay_rank = 0;  // M, Z
};

struct Spec {
  const Family* family = nullptr;
  std::vector<MixerKind> layers;
  int hidden = 0;            // D
  int feed_forward = 0;      // F
  std::optional<int> vocab;  // GGUF may leave it to the embedding
  double eps = 0;
  double norm_offset = 0;
  Presence own_head = Presence::as_stored;
  Presence qkv_bias = Presence::absent, out_bias = Presence::absent, mlp_bias = Presence::absent;

  HeadMap map;  // of attention, or of RWKV
  int head_size = 0;
  RopeSpec rope;
  DeltaNetSpec delta_net;
  Rwkv6Spec rwkv6;

  std::string prefix;                // of every tensor but the head
  std::vector<std::string> skipped;  // prefixes of the vision and draft tensors
};

// Throw InputError for a setting that is missing, inconsistent or not implemented.
Spec hf_spec(const Settings& root);
Spec gguf_spec(const Settings& root);

// Layer i is attention where `interval` divides i + 1, and `mixer` elsewhere. An interval of 0 is never.
inline std::vector<MixerKind> layer_pattern(int count, MixerKind mixer, int interval) {
  std::vector<MixerKind> layers(count, mixer);
  for (int i = interval - 1; interval > 0 && i < count; i += interval) layers[i] = MixerKind::attention;
  return layers;
}

}  // namespace firstdiff::loader
