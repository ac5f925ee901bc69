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

// An approximate function errs most where its noise says so. A wrong one is more like rounding that has been
// magnified, or its error is some power of the value.
bool follows_the_noise(const NodeRows& part, const Matrix& variance) {
  const Matrix error = part.engine() - part.exact();
  const double to_beat =
      likelihood(error, variance) - kLeastLikelihoodGain * touched(part, variance).cast<double>().mean();
  const Matrix squares = part.exact().cwiseAbs2() + part.variance();
  return likelihood(error, part.variance()) < to_beat &&
         std::ranges::all_of(std::array{0, 1, 2}, [&](int power) {
           return likelihood(error, squares.array().pow(power)) < to_beat;
         });
}

// Truncation errs towards zero, where rounding takes no side.
bool leans_to_zero(const NodeRows& part, const Matrix& variance) {
  const Matrix along = (part.engine() - part.exact()).cwiseProduct(part.exact()).cwiseQuotient(variance);
  return along.sum() < -kAlarm * along.norm();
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
  bool (*mark)(const NodeRows&, const Matrix& variance);
};

constexpr Shortcut kShortcuts[]{
    {&Arithmetic::fast_tanh, "an approximate tanh, or a sigmoid made from one", R"("approximate": ["tanh"])",
     follows_the_noise},
    {&Arithmetic::fast_sincos, "an approximate sine and cosine", R"("approximate": ["sincos"])",
     follows_the_noise},
    {&Arithmetic::truncates, "sums that are truncated, as in tensor cores", R"("accumulator": "truncating")",
     leans_to_zero},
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

std::optional<Diagnosis> undeclared_arithmetic(const Trial& trial, const Arithmetic& declared) {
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
    possible.push_back(shortcut.line);
    if (shortcut.mark(target, *variance)) marked.push_back(&shortcut);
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
