// y_n = Σ_{s≤t} softmax_s(q_n · k_{g,s} · scale) v_{g,s},  for head n with key/value head g.
// With a window of W, the sum is over t - W < s ≤ t.
//
// A layer that borrows its keys and values has caches all the same, into which it copies the lender's rows.
// It has the lender's settings.
#include <fmt/format.h>

#include <utility>

#include "reference/ops/ops.h"
#include "reference/ops/steps.h"

namespace firstdiff::reference {
namespace {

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

template <bool kLong>
void fix_the_factors(const Model&, Site, Edits::Subject subject) {
  auto* rotation = as<Rotation>(subject);
  if (!rotation || rotation->long_ratios.empty()) return;
  for (size_t m = 0; m < rotation->long_ratios.size() && kLong; ++m)
    rotation->frequencies[m] *= rotation->long_ratios[m];
  rotation->long_ratios.clear();
  rotation->context = 0;
}

const OwnFormula kLongFactors({{"rope-long-factors", "LongRoPE takes its long factors at every length",
                                "rope-short-factors"},
                               fix_the_factors<true>});
const OwnFormula kShortFactors({{"rope-short-factors", "LongRoPE takes its short factors at every length",
                                 "rope-long-factors"},
                                fix_the_factors<false>});

const OwnFormula kYarnTruncated(
    {{"yarn-truncated", "YaRN's blend starts and ends at whole pairs, though the model has truncate: false"},
     [](const Model&, Site, Edits::Subject subject) {
       auto* rotation = as<Rotation>(subject);
       if (!rotation || !rotation->yarn || rotation->yarn->truncate) return;
       Yarn truncated = *rotation->yarn;
       truncated.truncate = true;
       rotation->change_yarn(truncated);
     }});

// The stages by which a projection becomes the queries or the keys.
struct HeadStages {
  Stage projection, norm, rope;
};
constexpr HeadStages kQueries{Stage::q_proj, Stage::q_norm, Stage::q_rope},
    kKeys{Stage::k_proj, Stage::k_norm, Stage::k_rope};

struct Heads {
  Matrix q, k, v;
};

// Returns the stages of the finished queries and keys.
std::pair<Stage, Stage> describe_norms_and_rope(Tensors& t, const Attention& m) {
  Stage q = kQueries.projection, k = kKeys.projection;
  const auto add = [&](Stage& last, const HeadStages& stages, bool rope, const std::optional<Norm>& norm,
                       int heads) {
    if (rope ? !m.rotates() : !norm) return;
    t.heads(rope ? stages.rope : stages.norm, {last}, heads, m.head_size);
    t.is(rope ? text::rotation(m.rope) : text::norm(*norm, t.last().width()));
    last = t.last().id.stage;
  };
  for (const bool rope : {m.norms_follow_rope, !m.norms_follow_rope}) {
    add(q, kQueries, rope, m.q_norm, m.map.heads);
    if (!m.lender) add(k, kKeys, rope, m.k_norm, m.map.sources);
  }
  return {q, k};
}

std::string attention_text(const Attention& m) {
  std::string more;
  if (m.window > 0) {
    more = m.chunked ? fmt::format(" since the last multiple of {}", m.window)
                     : fmt::format(" and s > position − {}", m.window);
  }
  if (!m.sinks.empty()) more += "; the head's sink is one more score, whose value is 0";
  return text::attention(m.scale, m.softcap, m.growth, m.map, more);
}

// What goes into a cache. A lender's norms never follow its RoPE.
Stage cached_stage(const Attention& m, Stage cache) {
  if (cache == Stage::v_cache)
    return m.v_norm ? Stage::v_norm : m.values_from_keys ? Stage::k_proj : Stage::v_proj;
  return m.rotates() ? Stage::k_rope : m.k_norm ? Stage::k_norm : Stage::k_proj;
}

void apply_norms_and_rope(Pass& pass, const Attention& m, Heads& h) {
  for (const bool rope : {m.norms_follow_rope, !m.norms_follow_rope}) {
    if (rope && m.rotates()) {
      h.q = pass.rotate(kQueries.rope, m.rope, m.head_size, h.q);
      if (!m.lender) h.k = pass.rotate(kKeys.rope, m.rope, m.head_size, h.k);
    } else if (!rope) {
      if (m.q_norm) h.q = pass.norm(kQueries.norm, *m.q_norm, h.q);
      if (m.k_norm && !m.lender) h.k = pass.norm(kKeys.norm, *m.k_norm, h.k);
      if (m.v_norm && !m.lender) h.v = pass.norm(Stage::v_norm, *m.v_norm, h.v);
    }
  }
}

Matrix attend(Pass& pass, const Attention& m, const Heads& h) {
  const Index d = m.head_size, dv = m.value_size();
  const HeadMap map = pass.heads(Stage::attn, m.map);
  Matrix sinks;
  if (!m.sinks.empty() && !pass.departs({Stage::attn, "the sinks are left out"}, Departure::term))
    sinks = pass.parameters({Stage::attn, "each sink"}, m.sinks);

  Matrix y = Matrix::Zero(h.q.rows(), map.heads * dv);
  const auto segments = pass.segments();
  Index waiting = 0;  // rows
  for (size_t i = 0; i < segments.size(); ++i) {
    Segment s = segments[i];
    const Block keys = pass.extend_cache(Stage::k_cache, s, h.k);
    const Block values = pass.extend_cache(Stage::v_cache, s, h.v);
    // Steps that append to one long cache go through it together.
    if (i + 1 < segments.size() && segments[i + 1].goes_on && keys.rows() > kLongCache) {
      waiting += s.rows;
      continue;
    }
    s.first -= waiting;
    s.position -= waiting;
    s.rows += std::exchange(waiting, 0);
    if (s.rows == 0 || pass.rounding().skips_attention()) continue;
    const Mask mask = pass.causal_mask(Stage::attn, s, m.window, m.chunked);
    const std::vector<Tile> tiles = tiles_of(mask);
    for (int n = 0; n < map.heads; ++n) {
      const Index g = map.source(n);
      const Scoring scoring{m.scale, m.softcap, m.growth,
                            sinks.size() > 0 ? std::optional(sinks(0, n)) : std::nullopt};
      for (const Tile& tile : tiles) {
        const Index row = s.first + tile.token;
        const Block q = h.q.block(row, n * d, tile.tokens, d),
                    k = keys.block(tile.position, g * d, tile.positions, d),
                    v = values.block(tile.position, g * dv, tile.positions, dv);
        const Matrix scores =
            attention_scores(pass, mask, tile, scoring, pass.dot_transposed(Stage::attn, q, k));
        const Matrix weights = attention_weights(pass, mask, tile, scoring, scores);
        auto result = y.block(row, n * dv, tile.tokens, dv);
        result = pass.dot(Stage::attn, weights, v);
        pass.rounding().attended({row, n * dv, q, k, v, scores, weights, result, m.scale, m.softcap});
      }
    }
  }
  return pass.value(Stage::attn, y);
}

}  // namespace

std::string_view describe(Tensors& t, const Attention& m, Stage x, Stage out) {
  using enum Stage;
  const int h = m.map.heads, g = m.map.sources, d = m.head_size, dv = m.value_size();
  const auto project = [&](Stage stage, std::string_view name, const Linear& linear, int count) {
    t.heads(stage, {x}, count, linear.outputs() / count);
    t.is(text::product(name, linear) +
         (stage == q_proj && m.gated ? ": each head's query, then its gate" : ""));
  };
  project(q_proj, "q", m.q, h);
  if (!m.lender) project(k_proj, "k", m.k, g);
  if (!m.lender && !m.values_from_keys) project(v_proj, "v", m.v, g);
  if (m.gate) project(gate_proj, "gate", *m.gate, h);
  if (m.v_norm && !m.lender) {
    t.heads(v_norm, {m.values_from_keys ? k_proj : v_proj}, g, dv);
    t.is(text::norm(*m.v_norm, t.last().width()));
  }
  const auto [q, k] = describe_norms_and_rope(t, m);
  for (const Stage stage : {k_cache, v_cache}) {
    StageInfo& cache =
        t.cache(stage, stage == k_cache ? k : cached_stage(m, stage), g, stage == k_cache ? d : dv);
    cache.reach = m.window;
    cache.chunked = m.chunked;
    if (m.lender) cache.source = cache.inputs[0] = {*m.lender, cached_stage(m, stage)};
  }
  t.heads(attn, {q, k_cache, v_cache}, h, dv);
  t.is(attention_text(m));
  if (m.gated || m.gate) {
    t.heads(attn_gated, {attn, m.gate ? gate_proj : q_proj}, h, dv);
    t.is("$0 ⊙ " + text::activated(m.gate_activation, m.gate ? "$1" : "the gate half of $1"));
  }
  t.project(out, "out", m.out);
  return m.window == 0 ? "attention" : m.chunked ? "chunked attention" : "sliding attention";
}

Matrix forward(Pass& pass, const Attention& m, const Matrix& x, Stage out) {
  const Index d = m.head_size, heads = m.map.heads;
  const Matrix q_proj = pass.linear(Stage::q_proj, m.q, x);
  Heads h{m.gated ? pass.pick({Stage::q_norm, "the query"}, {0, d, 2 * d, heads}, q_proj) : q_proj};
  if (m.lender) {
    h.k = pass.earlier({Stage::attn, "each borrowed key"}, {*m.lender, cached_stage(m, Stage::k_cache)});
    h.v = pass.earlier({Stage::attn, "each borrowed value"}, {*m.lender, cached_stage(m, Stage::v_cache)});
  } else {
    h.k = pass.linear(Stage::k_proj, m.k, x);
    h.v = m.values_from_keys ? h.k : pass.linear(Stage::v_proj, m.v, x);
  }
  Matrix gate = m.gate ? pass.linear(Stage::gate_proj, *m.gate, x) : Matrix();
  apply_norms_and_rope(pass, m, h);
  Matrix y = attend(pass, m, h);

  if (m.gated) gate = pass.pick({Stage::attn_gated, "each gate row"}, {d, d, 2 * d, heads}, q_proj);
  if (m.gated || m.gate) {
    gate = pass.activate({Stage::attn_gated, "the gate"}, m.gate_activation, gate);
    if (m.gate && pass.departs({Stage::attn_gated, "the gate is left out"}, Departure::term)) gate.setOnes();
    y = pass.multiply(Stage::attn_gated, y, per_channel(gate, y.cols() / gate.cols()));
  }
  return pass.linear(out, m.out, y);
}

}  // namespace firstdiff::reference
