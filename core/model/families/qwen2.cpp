// Qwen2: Llama with biases on q, k and v.
#include "core/model/parts.h"

namespace firstdiff::loader {
namespace {

void load_qwen2(Loader& m) {
  AttentionSettings attention = read_heads(m);
  attention.rope = read_rope(m, attention.head_size);
  attention.qkv_bias = Presence::present;
  const MlpSettings mlp{.width = read_mlp_width(m)};
  const std::vector<int> windows = read_switched_windows(m);

  bind_plain_layers(m, attention, windows, mlp);
}

}  // namespace

Family qwen2() {
  return {.name = "qwen2",
          .architectures = {"qwen2"},
          .defaults = R"({"num_key_value_heads": 32, "sliding_window": 4096})",
          .load = load_qwen2};
}

}  // namespace firstdiff::loader
