// DeepSeek's attention. Each token has a latent vector c and one rotary key ρ, which all heads share:
//
//   k_n = (W_k,n c, ρ);   v_n = W_v,n c;   y_n = Σ_{s≤t} softmax_s(q_n · k_{n,s} · scale) v_{n,s}
//
// An engine may cache c and ρ, or k and v. Both pairs are states here, and it sends the one that it has. It
// may also absorb the projections, and never form k or v:
//
//   q_n · k_n = (W_k,nᵀ q_n) · c + ...;   y_n = W_v,n Σ_s p_s c_s
//
// That rounds other values, so its errors are added to those of the plain form.
#include <fmt/format.h>

#include "reference/ops/ops.h"
#include "reference/ops/steps.h"

namespace firstdiff::reference {
namespace {

// Each head's own channels, then the shared ones.
Matrix whole_keys(const Matrix& own, const Matrix& shared, Index heads) {
  const Index size = own.cols() / heads;
  Matrix keys(own.rows(), own.cols() + heads * shared.cols());
  for (Index n = 0; n < heads; ++n)
    keys.middleCols(n * (size + shared.cols()), size + shared.cols()) << own.middleCols(n * size, size),
        shared;
  return keys;
}

Matrix head_of(Pass& pass, const Linear& linear, Index head, Index size) {
  return Weights{linear.weight, pass.rounding().weight_type(Stage::attn)}.rows(head * size, size);
}

// a b, as an engine would store it.
Matrix stored_product(Pass& pass, const Block& a, const Block& b) {
  Matrix y = pass.dot(Stage::attn, a, b);
  pass.rounding().stored(Stage::attn, elements(y));
  return y;
}

// x, as the product with that stage's weights takes it.
Matrix fed_to(Pass& pass, Stage stage, Matrix x) {
  pass.rounding().fed(stage, x);
  return x;
}

}  // namespace

std::string_view describe(Tensors& t, const LatentAttention& m, Stage x, Stage out) {
  using enum Stage;
  const int h = m.heads, d = m.own_size() + m.rotary_size();
  if (m.q_down) {
    t.channels(q_a_proj, {x}, m.q_down->outputs());
    t.is(text::product("q_a", *m.q_down));
    t.next(q_a_norm, m.q_down->outputs());
    t.is(text::norm(m.q_norm.value(), m.q_down->outputs()));
  }
  t.heads(q_proj, {m.q_down ? q_a_norm : x}, h, d);
  t.is(text::product("q", m.q));
  if (m.rotates()) {
    t.heads(q_rope, {q_proj}, h, d);
    t.is(text::rotation(m.rope, "$0", m.own_size()));
  }
  t.channels(kv_a_proj, {x}, m.kv_down.outputs());
  t.is(text::product("kv_a", m.kv_down));
  t.heads(kv_a_norm, {kv_a_proj}, 1, m.rank());
  t.is(text::norm(m.kv_norm, m.rank(), fmt::format("$0[:{}]", m.rank())));
  t.heads(rope_key, {kv_a_proj}, 1, m.rotary_size());
  const std::string rest = fmt::format("$0[{}:]", m.rank());
  t.is(m.rotates() ? text::rotation(m.rope, rest) : rest);
  t.cache(latent_cache, kv_a_norm, 1, m.rank());
  t.cache(rope_cache, rope_key, 1, m.rotary_size());
  t.heads(k_proj, {latent_cache}, h, m.own_size());
  t.is(text::product("k", m.k));
  t.heads(v_proj, {latent_cache}, h, m.value_size());
  t.is(text::product("v", m.v));
  t.heads(k_rope, {k_proj, rope_cache}, h, d);
  t.is("each head of $0, followed by the token's row of $1");
  t.cache(k_cache, k_rope, h, d);
  t.cache(v_cache, v_proj, h, m.value_size());
  t.heads(attn, {m.rotates() ? q_rope : q_proj, k_cache, v_cache}, h, m.value_size());
  t.is(text::attention(m.scale, 0, m.growth, {h, h}));
  t.project(out, "out", m.out);
  return "latent attention";
}

Matrix forward(Pass& pass, const LatentAttention& m, const Matrix& x, Stage out) {
  const Index dn = m.own_size(), d = dn + m.rotary_size(), dv = m.value_size();
  Matrix q =
      m.q_down ? pass.norm(Stage::q_a_norm, m.q_norm.value(), pass.linear(Stage::q_a_proj, *m.q_down, x)) : x;
  q = pass.linear(Stage::q_proj, m.q, q);
  if (m.rotates()) q = pass.rotate(Stage::q_rope, m.rope, d, q, dn);

  const Matrix both = pass.linear(Stage::kv_a_proj, m.kv_down, x);
  Matrix latent = pass.norm(Stage::kv_a_norm, m.kv_norm, both.leftCols(m.rank()));
  Matrix shared = both.rightCols(m.rotary_size());
  shared = m.rotates() ? pass.rotate(Stage::rope_key, m.rope, m.rotary_size(), shared)
                       : pass.value(Stage::rope_key, shared);

  // The keys and values are expanded from the rows as they were cached.
  std::vector<Matrix> latents;  // by segment
  for (const Segment& s : pass.segments()) {
    const Block cached = pass.extend_cache(Stage::latent_cache, s, latent);
    latents.emplace_back(
        cached.topRows(s.rows > 0 && !pass.rounding().skips_attention() ? cached.rows() : 0));
    latent.middleRows(s.first, s.rows) = cached.bottomRows(s.rows);
    shared.middleRows(s.first, s.rows) = pass.extend_cache(Stage::rope_cache, s, shared).bottomRows(s.rows);
  }
  const Matrix own = pass.linear(Stage::k_proj, m.k, latent);
  const Matrix v = pass.linear(Stage::v_proj, m.v, latent);
  const Matrix k = pass.value(Stage::k_rope, whole_keys(own, shared, m.heads));

  if (pass.departs({Stage::attn, "the scores lack their rotary part"}, Departure::term)) {
    for (Index n = 0; n < m.heads; ++n) q.middleCols(n * d + dn, d - dn).setZero();
  }
  Matrix y = Matrix::Zero(x.rows(), m.heads * dv);
  const Scoring scoring{.scale = m.scale, .growth = m.growth};
  for (size_t i = 0; i < latents.size(); ++i) {
    const Segment& s = pass.segments()[i];
    const Block keys = pass.extend_cache(Stage::k_cache, s, k);
    const Block values = pass.extend_cache(Stage::v_cache, s, v);
    if (latents[i].rows() == 0) continue;
    const Mask mask = pass.causal_mask(Stage::attn, s);
    const std::vector<Tile> tiles = tiles_of(mask);
    for (Index n = 0; n < m.heads; ++n) {
      const Matrix w_k = head_of(pass, m.k, n, dn), w_v = head_of(pass, m.v, n, dv);
      for (const Tile& tile : tiles) {
        const Index row = s.first + tile.token;
        const Block query = q.block(row, n * d, tile.tokens, d),
                    key = keys.block(tile.position, n * d, tile.positions, d),
                    value = values.block(tile.position, n * dv, tile.positions, dv),
                    c = latents[i].middleRows(tile.position, tile.positions);
        Matrix products = pass.dot_transposed(Stage::attn, query, key);
        products +=
            pass.dot_transposed(
                Stage::attn, stored_product(pass, fed_to(pass, Stage::k_proj, query.leftCols(dn)), w_k), c) -
            times_transposed(times(query.leftCols(dn), w_k), c);
        const Matrix scores = attention_scores(pass, mask, tile, scoring, std::move(products));
        const Matrix p = attention_weights(pass, mask, tile, scoring, scores);
        auto result = y.block(row, n * dv, tile.tokens, dv);
        result = pass.dot(Stage::attn, p, value);
        result +=
            times_transposed(fed_to(pass, Stage::v_proj, stored_product(pass, p, c)) - times(p, c), w_v);
        pass.rounding().attended({row, n * dv, query, key, value, scores, p, result, m.scale, 0});
      }
    }
  }
  return pass.linear(out, m.out, pass.value(Stage::attn, y));
}

}  // namespace firstdiff::reference
