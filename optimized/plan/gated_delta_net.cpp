#include "optimized/kernels/conv.h"
#include "optimized/kernels/scan.h"
#include "optimized/plan/chunked_scan.h"
#include "optimized/plan/mixers.h"

namespace firstdiff::gpu {

MixerTail plan_mixer(PlanBuilder& b, const GatedDeltaNet& mixer, const Named<RmsNorm>& input) {
  const auto qkv = b.projection(Stage::qkv_proj, mixer.qkv);
  const auto z = b.projection(Stage::z_proj, mixer.z);
  const auto beta = b.projection(Stage::b_proj, mixer.b);
  const auto alpha = b.projection(Stage::a_proj, mixer.a);
  b.project("projections", input, {qkv, z, beta, alpha});

  const Conv conv = b.conv(mixer.conv, qkv.params.out.buffer, b.stage(Stage::conv));
  b.add_conv(conv);

  const int key_channels = mixer.map.sources * mixer.key_size;
  const DeltaScan delta{
      .scan = chunked_scan(b, mixer.map, mixer.key_size, mixer.value_size, /*rescaled=*/false),
      .q = conv.out.buffer,
      .k = conv.out.buffer.from(0, key_channels),
      .v = conv.out.buffer.from(0, 2 * key_channels),
      .a = alpha.params.out.buffer,
      .b = beta.params.out.buffer,
      .a_log = b.vector(mixer.a_log),
      .dt_bias = b.vector(mixer.dt_bias),
      .l2_eps = static_cast<float>(GatedDeltaNet::kL2Eps),
  };
  b.add("scan", delta);

  Named<RmsNorm> gated = b.norm(Stage::scan_gated, mixer.norm, delta.scan.out.buffer);
  gated.params.gate = z.params.out.buffer;
  return {gated, b.projection(Stage::mixer_out, mixer.out)};
}

}  // namespace firstdiff::gpu
