#include "optimized/kernels/rwkv7.h"

#include <cmath>

#include "optimized/kernels/token_shift.h"
#include "optimized/plan/chunked_scan.h"
#include "optimized/plan/mixers.h"

namespace firstdiff::gpu {
namespace {

struct Shifted {
  Named<Projection> projection;
  const Parameters* mix;
};

// A norm, then projections of blends of its result with the token before, then the next window.
void project_shifted(PlanBuilder& b, std::string_view name, const Named<RmsNorm>& norm, Stage state,
                     const std::vector<Shifted>& parts) {
  const int width = norm.params.width;
  const History history{norm.params.out.buffer, b.state_rows(state)};
  if (b.decoding()) {
    ShiftedMatVec fused{{.prologue = norm.params, .rows = b.batch.rows}, b.batch, history.window};
    for (const Shifted& part : parts) {
      fused.mixes[fused.matvec.count] = b.vector(*part.mix);
      fused.matvec.projections[fused.matvec.count++] = part.projection.params;
    }
    b.add(name, fused);
  } else {
    b.add(norm.name, norm.params);
    const Output blended = b.temporary("blended", width);
    for (const Shifted& part : parts) {
      b.add("blend_" + part.projection.name,
            Blend{b.batch, width, history, b.vector(*part.mix), {}, blended});
      Projection projection = part.projection.params;
      projection.input = blended.buffer;
      b.add_matmul(part.projection.name, projection);
    }
  }
  b.add(name_of(state), StoreWindow{b.batch, width, history, history.window});
}

}  // namespace

MixerTail plan_mixer(PlanBuilder& b, const Rwkv7& mixer, const Input& input) {
  const int width = b.resources.model.hidden;
  const auto r = b.projection(Stage::r_proj, mixer.r), k = b.projection(Stage::k_proj, mixer.k);
  auto v = b.projection(Stage::v_proj, mixer.v);
  const Rows first_v = b.temporary("first layer's v_proj", width).buffer;
  if (!mixer.value_mix) v.params.out.buffer = first_v;

  std::vector<Shifted> downs{
      {r, &mixer.mix[Rwkv7::kR]}, {k, &mixer.mix[Rwkv7::kK]}, {v, &mixer.mix[Rwkv7::kV]}};
  std::vector<Named<Projection>> ups;
  // Returns the buffer of out = outer(up · inner(down · x_from)).
  const auto low_rank = [&](const std::string& name, const Rwkv7::LowRank& pair, Rwkv7::Input from,
                            Activation inner, Activation outer, const Output& out, double scale = 1) {
    Projection down = b.projection(pair.down, b.temporary(name + "_down", pair.down.outputs()));
    Projection up = b.projection(pair.up, out, down.out.buffer);
    down.activation = inner;
    up.activation = outer;
    up.scale = static_cast<float>(scale);
    downs.push_back({{name + "_down", down}, &mixer.mix[from]});
    ups.push_back({name, up});
    return out.buffer;
  };
  using enum Activation;
  Rwkv7Scan scan{
      .scan =
          chunked_scan(b, Recurrence::rwkv7, {mixer.heads, mixer.heads}, mixer.head_size, mixer.head_size),
      .keys = {r.params.out.buffer, k.params.out.buffer,
               low_rank("a_proj", mixer.a, Rwkv7::kA, none, none, b.stage(Stage::a_proj)),
               b.vector(mixer.k_a)},
      .v = v.params.out.buffer,
      .log_decay = low_rank("log_decay", mixer.decay, Rwkv7::kW, tanh, sigmoid, b.stage(Stage::log_decay),
                            -std::exp(-0.5)),
      .k_k = b.vector(mixer.k_k),
      .l2_floor = static_cast<float>(Rwkv7::kL2Floor),
  };
  const Rows gate = low_rank("gate_proj", mixer.gate, Rwkv7::kG, sigmoid, none, b.stage(Stage::gate_proj));
  if (mixer.value_mix) {
    scan.first_v = first_v;
    scan.first_share = low_rank("first_share", *mixer.value_mix, Rwkv7::kV, none, sigmoid,
                                b.temporary("first_share", width));
    scan.mixed_v = b.stage(Stage::v_mixed);
  }
  project_shifted(b, "projections", input.norm.value(), Stage::shift_state, downs);
  b.project("low_rank", {}, ups);
  b.add("scan", scan);

  const Rwkv7Gate gated{
      .rows = b.batch.rows,
      .heads = mixer.heads,
      .y = scan.scan.out.buffer,
      .norm = b.norm_weights(mixer.norm),
      .keys = scan.keys,
      .r_k = b.vector(mixer.r_k),
      .v = mixer.value_mix ? scan.mixed_v.buffer : scan.v,
      .gate = gate,
      .out = b.stage(Stage::scan_gated),
  };
  b.add("scan_gated", gated);
  return {.out = b.projection(b.result, mixer.out, gated.out.buffer)};
}

void plan_feed_forward(PlanBuilder& b, const ChannelMix& mlp, const Input& input, const Residual& residual) {
  auto act = b.projection(Stage::mlp_act, mlp.up);
  act.params.linear = b.tap_only(Stage::mlp_up);
  act.params.activation = Activation::squared_relu;
  project_shifted(b, "mlp_act", input.norm.value(), Stage::mlp_shift_state, {{act, &mlp.mix}});
  b.project(name_of(b.result), {}, {residual.after(b.projection(b.result, mlp.down, act.params.out.buffer))});
}

}  // namespace firstdiff::gpu
