// Mistral: Llama without biases, whose layers slide unless sliding_window is null. llama.cpp's converter
// gives it the architecture "llama".
#include "core/model/parts.h"

namespace firstdiff::loader {
namespace {

void load_mistral(Loader& m) {
  AttentionSettings attention = read_heads(m);
  attention.rope = read_rope(m, attention.head_size);
  const MlpSettings mlp{.width = read_mlp_width(m)};
  const std::vector<int> windows = read_windows(m, [&](int) { return !m.config.is_null("sliding_window"); });

  bind_plain_layers(m, attention, windows, mlp);
}

}  // namespace

Family mistral() {
  return {.name = "mistral",
          .formats = Family::folder_only,
          .defaults = R"({"num_key_value_heads": 8, "sliding_window": 4096})",
          .load = load_mistral};
}

}  // namespace firstdiff::loader
