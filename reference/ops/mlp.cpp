// The MLP, alone or as a mixture of experts:
//
//   mlp(x) = W_down (f(W_gate x) ⊙ W_up x), or without a gate, W_down f(W_up x)
//   experts(x) = Σ_e p_e mlp_e(x) + σ(w · x) mlp_shared(x)
#include "reference/ops/ops.h"

namespace firstdiff::reference {
namespace {

struct MlpSites {
  Site gate, up, swapped, opened, unsquared, act, out;
};

Matrix hidden_value(Pass& pass, const MlpSites& at, const Mlp& m, const Matrix& x) {
  if (!m.gate) {
    const Matrix f = pass.activate(at.opened, m.activation, pass.linear(at.up, m.up, x));
    return m.squared && !pass.departs(at.unsquared, Departure::function) ? pass.multiply(at.act, f, f)
                                                                         : pass.value(at.act, f);
  }
  Matrix gate = pass.linear(at.gate, *m.gate, x);
  Matrix up = pass.linear(at.up, m.up, x);
  if (pass.departs(at.swapped, Departure::function)) gate.swap(up);
  return pass.multiply(at.act, pass.activate(at.opened, m.activation, gate), up);
}

Matrix run_mlp(Pass& pass, const MlpSites& at, const Mlp& m, const Matrix& x) {
  return pass.linear(at.out, m.down, hidden_value(pass, at, m, x));
}

MlpSites as_stages(const Mlp& m, Stage out) {
  return {Stage::mlp_gate,
          Stage::mlp_up,
          {Stage::mlp_act, "the activation is applied to up rather than to gate"},
          {Stage::mlp_act, m.gate ? "the gate" : "the activation"},
          {Stage::mlp_act, "the activation is not squared"},
          Stage::mlp_act,
          out};
}

MlpSites of_expert(const Mlp& m, int e) {
  const auto at = [e](std::string_view part) { return Site(Stage::experts_out, part, e); };
  return {at("each expert's gate projection"),
          at("each expert's up projection"),
          at("each expert's activation is applied to up rather than to gate"),
          at(m.gate ? "each expert's gate" : "each expert's activation"),
          at("each expert's activation is not squared"),
          at(m.gate ? "each expert's gated product" : "each expert's hidden value"),
          at(kBranchOutput)};
}

// The softmax or the sigmoid of the router's logits, on the way to `stage`.
Matrix scores_of(Pass& pass, Stage stage, const RoutingRule& rule, const Matrix& logits) {
  if (rule.scores == RoutingRule::sigmoid) {
    if (!pass.departs({stage, "the router applies softmax in place of sigmoid"}, Departure::function))
      return pass.activate({stage, "the experts' scores"}, Activation::sigmoid, logits);
  } else if (pass.departs({stage, "the router applies sigmoid in place of softmax"}, Departure::function)) {
    Matrix p = evaluate(Activation::sigmoid, logits);
    pass.rounding().stored(stage, elements(p));
    return p;
  }
  // Each logit less the largest is rounded, and exp turns that absolute error into a relative one.
  Matrix p = logits;
  if (p.rows() > 0) p.colwise() -= logits.rowwise().maxCoeff();
  pass.rounding().accumulated(stage, elements(p));
  for (auto row : p.rowwise()) pass.softmax(stage, elements(row));
  pass.rounding().stored(stage, elements(p));
  return p;
}

// Each expert's weight if it were chosen, up to a factor that a row's experts share.
Matrix relative_weights(const RoutingRule& rule, const Matrix& logits) {
  if (rule.scores == RoutingRule::sigmoid || logits.rows() == 0) return evaluate(Activation::sigmoid, logits);
  return evaluate(Activation::exp, logits.colwise() - logits.rowwise().maxCoeff());
}

// The chosen experts' scores, normalised and scaled as the rule says, and zero for the others.
Matrix weights_of(Pass& pass, const RoutingRule& rule, const Matrix& scores, const Flags& taken) {
  const Stage stage = Stage::expert_weights;
  const Site other_way{stage, rule.normalise ? "the chosen experts' weights are not renormalised to sum to 1"
                                             : "the chosen experts' weights are renormalised to sum to 1"};
  Matrix p = taken.select(scores, 0);
  if (rule.normalise != pass.departs(other_way, Departure::scale)) {
    for (auto row : p.rowwise()) {
      double total = row.sum();
      pass.rounding().stored(stage, {&total, 1});
      if (total != 0) row /= total;
    }
  }
  if (rule.scale != 1) p = rule.scale * pass.value({stage, "the weights before their scale"}, p);
  return pass.value(stage, p);
}

// Returns the experts' weights. Without a bias, the largest scores are those of the largest logits.
Matrix choose_experts(Pass& pass, const Experts& m, const Matrix& logits, Routing& routing) {
  const Stage stage = Stage::expert_weights;
  const int used =
      m.used - (m.used > 1 && pass.departs({stage, "one expert too few is chosen"}, Departure::term) ? 1 : 0);
  if (m.rule.bias.empty()) {
    routing = pass.route(stage, logits, relative_weights(m.rule, logits), used);
    return weights_of(pass, m.rule, scores_of(pass, stage, m.rule, logits), routing.taken);
  }
  const Matrix scores = scores_of(pass, Stage::router_scores, m.rule, logits);
  const Matrix bias = pass.per_token({Stage::router_scores, "the selection bias"}, m.rule.bias);
  const Matrix biased = pass.add(Stage::router_scores, scores, bias, {"the score", "the selection bias"});
  const bool as_weight =
      pass.departs({stage, "the selection bias is part of the weights"}, Departure::function);
  routing = pass.route(stage, biased, as_weight ? biased : scores, used);
  return weights_of(pass, m.rule, as_weight ? biased : scores, routing.taken);
}

// Only the experts that some row needs are read, each for its own rows.
Matrix routed(Pass& pass, const Experts& m, const Matrix& x, const Matrix& weights, const Flags& evaluated) {
  const Stage stage = Stage::experts_out;
  const int count = static_cast<int>(m.routed.size());
  const int offset =
      pass.departs({stage, "each expert has the next one's matrices"}, Departure::mapping)       ? 1
      : pass.departs({stage, "each expert has the previous one's matrices"}, Departure::mapping) ? count - 1
                                                                                                 : 0;
  const bool all_first =
      pass.departs({stage, "every expert has the first one's matrices"}, Departure::mapping);
  const bool unweighted =
      pass.departs({stage, "the experts are summed without their weights"}, Departure::scale);

  Matrix sum = Matrix::Zero(x.rows(), x.cols());
  for (int e = 0; e < count; ++e) {
    std::vector<Index> rows;
    for (Index t = 0; t < x.rows(); ++t) {
      if (evaluated(t, e)) rows.push_back(t);
    }
    if (rows.empty()) continue;
    const Mlp& expert = m.routed[all_first ? 0 : (e + offset) % count];
    Matrix y = run_mlp(pass, of_expert(expert, e), expert, x(rows, Eigen::all));
    pass.branch(e, y);
    if (!unweighted) y.array().colwise() *= weights(rows, e).array();
    pass.rounding().stored(stage, elements(y));
    y += sum(rows, Eigen::all);
    pass.rounding().stored(stage, elements(y));  // engines add experts one by one into an activation
    sum(rows, Eigen::all) = y;
  }
  return pass.value(stage, sum);
}

}  // namespace

std::string_view describe(Tensors& t, const Mlp& m, Stage x, Stage out) {
  using enum Stage;
  if (m.gate) t.channels(mlp_gate, {x}, m.up.outputs());
  t.channels(mlp_up, {x}, m.up.outputs());
  t.channels(mlp_act, m.gate ? Tensors::From{mlp_gate, mlp_up} : Tensors::From{mlp_up}, m.up.outputs());
  t.next(out, t.hidden);
  return "MLP";
}

Matrix forward(Pass& pass, const Mlp& m, const Matrix& x, Stage out) {
  return run_mlp(pass, as_stages(m, out), m, x);
}

std::string_view describe(Tensors& t, const Experts& m, Stage x, Stage out) {
  using enum Stage;
  const int count = m.router.outputs();
  t.channels(router, {x}, count).label = "router logit";
  if (!m.rule.bias.empty()) t.next(router_scores, count).label = "biased score";
  t.next(expert_weights, count).chosen = m.used;
  if (!m.rule.bias.empty()) t.last().inputs.push_back({t.layer, router});
  t.channels(experts_out, {x, expert_weights}, t.hidden);
  Tensors::From terms{experts_out};
  if (m.shared) {
    describe(t, *m.shared, x, shared_out);
    terms.push_back(shared_out);
    if (m.shared_gate) terms.insert(terms.begin(), x);
  }
  t.channels(out, terms, t.hidden);
  return "experts";
}

Matrix forward(Pass& pass, const Experts& m, const Matrix& x, Stage out) {
  Routing routing;
  const Matrix weights = choose_experts(pass, m, pass.linear(Stage::router, m.router, x), routing);
  const Matrix chosen = routed(pass, m, x, weights, routing.evaluated);
  if (!m.shared) return pass.value(out, chosen);

  Matrix shared = forward(pass, *m.shared, x, Stage::shared_out);
  if (m.shared_gate) {
    Matrix gate =
        pass.activate({out, "the shared expert's gate"}, Activation::sigmoid,
                      pass.linear({out, "the logit of the shared expert's gate"}, *m.shared_gate, x));
    if (pass.departs({out, "the shared expert lacks its gate"}, Departure::term)) gate.setOnes();
    shared = pass.multiply({out, "the gated shared expert"}, shared, gate.replicate(1, x.cols()));
  }
  return pass.add(out, chosen, shared, {"the sum of the routed experts", "the shared expert"});
}

}  // namespace firstdiff::reference
