// y_n = Σ_{s≤t} softmax_s(q_n · k_{g,s} · scale) v_{g,s},  for head n with key/value head g
#include "reference/layers.h"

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

}  // namespace

Matrix mix(Pass& pass, const Attention& m, const Matrix& x) {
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
    const Mask mask = pass.causal_mask(Stage::attn, s);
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
  return pass.linear(Stage::mixer_out, m.out, y);
}

}  // namespace firstdiff::reference
