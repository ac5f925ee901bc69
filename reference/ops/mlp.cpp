// The MLP, alone or as a mixture of experts:
//
//   mlp(x) = W_down (f(W_gate x) ⊙ W_up x), or without a gate, W_down f(W_up x)
//   experts(x) = Σ_e p_e mlp_e(x) + σ(w · x) mlp_shared(x)
#include <fmt/format.h>

#include <cmath>

#include "core/text.h"
#include "reference/given.h"
#include "reference/ops/ops.h"

namespace firstdiff::reference {
namespace {

struct MlpSites {
  Site gate, up, swapped, opened, unsquared, act, out, unclamped, unshifted;
};

// Each step is rounded, as the difference on the negative side cancels.
Matrix xielu(Pass& pass, Site site, const Xielu& f, const Matrix& x) {
  const auto rounded = [&](Matrix value) {
    pass.rounding().stored(site, elements(value));
    return value;
  };
  // The two factors are results of softplus, and one has beta added to it.
  const Matrix factors = rounded(rounded(Matrix{{f.positive, f.negative, f.beta}}));
  const Matrix above = rounded(rounded(factors(0, 0) * x).cwiseProduct(x));
  Matrix below = x.cwiseMin(f.eps).unaryExpr([](double v) { return std::expm1(v); });
  pass.rounding().near_one(site, elements(below));
  below = rounded(factors(0, 1) * rounded(rounded(below) - x));
  return (x.array() > 0).select(above, below) + rounded(factors(0, 2) * x);
}

Matrix clamped_gate(Pass& pass, const MlpSites& at, const ClampedGate& f, Matrix gate, Matrix up) {
  if (!pass.departs(at.unclamped, Departure::function)) {
    gate = gate.cwiseMin(f.limit);
    up = up.cwiseMin(f.limit).cwiseMax(-f.limit);
  }
  gate *= pass.constant(at.act, f.sharpness);
  if (!pass.departs(at.unshifted, Departure::term)) up.array() += 1;
  for (Matrix* factor : {&gate, &up}) pass.rounding().stored(at.act, elements(*factor));
  return pass.multiply(at.act, pass.activate(at.opened, Activation::silu, gate) / f.sharpness, up);
}

Matrix hidden_value(Pass& pass, const MlpSites& at, const Mlp& m, const Matrix& x) {
  if (m.xielu) return pass.value(at.act, xielu(pass, at.act, *m.xielu, pass.linear(at.up, m.up, x)));
  if (!m.gate) {
    const Matrix f = pass.activate(at.opened, m.activation, pass.linear(at.up, m.up, x));
    return m.squared && !pass.departs(at.unsquared, Departure::function) ? pass.multiply(at.act, f, f)
                                                                         : pass.value(at.act, f);
  }
  Matrix gate = pass.linear(at.gate, *m.gate, x);
  Matrix up = pass.linear(at.up, m.up, x);
  if (pass.departs(at.swapped, Departure::function)) gate.swap(up);
  if (m.clamped) return clamped_gate(pass, at, *m.clamped, std::move(gate), std::move(up));
  return pass.multiply(at.act, pass.activate(at.opened, m.activation, gate), up);
}

Matrix run_mlp(Pass& pass, const MlpSites& at, const Mlp& m, const Matrix& x) {
  return pass.linear(at.out, m.down, hidden_value(pass, at, m, x));
}

MlpSites as_stages(const Mlp& m, Stage out) {
  return {Stage::mlp_gate,
          Stage::mlp_up,
          {Stage::mlp_act, "gate and up have changed places, so the activation is applied to up"},
          {Stage::mlp_act, m.gate ? "the gate" : "the activation"},
          {Stage::mlp_act, "the activation is not squared"},
          Stage::mlp_act,
          out,
          {Stage::mlp_act, "gate and up are not clamped"},
          {Stage::mlp_act, "1 is not added to up"}};
}

MlpSites of_expert(const Mlp& m, int e) {
  const auto at = [e](std::string_view part) { return Site(Stage::experts_out, part, e); };
  return {at("each expert's gate projection"),
          at("each expert's up projection"),
          at("each expert's activation is applied to up rather than to gate"),
          at(m.gate ? "each expert's gate" : "each expert's activation"),
          at("each expert's activation is not squared"),
          at(m.gate ? "each expert's gated product" : "each expert's hidden value"),
          at(kBranchOutput),
          at("each expert's gate and up are not clamped"),
          at("1 is not added to each expert's up")};
}

// The softmax or the sigmoid of the router's logits, on the way to `stage`.
Matrix scores_of(Pass& pass, Stage stage, const RoutingRule& rule, Matrix logits) {
  if (rule.softcap > 0) logits = pass.softcap({stage, "each capped logit"}, rule.softcap, logits);
  if (rule.scores == RoutingRule::sigmoid) {
    if (!pass.departs({stage, "the router applies softmax in place of sigmoid"}, Departure::function))
      return pass.activate({stage, "each expert's score"}, Activation::sigmoid, logits);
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
      double total = row.sum() + rule.sum_offset;
      pass.rounding().stored(stage, {&total, 1});
      if (total != 0) row /= total;
    }
  }
  if (rule.scale != 1)
    p = pass.constant(stage, rule.scale) * pass.value({stage, "each weight before its scale"}, p);
  if (!rule.factors.empty() &&
      !pass.departs({stage, "the experts' own factors are left out"}, Departure::scale)) {
    p = pass.value({stage, "each weight before its factor"}, p)
            .cwiseProduct(pass.per_token({stage, "each expert's factor"}, rule.factors));
  }
  return pass.value(stage, p);
}

// Whether the experts are chosen by their scores, since the logits would not rank them alike.
bool chooses_by_scores(const RoutingRule& rule) {
  return !rule.bias.empty() || rule.groups > 1 || rule.softcap > 0;
}

Groups groups_of(Pass& pass, const RoutingRule& rule) {
  const Stage stage = Stage::expert_weights;
  if (rule.groups == 1 ||
      pass.departs({stage, "the experts are chosen without their groups"}, Departure::mapping))
    return {};
  const bool one_more =
      rule.used_groups + 1 < rule.groups &&
      pass.departs({stage, "the experts are chosen from one group too many"}, Departure::mapping);
  return {rule.groups, rule.used_groups + (one_more ? 1 : 0)};
}

// Returns the experts' weights.
Matrix choose_experts(Pass& pass, const Experts& m, const Matrix& logits, Routing& routing) {
  const Stage stage = Stage::expert_weights;
  const RoutingRule& rule = m.rule;
  const int used =
      m.used - (m.used > 1 && pass.departs({stage, "one expert too few is chosen"}, Departure::term) ? 1 : 0);
  const auto route = [&](const Matrix& by, Matrix weights) {
    if (!rule.factors.empty())
      weights.array().rowwise() *= Eigen::RowVectorXd::Map(rule.factors.data(), by.cols()).array();
    routing = pass.route(stage, by, std::move(weights), used, groups_of(pass, rule));
  };
  if (!chooses_by_scores(rule)) {
    // A weight that goes on the input is inside the expert's result.
    route(logits,
          m.weighs_input ? Matrix::Ones(logits.rows(), logits.cols()) : relative_weights(rule, logits));
    return weights_of(pass, rule, scores_of(pass, stage, rule, logits), routing.taken);
  }
  const Matrix scores = scores_of(pass, Stage::router_scores, rule, logits);
  if (rule.bias.empty()) {
    route(pass.value(Stage::router_scores, scores), scores);
    return weights_of(pass, rule, scores, routing.taken);
  }
  const Matrix bias = pass.per_token({Stage::router_scores, "the selection bias"}, rule.bias);
  const Matrix biased = pass.add(Stage::router_scores, scores, bias, {"the score", "the selection bias"});
  const bool as_weight =
      pass.departs({stage, "the selection bias is part of the weights"}, Departure::function);
  route(biased, as_weight ? biased : scores);
  return weights_of(pass, rule, as_weight ? biased : scores, routing.taken);
}

// Only the experts that some row needs are read, each for its own rows.
Matrix routed(Pass& pass, const Experts& m, const Matrix& x, const Matrix& logits, const Matrix& weights,
              const Flags& evaluated) {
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
  const bool on_input =
      m.weighs_input &&
      !pass.departs({stage, "the weight multiplies each expert's result, not its input"}, Departure::order);
  // An expert that is evaluated but not taken gets the input that it would have had.
  const Matrix would_be = on_input ? evaluate(Activation::sigmoid, logits) : Matrix();

  Matrix sum = Matrix::Zero(x.rows(), x.cols());
  for (int e = 0; e < count; ++e) {
    std::vector<Index> rows;
    for (Index t = 0; t < x.rows(); ++t) {
      if (evaluated(t, e)) rows.push_back(t);
    }
    if (rows.empty()) continue;
    const Mlp& expert = m.routed[all_first ? 0 : (e + offset) % count];
    Matrix input = x(rows, Eigen::indexing::all);
    Eigen::ArrayXd weight = weights(rows, e);
    if (on_input) {
      if (!unweighted) input.array().colwise() *= (weight != 0).select(weight, would_be(rows, e).array());
      pass.rounding().stored(stage, elements(input));
      weight = (weight != 0).cast<double>();
    }
    Matrix y = run_mlp(pass, of_expert(expert, e), expert, input);
    pass.branch(e, y);
    if (!unweighted || on_input) y.array().colwise() *= weight;
    pass.rounding().stored(stage, elements(y));
    y += sum(rows, Eigen::indexing::all);
    pass.rounding().stored(stage, elements(y));  // engines add experts one by one into an activation
    sum(rows, Eigen::indexing::all) = y;
  }
  return pass.value(stage, sum);
}

std::string hidden_text(const Mlp& m, std::string_view gate, std::string_view up) {
  if (m.xielu) return fmt::format("xIELU({})", up);
  if (!m.gate) return text::activated(m.activation, up) + (m.squared ? "²" : "");
  if (!m.clamped) return fmt::format("{} ⊙ {}", text::activated(m.activation, gate), up);
  return fmt::format("g ⊙ σ({0:g} · g) ⊙ (clamp({1}, ±{2:g}) + 1), with g = min({3}, {2:g})",
                     m.clamped->sharpness, up, m.clamped->limit, gate);
}

std::string scores_text(const RoutingRule& rule, std::string_view logits) {
  return fmt::format("{}({})", rule.scores == RoutingRule::sigmoid ? "σ" : "softmax",
                     text::capped(rule.softcap, logits));
}

// The choice is by $0.
std::string weights_text(const Experts& m) {
  const RoutingRule& rule = m.rule;
  std::string text =
      fmt::format("{} for the {} with the largest $0",
                  scores_text(rule, chooses_by_scores(rule) ? "$1" : "$0"), counted(m.used, "expert"));
  if (rule.groups > 1) text += fmt::format(" in the best {} of {} groups", rule.used_groups, rule.groups);
  if (rule.normalise) text += ", divided by their sum";
  if (rule.scale != 1) text += fmt::format(", times {:g}", rule.scale);
  if (!rule.factors.empty()) text += ", times each one's factor";
  return text + "; 0 for the others";
}

std::string routed_text(const Experts& m) {
  const Mlp& expert = m.routed.at(0);
  return fmt::format("Σ_e {}, where f_e(x) = {} with expert e's weights, and h = {}",
                     m.weighs_input ? "f_e($1[e] · $0)" : "$1[e] · f_e($0)",
                     text::product("down", expert.down, "h"),
                     hidden_text(expert, expert.gate ? text::product("gate", *expert.gate, "x") : "",
                                 "(" + text::product("up", expert.up, "x") + ")"));
}

}  // namespace

std::string_view describe(Tensors& t, const Mlp& m, Stage x, Stage out) {
  using enum Stage;
  if (m.gate) {
    t.channels(mlp_gate, {x}, m.up.outputs());
    t.is(text::product("gate", *m.gate));
  }
  t.channels(mlp_up, {x}, m.up.outputs());
  t.is(text::product("up", m.up));
  t.channels(mlp_act, m.gate ? Tensors::From{mlp_gate, mlp_up} : Tensors::From{mlp_up}, m.up.outputs());
  t.is(hidden_text(m, "$0", m.gate ? "$1" : "$0"));
  t.project(out, "down", m.down);
  return "MLP";
}

Matrix forward(Pass& pass, const Mlp& m, const Matrix& x, Stage out) {
  const Taps& taps = pass.taps();
  const bool is_given =
      !(m.gate && taps.needs(Stage::mlp_gate)) && !taps.needs(Stage::mlp_up) && !taps.needs(Stage::mlp_act);
  return is_given ? pass.linear(out, m.down, given(pass, Stage::mlp_act))
                  : run_mlp(pass, as_stages(m, out), m, x);
}

std::string_view describe(Tensors& t, const Experts& m, Stage x, Stage out) {
  using enum Stage;
  const int count = m.router.outputs();
  if (m.router_norm) {
    t.channels(router_norm, {x}, t.hidden);
    t.is(text::norm(*m.router_norm, t.hidden));
  }
  t.channels(router, {m.router_norm ? router_norm : x}, count).label = "router logit";
  t.is(text::product("router", m.router));
  if (chooses_by_scores(m.rule)) {
    t.next(router_scores, count).label = m.rule.bias.empty() ? "score" : "biased score";
    t.is(scores_text(m.rule, "$0") + (m.rule.bias.empty() ? "" : " + the selection bias"));
  }
  t.next(expert_weights, count).chosen = m.used;
  if (chooses_by_scores(m.rule)) t.last().inputs.push_back({t.layer, router});
  t.is(weights_text(m));
  const int width = m.routed.at(0).down.outputs();
  const bool has_own_input = m.input_norm || m.latent_in;
  if (has_own_input) {
    t.channels(experts_in, {x}, width);
    t.is(m.input_norm ? text::norm(*m.input_norm, width) : text::product("in", m.latent_in.value()));
  }
  t.channels(experts_out, {has_own_input ? experts_in : x, expert_weights}, width);
  t.is(routed_text(m));
  if (m.latent_out) {
    t.project(routed_out, "out", *m.latent_out);
    t.last().bends = true;
  }
  Tensors::From terms{t.last().id.stage};
  if (m.shared) {
    describe(t, *m.shared, x, shared_out);
    terms.push_back(shared_out);
    if (m.shared_gate) terms.insert(terms.begin(), x);
  }
  t.channels(out, terms, t.hidden);
  t.is(!m.shared ? "$0" : m.shared_gate ? "$1 + σ(w · $0) · $2" : "$0 + $1");
  return "experts";
}

Matrix forward(Pass& pass, const Experts& m, const Matrix& x, Stage out) {
  Routing routing;
  const Matrix logits = pass.linear(Stage::router, m.router,
                                    m.router_norm ? pass.norm(Stage::router_norm, *m.router_norm, x) : x);
  const Matrix weights = choose_experts(pass, m, logits, routing);
  const Matrix input = m.input_norm  ? pass.norm(Stage::experts_in, *m.input_norm, x)
                       : m.latent_in ? pass.linear(Stage::experts_in, *m.latent_in, x)
                                     : x;
  Matrix chosen = routed(pass, m, input, logits, weights, routing.evaluated);
  if (m.latent_out) chosen = pass.linear(Stage::routed_out, *m.latent_out, chosen);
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
