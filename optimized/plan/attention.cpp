#include "optimized/kernels/attention.h"

#include <algorithm>

#include "optimized/kernels/ring.h"
#include "optimized/plan/mixers.h"
#include "optimized/tuned/tuned.h"

namespace firstdiff::gpu {
namespace {

// RopeAndCache applies the usual norm of a head itself. Any other is an operation of its own.
void plan_head_norm(PlanBuilder& b, Stage stage, const std::optional<Norm>& norm, int size,
                    RopeHeads& heads) {
  if (!norm) return;
  if (is_plain_head_norm(*norm, size)) {
    heads.norm = b.norm_weights(*norm);
    heads.normed = b.tap_only(stage);
    return;
  }
  const Named<RmsNorm> alone = b.norm(stage, *norm, heads.x);
  b.add(alone.name, alone.params);
  heads.x = alone.params.out.buffer;
}

// A ring with room for all of `cache` and any piece of the prefill.
SlotRows larger_ring(PlanBuilder& b, std::string_view name, const SlotRows& cache) {
  const EngineConfig& config = b.resources.config;
  SlotRows ring = cache;
  ring.count = cache.count + std::min(b.workspace.rows(), config.context - cache.count);
  ring.slot_stride = ring.count * cache.rows.stride;
  ring.rows.data = b.workspace.bytes(name, byte_size(cache.rows.type, ring.slot_stride * config.sequences));
  return ring;
}

}  // namespace

RopeAndCache rotation(const PlanBuilder& b, const Rope& rope, int head_size, int first_channel) {
  const auto pairs = static_cast<int>(rope.frequencies.size());
  return {.batch = b.batch,
          .head_size = head_size,
          .frequencies = b.vector(rope.frequencies),
          .pairs = pairs,
          .pair_stride = rope.interleaved ? 2 : 1,
          .partner = rope.interleaved ? 1 : pairs,
          .cache_head_stride = head_size,
          .first_channel = first_channel,
          .amplitude = static_cast<float>(rope.amplitude)};
}

// Enough blocks for the whole context, or to fill the device. Those that a shorter sequence does not need
// return at once.
AttentionSplit split_for_decode(PlanBuilder& b, const HeadMap& map, int head_size, int window) {
  const int context = b.resources.config.context, seen = window > 0 ? std::min(window, context) : context;
  // A multiprocessor has room for the tiles of about 256 channels.
  const int filling = b.resources.device.multiprocessors() * 256 / (head_size * map.sources);
  const int blocks =
      Shares(seen, std::clamp(filling, AttentionSplit::kMostBlocks / 2, AttentionSplit::kMostBlocks)).count;
  const int heads = b.workspace.rows() * map.heads;
  std::byte* parts = b.workspace.bytes(
      "attention parts", sizeof(float) * heads * blocks * (head_size + AttentionSplit::kPadding));
  return {blocks, reinterpret_cast<float*>(parts),
          b.workspace.counters("attention blocks finished", heads, b.resources.device)};
}

MixerTail plan_mixer(PlanBuilder& b, const Attention& mixer, const Input& input) {
  const int d = mixer.head_size, q_stride = mixer.gated ? 2 * d : d;
  const auto q = b.projection(Stage::q_proj, mixer.q);
  const auto k = b.projection(Stage::k_proj, mixer.k);
  const auto v = b.projection(Stage::v_proj, mixer.v);
  b.project("projections", input, {q, k, v});

  RopeAndCache rope = rotation(b, mixer.rope, d);
  rope.q = {
      .count = mixer.map.heads,
      .x = q.params.out.buffer,
      .head_stride = q_stride,
      .rotated = mixer.rotates() ? b.stage(Stage::q_rope) : b.temporary("queries", mixer.map.heads * d)};
  rope.k = {.count = mixer.map.sources,
            .x = k.params.out.buffer,
            .head_stride = d,
            .rotated = mixer.rotates() ? b.tap_only(Stage::k_rope) : Output{b.resources.config.precision}};
  rope.v = v.params.out.buffer;
  plan_head_norm(b, Stage::q_norm, mixer.q_norm, d, rope.q);
  plan_head_norm(b, Stage::k_norm, mixer.k_norm, d, rope.k);

  const SlotRows keys = b.state_rows(Stage::k_cache), values = b.state_rows(Stage::v_cache);
  const bool borrows = keys.ring && !b.decoding();
  rope.k_cache = borrows ? larger_ring(b, "prefill's keys", keys) : keys;
  rope.v_cache = borrows ? larger_ring(b, "prefill's values", values) : values;
  const auto width = static_cast<int>(keys.rows.stride);  // in words, for an 8-bit cache
  if (borrows) {
    b.add("read_ring",
          CopyRing{b.batch, width, CopyRing::past, keys.count, keys, values, rope.k_cache, rope.v_cache});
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
      .window = mixer.window,
      .softcap = static_cast<float>(mixer.softcap),
      .sinks = b.vector(mixer.sinks),
  };
  if (mixer.gated) {
    attend.gate = q.params.out.buffer.from(0, d);
    attend.gate_head_stride = q_stride;
    attend.gated = b.stage(Stage::attn_gated);
  }
  if (b.decoding()) attend.split = split_for_decode(b, mixer.map, d, mixer.window);
  b.add("attn", attend);
  if (borrows) {
    b.add("write_ring", CopyRing{b.batch, width, CopyRing::own, std::min(keys.count, b.batch.rows),
                                 rope.k_cache, rope.v_cache, keys, values});
  }

  return {.out = b.projection(b.result, mixer.out, (mixer.gated ? attend.gated : attend.out).buffer)};
}

}  // namespace firstdiff::gpu
