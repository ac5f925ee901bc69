// y_n = Σ_{s≤t} softmax_s(q_n · k_{g,s} · scale) v_{g,s},  for head n with key/value head g.
// With a window of W, the sum is over t - W < s ≤ t.
#include "reference/ops/ops.h"

namespace firstdiff::reference {
namespace {

// One head of one segment: q is [token, d]; keys and values are [position, d].
Matrix attend(Pass& pass, const Mask& mask, double scale, const Block& q, const Block& keys,
              const Block& values) {
  const Site site{Stage::attn, "the scores"};
  Matrix scores = pass.dot_transposed(site, q, keys);
  pass.rounding().stored(site, elements(scores));
  scores = pass.value(site, scores * scale);

  Matrix weights = Matrix::Zero(scores.rows(), scores.cols());
  for (Index t = 0; t < scores.rows(); ++t) {
    const Index seen = mask.end[t] - mask.begin[t];
    Eigen::RowVectorXd p = Eigen::RowVectorXd::Zero(seen + mask.padding);
    p.head(seen) = scores.row(t).segment(mask.begin[t], seen);
    pass.softmax(site, elements(p));
    weights.row(t).segment(mask.begin[t], seen) = p.head(seen);
  }
  return pass.dot(Stage::attn, pass.value({Stage::attn, "the softmax weights"}, weights), values);
}

template <DType kType>
void round_frequencies(const Model&, Site, Edits::Subject subject) {
  if (auto* rotation = as<Rotation>(subject)) {
    round_to(DType::f32, rotation->frequencies);
    round_to(kType, rotation->frequencies);
  }
}

const OwnFormula kBf16Frequencies({{"rope-frequencies-bf16", "RoPE's frequencies are rounded to bf16",
                                    "rope-frequencies-f16"},
                                   round_frequencies<DType::bf16>});
const OwnFormula kF16Frequencies({{"rope-frequencies-f16", "RoPE's frequencies are rounded to f16",
                                   "rope-frequencies-bf16"},
                                  round_frequencies<DType::f16>});

}  // namespace

std::string_view describe(Tensors& t, const Attention& m, Stage x, Stage out) {
  using enum Stage;
  const int h = m.map.heads, g = m.map.sources, d = m.head_size;
  t.heads(q_proj, {x}, h, m.gated ? 2 * d : d);
  t.heads(k_proj, {x}, g, d);
  t.heads(v_proj, {x}, g, d);
  if (m.q_norm) t.heads(q_norm, {q_proj}, h, d);
  if (m.k_norm) t.heads(k_norm, {k_proj}, g, d);
  const Stage q = m.q_norm ? q_norm : q_proj, k = m.k_norm ? k_norm : k_proj;
  if (m.rotates()) {
    t.heads(q_rope, {q}, h, d);
    t.heads(k_rope, {k}, g, d);
  }
  t.cache(k_cache, m.rotates() ? k_rope : k, g, d).reach = m.window;
  t.cache(v_cache, v_proj, g, d).reach = m.window;
  t.heads(attn, {m.rotates() ? q_rope : q, k_cache, v_cache}, h, d);
  if (m.gated) t.heads(attn_gated, {attn, q_proj}, h, d);
  t.next(out, t.hidden);
  return m.window > 0 ? "sliding attention" : "attention";
}

Matrix forward(Pass& pass, const Attention& m, const Matrix& x, Stage out) {
  const Index d = m.head_size, heads = m.map.heads;
  const Matrix q_proj = pass.linear(Stage::q_proj, m.q, x);
  Matrix q = m.gated ? pass.pick({Stage::q_norm, "the query"}, {0, d, 2 * d, heads}, q_proj) : q_proj;
  Matrix k = pass.linear(Stage::k_proj, m.k, x);
  const Matrix v = pass.linear(Stage::v_proj, m.v, x);
  if (m.q_norm) q = pass.norm(Stage::q_norm, *m.q_norm, q);
  if (m.k_norm) k = pass.norm(Stage::k_norm, *m.k_norm, k);
  if (m.rotates()) {
    q = pass.rotate(Stage::q_rope, m.rope, d, q);
    k = pass.rotate(Stage::k_rope, m.rope, d, k);
  }

  const HeadMap map = pass.heads(Stage::attn, m.map);
  Matrix y(x.rows(), heads * d);
  for (const Segment& s : pass.segments()) {
    const Block keys = pass.extend_cache(Stage::k_cache, s, k);
    const Block values = pass.extend_cache(Stage::v_cache, s, v);
    if (s.rows == 0) continue;
    const Mask mask = pass.causal_mask(Stage::attn, s, m.window);
    for (int n = 0; n < heads; ++n) {
      const Index g = map.source(n);
      y.block(s.first, n * d, s.rows, d) = attend(pass, mask, m.scale, q.block(s.first, n * d, s.rows, d),
                                                  keys.middleCols(g * d, d), values.middleCols(g * d, d));
    }
  }
  y = pass.value(Stage::attn, y);

  if (m.gated) {
    const Matrix gate = pass.pick({Stage::attn_gated, "the gate rows"}, {d, d, 2 * d, heads}, q_proj);
    y = pass.multiply(Stage::attn_gated, y,
                      pass.activate({Stage::attn_gated, "the gate"}, Activation::sigmoid, gate));
  }
  return pass.linear(out, m.out, y);
}

}  // namespace firstdiff::reference
