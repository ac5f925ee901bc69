// The embedding, a layer and the head: first as tensors, and then as equations.
#include "reference/builtin.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "core/fingerprint.h"
#include "reference/engine.h"
#include "reference/ops/ops.h"
#include "reference/ops/steps.h"

namespace firstdiff::reference {
namespace {

// What the tensors of a sublayer are called, from its first norm to the sum that ends it.
struct SublayerNames {
  Stage before, out, after, sum;
  std::string_view scaled, label;
};

SublayerNames names_of(const Layer& layer, const Sublayer& sublayer) {
  using enum Stage;
  SublayerNames names{mixer_norm,      mixer_out, mixer_post_norm, mixer_residual, "the scaled mixer_out",
                      "mixer's output"};
  if (sublayer.kind == Sublayer::mlp) {
    names = {mlp_norm, mlp_out, mlp_post_norm, mlp_residual, "the scaled mlp_out", "MLP output"};
  }
  if (sublayer.kind == Sublayer::ple)
    names = {ple_gate, ple_out, ple_post_norm, output, "the scaled ple_out", "per-layer embedding's term"};
  if (&sublayer == &layer.sublayers.back()) names.sum = output;
  return names;
}

// A lone branch's result is the sublayer's. Several are numbered, as mixer_out_0, and the sublayer's is their
// sum.
Stage result_of(const Sublayer& sublayer, size_t branch, Stage out) {
  return sublayer.branches.size() == 1 ? out
                                       : own_stage(std::string(name_of(out)) + "_" + std::to_string(branch));
}

// Returns what the layer is: its first sublayer's operations.
std::string describe_layer(Tensors& t, const Layer& layer, TensorId stream) {
  StageInfo& input = t.channels(Stage::input, {}, t.hidden);
  input.inputs = {stream};
  input.source = stream;
  t.is("$0");
  Stage h = Stage::input, x = h;
  std::string name;
  const auto add_norm = [&](Stage stage, Stage from, const Norm& norm) -> StageInfo& {
    t.channels(stage, {from}, t.hidden);
    t.is(text::norm(norm, t.hidden));
    return t.last();
  };
  for (const Sublayer& sublayer : layer.sublayers) {
    const SublayerNames names = names_of(layer, sublayer);
    if (sublayer.before) add_norm(names.before, h, *sublayer.before);
    if (!sublayer.shares_input) x = sublayer.before ? names.before : h;
    std::vector<Stage> results;
    std::vector<std::string> terms;
    for (const Branch& branch : sublayer.branches) {
      if (branch.before) add_norm(names.before, x, *branch.before);
      const Stage out = result_of(sublayer, results.size(), names.out);
      const std::string_view operation =
          std::visit([&](const auto& m) { return describe(t, m, branch.before ? names.before : x, out); },
                     branch.operation);
      if (h == Stage::input) name += (name.empty() ? "" : " + ") + std::string(operation);
      if (branch.after)
        add_norm(result_of(sublayer, results.size(), names.after), out, *branch.after).bends = true;
      terms.push_back(text::times(branch.scale, fmt::format("${}", results.size())));
      results.push_back(t.last().id.stage);
    }
    if (results.size() > 1) {
      t.channels(names.out, results, t.hidden);
      t.is(fmt::format("{}", fmt::join(terms, " + ")));
    }
    // A lone branch has its scale in the next tensor.
    const double scale = results.size() > 1 ? 1 : sublayer.branches.front().scale;
    if (sublayer.after) {
      add_norm(names.after, t.last().id.stage, *sublayer.after).bends = true;
      if (scale != 1) t.is(text::norm(*sublayer.after, t.hidden, "(" + terms.front() + ")"));
    }
    t.last().role = Role::term;
    t.last().label = names.label;
    t.channels(names.sum, {h, t.last().id.stage}, t.hidden).role = Role::residual;
    const std::string sum = "$0 + " + text::times(sublayer.after ? 1 : scale, "$1");
    t.is(names.sum == Stage::output && layer.scale != 1 ? text::times(layer.scale, "(" + sum + ")") : sum);
    h = names.sum;
  }
  return name;
}

// Σ scale · operation(x)
Matrix sum_of_branches(Pass& pass, const Sublayer& sublayer, const SublayerNames& names, const Matrix& x) {
  const auto run = [&](size_t i, Site scaled) {
    const Branch& branch = sublayer.branches[i];
    const Stage out = result_of(sublayer, i, names.out);
    const Matrix input = branch.before ? pass.norm(names.before, *branch.before, x) : x;
    Matrix y = std::visit([&](const auto& m) { return forward(pass, m, input, out); }, branch.operation);
    if (branch.after) y = pass.norm(result_of(sublayer, i, names.after), *branch.after, y);
    return branch.scale == 1 ? y : pass.value(scaled, pass.constant(scaled, branch.scale) * y);
  };
  if (sublayer.branches.size() == 1) return run(0, {sublayer.after ? names.after : names.sum, names.scaled});

  const auto term = [&](size_t i) { return run(i, {result_of(sublayer, i, names.out), "its scaled value"}); };
  Matrix sum = term(0);
  for (size_t i = 1; i < sublayer.branches.size(); ++i) {
    const Site site = i + 1 < sublayer.branches.size() ? Site(names.out, "a partial sum") : Site(names.out);
    sum = pass.add(site, sum, term(i), {"the earlier branch", "the later branch"});
  }
  return sum;
}

std::vector<int> original_contexts_of(const Model& model) {
  std::set<int> lengths;
  const auto add = [&](const auto* attention) {
    if (!attention) return;
    const Rope& rope = attention->rope;
    lengths.insert({rope.context, rope.scaled_from, rope.yarn ? static_cast<int>(rope.yarn->context) : 0,
                    attention->growth.rate != 0 ? attention->growth.period : 0});
  };
  for (const Layer& layer : model.layers) {
    add(layer.find<Attention>());
    add(layer.find<LatentAttention>());
  }
  return {lengths.upper_bound(0), lengths.end()};
}

struct Description {
  Tensors tensors;
  std::vector<std::string> layers;
};

Description describe_model(const Model& model) {
  Description all{Tensors(model.hidden)};
  Tensors& t = all.tensors;
  t.channels(Stage::embed, {}, model.hidden);
  const std::string row = text::times(model.embedding_scale, "the token's row of the embedding table");
  t.is(model.embedding_norm ? text::norm(*model.embedding_norm, model.hidden, "x") + ", where x = " + row
                            : row);
  if (model.layer_embeddings) describe(t, *model.layer_embeddings);
  for (t.layer = 0; t.layer < std::ssize(model.layers); ++t.layer) {
    const TensorId stream = t.layer == 0 ? TensorId{kNoLayer, Stage::embed} : t.last().id;
    all.layers.push_back(describe_layer(t, model.layers[t.layer], stream));
  }
  t.layer = kNoLayer;
  t.next(Stage::final_norm, model.hidden);
  t.is(text::norm(model.final_norm, model.hidden));
  t.next(Stage::logits, model.vocab);
  const std::string logits = text::product("head", model.head);
  t.is(text::capped(model.logit_softcap,
                    model.logit_scale == 1 ? logits : text::times(model.logit_scale, "(" + logits + ")")));
  return all;
}

}  // namespace

Schema schema_of(const Model& model) {
  Description all = describe_model(model);
  return {std::move(all.tensors.all), std::move(all.layers)};
}

std::vector<Convention> builtin_conventions() {
  std::vector<Convention> all;
  for (const Formula& formula : formulas()) all.push_back(formula.convention);
  return all;
}

Builtin::Builtin(Model model)
    : Reference({model.path, model.family, model.fingerprint, model.vocab, schema_of(model),
                 builtin_conventions(), "builtin", model.cache_scales, original_contexts_of(model),
                 model.max_context}),
      model_(std::move(model)) {}

Matrix Builtin::embed(Pass& pass, std::span<const int32_t> tokens) const {
  Matrix h = look_up(pass, Stage::embed, model_.embedding, tokens);
  if (model_.embedding_scale != 1 || model_.embedding_norm)
    h = pass.value({Stage::embed, "the table's row"}, h);
  h *= pass.constant(Stage::embed, model_.embedding_scale);
  h = model_.embedding_norm ? pass.norm(Stage::embed, *model_.embedding_norm, h)
                            : pass.value(Stage::embed, h);
  if (model_.layer_embeddings) embed_for_layers(pass, *model_.layer_embeddings, tokens, h);
  return h;
}

Matrix Builtin::layer(Pass& pass, int index, const Matrix& input) const {
  const Layer& layer = model_.layers[index];
  Matrix h = pass.value(Stage::input, input), x;
  for (const Sublayer& sublayer : layer.sublayers) {
    const SublayerNames names = names_of(layer, sublayer);
    if (!sublayer.shares_input) {
      x = sublayer.before ? pass.norm(names.before, *sublayer.before, h) : h;
    } else if (pass.departs(
                   {Stage::mixer_residual, "the MLP follows the mixer, where it should take the same input"},
                   Departure::order)) {
      x = pass.norm({Stage::mixer_residual, "its norm"}, layer.sublayers.front().before.value(), h);
    }
    Matrix term = sum_of_branches(pass, sublayer, names, x);
    if (sublayer.after) {
      const bool of_sum = pass.departs(
          {names.after, "the norm is applied to the sum with the residual stream"}, Departure::order);
      term = pass.norm(names.after, *sublayer.after,
                       of_sum ? pass.value({names.after, "that sum"}, h + term) : term);
      if (of_sum) h.setZero();
    }
    if (names.sum == Stage::output && layer.scale != 1) {
      h = pass.add({names.sum, "the unscaled sum"}, std::move(h), std::move(term),
                   {"the residual", names.label});
      return pass.value(names.sum, pass.constant(names.sum, pass.parameters({names.sum, "the layer's scale"},
                                                                            {layer.scale})(0, 0)) *
                                       h);
    }
    h = pass.add(names.sum, std::move(h), std::move(term));
  }
  return h;
}

Matrix Builtin::final_norm(Pass& pass, const Matrix& h) const {
  return pass.norm(Stage::final_norm, model_.final_norm, pass.inner({Stage::final_norm, "its input"}, h));
}

Matrix Builtin::head(Pass& pass, const Matrix& x) const {
  if (model_.logit_scale == 1 && model_.logit_softcap == 0) return pass.linear(Stage::logits, model_.head, x);
  const Matrix y = pass.constant(Stage::logits, model_.logit_scale) *
                   pass.linear({Stage::logits, "the head's product"}, model_.head, x);
  return model_.logit_softcap > 0 ? pass.softcap(Stage::logits, model_.logit_softcap, y)
                                  : pass.value(Stage::logits, y);
}

std::map<TensorId, std::string> Builtin::equations() const {
  std::map<TensorId, std::string> all = describe_model(model_).tensors.equations;
  for (auto& [id, equation] : all) {
    for (size_t at = 0; (at = equation.find('$', at)) != std::string::npos;) {
      const TensorId input = schema.at(id).inputs.at(equation.at(at + 1) - '0');
      equation.replace(at, 2, input.layer == id.layer ? std::string(name_of(input.stage)) : name_of(input));
    }
  }
  return all;
}

Tokens Builtin::greedy(const Tokens& prompt, int count) const { return greedy_tokens(*this, prompt, count); }

void follow_anywhere(const std::string& convention, Site site, Edits::Subject subject) {
  static const Model none;
  for (const Formula& formula : formulas()) {
    if (formula.convention.name == convention) formula.apply(none, site, subject);
  }
}

void Builtin::follow(size_t convention, Site site, Edits::Subject subject) const {
  formulas().at(convention).apply(model_, site, subject);
}

std::vector<std::string> Builtin::assumed_for(std::string_view traced) const {
  std::vector<std::string> names;
  for (const Formula& formula : formulas()) {
    if (is_first_half(traced) && formula.was_default && formula.was_default(model_))
      names.push_back(formula.convention.name);
  }
  return names;
}

}  // namespace firstdiff::reference
