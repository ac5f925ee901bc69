#include <cmath>

#include "optimized/kernels/conv.h"
#include "optimized/kernels/scan.h"
#include "optimized/plan/chunk_scratch.h"
#include "optimized/plan/mixers.h"

namespace firstdiff::gpu {

MixerTail plan_mixer(PlanBuilder& b, const GatedDeltaNet& mixer, const Named<RmsNorm>& input) {
  const auto qkv = b.projection(Stage::qkv_proj, mixer.qkv);
  const auto z = b.projection(Stage::z_proj, mixer.z);
  const auto beta = b.projection(Stage::b_proj, mixer.b);
  const auto alpha = b.projection(Stage::a_proj, mixer.a);
  b.project("projections", input, {qkv, z, beta, alpha});

  const SlotRows window = b.state_rows(Stage::conv_state);
  const Conv conv{
      .batch = b.batch,
      .width = mixer.qkv.outputs(),
      .taps = mixer.conv.taps,
      .weight = b.vector(mixer.conv.kernel),
      .channel_stride = mixer.conv.taps,
      .tap_stride = 1,
      .history = {qkv.params.out.buffer, window},
      .out = b.stage(Stage::conv),
      .next = b.decoding() ? window : SlotRows{},
  };
  b.add("conv", conv);
  if (!b.decoding()) b.add("conv_state", StoreWindow{b.batch, conv.width, conv.history, window});

  const int key_channels = mixer.map.sources * mixer.key_size;
  DeltaScan delta{
      .scan = {.batch = b.batch,
               .map = mixer.map,
               .key_size = mixer.key_size,
               .value_size = mixer.value_size,
               .scale = static_cast<float>(1 / std::sqrt(mixer.key_size)),
               .before = b.recurrent_state(),
               .after = b.recurrent_state(),
               .out = b.stage(Stage::scan)},
      .q = conv.out.buffer,
      .k = conv.out.buffer.from(0, key_channels),
      .v = conv.out.buffer.from(0, 2 * key_channels),
      .a = alpha.params.out.buffer,
      .b = beta.params.out.buffer,
      .a_log = b.vector(mixer.a_log),
      .dt_bias = b.vector(mixer.dt_bias),
      .l2_eps = static_cast<float>(GatedDeltaNet::kL2Eps),
  };
  delta.scan.chunks = chunk_scratch(b, delta.scan, /*rescaled=*/false);
  b.add("scan", delta);

  Named<RmsNorm> gated = b.norm(Stage::scan_gated, mixer.norm, delta.scan.out.buffer);
  gated.params.gate = z.params.out.buffer;
  return {gated, b.projection(Stage::mixer_out, mixer.out)};
}

}  // namespace firstdiff::gpu
