#include "harness/diagnose/undeclared.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>

namespace firstdiff {
namespace {

using reference::Flags;

constexpr double kLeastLikelihoodGain = 0.05;  // in nats, for each element that a shortcut touches

// The elements whose noise a shortcut widens. RoPE's sine, for one, may reach only a quarter of the channels.
Flags touched(const NodeRows& part, const Matrix& variance) {
  return variance.array() > 3 * part.variance().array();
}

// The mean log-likelihood of errors that are Gaussian with some multiple of this variance.
double likelihood(const Matrix& error, const Matrix& variance) {
  return -(std::log(error.cwiseAbs2().cwiseQuotient(variance).mean()) + variance.array().log().mean()) / 2;
}

// Whether the error's size follows this variance better than it follows the usual noise plus a power of the
// value.
bool fits_better(const NodeRows& part, const Matrix& variance) {
  const Matrix error = part.engine() - part.exact();
  const double to_beat =
      likelihood(error, variance) - kLeastLikelihoodGain * touched(part, variance).cast<double>().mean();
  return std::ranges::all_of(std::array{0, 1, 2}, [&](int power) {
    const Matrix shape = part.exact().array().pow(2 * power);
    return likelihood(error, part.variance() + error.squaredNorm() / shape.sum() * shape) < to_beat;
  });
}

// Whether the error keeps its sign among elements whose `key` is alike.
bool keeps_its_sign(const NodeRows& part, const Flags& among, const Matrix& key) {
  constexpr size_t kBins = 8;
  const Matrix engine = part.engine(), exact = part.exact(), outwards = (engine - exact).cwiseProduct(exact);
  std::vector<std::pair<double, double>> signs;  // with their keys
  for (Index i = 0; i < exact.size(); ++i) {
    // A gate that has saturated gives exactly zero, which is always too little.
    if (among(i) && outwards(i) != 0 && engine(i) != 0)
      signs.emplace_back(key(i), std::copysign(1, outwards(i)));
  }
  std::ranges::sort(signs);
  Eigen::ArrayXd sums = Eigen::ArrayXd::Zero(kBins);
  for (size_t i = 0; i < signs.size(); ++i)
    sums[static_cast<Index>(i * kBins / signs.size())] += signs[i].second;
  const auto count = static_cast<double>(signs.size());
  return sums.abs().sum() > count / 2 + std::sqrt(kBins * count);  // the root is what chance gives
}

// An approximation errs now up and now down. A smooth mistake, such as a softcap, errs the same way wherever
// its input is alike. Where that is not tapped, the ratio of the approximation's noise to the value is a
// function of it.
bool is_smooth(const Trial& trial, const Matrix& variance) {
  const NodeRows& part = trial.target();
  std::vector<Matrix> keys = trial.elementwise_inputs();
  keys.emplace_back(variance.cwiseQuotient(part.exact().cwiseAbs2()));
  const Flags wider = touched(part, variance);
  return std::ranges::any_of(keys, [&](const Matrix& key) { return keeps_its_sign(part, wider, key); });
}

// How well the error bears out a shortcut, given that it is within the shortcut's noise.
enum class Mark { contrary, unclear, clear };

// Further on, a product has mixed the elements, and a small bug looks the same.
Mark of_approximation(const Trial& trial, const Matrix& variance, bool inputs_tapped) {
  if (is_smooth(trial, variance)) return Mark::contrary;
  const NodeRows& part = trial.target();
  const Matrix error = part.engine() - part.exact();
  const bool clear = inputs_tapped && likelihood(error, variance) > likelihood(error, part.variance()) &&
                     fits_better(part, variance);
  return clear ? Mark::clear : Mark::unclear;
}

// Truncation errs towards zero, where rounding takes no side. So does a softcap, but by the cube of the
// value.
Mark of_truncation(const Trial& trial, const Matrix& variance, bool /*inputs_tapped*/) {
  const NodeRows& part = trial.target();
  const Matrix along = (part.engine() - part.exact()).cwiseProduct(part.exact()).cwiseQuotient(variance);
  if (along.sum() >= -kAlarm * along.norm()) return Mark::unclear;
  const auto explained_by =
      [&](const Matrix& shape) {  // the weighted squares of the error that a multiple removes
        const Matrix weighted = shape.cwiseQuotient(variance);
        return std::pow((part.engine() - part.exact()).cwiseProduct(weighted).sum(), 2) /
               shape.cwiseProduct(weighted).sum();
      };
  return explained_by(part.exact()) > explained_by(part.exact().array().cube()) ? Mark::clear
                                                                                : Mark::contrary;
}

// A shortcut errs in every element that it touches. An error in a few of them is something else.
bool is_everywhere(const NodeRows& part, const Matrix& variance) {
  const Flags wider = touched(part, variance);
  // Some elements seem touched merely because the lanes have drawn other noise.
  if (20 * wider.count() < wider.size() && variance.cwiseQuotient(part.variance()).mean() < 2) return false;
  const Matrix z2 = wider.select((part.engine() - part.exact()).cwiseAbs2().cwiseQuotient(variance), 0);
  const double mean = z2.sum() / static_cast<double>(wider.count());
  return 4 * (z2.array() > mean / 10).count() >= wider.count();  // of Gaussian errors, three quarters are
}

// Something that a correct engine may choose to do, and must then declare.
struct Shortcut {
  bool Arithmetic::*flag;
  const char* what;
  const char* line;
  Mark (*mark)(const Trial&, const Matrix& variance, bool inputs_tapped);
};

constexpr Shortcut kShortcuts[]{
    {&Arithmetic::fast_tanh, "an approximate tanh, or a sigmoid made from one", R"("approximate": ["tanh"])",
     of_approximation},
    {&Arithmetic::fast_sincos, "an approximate sine and cosine", R"("approximate": ["sincos"])",
     of_approximation},
    {&Arithmetic::truncates, "sums that are truncated, as in tensor cores", R"("accumulator": "truncating")",
     of_truncation},
};

std::optional<Diagnosis> narrower_type(const Trial& trial, DType declared) {
  const NodeRows& target = trial.target();
  for (const DType type : {DType::bf16, DType::f16}) {
    if (type == declared || declared == DType::bf16 || !fits(type, target.engine()) ||
        fits(type, target.exact()))
      continue;
    const auto narrow = [type](Arithmetic& arithmetic) {
      if (arithmetic.type != DType::bf16) arithmetic.type = type;
      if (!arithmetic.weights) arithmetic.maybe_weights = type;
    };
    if (!trial.variance_if(narrow)) continue;
    return Diagnosis{
        Cause::precision,
        fmt::format("{0} is declared {1}, but every value of it fits {2}, and it is right for {2}",
                    name_of(target.check.stage->id.stage), info(declared).name, info(type).name)};
  }
  return {};
}

}  // namespace

std::optional<Diagnosis> undeclared_arithmetic(const Trial& trial, const Arithmetic& declared,
                                               bool inputs_tapped) {
  if (auto narrower = narrower_type(trial, declared.type)) return narrower;
  const auto all_at_once = [](Arithmetic& arithmetic) {
    for (const Shortcut& shortcut : kShortcuts) arithmetic.*shortcut.flag = true;
  };
  if (!trial.variance_if(all_at_once)) return {};

  const NodeRows& target = trial.target();
  const std::string_view name = name_of(target.check.stage->id.stage);
  std::vector<const char*> possible;
  std::vector<const Shortcut*> marked;
  for (const Shortcut& shortcut : kShortcuts) {
    const auto variance =
        trial.variance_if([&](Arithmetic& arithmetic) { arithmetic.*shortcut.flag = true; });
    if (!variance || !is_everywhere(target, *variance)) continue;
    const Mark mark = shortcut.mark(trial, *variance, inputs_tapped);
    if (mark != Mark::contrary) possible.push_back(shortcut.line);
    if (mark == Mark::clear) marked.push_back(&shortcut);
  }
  if (marked.size() == 1) {
    return Diagnosis{
        Cause::precision,
        fmt::format("{} has the errors of {}, which is not declared; if that is meant, add {} to the "
                    "engine's precision",
                    name, marked[0]->what, marked[0]->line)};
  }
  if (possible.empty()) return {};
  return Diagnosis{
      Cause::unexplained,
      fmt::format("no hypothesis explains {}; it would be within noise if the engine declared {}, but so "
                  "would a small bug",
                  name, fmt::join(possible, " or ")),
      {Cause::precision}};
}

}  // namespace firstdiff
