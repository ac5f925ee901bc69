#include "optimized/kernels/mamba2_scan.h"
#include "optimized/kernels/swiglu.h"
#include "optimized/plan/chunked_scan.h"
#include "optimized/plan/mixers.h"

namespace firstdiff::gpu {

MixerTail plan_mixer(PlanBuilder& b, const Mamba2& mixer, const Input& input) {
  const auto z = b.projection(Stage::z_proj, mixer.z);
  const auto conv_in = b.projection(Stage::conv_in, mixer.conv_in);
  const auto dt = b.projection(Stage::dt_proj, mixer.dt);
  b.project("projections", input, {z, conv_in, dt});

  const Conv conv = b.conv(mixer.conv, conv_in.params.out.buffer, b.stage(Stage::conv));
  b.add_conv(conv);

  const int channels = mixer.map.heads * mixer.head_size,
            group_channels = mixer.map.sources * mixer.state_size;
  const Mamba2Scan scan{
      .scan = chunked_scan(b, Recurrence::mamba2, mixer.map, mixer.state_size, mixer.head_size),
      .u = conv.out.buffer,
      .b = conv.out.buffer.from(0, channels),
      .c = conv.out.buffer.from(0, channels + group_channels),
      .dt = dt.params.out.buffer,
      .a_log = b.vector(mixer.a_log),
      .dt_bias = b.vector(mixer.dt_bias),
      .skip = b.vector(mixer.skip),
      .least_step = static_cast<float>(mixer.least_step),
      .greatest_step = static_cast<float>(mixer.greatest_step),
  };
  b.add("scan", scan);

  if (mixer.gating == Mamba2::gate_alone) {
    const SwiGlu gated{b.batch.rows, channels, z.params.out.buffer, scan.scan.out.buffer,
                       b.stage(Stage::scan_gated)};
    b.add("scan_gated", gated);
    return {.out = b.projection(b.result, mixer.out, gated.out.buffer)};
  }
  Named<RmsNorm> gated = b.norm(Stage::scan_gated, mixer.norm, scan.scan.out.buffer);
  gated.params.gate = z.params.out.buffer;
  gated.params.gate_first = mixer.gating == Mamba2::gate_then_norm;
  return {Input(gated), b.projection(b.result, mixer.out)};
}

}  // namespace firstdiff::gpu
