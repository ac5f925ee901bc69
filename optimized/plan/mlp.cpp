// The gated MLP, alone and as a mixture of experts.
#include "optimized/kernels/experts.h"
#include "optimized/kernels/swiglu.h"
#include "optimized/plan/mixers.h"

namespace firstdiff::gpu {
namespace {

// Returns silu(gate) ⊙ up, of the result of `norm` if there is one and otherwise of `x`.
Rows plan_mlp_activation(PlanBuilder& b, const Mlp& mlp, const std::optional<Named<RmsNorm>>& norm,
                         const Rows& x = {}) {
  const Output act = b.stage(Stage::mlp_act);
  if (b.decoding()) {
    b.add("mlp_act", GatedMatVec{norm ? norm->params : RmsNorm{},
                                 b.projection(*mlp.gate, b.tap_only(Stage::mlp_gate), x),
                                 b.projection(mlp.up, b.tap_only(Stage::mlp_up), x), act});
  } else {
    const auto gate = b.projection(Stage::mlp_gate, *mlp.gate, x),
               up = b.projection(Stage::mlp_up, mlp.up, x);
    b.project({}, norm, {gate, up});
    b.add("mlp_act",
          SwiGlu{b.batch.rows, mlp.up.outputs(), gate.params.out.buffer, up.params.out.buffer, act});
  }
  return act.buffer;
}

Matrix stack_of(PlanBuilder& b, const Experts& experts, const Linear& (*part)(const Mlp&)) {
  std::vector<const TensorView*> weights;
  weights.reserve(experts.routed.size());
  for (const Mlp& expert : experts.routed) weights.push_back(&part(expert).weight);
  return b.resources.weights.stack(weights);
}

template <class T>
T* for_each_pick(PlanBuilder& b, std::string_view name, int used) {
  return reinterpret_cast<T*>(b.workspace.bytes(name, sizeof(T) * b.workspace.rows() * used));
}

// A row for each pick.
Output pick_rows(PlanBuilder& b, std::string_view name, int used, int width) {
  Output out = b.temporary(name, static_cast<int64_t>(used) * width);
  out.buffer.stride = width;
  return out;
}

// Fills mix.products, and gives the shared expert's result too.
void plan_products(PlanBuilder& b, const Experts& experts, const Rows& x, const Named<Projection>& shared,
                   MixExperts& mix) {
  const Matrix gate = stack_of(b, experts, [](const Mlp& m) -> const Linear& { return *m.gate; });
  const Matrix up = stack_of(b, experts, [](const Mlp& m) -> const Linear& { return m.up; });
  const Matrix down = stack_of(b, experts, [](const Mlp& m) -> const Linear& { return m.down; });
  const Output acts = pick_rows(b, "expert activations", experts.used, gate.rows);
  const DType precision = acts.precision;
  if (b.decoding()) {
    const Choice choice{mix.picks.experts, experts.used};
    const auto of_x = [&](const Matrix& stack) {
      return Projection{.weight = stack, .input = {x.data}, .out = {precision}, .choice = choice};
    };
    b.add("experts_act", GatedMatVec{{}, of_x(gate), of_x(up), acts});
    const Projection routed{
        .weight = down, .input = acts.buffer, .out = {precision, mix.products}, .choice = choice};
    b.add("experts_down", MatVec{{}, 2, {routed, shared.params}});
    return;
  }
  const bool converts = gate.type != precision || up.type != precision || down.type != precision;
  const int64_t converted_bytes = converts ? byte_size(precision, int64_t{gate.rows} * gate.columns) : 0;
  const GroupedExperts grouped{
      .picks = mix.picks,
      .experts = experts.router.outputs(),
      .x = x,
      .gate = gate,
      .up = up,
      .down = down,
      .products = mix.products,
      .places = for_each_pick<int>(b, "places of picks", experts.used),
      .sources = for_each_pick<BatchRow>(b, "rows of picks", experts.used),
      .gates = acts.buffer,
      .ups = pick_rows(b, "expert ups", experts.used, up.rows).buffer,
      .converted = b.workspace.bytes("converted weight", converted_bytes),
  };
  b.add("experts", grouped);
  b.add_matmul(shared.name, shared.params);
  mix.places = grouped.places;
}

}  // namespace

void plan_feed_forward(PlanBuilder& b, const Mlp& mlp, const Named<RmsNorm>& input,
                       const Residual& residual) {
  const Rows act = plan_mlp_activation(b, mlp, input);
  b.project("mlp_out", {}, {residual.after(b.projection(Stage::mlp_out, mlp.down, act))});
}

void plan_feed_forward(PlanBuilder& b, const Experts& mlp, const Named<RmsNorm>& input,
                       const Residual& residual) {
  const auto router = b.projection(Stage::router, mlp.router);
  const Projection shared_gate = b.projection(*mlp.shared_gate, b.temporary("shared_gate", 1));
  b.project("router", input, {router, {"shared_gate", shared_gate}});

  const Picks picks{b.batch.rows, mlp.used, for_each_pick<int>(b, "picked experts", mlp.used),
                    for_each_pick<float>(b, "weights of picks", mlp.used)};
  b.add("expert_weights",
        Route{picks, mlp.router.outputs(), router.params.out.buffer, b.tap_only(Stage::expert_weights)});

  const Rows& x = input.params.out.buffer;
  const auto shared =
      b.projection(Stage::shared_out, mlp.shared->down, plan_mlp_activation(b, *mlp.shared, {}, x));
  MixExperts mix{
      .picks = picks,
      .width = input.params.width,
      .products = pick_rows(b, "expert products", mlp.used, input.params.width).buffer,
      .routed = b.tap_only(Stage::experts_out),
      .shared = shared.params.out.buffer,
      .shared_gate = shared_gate.out.buffer,
      .result = residual.after({"mlp_out", {.out = b.tap_only(Stage::mlp_out)}}).params,
  };
  plan_products(b, mlp, x, shared, mix);
  b.add("mlp_out", mix);
}

}  // namespace firstdiff::gpu
