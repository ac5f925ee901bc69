// The MLP, alone and as a mixture of experts.
#include "optimized/kernels/add_terms.h"
#include "optimized/kernels/experts.h"
#include "optimized/kernels/swiglu.h"
#include "optimized/kernels/tiled_products.h"
#include "optimized/plan/mixers.h"

namespace firstdiff::gpu {
namespace {

Gating gating_of(const Mlp& mlp) {
  if (!mlp.clamped) return {activation_of(mlp).value()};
  return {.sharpness = static_cast<float>(mlp.clamped->sharpness),
          .limit = static_cast<float>(mlp.clamped->limit)};
}

// The projection of an MLP that has no gate, with its activation.
Named<Projection> activated_up(PlanBuilder& b, const Mlp& mlp, const Rows& x = {}) {
  auto act = b.projection(Stage::mlp_act, mlp.up, x);
  act.params.linear = b.tap_only(Stage::mlp_up);
  act.params.activation = activation_of(mlp).value();
  return act;
}

// Returns the input of the down projection.
Rows plan_mlp_activation(PlanBuilder& b, const Mlp& mlp, const Input& input) {
  if (!mlp.gate) {
    const auto act = activated_up(b, mlp);
    b.project("mlp_act", input, {act});
    return act.params.out.buffer;
  }
  const Output act = b.stage(Stage::mlp_act);
  if (b.decoding()) {
    const Rows x = input.norm ? Rows{} : input.rows;
    b.add("mlp_act",
          GatedMatVec{input.norm ? input.norm->params : RmsNorm{},
                      b.projection(*mlp.gate, b.tap_only(Stage::mlp_gate), x),
                      b.projection(mlp.up, b.tap_only(Stage::mlp_up), x), act, gating_of(mlp), b.batch.rows});
  } else {
    const auto gate = b.projection(Stage::mlp_gate, *mlp.gate), up = b.projection(Stage::mlp_up, mlp.up);
    b.project({}, input, {gate, up});
    b.add("mlp_act", SwiGlu{b.batch.rows, mlp.up.outputs(), gate.params.out.buffer, up.params.out.buffer, act,
                            gating_of(mlp)});
  }
  return act.buffer;
}

Projection stack_of(PlanBuilder& b, const Experts& experts, const Linear& (*part)(const Mlp&)) {
  std::vector<const Linear*> linears;
  linears.reserve(experts.routed.size());
  for (const Mlp& expert : experts.routed) linears.push_back(&part(expert));
  return b.stack(linears);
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

Picks plan_routing(PlanBuilder& b, const Experts& experts, const Rows& logits) {
  const RoutingRule& rule = experts.rule;
  const Route route{
      .picks = {b.batch.rows, experts.used, for_each_pick<int>(b, "picked experts", experts.used),
                for_each_pick<float>(b, "weights of picks", experts.used)},
      .experts = experts.router.outputs(),
      .logits = logits,
      .dense = b.tap_only(Stage::expert_weights),
      .sigmoid = rule.scores == RoutingRule::sigmoid,
      .bias = b.vector(rule.bias),
      .biased = b.resources.stages.find({b.layer, Stage::router_scores}) ? b.tap_only(Stage::router_scores)
                                                                         : Output{},
      .normalise = rule.normalise,
      .sum_offset = static_cast<float>(rule.sum_offset),
      .scale = static_cast<float>(rule.scale),
      .groups = rule.groups,
      .used_groups = rule.used_groups,
  };
  b.add("expert_weights", route);
  return route.picks;
}

// The routed experts' three stacks. Without a gate, `up` has the activation.
struct ExpertStacks {
  Projection gate, up, down;
  Gating gating;

  ExpertStacks(PlanBuilder& b, const Experts& experts)
      : up(stack_of(b, experts, [](const Mlp& m) -> const Linear& { return m.up; })),
        down(stack_of(b, experts, [](const Mlp& m) -> const Linear& { return m.down; })),
        gating(gating_of(experts.routed.front())) {
    if (experts.routed.front().gate) {
      gate = stack_of(b, experts, [](const Mlp& m) -> const Linear& { return *m.gate; });
    } else {
      up.activation = gating.activation;
    }
  }
};

// These two fill mix.products, and the shared expert's result, which they return. `x` is the input of the
// routed experts, and `normed` that of the shared one.
Rows plan_chosen_products(PlanBuilder& b, const Experts& experts, const Rows& x, const Rows& normed,
                          const MixExperts& mix) {
  std::optional<Named<Projection>> shared;
  if (experts.shared) {
    shared = b.projection(Stage::shared_out, experts.shared->down,
                          plan_mlp_activation(b, *experts.shared, Input(normed)));
  }
  const ExpertStacks stacks(b, experts);
  const Output acts = pick_rows(b, "expert activations", experts.used, stacks.up.weight.rows);
  const auto chosen = [&](Projection stack, const Rows& input, int sharing, const Rows& out = {}) {
    stack.input = input;
    stack.out = {acts.precision, out};
    stack.linear = {acts.precision};
    stack.choice = {mix.picks.experts, b.batch.rows * experts.used, sharing};
    return stack;
  };
  if (stacks.gate.weight.data) {
    b.add("experts_act", GatedMatVec{{},
                                     chosen(stacks.gate, x, experts.used),
                                     chosen(stacks.up, x, experts.used),
                                     acts,
                                     stacks.gating});
  } else {
    b.add("experts_act", MatVec{{}, 1, {chosen(stacks.up, x, experts.used, acts.buffer)}});
  }
  MatVec downs{{}, 1, {chosen(stacks.down, acts.buffer, 1, mix.products)}};
  if (shared && b.batch.rows == 1) downs.projections[downs.count++] = shared->params;
  b.add("experts_down", downs);
  if (shared && b.batch.rows > 1) b.project(shared->name, {}, {*shared});
  return shared ? shared->params.out.buffer : Rows{};
}

Rows plan_grouped_products(PlanBuilder& b, const Experts& experts, const Rows& x, const Rows& normed,
                           const MixExperts& mix) {
  const int count = experts.router.outputs();
  const auto tiles_for = [&](int rows) { return PickTiles::enough_for(rows * experts.used, count); };
  std::byte* tiles = b.workspace.bytes("tiles of picks", sizeof(PickTile) * tiles_for(b.workspace.rows()));
  const PickTiles sorted{b.batch.rows * experts.used, count,
                         for_each_pick<int>(b, "order of picks", experts.used),
                         reinterpret_cast<PickTile*>(tiles), tiles_for(b.batch.rows)};
  b.add("sort_picks", SortPicks{mix.picks, sorted});

  ExpertStacks stacks(b, experts);
  const Output acts = pick_rows(b, "expert activations", experts.used, stacks.up.weight.rows);
  stacks.up.input = x;
  stacks.gate.out = {acts.precision};
  stacks.up.out = stacks.gate.weight.data ? stacks.gate.out : acts;
  stacks.down.input = acts.buffer;
  stacks.down.out = {acts.precision, mix.products};
  TiledProducts ups{b.batch.rows, sorted, 1, {{stacks.gate, stacks.up, acts, stacks.gating, experts.used}}};
  TiledProducts downs{b.batch.rows, sorted, 1, {{.up = stacks.down, .sharing = 1}}};
  if (const auto& shared = experts.shared) {
    const Output act = b.stage(Stage::mlp_act);
    ups.products[ups.count++] =
        shared->gate ? TiledProduct{b.projection(*shared->gate, b.tap_only(Stage::mlp_gate)),
                                    b.projection(shared->up, b.tap_only(Stage::mlp_up), normed), act,
                                    gating_of(*shared)}
                     : TiledProduct{.up = activated_up(b, *shared, normed).params};
    downs.products[downs.count++].up = b.projection(Stage::shared_out, shared->down, act.buffer).params;
  }
  b.add("experts_act", ups);
  b.add("experts_down", downs);
  return downs.products[1].up.out.buffer;
}

// As PlanBuilder::project, but in prefill too the projections are one launch, whatever their types.
void project_together(PlanBuilder& b, std::string_view name, const Input& input,
                      const std::vector<Named<Projection>>& projections) {
  if (b.decoding()) return b.project(name, input, projections);
  if (input.norm) b.add(input.norm->name, input.norm->params);
  TiledProducts all{b.batch.rows};
  for (const Named<Projection>& each : projections) {
    Projection& projection = all.products[all.count++].up = each.params;
    projection.input = input.rows;
  }
  b.add(name, all);
}

}  // namespace

std::optional<Activation> activation_of(const Mlp& mlp) {
  using Stated = firstdiff::Activation;
  if (mlp.xielu) return std::nullopt;
  if (mlp.squared)
    return mlp.activation == Stated::relu ? std::optional(Activation::squared_relu) : std::nullopt;
  // clang-format off
  switch (mlp.activation) {
    case Stated::sigmoid:   return Activation::sigmoid;
    case Stated::silu:      return Activation::silu;
    case Stated::tanh:      return Activation::tanh;
    case Stated::gelu:      return Activation::gelu;
    case Stated::gelu_tanh: return Activation::gelu_tanh;
    case Stated::relu:      return Activation::relu;
    default:               return std::nullopt;
  }
  // clang-format on
}

void plan_feed_forward(PlanBuilder& b, const Mlp& mlp, const Input& input, const Residual& residual) {
  const Rows act = plan_mlp_activation(b, mlp, input);
  b.project(name_of(b.result), {}, {residual.after(b.projection(b.result, mlp.down, act))});
}

void plan_feed_forward(PlanBuilder& b, const Experts& mlp, const Input& input, const Residual& residual) {
  std::vector<Named<Projection>> first;  // the projections of the input
  const auto of_input = [&](const Named<Projection>& projection) {
    return first.emplace_back(projection).params.out.buffer;
  };
  const Rows logits = of_input(b.projection(Stage::router, mlp.router));
  const Rows shared_gate =
      mlp.shared_gate
          ? of_input({"shared_gate", b.projection(*mlp.shared_gate, b.temporary("shared_gate", 1))})
          : Rows{};
  const Rows x = mlp.latent_in ? of_input(b.projection(Stage::experts_in, *mlp.latent_in)) : input.rows;
  project_together(b, "router", input, first);

  const int width = b.width(Stage::experts_out);
  MixExperts mix{.picks = plan_routing(b, mlp, logits),
                 .width = width,
                 .products = pick_rows(b, "expert products", mlp.used, width).buffer};
  const Rows shared_out = b.decoding() ? plan_chosen_products(b, mlp, x, input.rows, mix)
                                       : plan_grouped_products(b, mlp, x, input.rows, mix);
  if (!mlp.latent_out) {
    mix.routed = b.tap_only(Stage::experts_out);
    mix.shared = shared_out;
    mix.shared_gate = shared_gate;
    mix.result = residual.finishing(b, b.result);
    b.add(name_of(b.result), mix);
    return;
  }
  mix.routed = b.stage(Stage::experts_out);
  b.add("experts_out", mix);
  const auto routed = b.projection(Stage::routed_out, *mlp.latent_out);
  project_together(b, "routed_out", Input(mix.routed.buffer), {routed});
  b.add(name_of(b.result), AddTerms{b.batch.rows,
                                    b.resources.model.hidden,
                                    {routed.params.out.buffer},
                                    {shared_out},
                                    residual.finishing(b, b.result)});
}

}  // namespace firstdiff::gpu
