// Llama: attention with RoPE, and a gated MLP.
#include "core/model/parts.h"

namespace firstdiff::loader {
namespace {

void load_llama(Loader& m) {
  AttentionSettings attention = read_heads(m);
  attention.rope = read_rope(m, attention.head_size, {.gguf_interleaves = true});
  attention.qkv_bias = attention.out_bias = m.bias("attention_bias");
  const MlpSettings mlp{.width = read_mlp_width(m), .bias = m.bias("mlp_bias")};
  // transformers' Llama has no sliding mask, but its cache drops every token that has left the window.
  const std::vector<int> windows =
      without_idle_windows(m, read_windows(m, [&](int) { return m.config.has("sliding_window"); }));
  m.legacy.ignores_window = !m.is_gguf() && !m.config.has("layer_types");

  bind_plain_layers(m, attention, windows, mlp);
}

}  // namespace

Family llama() { return {.name = "llama", .architectures = {"llama"}, .load = load_llama}; }

}  // namespace firstdiff::loader
