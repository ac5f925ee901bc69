#include <array>

#include "optimized/kernels/scan.h"
#include "optimized/kernels/token_shift.h"
#include "optimized/plan/chunked_scan.h"
#include "optimized/plan/mixers.h"

namespace firstdiff::gpu {
namespace {

static_assert(BlendStep::kBlends == Rwkv6::kInputs);
constexpr std::array<const char*, Rwkv6::kInputs> kInputNames{"r", "k", "v", "w", "g"};

// tanh(down · input)
Named<Projection> low_rank(PlanBuilder& b, const std::string& name, const Linear& down,
                           const Rows& input = {}) {
  Projection projection = b.projection(down, b.temporary(name, down.outputs()), input);
  projection.activation = Activation::tanh;
  return {name, projection};
}

// Returns the five blended inputs.
std::array<Rows, Rwkv6::kInputs> plan_token_shift(PlanBuilder& b, const Rwkv6& m,
                                                  const Named<RmsNorm>& input) {
  const int width = input.params.width;
  const SlotRows window = b.state_rows(Stage::shift_state);
  const History history{input.params.out.buffer, window};
  const Output first_blend = b.decoding() ? Output{} : b.temporary("blend_x", width);
  // Decode makes the five at once, and keeps them inside its kernel.
  const Output extra = b.decoding() ? Output{b.resources.config.precision} : b.temporary("shift_up", width);

  std::vector<Named<Projection>> downs;
  BlendStep step{.batch = b.batch, .width = width, .history = history, .next = window};
  std::array<Rows, Rwkv6::kInputs> blended;
  for (int s = 0; s < Rwkv6::kInputs; ++s) {
    const std::string name = kInputNames[s];
    downs.push_back(low_rank(b, "shift_down_" + name, m.mix[s].down, first_blend.buffer));
    step.parts[s] = {b.vector(m.mix[s].base), b.projection(m.mix[s].up, extra, downs[s].params.out.buffer),
                     b.temporary("blend_" + name, width)};
    blended[s] = step.parts[s].out.buffer;
  }

  if (b.decoding()) {
    b.add("shift_down", ShiftedMatVec{b.fuse(Input(input), downs), b.batch, window, {b.vector(m.mix_x)}});
    b.add("blend", step);
    return blended;
  }
  b.add(input.name, input.params);
  b.add("blend_x", Blend{b.batch, width, history, b.vector(m.mix_x), {}, first_blend});
  for (int s = 0; s < Rwkv6::kInputs; ++s) {
    const std::string name = kInputNames[s];
    const BlendStep::Part& part = step.parts[s];
    b.add_matmul(downs[s].name, downs[s].params);
    b.add_matmul("shift_up_" + name, part.extra);
    b.add("blend_" + name, Blend{b.batch, width, history, part.base, part.extra.out.buffer, part.out});
  }
  b.add("shift_state", StoreWindow{b.batch, width, history, window});
  return blended;
}

}  // namespace

MixerTail plan_mixer(PlanBuilder& b, const Rwkv6& mixer, const Input& input) {
  const auto x = plan_token_shift(b, mixer, input.norm.value());

  const auto r = b.projection(Stage::r_proj, mixer.r, x[Rwkv6::kR]);
  const auto k = b.projection(Stage::k_proj, mixer.k, x[Rwkv6::kK]);
  const auto v = b.projection(Stage::v_proj, mixer.v, x[Rwkv6::kV]);
  const auto gate = b.projection(Stage::gate_proj, mixer.gate, x[Rwkv6::kG]);
  const auto decay_down = low_rank(b, "decay_down", mixer.decay_down, x[Rwkv6::kW]);
  b.project("projections", {}, {r, k, v, gate, decay_down});

  auto log_decay = b.projection(Stage::log_decay, mixer.decay_up, decay_down.params.out.buffer);
  log_decay.params.activation = Activation::negative_exp;
  b.project("log_decay", {}, {log_decay});

  Rwkv6Scan scan{
      .scan = chunked_scan(b, Recurrence::rwkv6, mixer.map, mixer.head_size, mixer.head_size),
      .r = r.params.out.buffer,
      .k = k.params.out.buffer,
      .v = v.params.out.buffer,
      .log_decay = log_decay.params.out.buffer,
      .gate = gate.params.out.buffer,
      .gated = b.stage(Stage::scan_gated),
  };
  scan.scan.out.buffer = {};  // only the gated value goes on
  b.add("scan", scan);

  return {.out = b.projection(b.result, mixer.out, scan.gated.buffer)};
}

}  // namespace firstdiff::gpu
