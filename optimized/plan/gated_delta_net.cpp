#include "optimized/kernels/conv.h"
#include "optimized/kernels/scan.h"
#include "optimized/plan/chunked_scan.h"
#include "optimized/plan/mixers.h"

namespace firstdiff::gpu {

MixerTail plan_mixer(PlanBuilder& b, const GatedDeltaNet& mixer, const Input& input) {
  const auto qkv = b.projection(Stage::qkv_proj, mixer.qkv);
  auto z = b.projection(Stage::z_proj, mixer.z);
  const auto beta = b.projection(Stage::b_proj, mixer.b);
  auto alpha = b.projection(Stage::a_proj, mixer.a);

  // Returns the projection that takes the layer's input: `up` itself, or the `down` that comes before it.
  std::vector<Named<Projection>> ups;
  const auto first_of = [&](Stage stage, const std::optional<Linear>& down, Named<Projection>& up) {
    if (!down) return up;
    Named<Projection> first = b.projection(stage, *down);
    up.params.input = first.params.out.buffer;
    ups.push_back(up);
    return first;
  };
  b.project(
      "projections", input,
      {qkv, first_of(Stage::z_down, mixer.z_down, z), beta, first_of(Stage::a_down, mixer.a_down, alpha)});
  const Conv conv = b.conv(mixer.conv, qkv.params.out.buffer, b.stage(Stage::conv));
  b.add_conv(conv);
  if (!ups.empty()) b.project("low_rank", {}, ups);

  const int key_channels = mixer.map.sources * mixer.key_size;
  const DeltaScan delta{
      .scan = chunked_scan(b, Recurrence::delta, mixer.map, mixer.key_size, mixer.value_size),
      .q = conv.out.buffer,
      .k = conv.out.buffer.from(0, key_channels),
      .v = conv.out.buffer.from(0, 2 * key_channels),
      .a = alpha.params.out.buffer,
      .b = beta.params.out.buffer,
      .a_log = b.vector(mixer.a_log),
      .dt_bias = b.vector(mixer.dt_bias),
      .l2_eps = static_cast<float>(GatedDeltaNet::kL2Eps),
      .beta_scale = static_cast<float>(mixer.beta_scale),
      .decays_by_channel = mixer.decays_by_channel(),
  };
  b.add("scan", delta);

  Named<RmsNorm> gated = b.norm(Stage::scan_gated, mixer.norm, delta.scan.out.buffer);
  gated.params.gate = z.params.out.buffer;
  gated.params.gate_sigmoid = mixer.gate == firstdiff::Activation::sigmoid;
  return {Input(gated), b.projection(b.result, mixer.out)};
}

}  // namespace firstdiff::gpu
