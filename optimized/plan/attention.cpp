#include "optimized/kernels/attention.h"

#include <algorithm>

#include "optimized/kernels/rope.h"
#include "optimized/plan/mixers.h"
#include "optimized/tuned/tuned.h"

namespace firstdiff::gpu {
namespace {

// Enough blocks for the whole context. Those that a shorter sequence does not need return at once.
AttentionSplit split_for_decode(PlanBuilder& b, const Attention& m) {
  const int blocks = std::min((b.resources.config.context - 1) / kTileRows + 1, AttentionSplit::kMostBlocks);
  std::byte* parts = b.workspace.bytes(
      "attention parts", sizeof(float) * m.map.heads * blocks * (m.head_size + AttentionSplit::kPadding));
  return {blocks, reinterpret_cast<float*>(parts),
          b.workspace.counters("attention blocks finished", m.map.heads, b.resources.device)};
}

}  // namespace

MixerTail plan_mixer(PlanBuilder& b, const Attention& mixer, const Named<RmsNorm>& input) {
  const int d = mixer.head_size, q_stride = mixer.gated ? 2 * d : d;
  const auto q = b.projection(Stage::q_proj, mixer.q);
  const auto k = b.projection(Stage::k_proj, mixer.k);
  const auto v = b.projection(Stage::v_proj, mixer.v);
  b.project("projections", input, {q, k, v});

  const auto pairs = static_cast<int>(mixer.rope.frequencies.size());
  RopeAndCache rope{
      .batch = b.batch,
      .head_size = d,
      .q = {.count = mixer.map.heads,
            .x = q.params.out.buffer,
            .head_stride = q_stride,
            .rotated =
                mixer.rotates() ? b.stage(Stage::q_rope) : b.temporary("queries", mixer.map.heads * d)},
      .k = {.count = mixer.map.sources,
            .x = k.params.out.buffer,
            .head_stride = d,
            .rotated = mixer.rotates() ? b.tap_only(Stage::k_rope) : Output{b.resources.config.precision}},
      .v = v.params.out.buffer,
      .frequencies = b.vector(mixer.rope.frequencies),
      .pairs = pairs,
      .pair_stride = mixer.rope.interleaved ? 2 : 1,
      .partner = mixer.rope.interleaved ? 1 : pairs,
      .k_cache = b.state_rows(Stage::k_cache),
      .v_cache = b.state_rows(Stage::v_cache),
      .cache_head_stride = d,
  };
  if (mixer.q_norm) {
    rope.q.norm = b.norm_weights(*mixer.q_norm);
    rope.q.normed = b.tap_only(Stage::q_norm);
  }
  if (mixer.k_norm) {
    rope.k.norm = b.norm_weights(*mixer.k_norm);
    rope.k.normed = b.tap_only(Stage::k_norm);
  }
  b.add("rope", rope);

  Attend attend{
      .batch = b.batch,
      .map = mixer.map,
      .head_size = d,
      .scale = static_cast<float>(mixer.scale),
      .q = rope.q.rotated.buffer,
      .k_cache = rope.k_cache,
      .v_cache = rope.v_cache,
      .out = mixer.gated ? b.tap_only(Stage::attn) : b.stage(Stage::attn),
  };
  if (mixer.gated) {
    attend.gate = q.params.out.buffer.from(0, d);
    attend.gate_head_stride = q_stride;
    attend.gated = b.stage(Stage::attn_gated);
  }
  if (b.decoding()) attend.split = split_for_decode(b, mixer);
  b.add("attn", attend);

  return {.out = b.projection(Stage::mixer_out, mixer.out, (mixer.gated ? attend.gated : attend.out).buffer)};
}

}  // namespace firstdiff::gpu
