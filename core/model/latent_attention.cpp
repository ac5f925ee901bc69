// DeepSeek's latent attention.
#include <cmath>

#include "core/formats/limits.h"
#include "core/model/parts.h"
#include "core/model/rearranged.h"

namespace firstdiff::loader {
namespace {

// transformers and DeepSeek's own code give the two inner norms this ε, whatever the model's is.
constexpr double kInnerEps = 1e-6;

// Newer files describe the latent cache as if it were one head, and have the true sizes under other keys.
LatentSettings read_gguf_latent_sizes(const Settings& keys) {
  const Settings own = keys.with_prefix("attention.");
  own.ignore({"head_count_kv", "key_length", "value_length"});
  LatentSettings s{.heads = own.uniform_size("head_count"),
                   .query_rank = own.integer("q_lora_rank", 0, limits::kSize, 0),
                   .rank = own.size("kv_lora_rank"),
                   .rotary_size = keys.size("rope.dimension_count"),
                   .value_size = own.size(own.either("value_length_mla", "value_length"))};
  s.own_size = own.integer(own.either("key_length_mla", "key_length"), s.rotary_size + 1, limits::kSize) -
               s.rotary_size;
  return s;
}

// The record has each head's W_k transposed, as GGUF and MLX do, since only in that form may it be quantised.
void bind_expansion(const Scope& scope, const LatentSettings& s, LatentAttention& mixer) {
  const Use of_k{Stage::k_proj, "k"}, of_v{Stage::v_proj, "v"};
  if (constexpr Name kKeys{"embed_q.weight", "attn_k_b.weight"}; scope.has(kKeys)) {
    NamedTensor k = scope.take(kKeys, {s.heads, s.rank, s.own_size});
    NamedTensor v = scope.take({"unembed_out.weight", "attn_v_b.weight"}, {s.heads, s.value_size, s.rank});
    k.view.shape = {int64_t{s.heads} * s.rank, s.own_size};
    v.view.shape = {int64_t{s.heads} * s.value_size, s.rank};
    scope.matrix(of_k, k);
    mixer.k = joined_columns(rows_of_each_run(k.view, s.heads, 0, s.rank), 0, s.own_size);
    mixer.v = scope.matrix(of_v, v);
    return;
  }
  const NamedTensor both =
      scope.take_linear({"kv_b_proj", "attn_kv_b"}, int64_t{s.heads} * (s.own_size + s.value_size), s.rank)
          .weight;
  const std::vector<TensorView> keys = rows_of_each_run(both.view, s.heads, 0, s.own_size);
  scope.matrix(of_k, both.name, joined_columns(keys, 0, s.rank));
  mixer.k = joined_rows(keys);
  mixer.v = scope.matrix(of_v, both.name,
                         joined_rows(rows_of_each_run(both.view, s.heads, s.own_size, s.value_size)));
}

}  // namespace

LatentSettings read_latent_sizes(const Loader& m) {
  const Settings& config = m.config;
  if (m.is_gguf()) return read_gguf_latent_sizes(config);
  const int heads = config.size("num_attention_heads");
  if (config.states("num_key_value_heads") && config.size("num_key_value_heads") != heads)
    config.refuse("num_key_value_heads", "latent attention with fewer key heads than query heads");
  return {.heads = heads,
          .query_rank = config.is_set("q_lora_rank") ? config.size("q_lora_rank") : 0,
          .rank = config.size("kv_lora_rank"),
          .own_size = config.size("qk_nope_head_dim"),
          .rotary_size = config.size("qk_rope_head_dim"),
          .value_size = config.size("v_head_dim"),
          .bias = m.bias("attention_bias")};
}

LatentAttention bind_latent_attention(const Scope& layer, const LatentSettings& s) {
  const Scope scope = layer.in("attention", {"self_attn."});
  const int64_t hidden = scope.hidden(), d = s.own_size + s.rotary_size;
  const NormStyle inner{scope.is_gguf() ? scope.loader().norm_style().eps : kInnerEps};
  LatentAttention mixer{.heads = s.heads, .scale = s.rope.score_factor / std::sqrt(d)};
  if (s.rope.growth_rate != 0) mixer.growth = {s.rope.growth_rate, s.rope.original_context};
  scope.setting("heads", s.heads);
  scope.setting("scale", static_cast<float>(mixer.scale));
  scope.growth(mixer.growth);

  if (s.query_rank > 0) {
    mixer.q_down =
        scope.linear({Stage::q_a_proj, "q_down"}, {"q_a_proj", "attn_q_a"}, s.query_rank, hidden, s.bias);
    mixer.q_norm =
        scope.norm({Stage::q_a_norm, "q_norm"}, {"q_a_layernorm", "attn_q_a_norm"}, {s.query_rank}, inner);
    mixer.q = scope.linear({Stage::q_proj, "q"}, {"q_b_proj", "attn_q_b"}, s.heads * d, s.query_rank);
  } else {
    mixer.q = scope.linear({Stage::q_proj, "q"}, {"q_proj", "attn_q"}, s.heads * d, hidden);
  }
  mixer.kv_down = scope.linear({Stage::kv_a_proj, "kv_down"}, {"kv_a_proj_with_mqa", "attn_kv_a_mqa"},
                               s.rank + s.rotary_size, hidden, s.bias);
  mixer.kv_norm =
      scope.norm({Stage::kv_a_norm, "kv_norm"}, {"kv_a_layernorm", "attn_kv_a_norm"}, {s.rank}, inner);
  bind_expansion(scope, s, mixer);
  mixer.out = scope.linear({Stage::mixer_out, "out", WeightKind::output}, {"o_proj", "attn_output"}, hidden,
                           int64_t{s.heads} * s.value_size, s.bias);
  mixer.rope = bind_rope(scope, s.rope);
  return mixer;
}

}  // namespace firstdiff::loader
