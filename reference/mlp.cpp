// The gated MLP, alone or as a mixture of experts:
//
//   mlp(x) = W_down (silu(W_gate x) ⊙ W_up x);   experts(x) = Σ_e p_e mlp_e(x) + σ(w · x) mlp_shared(x)
#include "reference/layers.h"

namespace firstdiff::reference {
namespace {

struct MlpSites {
  Site gate, up, swapped, opened, act, out;
};

Matrix gated_mlp(Pass& pass, const MlpSites& at, const Mlp& m, const Matrix& x) {
  Matrix gate = pass.linear(at.gate, m.gate, x);
  Matrix up = pass.linear(at.up, m.up, x);
  if (pass.departs(at.swapped, Departure::function)) gate.swap(up);
  return pass.linear(at.out, m.down,
                     pass.multiply(at.act, pass.activate(at.opened, Activation::silu, gate), up));
}

MlpSites as_stages(Stage out) {
  return {Stage::mlp_gate,
          Stage::mlp_up,
          {Stage::mlp_act, "the activation is applied to up rather than to gate"},
          {Stage::mlp_act, "the gate"},
          Stage::mlp_act,
          out};
}

MlpSites of_expert(int e) {
  const auto at = [e](std::string_view part) { return Site(Stage::experts_out, part, e); };
  return {at("each expert's gate projection"),
          at("each expert's up projection"),
          at("each expert's activation is applied to up rather than to gate"),
          at("each expert's gate"),
          at("each expert's gated product"),
          at(kExpertOutput)};
}

// The softmax of all logits, divided by its sum over the chosen experts, and zero for the others.
Matrix expert_weights(Pass& pass, const Matrix& logits, const Flags& taken) {
  const Stage stage = Stage::expert_weights;
  Matrix p = logits;
  if (pass.departs({stage, "the router applies sigmoid in place of softmax"}, Departure::function)) {
    p = evaluate(Activation::sigmoid, p);
  } else {
    // Each logit less the largest is rounded, and exp turns that absolute error into a relative one.
    if (p.rows() > 0) p.colwise() -= logits.rowwise().maxCoeff();
    pass.rounding().accumulated(stage, elements(p));
    for (auto row : p.rowwise()) pass.softmax(stage, elements(row));
  }
  pass.rounding().stored(stage, elements(p));
  p = taken.select(p, 0);
  if (!pass.departs({stage, "the chosen experts' weights are not renormalised to sum to 1"},
                    Departure::scale)) {
    for (auto row : p.rowwise()) {
      double total = row.sum();
      pass.rounding().stored(stage, {&total, 1});
      if (total != 0) row /= total;
    }
  }
  return pass.value(stage, p);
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
    Matrix y =
        gated_mlp(pass, of_expert(e), m.routed[all_first ? 0 : (e + offset) % count], x(rows, Eigen::all));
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

Matrix feed_forward(Pass& pass, const Mlp& m, const Matrix& x) {
  return gated_mlp(pass, as_stages(Stage::mlp_out), m, x);
}

Matrix feed_forward(Pass& pass, const Experts& m, const Matrix& x) {
  const Matrix logits = pass.linear(Stage::router, m.router, x);
  const bool too_few =
      m.used > 1 && pass.departs({Stage::expert_weights, "one expert too few is chosen"}, Departure::term);
  const Routing routing = pass.route(Stage::expert_weights, logits, m.used - (too_few ? 1 : 0));
  const Matrix chosen = routed(pass, m, x, expert_weights(pass, logits, routing.taken), routing.evaluated);

  const Matrix shared = gated_mlp(pass, as_stages(Stage::shared_out), m.shared, x);
  Matrix gate =
      pass.activate({Stage::mlp_out, "the shared expert's gate"}, Activation::sigmoid,
                    pass.linear({Stage::mlp_out, "the logit of the shared expert's gate"}, m.shared_gate, x));
  if (pass.departs({Stage::mlp_out, "the shared expert lacks its gate"}, Departure::term)) gate.setOnes();
  const Matrix gated =
      pass.multiply({Stage::mlp_out, "the gated shared expert"}, shared, gate.replicate(1, x.cols()));
  return pass.add(Stage::mlp_out, chosen, gated, {"the sum of the routed experts", "the shared expert"});
}

}  // namespace firstdiff::reference
