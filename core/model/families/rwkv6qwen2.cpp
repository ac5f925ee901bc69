// Qwen2 with RWKV6 in place of its attention. The two formats lay out the low-rank matrices differently.
#include <array>
#include <cstring>

#include "core/model/parts.h"
#include "core/model/rearranged.h"

namespace firstdiff::loader {
namespace {

struct Rwkv6Settings {
  HeadMap map;
  int head_size = 0;
  int shift_rank = 0, decay_rank = 0;  // M, Z
  Presence bias = Presence::absent, out_bias = Presence::absent;
};

struct Rwkv6Input {
  Stage stage;
  std::string_view name;     // on record
  std::string_view hf_base;  // a folder has five tensors where GGUF has one stack
  int gguf_index;            // in its stacks; a folder's have the order of Rwkv6::Input
};

constexpr std::array<Rwkv6Input, Rwkv6::kInputs> kRwkv6Inputs{
    {{Stage::r_proj, "mix_r", "time_maa_r", 3},
     {Stage::k_proj, "mix_k", "time_maa_k", 1},
     {Stage::v_proj, "mix_v", "time_maa_v", 2},
     {Stage::log_decay, "mix_decay", "time_maa_w", 0},
     {Stage::gate_proj, "mix_gate", "time_maa_g", 4}}};

// Of a floating-point matrix, in its stored type.
NamedTensor transposed(const Scope& scope, const NamedTensor& tensor) {
  const TensorView& matrix = tensor.view;
  if (matrix.codec) return {tensor.name, joined_columns({matrix}, 0, matrix.shape[1]).weight};
  const int64_t rows = matrix.shape[0], columns = matrix.shape[1], size = byte_size(matrix.dtype, 1);
  Tensor result{matrix.dtype, {columns, rows}, std::vector<std::byte>(matrix.bytes.size())};
  for (int64_t r = 0; r < rows; ++r) {
    for (int64_t c = 0; c < columns; ++c) {
      std::memcpy(&result.bytes[(c * rows + r) * size], &matrix.bytes[(r * columns + c) * size], size);
    }
  }
  return {tensor.name, scope.loader().weights.keep(std::move(result))};
}

// As [outputs, inputs]. Hugging Face stores these to multiply from the right.
NamedTensor take_low_rank(const Scope& scope, const Name& name, int64_t outputs, int64_t inputs) {
  if (scope.is_gguf()) return scope.take(name, {outputs, inputs});
  return transposed(scope, scope.take(name, {inputs, outputs}));
}

std::array<Rwkv6::Mix, Rwkv6::kInputs> bind_mixes(const Scope& scope, int64_t rank) {
  constexpr int64_t kCount = Rwkv6::kInputs;
  const int64_t hidden = scope.hidden();
  const bool gguf = scope.is_gguf();
  const NamedTensor downs =
      take_low_rank(scope, {"time_maa_w1", "time_mix_w1.weight"}, kCount * rank, hidden);
  const NamedTensor bases =
      gguf ? scope.take({"", "time_mix_lerp_fused.weight"}, {kCount, hidden}) : NamedTensor();
  const NamedTensor ups = scope.take({"time_maa_w2", "time_mix_w2.weight"},
                                     gguf ? Shape{kCount, hidden, rank} : Shape{kCount, rank, hidden});
  std::array<Rwkv6::Mix, Rwkv6::kInputs> mixes;
  for (int i = 0; i < kCount; ++i) {
    const Rwkv6Input& input = kRwkv6Inputs[i];
    const Scope part = scope.in(input.name);
    const int at = gguf ? input.gguf_index : i;
    const NamedTensor base = gguf ? entry(bases, at) : scope.take({input.hf_base}, {1, 1, hidden});
    mixes[i] = {part.small({input.stage, "base", WeightKind::fraction}, base.name, base.view.values()),
                part.matrix({input.stage, "down"}, {downs.name, downs.view.slice_rows(at * rank, rank)}),
                part.matrix({input.stage, "up"}, gguf ? entry(ups, at) : transposed(scope, entry(ups, at)))};
  }
  return mixes;
}

Rwkv6 bind_rwkv6(const Scope& layer, const Rwkv6Settings& s) {
  const Scope scope = layer.in("rwkv6", {"self_attn."});
  const int64_t hidden = scope.hidden(), kv_width = int64_t{s.map.sources} * s.head_size;
  Rwkv6 mixer{.map = s.map, .head_size = s.head_size};
  scope.heads(s.map);
  mixer.mix_x = scope.parameters({Stage::r_proj, "mix_x", WeightKind::fraction},
                                 {"time_maa_x", "time_mix_lerp_x.weight"}, {1, 1, hidden});
  mixer.mix = bind_mixes(scope, s.shift_rank);
  mixer.decay_down =
      scope.matrix({Stage::log_decay, "decay.down"},
                   take_low_rank(scope, {"time_decay_w1", "time_mix_decay_w1.weight"}, s.decay_rank, hidden));
  mixer.decay_up =
      scope.matrix({Stage::log_decay, "decay.up"},
                   take_low_rank(scope, {"time_decay_w2", "time_mix_decay_w2.weight"}, hidden, s.decay_rank));
  mixer.decay_up.bias = scope.parameters({Stage::log_decay, "decay.up.bias", WeightKind::log_rate},
                                         {"time_decay", "time_mix_decay.weight"}, {1, 1, hidden});
  mixer.r = scope.linear({Stage::r_proj, "r"}, {"q_proj", "time_mix_receptance"}, hidden, hidden, s.bias);
  mixer.k = scope.linear({Stage::k_proj, "k"}, {"k_proj", "time_mix_key"}, kv_width, hidden, s.bias);
  mixer.v = scope.linear({Stage::v_proj, "v"}, {"v_proj", "time_mix_value"}, kv_width, hidden, s.bias);
  mixer.gate = scope.linear({Stage::gate_proj, "gate"}, {"gate", "time_mix_gate"}, hidden, hidden);
  mixer.out = scope.linear({Stage::mixer_out, "out", WeightKind::output}, {"o_proj", "time_mix_output"},
                           hidden, hidden, s.out_bias);
  return mixer;
}

Rwkv6Settings read_rwkv6(Loader& m) {
  const Settings& config = m.config;
  if (m.is_gguf()) {
    const int head_size = read_gguf_rwkv_head_size(m);
    config.positive("rope.freq_base", 1);  // inherited from Qwen2; nothing rotates
    return {read_gguf_head_map(config, m.hidden / head_size), head_size, config.size("time_mix_extra_dim"),
            config.size("time_decay_extra_dim")};
  }
  m.require({{"use_rope", "false", "RWKV with rotation"},
             {"use_tokenshift", "true", "RWKV without its token shift"},
             {"balance_state", "true", "keys that are not scaled by 1 - w"},
             {"groupnorm_att", "false", "RWKV with a group norm"},
             {"gate_rank_type", "1", "another form of gate"}});
  const AttentionSettings heads = read_heads(m);
  if (int64_t{heads.head_size} * heads.map.heads != m.hidden)
    config.refuse("head_dim", "RWKV heads that do not add up to hidden_size");
  const int rank = m.hidden < 4096 ? 32 : 64;
  return {heads.map, heads.head_size, config.size("lora_rank_tokenshift", rank),
          config.size("lora_rank_decay", 2 * rank)};
}

void load_rwkv6qwen2(Loader& m) {
  m.config.ignore({"sliding_window"});  // left over from Qwen2
  Rwkv6Settings rwkv = read_rwkv6(m);
  rwkv.bias = m.bias("attention_bias");
  rwkv.out_bias = m.bias("attention_output_bias");
  const MlpSettings mlp{.width = read_mlp_width(m)};

  m.bind({}, [&](LayerBuilder& layer) {
    layer.begin_mixer();
    layer.add(bind_rwkv6(layer, rwkv));
    layer.begin_mlp();
    layer.add(bind_mlp(layer, mlp));
  });
}

}  // namespace

Family rwkv6qwen2() {
  return {.name = "rwkv6qwen2",
          .architectures = {"rwkv6qwen2"},
          .defaults = R"({"num_key_value_heads": 32, "attention_bias": true})",
          .load = load_rwkv6qwen2};
}

}  // namespace firstdiff::loader
