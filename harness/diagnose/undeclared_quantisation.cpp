// A quantiser's error looks random, but it is a known function of its input. No bug follows that function, so
// a replay that removes even a part of the error has found the quantiser.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/interrupt.h"
#include "harness/diagnose/suspects.h"
#include "harness/diagnose/undeclared.h"
#include "harness/judge/quantiser.h"
#include "reference/linalg/parallel.h"

namespace firstdiff {
namespace {

// A quantiser that has nothing to do with the error adds to it. The right one removes only a part, where the
// engine's input is a few roundings away from the replay's.
constexpr double kMostLeft = 0.75;
// Behind untapped stages, the error of a few rows may have so few degrees of freedom that one of a hundred
// quantisers removes that much by chance. Fewer rows than this must be foretold closely.
constexpr Index kEnoughRows = 4;
constexpr double kMostLeftOfFew = 0.1;
// Values on a quantiser's grid lose less than this share of what others do, if they are quantised again.
constexpr double kMostOffGrid = 0.25;

struct Guess {
  Diagnosis diagnosis;
  std::function<double(const Trial&)>
      misfit;  // under kMostLeft if the error bears its mark; the lower, the better
  std::function<void(Arithmetics&)> declare;
};

Diagnosis undeclared(const Trial& trial, const std::string& what, const std::string& line) {
  const TensorId id = trial.target().check.stage->id;
  const bool by_layer =
      id.layer != kNoLayer && trial.first_span().evidence->trace.header().precision.json_text().find(
                                  R"("layers")") != std::string::npos;
  return {Cause::precision,
          fmt::format("{} has the errors of {}, which is not declared; if that is meant, add {} to the "
                      "engine's precision{}",
                      name_of(id.stage), what, line,
                      by_layer ? fmt::format(R"(, or to its "layers" for layer {})", id.layer) : "")};
}

// The usual quantisers for a cache, with the lines that declare them.
std::vector<std::pair<Quantiser, std::string>> cache_quantisers(int head) {
  std::vector<std::string> names{
      "fp8_e4m3", "fp8_e5m2", "q8_0", "q5_0", "q5_1", "q4_0", "q4_1", "iq4_nl", fmt::format("int8:{}", head)};
  for (const int group : {32, 64, 128}) {
    for (const int bits : {8, 6, 5, 4, 3, 2}) {
      if (head % group == 0) names.push_back(fmt::format("affine{}:{}", bits, group));
    }
  }
  std::vector<std::pair<Quantiser, std::string>> all;
  for (const std::string& name : names) {
    const Quantiser plain = Quantiser::parse(name).value();
    const std::string line = fmt::format(R"("kv_cache": "{}")", name);
    all.emplace_back(plain, line);
    if (plain.rule == Quantiser::float8) {
      Quantiser& dynamic = all.emplace_back(plain, line + R"(, "kv_scale": "dynamic")").first;
      dynamic.scales.clear();
      dynamic.scale_declared = true;
    } else if (name.find(':') == std::string::npos) {  // llama.cpp rotates the heads that it quantises
      for (int run = 64; head % run == 0; run *= 2)
        all.emplace_back(plain, fmt::format(R"({}, "kv_rotation": {})", line, run)).first.rotation = run;
    }
  }
  return all;
}

// A traced cache shows the quantiser's results themselves. Those that the replay foretells come first, and
// then those that are only on its grid. An FP8 scale that is not known makes the largest value one of the
// last levels.
double misfit_to_cache(const NodeRows& target, Index fresh, const Quantiser& quantiser) {
  const Matrix engine = target.engine().bottomRows(fresh), x = target.check.replayed().bottomRows(fresh);
  const Matrix foretold = quantised(quantiser, x);
  const double left = (engine - foretold).squaredNorm() / (engine - x).squaredNorm();
  if (left < kMostLeft) return left / 2;
  std::vector<Quantiser> grids{quantiser};
  for (int last = 8; last < 16 && quantiser.rule == Quantiser::float8 && quantiser.scales.empty(); ++last)
    grids.emplace_back(quantiser).scales = {engine.cwiseAbs().maxCoeff() / (16 * last)};
  double off_grid = INFINITY;
  for (const Quantiser& grid : grids)
    off_grid =
        std::fmin(off_grid, (quantised(grid, engine) - engine).squaredNorm() / (foretold - x).squaredNorm());
  return off_grid < kMostOffGrid ? kMostLeft / 2 + off_grid : INFINITY;
}

// The diverging cache, or else those before the diverging tensor that are not traced.
std::vector<const StageInfo*> caches_in_question(const Case& c, const NodeRows& target) {
  std::vector<const StageInfo*> caches;
  if (c.window.part != Window::layer) return caches;
  const StageInfo* diverging = target.check.stage;
  for (const StageInfo& stage : c.evidence->schema.layer(c.window.index)) {
    const bool is_hidden =
        !diverging->is_state() && &stage < diverging && !c.evidence->has(target.node, stage.id);
    if (stage.kind == StageKind::cache && !stage.is_internal && (&stage == diverging || is_hidden))
      caches.push_back(&stage);
  }
  return caches;
}

// Of a hundred quantisers, one may remove a part of one row's error by chance. The right one does so in most
// rows.
double misfit_in_most_rows(const Trial& trial, const std::function<void(Site, Rival::Subject)>& edit) {
  const double left = trial.misfit_of(edit);
  if (!(left < kMostLeft)) return left;
  const NodeRows& target = trial.target();
  const Eigen::ArrayXd before = (target.engine() - target.exact()).rowwise().squaredNorm();
  const Eigen::ArrayXd after = (target.engine() - trial.predict(edit)).rowwise().squaredNorm();
  return 2 * (after < before).count() > (before > 0).count() ? left : HUGE_VAL;
}

Guess guess_cache(const Trial& trial, const std::vector<const StageInfo*>& caches, const Quantiser& quantiser,
                  Diagnosis diagnosis) {
  const Case& c = trial.first_span();
  std::map<Stage, Quantiser> by_stage;
  for (const StageInfo* cache : caches) by_stage[cache->id.stage] = c.evidence->fitted_to(*cache, quantiser);
  const auto misfit = [by_stage, rows = c.window.rows()](const Trial& on) {
    const NodeRows& target = on.target();
    if (target.check.stage->is_state())
      return misfit_to_cache(target, std::min(target.rows, rows), by_stage.begin()->second);
    return misfit_in_most_rows(on, [&](Site site, Rival::Subject subject) {
      auto* written = reference::as<reference::StateWritten>(subject);
      if (written && by_stage.contains(site.stage))
        written->value = quantised(by_stage.at(site.stage), written->value);
    });
  };
  return {std::move(diagnosis), misfit, [by_stage](Arithmetics& all) {
            for (const auto& [stage, own] : by_stage) all[all.index_of(stage)].cache = own;
          }};
}

void guess_caches(const Trial& trial, std::vector<Guess>& guesses) {
  const Case& c = trial.first_span();
  const auto caches = caches_in_question(c, trial.target());
  if (caches.empty() || c.window.rows() == 0) return;
  int64_t head = 0;
  for (const StageInfo* cache : caches) head = std::gcd(head, cache->head_width());
  // Once one cache has a quantiser, a line for all would take that away again.
  const bool any_declared =
      std::ranges::any_of(c.arithmetics, [](const Arithmetic& each) { return each.cache.has_value(); });
  for (const auto& [quantiser, line] : cache_quantisers(static_cast<int>(head))) {
    const std::string what = fmt::format("a cache that is quantised as {}", quantiser.name);
    const bool one_by_one = any_declared || caches.size() > 1;
    if (!any_declared || caches.size() > 1)
      guesses.push_back(guess_cache(trial, caches, quantiser, undeclared(trial, what, line)));
    for (const StageInfo* cache : one_by_one ? caches : std::vector<const StageInfo*>()) {
      const std::string own = fmt::format(R"("stages": {{"{}": {{{}}}}})", name_of(cache->id.stage), line);
      guesses.push_back(guess_cache(trial, {cache}, quantiser, undeclared(trial, what, own)));
    }
  }
  const auto& declared = c.arithmetics.of(caches[0]->id.stage).cache;
  if (!declared || declared->rule != Quantiser::float8 || declared->scales.empty()) return;
  Quantiser unscaled = *declared;
  unscaled.scales = {1};
  unscaled.scale_declared = true;
  guesses.push_back(guess_cache(
      trial, caches, unscaled,
      {Cause::scale, fmt::format("{} is quantised with a scale of 1, not with the {:.4g} of the {}",
                                 name_of(caches[0]->id.stage), declared->scales[0],
                                 declared->scale_declared ? "declaration" : "checkpoint")}));
}

// Engines scale a product's input by its row or block, by the whole tensor, as the checkpoint says, or not at
// all.
enum class Scaling { own, whole, fixed, none };

void quantise_input(reference::Product& p, Quantiser quantiser, Scaling scaling) {
  const Quantisation* stored = p.linear.weight.quantisation();
  if (p.input.size() == 0 || (scaling == Scaling::fixed && !(stored && stored->input_scale))) return;
  if (scaling == Scaling::own) {
    p.input = quantised(quantiser, p.input);
    return;
  }
  const double largest = quantiser.rule == Quantiser::float8 ? float8_of(quantiser).largest : 127;
  const double scale = scaling == Scaling::fixed   ? stored->input_scale.value_or(1)
                       : scaling == Scaling::whole ? p.input.cwiseAbs().maxCoeff() / largest
                                                   : 1;
  quantiser.scales = {scale};
  p.input = quantiser.rule == Quantiser::float8
                ? quantised(quantiser, p.input)
                : Matrix(scale * (p.input.array() / scale).round().min(127).max(-128));
}

void guess_inputs(const Trial& trial, std::vector<Guess>& guesses) {
  const auto add = [&](const std::string& name, Scaling scaling) {
    const NumberFormat format = NumberFormat::parse(name).value();
    const auto misfit = [format, scaling](const Trial& on) {
      const Case& c = on.first_span();
      return misfit_in_most_rows(on, [&](Site site, Rival::Subject subject) {
        // Any other traced product has its own result in place of the replay's.
        const bool matters = site.stage == on.target().check.stage->id.stage || !site.part.empty() ||
                             !c.tapped.contains(site.stage);
        if (auto* p = reference::as<reference::Product>(subject); p && matters)
          quantise_input(*p, quantiser_for(format), scaling);
      });
    };
    guesses.push_back({undeclared(trial, fmt::format("a product whose input is quantised as {}", name),
                                  fmt::format(R"("matmul_input": "{}")", name)),
                       misfit, [format](Arithmetics& all) {
                         for (Arithmetic& each : all) each.matmul_input = format;
                       }});
  };
  for (const char* name : {"fp8_e4m3", "fp8_e4m3:128", "fp8_e4m3:64", "fp8_e4m3:32", "fp8_e5m2", "int8",
                           "int8:64", "int8:128", "int8:256", "int8:row"})
    add(name, Scaling::own);
  for (const Scaling scaling : {Scaling::whole, Scaling::fixed, Scaling::none}) add("fp8_e4m3", scaling);
  add("fp8_e5m2", Scaling::none);
  add("int8:row", Scaling::fixed);
}

// Kernels for an FP8 cache may multiply in FP8 too. Their scales and tiles differ too much to be replayed.
std::optional<Diagnosis> fp8_attention(const Trial& trial) {
  const StageInfo& stage = *trial.target().check.stage;
  Arithmetics all = trial.first_span().arithmetics;
  const std::optional<Quantiser> keys = all.of(Stage::k_cache).cache;
  if (stage.role != Role::attention || !keys || keys->rule != Quantiser::float8) return {};
  Arithmetic& own = all[all.index_of(stage.id.stage)];
  own.matmul_input = NumberFormat::parse(keys->name);
  own.own_matmul_input = true;
  if (!trial.variance_with(all)) return {};
  return Diagnosis{
      Cause::unexplained,
      fmt::format(
          R"(no hypothesis explains {0}; it would be within noise if the engine declared FP8 queries and )"
          R"(probabilities, with "stages": {{"{0}": {{"matmul_input": "{1}"}}}}, but so would a small bug)",
          name_of(stage.id.stage), keys->name),
      {Cause::precision}};
}

// Whether a quantiser that fits a short step behind untapped stages also fits the wrong steps that follow.
bool holds_in_enough_rows(const Trial& trial, const Guess& guess) {
  constexpr Index kMostRows = 16;
  const NodeRows& target = trial.target();
  const Case& whole = trial.whole();
  const TensorId id = target.check.stage->id;
  if (target.rows >= kEnoughRows || target.check.stage->is_state() ||
      inputs_are_tapped(*whole.evidence, target.node, id))
    return true;
  size_t steps = 1;
  for (Index rows = target.rows; rows < kMostRows && steps < whole.window.spans.size() &&
                                 trial.diverges_in(whole.window.spans[steps].node) == true;)
    rows += whole.window.spans[steps++].rows;
  const Trial together(whole, id, steps);
  return guess.misfit(together) < (together.target().rows < kEnoughRows ? kMostLeftOfFew : kMostLeft);
}

}  // namespace

std::optional<Diagnosis> undeclared_quantisation(const Trial& trial) {
  std::vector<Guess> guesses;
  guess_caches(trial, guesses);
  guess_inputs(trial, guesses);
  std::vector<std::pair<double, size_t>> marked(guesses.size());
  reference::parallel_for(std::ssize(guesses), [&](Index i) { marked[i] = {guesses[i].misfit(trial), i}; });
  poll_interrupt();
  std::erase_if(marked, [](const auto& each) { return !(each.first < kMostLeft); });
  std::ranges::sort(marked);
  for (const auto& [misfit, index] : marked) {
    const Guess& guess = guesses[index];
    Arithmetics declared = trial.first_span().arithmetics;
    guess.declare(declared);
    if (declared != trial.first_span().arithmetics && trial.variance_with(declared) &&
        holds_in_enough_rows(trial, guess))
      return guess.diagnosis;
  }
  return fp8_attention(trial);
}

}  // namespace firstdiff
