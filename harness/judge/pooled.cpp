#include "harness/judge/pooled.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>
#include <set>

#include "core/simd.h"
#include "harness/judge/lane.h"
#include "reference/linalg/parallel.h"

namespace firstdiff {
namespace {

using namespace reference;

// A run makes some 10^5 of these tests, and a normal variable passes 6 once in 5·10^8.
constexpr double kPooledAlarm = 6;
// However many rows there are, the errors of the second order remain: about u of each rounding. The fitted
// change must have this RMS in units of σ, which is forty times that.
constexpr double kLeastEffect = 0.15;
constexpr size_t kLeastTokens = 10;  // with fewer, their own scatter is known too roughly to reach the alarm
constexpr double kProbeStep = 1e-5;
constexpr int kProbes = 2;

// Distinct tokens only, since an engine rounds equal values alike.
struct Pool {
  int node = kEmpty;
  std::vector<Index> rows;
};

// Prefill and decode have kernels of their own, and also share some.
std::vector<Pool> pools_of(const Case& c) {
  const History& history = c.evidence->history();
  const Tokens tokens = c.window.tokens(history);
  std::vector<Pool> pools;
  for (const auto phase :
       {std::optional(Phase::prefill), std::optional(Phase::decode), std::optional<Phase>()}) {
    Pool pool;
    std::set<int32_t> seen;
    for (const Segment& s : c.window.segments(history)) {
      if (s.rows == 0 || history[s.id].kind != Node::eval || (phase && c.evidence->phase(s.id) != phase))
        continue;
      if (pool.node == kEmpty) pool.node = s.id;
      for (Index row = s.first; row < s.first + s.rows; ++row) {
        if (seen.insert(tokens[row]).second) pool.rows.push_back(row);
      }
    }
    if (pool.rows.size() >= kLeastTokens && std::ranges::count(pools, pool.rows, &Pool::rows) == 0)
      pools.push_back(std::move(pool));
  }
  return pools;
}

// Quantisers, narrow sums and approximate functions lean by themselves.
bool is_plain(const Arithmetic& a) {
  return holds(a.accumulate, DType::f32) && !a.cache && !a.fast_tanh && !a.fast_sincos &&
         (!a.matmul_input || a.matmul_input->block == 0);
}

bool is_pooled(const Case& c, const Check& check) {
  const Evidence& evidence = *c.evidence;
  const StageInfo& stage = *check.stage;
  const Arithmetic& arithmetic = c.arithmetics.of(stage.id.stage);
  // A traced model does not say which of its numbers are constants, and those may be rounded.
  if (!check.engine || stage.is_state() || stage.source || evidence.model.is_lazy()) return false;
  if (arithmetic.type != DType::bf16 || !is_plain(arithmetic) || !c.window.last_only.empty()) return false;
  return std::ranges::all_of(stage.inputs, [&](TensorId id) {
    const StageInfo& input = evidence.schema.at(id);
    const Arithmetic& own = c.arithmetics.of(id.stage);
    // The allowances below would lack what earlier pieces have left in a running state.
    if (input.kind == StageKind::accumulated && c.window.spans[0].first > 0) return false;
    // A narrow running state stops short where its steps are under its last place.
    if (own.cache || (input.kind == StageKind::accumulated && !holds(own.type, DType::f32))) return false;
    return std::ranges::all_of(c.window.spans, [&](const Span& span) {
      const auto is_whole = [&](TensorId each) {
        return evidence.has(span.node, each) &&
               (evidence.schema.at(each).is_state() || evidence.rows(span.node, each) >= span.rows);
      };
      return span.rows == 0 || is_whole(id) || (input.source && is_whole(*input.source));
    });
  });
}

// One small change to every operation of a block. Each stage starts from traced values, so one replay gives
// the direction of all. It multiplies by no weights.
class Probe : public Rounding {
 public:
  Probe(const Case& c, Index which, const std::set<Stage>& stages) : case_(c), which_(which) {
    const ReplayOptions options{.lanes = 0,
                                .edit = [this](Site site, Edits::Subject subject, const LaneView&) {
                                  if (site.part != kAsRead && change(site, subject))
                                    changed.insert(site.stage);
                                }};
    const Chooser traced{[&](int, const Matrix&, Routing& routing) { routing.evaluated.setZero(); }};
    run_lane(c, options, 0, *this, traced, [&](StateKey key, Matrix value) {
      if (stages.contains(key.second) && changed.contains(key.second)) values[key] = std::move(value);
    });
    for (const Stage stage : lacking_) changed.erase(stage);
  }

  Matrix product(Site site, const Linear& linear, const Matrix& x) override {
    lacking_.insert(site.stage);
    return Matrix::Zero(x.rows(), linear.outputs());
  }

  // A softmax's settings are the same at every position, and far on they would double the judge's work.
  bool skips_attention() const override {
    constexpr int kLastProbed = 2048;
    const Span& span = case_.window.spans[0];
    return span.length(case_.evidence->history()) - span.rows >= kLastProbed;
  }

  std::map<StateKey, Matrix> values;
  std::set<Stage> changed;

 private:
  bool change(Site site, Edits::Subject subject) {
    const bool is_scan = case_.arithmetics.of(site.stage).role == Role::scan, first = which_ == 0;
    if (auto* rotation = as<Rotation>(subject)) {  // the base; a linear scaling
      for (double& f : rotation->frequencies) f *= 1 + kProbeStep * (first && f > 0 ? std::log(f) : 1);
    } else if (auto* softmax = as<Softmax>(subject)) {  // the temperature; a softcap
      for (double& s : softmax->scores) s += kProbeStep * (first ? s : -s * s * s);
    } else if (auto* decay = as<Decay>(subject); decay && first) {
      decay->value = decay->value.array().pow(1 + kProbeStep);
    } else if (auto* norm = as<Normalisation>(subject); norm && first != is_scan) {
      norm->eps += kProbeStep * kProbeStep;
    } else if (const auto* function = as<Activation>(subject)) {
      function_ = {site, *function};
      return false;
    } else if (auto* result = as<Result>(subject); result && function_.first == site && !first && !is_scan) {
      // How sharply the function bends.
      result->value = evaluate(function_.second, (1 + kProbeStep) * result->input) / (1 + kProbeStep);
    } else {
      return false;
    }
    return true;
  }

  const Case& case_;
  Index which_;
  std::set<Stage> lacking_;
  std::pair<std::optional<Site>, Activation> function_;  // the latest
};

// An engine that really rounds, wherever one may. A value that hardly changes is rounded the same way in
// every row, and this shows how far that leads. The simplest conversion sends ties away from zero, and sums
// have many.
class Twin : public Exact {
 public:
  Twin(const Case& c, const ReplayOptions& options, bool ties_away)
      : Exact(c, options), arithmetics_(c.arithmetics), ties_away_(ties_away) {}

  void stored(Site site, Values values) override {
    const Arithmetic& arithmetic = arithmetics_.of(site.stage);
    if (arithmetic.type != DType::bf16) return;
    if (arithmetic.cuts_results) return cut_to_bf16(values);
    if (!ties_away_) return round_to(DType::bf16, values);
    for (double& x : values) x += std::copysign(last_place_in_bf16(x) / 2, x);
    cut_to_bf16(values);
  }
  void parameters(Site, Values values) override { round_to(DType::bf16, values); }

 private:
  const Arithmetics& arithmetics_;
  bool ties_away_;
};

struct Regression {
  double coefficient = 0;
  double effect = 0;  // the RMS of the fitted change, in units of σ
  double z = 0;
  double error = 0;  // of the coefficient, by the scatter among rows
};

// Student's t as a normal variable, where the errors within a group may be alike. `pulls` are each group's
// share of the weighted sum of direction × error, and `weights` that of direction².
double grouped_z(const Eigen::ArrayXd& pulls, const Eigen::ArrayXd& weights) {
  const double freedom = std::pow(weights.sum(), 2) / weights.square().sum() - 1;
  const double scatter =
      (pulls - pulls.sum() / weights.sum() * weights).square().sum() * (freedom + 1) / freedom;
  return freedom >= 1 ? std::sqrt(freedom * std::log1p(std::pow(pulls.sum(), 2) / scatter / freedom)) : 0;
}

struct RowSums {
  double pull = 0, weight = 0, touched = 0;
};

// Also adds each element's pull and weight to those of its channel.
template <bool kCubed>
FIRSTDIFF_ALSO_AVX512 RowSums sum_row(std::span<const double> values, const double* exact,
                                      const double* variance, const double* shape, double* pulls,
                                      double* weights) {
  double row_pull = 0, row_weight = 0, touched = 0;
#pragma omp simd reduction(+ : row_pull, row_weight, touched)
  for (size_t i = 0; i < values.size(); ++i) {
    const double direction = kCubed ? shape[i] * shape[i] * shape[i] : shape[i];
    const double weighted = direction / variance[i];
    const double pull = weighted * (values[i] - exact[i]), weight = weighted * direction;
    pulls[i] += pull;
    weights[i] += weight;
    row_pull += pull;
    row_weight += weight;
    touched += weight > 0 ? 1.0 : 0.0;
  }
  return {row_pull, row_weight, touched};
}

// A shape of errors. The cube of a tensor is not stored, since nearly every test of it passes.
struct Direction {
  const Matrix& shape;
  bool is_cubed = false;
};

// A row shares the error of a norm's or a softmax's sum, and a channel that of its weight. So the evidence is
// measured by the scatter among rows and among channels, and the lesser counts.
Regression regress(const Matrix& values, const Check& check, Direction direction, const Pool& pool) {
  const Index rows = std::ssize(pool.rows), width = values.cols();
  Eigen::ArrayXd row_pulls(rows), row_weights(rows), pulls = Eigen::ArrayXd::Zero(width), weights = pulls;
  double touched = 0;
  for (Index i = 0; i < rows; ++i) {
    const Index t = pool.rows[i];
    const auto sum = direction.is_cubed ? sum_row<true> : sum_row<false>;
    const RowSums sums = sum(elements(values.row(t)), check.exact.row(t).data(), check.variance.row(t).data(),
                             direction.shape.row(t).data(), pulls.data(), weights.data());
    row_pulls[i] = sums.pull;
    row_weights[i] = sums.weight;
    touched += sums.touched;
  }
  const double coefficient = pulls.sum() / weights.sum();
  if (!std::isfinite(coefficient)) return {};
  // The experts are few, and their weights come from no weights of the model.
  const double by_channel = check.stage->chosen > 0 ? HUGE_VAL : grouped_z(pulls, weights);
  return {coefficient, std::abs(coefficient) * std::sqrt(weights.sum() / touched),
          std::min(grouped_z(row_pulls, row_weights), by_channel),
          (row_pulls - coefficient * row_weights).matrix().norm() / weights.sum()};
}

double error_in_bf16(double x) {
  double held = x;
  round_to(DType::bf16, {&held, 1});
  return std::abs(held / x - 1);
}

// What an honest engine may get wrong in every row alike, at the worst, within one stage.
class SteadyErrors {
 public:
  explicit SteadyErrors(const StageInfo& stage) : stage_(stage) {}

  void edit(Site site, Edits::Subject subject) {
    if (site.stage == stage_.id.stage) std::visit([&](auto* each) { change(site, *each); }, subject);
  }

  bool are_unbounded = false;

 private:
  // It may be held in bf16, or multiply a value that is. A power of two is exact, but attention's scale may
  // be joined with log₂e, or be split between the queries and the keys.
  void change(Site, Constant& constant) {
    int exponent = 0;
    const bool is_exact = std::abs(std::frexp(constant.value, &exponent)) == 0.5;
    constant.value *= 1 + u_ * ((is_exact ? 0 : 1) + (stage_.role == Role::attention ? 1 : 0));
  }
  void change(Site, Decay& decay) { decay.value = decay.value.array().pow(1 + 2 * u_); }
  void change(Site, Lookup& lookup) { are_unbounded |= lookup.table.quantisation() != nullptr; }
  // A truncating accumulator need not be declared beside bf16.
  void change(Site, Product& product) {
    are_unbounded |= product.linear.weight.quantisation() != nullptr;
    product.input *= 1 + roundoff(DType::f32).u * product.linear.inputs() / 2;
  }
  void change(Site site, Normalisation& norm) { norms_[site] = norm; }
  void change(Site site, Activation& function) { functions_[site] = function; }
  void change(Site site, Result& result) {
    if (const auto norm = norms_.find(site); norm != norms_.end())
      result.value *= 1 + error_of(norm->second, result.input);
    if (!functions_.contains(site) || result.input.size() == 0) return;
    // An exponential in base 2 has log₂e for a constant.
    const Activation function = functions_.at(site);
    const bool is_gated =
        function == Activation::silu || function == Activation::gelu || function == Activation::gelu_tanh;
    const double factor = 1 + error_in_bf16(std::numbers::log2e);
    result.value = evaluate(function, factor * result.input) / (is_gated ? factor : 1);
    // On the way to a sigmoid, 1 + exp(-x) may be rounded. That is noise only if it varies by many last
    // places.
    const auto sizes = result.input.array().abs();
    are_unbounded |=
        2 * (sizes < kSteadyPlaces * u_ || sizes > -std::log(kSteadyPlaces * u_)).count() > sizes.size();
  }
  template <class Other>
  void change(Site, Other&) {}

  // Its width is a constant too. And if all rows have one size, so is the divisor, with its two roundings.
  double error_of(const Normalisation& norm, const Matrix& x) const {
    const auto n = static_cast<double>(norm.group);
    const Eigen::ArrayXd divisors = Matrix::Map(x.data(), x.size() / norm.group, norm.group)
                                        .rowwise()
                                        .squaredNorm()
                                        .unaryExpr([&](double sum) { return std::log(norm.divisor(sum)); });
    const bool is_steady = 2 * ((divisors - divisors.mean()).abs() < 2 * u_).count() > divisors.size();
    return std::max(
               {error_in_bf16(1 / n) / 2, error_in_bf16(std::sqrt(n)), error_in_bf16(1 / std::sqrt(n))}) +
           (is_steady ? 2 * u_ : 0);
  }

  static constexpr double kSteadyPlaces = 8;

  const StageInfo& stage_;
  const double u_ = roundoff(DType::bf16).u;
  std::map<Site, Normalisation> norms_;
  std::map<Site, Activation> functions_;
};

// The largest coefficient that an honest engine may show: twice what real rounding gives, or what its steady
// errors do, with four standard errors.
double honest_coefficient(const Case& c, const Check& check, Direction direction, const Pool& pool,
                          double error) {
  const Stage stage = check.stage->id.stage;
  const auto coefficient = [&](const ReplayOptions& options, Exact& rounding) {
    const Router router(c, options);
    const Matrix values = run_lane(c, options, 0, rounding, router.chooser()).computed.at({kEmpty, stage});
    return std::abs(regress(values, check, direction, pool).coefficient);
  };
  SteadyErrors steady(*check.stage);
  const ReplayOptions off{
      .lanes = 0,
      .edit = [&](Site site, Edits::Subject subject, const LaneView&) { steady.edit(site, subject); },
      .only = stage};
  // A norm's 1 + w may be held as one weight.
  const ReplayOptions joined{.lanes = 0,
                             .edit =
                                 [](Site, Edits::Subject subject, const LaneView&) {
                                   auto* norm = as<Normalisation>(subject);
                                   if (!norm) return;
                                   for (double& w : norm->weight) w += norm->offset;
                                   norm->offset = 0;
                                 },
                             .only = stage};
  const ReplayOptions plain{.lanes = 0, .only = stage};
  Exact exact(c, off);
  double most = coefficient(off, exact) + kAlarm * error;
  for (const ReplayOptions* options : {&plain, &joined}) {
    for (const bool ties_away : {false, true}) {
      Twin twin(c, *options, ties_away);
      most = std::max(most, 2 * coefficient(*options, twin));
    }
  }
  return steady.are_unbounded ? HUGE_VAL : most;
}

class PooledTest {
 public:
  // For those of `checks` that can be pooled. A product, whose variance is not from the lanes, needs no
  // probe.
  PooledTest(const Case& c, std::span<const Check* const> checks) : case_(c), pools_(pools_of(c)) {
    std::set<Stage> probed;
    for (const Check* check : checks) {
      if (pools_.empty() || !is_pooled(c, *check)) continue;
      pooled_.insert(check);
      if (check->projected_variance.size() > 0 || check->stage->role == Role::attention)
        probed.insert(check->stage->id.stage);
    }
    if (!probed.empty())
      parallel_for(kProbes, [&](Index which) { probes_[which].emplace(c, which, probed); });
  }

  // From any thread.
  std::optional<Leaning> of(const Check& check) const {
    if (!pooled_.contains(&check)) return {};
    if (auto found = along(check, {check.exact}, "a constant factor")) return found;
    if (auto found = along(check, {check.exact, true}, "the cube of the value")) return found;
    const Stage stage = check.stage->id.stage;
    for (const std::optional<Probe>& probe : probes_) {
      if (!probe || !probe->changed.contains(stage)) continue;
      const Matrix change = probe->values.at({kEmpty, stage}) - check.exact;
      if (auto found = along(check, {change}, "a small change to one of its settings")) return found;
    }
    return {};
  }

 private:
  std::optional<Leaning> along(const Check& check, Direction direction, const char* what) const {
    for (const Pool& pool : pools_) {
      const Regression fit = regress(*check.engine, check, direction, pool);
      if (!(fit.z > kPooledAlarm && fit.effect >= kLeastEffect) ||
          !(std::abs(fit.coefficient) > honest_coefficient(case_, check, direction, pool, fit.error)))
        continue;
      Leaning found{Matrix::Zero(check.exact.rows(), check.exact.cols()), pool.node,
                    kAlarm * fit.z / kPooledAlarm};
      found.direction(pool.rows, Eigen::indexing::all) = direction.shape(pool.rows, Eigen::indexing::all);
      if (direction.is_cubed) found.direction = found.direction.array().cube();
      found.direction *= fit.coefficient;
      found.note = fmt::format(
          "each element is within noise, but over {} tokens the errors follow {}, by {:.2g} % of the tensor",
          pool.rows.size(), what,
          100 * found.direction.norm() / check.exact(pool.rows, Eigen::indexing::all).norm());
      return found;
    }
    return {};
  }

  const Case& case_;
  std::vector<Pool> pools_;
  std::set<const Check*> pooled_;
  std::array<std::optional<Probe>, kProbes> probes_;
};

}  // namespace

double last_place_in_bf16(double x) {
  return x == 0 || !std::isfinite(x) ? 0 : std::ldexp(2 * roundoff(DType::bf16).u, std::ilogb(x));
}

void cut_to_bf16(std::span<double> values) {
  for (double& x : values) {
    if (const double place = last_place_in_bf16(x); place > 0) x = place * std::trunc(x / place);
  }
}

std::optional<Leaning> leaning_of(const Case& c, const Check& check) {
  return PooledTest(c, std::array{&check}).of(check);
}

void apply_pooled_test(const Case& c, std::span<const NodeRows> parts, std::span<Comparison> results) {
  std::vector<const Check*> checks;
  std::vector<std::span<Comparison>> steps;  // of each
  for (size_t first = 0, end = 0; first < parts.size(); first = end) {
    while (end < parts.size() && &parts[end].check == &parts[first].check) ++end;
    const auto own = results.subspan(first, end - first);
    if (std::ranges::any_of(own, &Comparison::diverged)) continue;
    checks.push_back(&parts[first].check);
    steps.push_back(own);
  }
  const PooledTest test(c, checks);
  parallel_for(std::ssize(checks), [&](Index i) {
    if (auto leaning = test.of(*checks[i])) {
      Comparison& result = *std::ranges::find(steps[i], leaning->node, &Comparison::node);
      result.test = Comparison::pooled;
      result.score = leaning->score;
      result.note = std::move(leaning->note);
    }
  });
}

}  // namespace firstdiff
