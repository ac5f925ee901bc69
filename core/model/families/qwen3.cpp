// Qwen3: Llama with norms on each head of q and k.
#include "core/model/parts.h"

namespace firstdiff::loader {
namespace {

void load_qwen3(Loader& m) {
  AttentionSettings attention = read_heads(m);
  attention.rope = read_rope(m, attention.head_size);
  attention.qkv_bias = attention.out_bias = m.bias("attention_bias");
  attention.qk_norm = true;
  const MlpSettings mlp{.width = read_mlp_width(m)};
  const std::vector<int> windows = read_switched_windows(m);

  bind_plain_layers(m, attention, windows, mlp);
}

}  // namespace

Family qwen3() {
  return {.name = "qwen3",
          .architectures = {"qwen3"},
          .defaults = R"({"num_key_value_heads": 32, "head_dim": 128, "sliding_window": 4096})",
          .load = load_qwen3};
}

}  // namespace firstdiff::loader
