// RWKV6, whose low-rank matrices the two formats lay out differently.
#include <cstring>

#include "core/formats/limits.h"
#include "core/model/parts.h"

namespace firstdiff::loader {
namespace {

constexpr int64_t kInputs = Rwkv6::kInputs;

// The five inputs as each format stacks them.
constexpr Rwkv6::Input kHfOrder[] = {Rwkv6::kR, Rwkv6::kK, Rwkv6::kV, Rwkv6::kW, Rwkv6::kG};
constexpr std::string_view kHfLetters = "rkvwg";
constexpr Rwkv6::Input kGgufOrder[] = {Rwkv6::kW, Rwkv6::kK, Rwkv6::kV, Rwkv6::kR, Rwkv6::kG};

// Of a floating-point matrix, in its stored type.
Tensor transposed(const TensorView& matrix) {
  const int64_t rows = matrix.shape[0], columns = matrix.shape[1], size = byte_size(matrix.dtype, 1);
  Tensor result{matrix.dtype, {columns, rows}, std::vector<std::byte>(matrix.bytes.size())};
  for (int64_t r = 0; r < rows; ++r) {
    for (int64_t c = 0; c < columns; ++c) {
      std::memcpy(&result.bytes[(c * rows + r) * size], &matrix.bytes[(r * columns + c) * size], size);
    }
  }
  return result;
}

// As [outputs, inputs]. Hugging Face stores these to multiply from the right.
TensorView low_rank(const Scope& layer, const Name& name, int64_t outputs, int64_t inputs) {
  if (layer.is_gguf()) return layer.tensor(name, {outputs, inputs});
  return layer.weights.keep(transposed(layer.tensor(name, {inputs, outputs})));
}

std::array<Rwkv6::Mix, kInputs> bind_mixes(const Spec& spec, const Scope& layer) {
  const Names::Rwkv6& names = spec.family->names.rwkv6;
  const int64_t hidden = spec.hidden, rank = spec.rwkv6.shift_rank;
  const TensorView downs = low_rank(layer, names.mix_down, kInputs * rank, hidden);
  std::array<Rwkv6::Mix, kInputs> mixes;
  if (layer.is_gguf()) {
    const TensorView bases = layer.tensor(names.mix_base, {kInputs, hidden});
    const TensorView ups = layer.tensor(names.mix_up, {kInputs, hidden, rank});
    for (int i = 0; i < kInputs; ++i) {
      mixes[kGgufOrder[i]] = {entry(bases, i).values(), {downs.slice_rows(i * rank, rank)}, {entry(ups, i)}};
    }
  } else {
    const TensorView ups = layer.tensor(names.mix_up, {kInputs, rank, hidden});
    for (int i = 0; i < kInputs; ++i) {
      Rwkv6::Mix& mix = mixes[kHfOrder[i]];
      mix.base = layer.weights.take(layer.full(names.mix_base) + kHfLetters[i], {1, 1, hidden}).values();
      mix.down = {downs.slice_rows(i * rank, rank)};
      mix.up = {layer.weights.keep(transposed(entry(ups, i)))};
    }
  }
  return mixes;
}

}  // namespace

void read_hf_rwkv6(const Settings& config, Spec& spec) {
  if (int64_t{spec.head_size} * spec.map.heads != spec.hidden) {
    config.refuse("head_dim", "RWKV heads that do not add up to hidden_size");
  }
  const int rank = spec.hidden < 4096 ? 32 : 64;
  spec.rwkv6 = {config.size("lora_rank_tokenshift", rank), config.size("lora_rank_decay", 2 * rank)};
}

void read_gguf_rwkv_heads(const Settings& keys, Spec& spec) {
  spec.head_size = keys.size("wkv.head_size");
  keys.require_multiple("embedding_length", spec.hidden, "wkv.head_size", spec.head_size);
  spec.map.heads = spec.hidden / spec.head_size;
  const int stated = keys.integer("attention.head_count", 0, limits::kSize, 0);
  if (stated != 0 && stated != spec.map.heads) {
    keys.refuse("attention.head_count", "RWKV heads that do not add up to embedding_length");
  }
}

void read_gguf_rwkv6(const Settings& keys, Spec& spec) {
  spec.map = read_gguf_head_map(keys, spec.map.heads);
  spec.rwkv6 = {keys.size("time_mix_extra_dim"), keys.size("time_decay_extra_dim")};
  keys.positive("rope.freq_base", 1);  // inherited from Qwen2; nothing rotates
}

Operation bind_rwkv6(const Spec& spec, const Scope& layer) {
  const Names::Rwkv6& names = spec.family->names.rwkv6;
  const int64_t hidden = spec.hidden, kv_width = int64_t{spec.map.sources} * spec.head_size;
  Rwkv6 mixer{.map = spec.map, .head_size = spec.head_size};
  mixer.mix_x = layer.parameters(names.mix_x, {1, 1, hidden});
  mixer.mix = bind_mixes(spec, layer);
  mixer.decay_down.weight = low_rank(layer, names.decay_down, spec.rwkv6.decay_rank, hidden);
  mixer.decay_up.weight = low_rank(layer, names.decay_up, hidden, spec.rwkv6.decay_rank);
  mixer.decay_up.bias = layer.parameters(names.decay, {1, 1, hidden});
  mixer.r = layer.linear(names.r, hidden, hidden, spec.qkv_bias);
  mixer.k = layer.linear(names.k, kv_width, hidden, spec.qkv_bias);
  mixer.v = layer.linear(names.v, kv_width, hidden, spec.qkv_bias);
  mixer.gate = layer.linear(names.gate, hidden, hidden);
  mixer.out = layer.linear(names.out, hidden, hidden, spec.out_bias);
  return mixer;
}

}  // namespace firstdiff::loader
