// Latent attention, with its projections absorbed. A head's key is W_k c and its value W_v c, for the cached
// latent vector c. So q · W_k c = (W_kᵀ q) · c, and Σ p W_v c = W_v Σ p c: all heads attend to the latent
// cache itself, and no key or value is ever formed.
#include "optimized/kernels/head_products.h"
#include "optimized/plan/mixers.h"

namespace firstdiff::gpu {
namespace {

// Plans the projections. Returns the queries, rotated, and then the latent vector with the rotary key.
std::pair<Rows, Rows> plan_latent_projections(PlanBuilder& b, const LatentAttention& m, const Input& input) {
  const auto q = b.projection(Stage::q_proj, m.q), kv = b.projection(Stage::kv_a_proj, m.kv_down);
  if (m.q_down) {
    const auto down = b.projection(Stage::q_a_proj, *m.q_down);
    b.project("projections", input, {down, kv});
    const Rows& low = down.params.out.buffer;
    b.project("q_proj", m.q_norm ? Input(b.norm(Stage::q_a_norm, *m.q_norm, low)) : Input(low), {q});
  } else {
    b.project("projections", input, {q, kv});
  }
  if (!m.rotates()) return {q.params.out.buffer, kv.params.out.buffer};

  const int size = m.own_size() + m.rotary_size();
  RopeAndCache rope = rotation(b, m.rope, size, m.own_size());
  rope.q = {
      .count = m.heads, .x = q.params.out.buffer, .head_stride = size, .rotated = b.stage(Stage::q_rope)};
  b.add("q_rope", rope);
  return {rope.q.rotated.buffer, kv.params.out.buffer};
}

// Each cache takes its part of `kv` as if that were one key head.
void plan_latent_caches(PlanBuilder& b, const LatentAttention& m, const Rows& kv) {
  RopeAndCache latent = rotation(b, {}, m.rank());
  latent.k = {.count = 1,
              .x = kv,
              .norm = b.norm_weights(m.kv_norm),
              .normed = b.tap_only(Stage::kv_a_norm),
              .rotated = {b.resources.config.precision}};
  latent.k_cache = b.state_rows(Stage::latent_cache);
  b.add("latent_cache", latent);

  RopeAndCache key = rotation(b, m.rope, m.rotary_size());
  key.k = {.count = 1, .x = kv.from(0, m.rank()), .rotated = b.tap_only(Stage::rope_key)};
  key.k_cache = b.state_rows(Stage::rope_cache);
  b.add("rope_cache", key);
}

}  // namespace

MixerTail plan_mixer(PlanBuilder& b, const LatentAttention& mixer, const Input& input) {
  const auto [q, kv] = plan_latent_projections(b, mixer, input);
  plan_latent_caches(b, mixer, kv);

  const int heads = mixer.heads, rank = mixer.rank(), q_size = mixer.own_size() + mixer.rotary_size();
  const HeadProducts absorbed{.rows = b.batch.rows,
                              .heads = heads,
                              .weight = b.stack({&mixer.k}).weight,
                              .transposed = true,
                              .x = q,
                              .head_stride = q_size,
                              .out = b.temporary("latent queries", heads * rank)};
  b.add("absorb", absorbed);

  Attend attend{
      .batch = b.batch,
      .map = {heads, 1},
      .head_size = rank,
      .scale = static_cast<float>(mixer.scale),
      .q = absorbed.out.buffer,
      .k_cache = b.state_rows(Stage::latent_cache),
      .v_cache = b.state_rows(Stage::latent_cache),
      .out = b.temporary("latent results", heads * rank),
      .shared_key = {mixer.rotary_size(), q.from(0, mixer.own_size()), q_size,
                     b.state_rows(Stage::rope_cache)},
  };
  if (b.decoding()) attend.split = split_for_decode(b, attend.map, rank);
  b.add("attn", attend);

  const HeadProducts expanded{.rows = b.batch.rows,
                              .heads = heads,
                              .weight = b.stack({&mixer.v}).weight,
                              .x = attend.out.buffer,
                              .head_stride = rank,
                              .out = b.stage(Stage::attn)};
  b.add("expand", expanded);
  return {.out = b.projection(b.result, mixer.out, expanded.out.buffer)};
}

}  // namespace firstdiff::gpu
