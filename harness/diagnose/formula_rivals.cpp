// Rivals in which an operation has another formula: a cap or a clamp, a narrower type, another function of
// one value, or another softmax.
#include <fmt/format.h>

#include <Eigen/LU>
#include <algorithm>
#include <cmath>
#include <numeric>

#include "harness/diagnose/rival.h"
#include "harness/judge/pooled.h"

namespace firstdiff {
namespace {

using reference::elements;
using reference::Result;
using reference::Softmax;
using Scores = Eigen::Map<Eigen::ArrayXd>;

// The fitted number places a bound within the range of the values.
void propose_bounds(Rivals& rivals, const Call& op) {
  const std::string name = describe(op.site);
  const double least = op.least, range = op.most - op.least, largest = std::max(op.most, -op.least);
  if (!(range > 0 && std::isfinite(range)) || op.value.hasNaN()) return;
  rivals.add_fit<Result>(
      Cause::activation, op.site, {0.3, 1, 3, 10},
      [=](double share) { return fmt::format("{} has a softcap of about {:.3g}", name, share * largest); },
      [=](Result& r, double share) {
        const double cap = share * largest;
        r.value = cap * reference::evaluate(Activation::tanh, r.value / cap);
      });

  // Most values may lie near one end of the range, as a time step's do.
  std::vector<double> starts{0.1, 0.3, 0.5, 0.7, 0.9},
      sorted(op.value.data(), op.value.data() + op.value.size());
  std::ranges::sort(sorted);
  for (const size_t tenths : {1, 3, 9})
    starts.push_back((sorted[sorted.size() * tenths / 10] - least) / range);

  // A bound that reaches only one value would fit any error that makes that value smaller. But no other
  // error singles out the smallest time step.
  const auto add = [&](const char* how, auto bound, auto clamp) {
    rivals.add_fit<Result>(
        Cause::activation, op.site, starts,
        [=, value = op.value, is_one_of_many = op.softmax > 0,
         is_floor =
             op.function == Activation::softplus && how == std::string_view("to at least")](double share) {
          const bool reaches_several =
              is_one_of_many || is_floor || (clamp(value, bound(share)).array() != value.array()).count() > 1;
          return reaches_several ? fmt::format("{} is clamped {} {:.3g}", name, how, bound(share)) : "";
        },
        [=](Result& r, double share) { r.value = clamp(r.value, bound(share)); });
  };
  const auto within_range = [=](double share) { return least + share * range; };
  add("to at most", within_range, [](const Matrix& x, double bound) -> Matrix { return x.cwiseMin(bound); });
  add("to at least", within_range, [](const Matrix& x, double bound) -> Matrix { return x.cwiseMax(bound); });
  if (least >= 0 || op.most <= 0) return;
  add(
      "to ±", [=](double share) { return share * largest; },
      [](const Matrix& x, double bound) -> Matrix { return x.cwiseMin(bound).cwiseMax(-bound); });
}

void propose_narrow_types(Rivals& rivals, const Call& op) {
  const std::string name = describe(op.site);
  for (const auto& [type, top] : {std::pair(DType::f8_e4m3, 448.0), std::pair(DType::f8_e5m2, 57344.0)}) {
    const auto add = [&, type = type](const char* how, auto scale_of) {
      rivals.add<Result>(
          Cause::precision, op.site,
          fmt::format("{} is rounded to {}{}, which is not declared", name, info(type).name, how),
          [=](Result& r) {
            const Matrix right = r.value;
            for (Index t = 0; t < right.rows(); ++t) {
              const double scale = scale_of(right, t);
              if (!(scale > 0)) continue;
              r.value.row(t) /= scale;
              round_to(type, elements(r.value.row(t)));
              r.value.row(t) *= scale;
            }
          });
    };
    add("", [](const Matrix&, Index) { return 1.0; });
    add(" with a scale for each row",
        [top = top](const Matrix& x, Index t) { return x.row(t).cwiseAbs().maxCoeff() / top; });
    if (op.scores) add(" with a scale of 1/256", [](const Matrix&, Index) { return 1.0 / 256; });
  }

  const Arithmetic& arithmetic = rivals.of.arithmetics.of(op.site.stage);
  if (arithmetic.cuts_results || !op.is_stage()) return;
  const std::string cut =
      name + (arithmetic.type == DType::bf16
                  ? R"( is cut to bf16, not rounded; if that is meant, add "rounding": "truncating" to the )"
                    "engine's precision"
                  : " is cut to bf16, which is not declared");
  rivals.add<Result>(Cause::precision, op.site, cut, [](Result& r) { cut_to_bf16(elements(r.value)); });
  if (arithmetic.type != DType::bf16) return;
  // After other roundings only the mean of that loss is known: half a place. Earlier cuts add a small factor.
  const double u = roundoff(DType::bf16).u;
  rivals.add_fit<Result>(
      Cause::precision, op.site, {1},
      [=](double factor) { return factor > 1 - 3 * u && factor < 1 + u / 4 ? cut : ""; },
      [](Result& r, double factor) {
        for (double& x : elements(r.value)) x = factor * (x - std::copysign(last_place_in_bf16(x) / 2, x));
      });
}

// The polynomials of degree 2, one for each range of the input, that fit y best with these weights.
struct Curve {
  static constexpr Index kRanges = 16, kLeastEach = 24;

  Curve(const Matrix& x, const Matrix& y, const Matrix& weights) {
    std::vector<Index> order(x.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, {}, [&](Index i) { return x(i); });
    const Index ranges = std::min(kRanges, x.size() / kLeastEach);
    for (Index k = 0; k < ranges; ++k) {
      const Index first = k * x.size() / ranges, end = (k + 1) * x.size() / ranges;
      starts.push_back(x(order[first]));
      Eigen::Matrix3d normal = Eigen::Matrix3d::Zero();
      Eigen::Vector3d sums = Eigen::Vector3d::Zero();
      for (const Index i : std::span(order).subspan(first, end - first)) {
        if (!(weights(i) > 0)) continue;
        const Eigen::Vector3d p = powers(x(i) - starts.back());
        normal += weights(i) * p * p.transpose();
        sums += weights(i) * y(i) * p;
      }
      const Eigen::Vector3d solved = normal.inverse() * sums;
      terms.push_back(solved.allFinite() ? solved : Eigen::Vector3d::Zero());
    }
  }

  static Eigen::Vector3d powers(double x) { return {1, x, x * x}; }
  double operator()(double x) const {
    const auto k = std::max<Index>(0, std::ranges::upper_bound(starts, x) - starts.begin() - 1);
    return terms[k].dot(powers(x - starts[k]));
  }

  std::vector<double> starts;
  std::vector<Eigen::Vector3d> terms;
};

// Where each element of the tensor has one element of the function's result, any function can be read off.
void propose_any_function(Rivals& rivals, const Call& op) {
  const NodeRows& target = rivals.target;
  if (!rivals.is_in_target(op.site) || op.value.rows() != target.rows ||
      op.value.cols() != target.exact().cols() || op.value.size() < Curve::kRanges / 2 * Curve::kLeastEach ||
      !op.input.allFinite())
    return;
  static constexpr double kNudge = 1e-6;
  const Rival nudged{.site = op.site, .apply = [](Rival::Subject subject, const LaneView&, double) {
                       if (auto* result = reference::as<Result>(subject)) result->value.array() += kNudge;
                     }};
  const Matrix slope = (rivals.exactly(nudged) - target.exact()) / kNudge;
  const Curve change(op.input, (target.engine() - target.exact()).cwiseQuotient(slope),
                     slope.cwiseAbs2().cwiseQuotient(target.variance()));
  rivals
      .add<Result>(Cause::activation, op.site,
                   describe(op.site) + " applies another function: the error depends only on its input",
                   [change](Result& r) { r.value += r.input.unaryExpr(std::cref(change)); })
      .loose = true;
}

void propose_functions(Rivals& rivals, const Call& op) {
  const std::string name = describe(op.site);
  const Activation function = *op.function;
  const auto add = [&](const char* what, double (*f)(double)) {
    rivals.add<Result>(Cause::activation, op.site, fmt::format("{} applies {}", name, what), [=](Result& r) {
      r.value += r.input.unaryExpr(f) - reference::evaluate(function, r.input);
    });
  };
  add("hard sigmoid", [](double x) { return std::clamp(x / 6 + 0.5, 0.0, 1.0); });
  add("hard swish", [](double x) { return x * std::clamp(x / 6 + 0.5, 0.0, 1.0); });
  add("the square of ReLU", [](double x) { return x > 0 ? x * x : 0; });
  add("x σ(1.702 x)", [](double x) { return x / (1 + std::exp(-1.702 * x)); });
  rivals.add<Result>(Cause::activation, op.site, name + " applies its function twice",
                     [=](Result& r) { r.value = reference::evaluate(function, r.value); });
  if (function == Activation::silu) {
    rivals.add_fit<Result>(
        Cause::activation, op.site, {0.7, 1, 1.4},
        [=](double factor) { return fmt::format("{} applies x σ({:.4g} x) in place of SiLU", name, factor); },
        [=](Result& r, double factor) {
          r.value += reference::evaluate(function, factor * r.input) / factor -
                     reference::evaluate(function, r.input);
        });
  }
  propose_any_function(rivals, op);
}

void soften(std::span<double> scores) {
  Scores p(scores.data(), std::ssize(scores));
  p = (p - p.maxCoeff()).exp();
  p /= p.sum();
}

// An online softmax weighs each tile against the largest score so far, and must then scale down what it has
// summed whenever that grows.
void without_rescale(Scores& p, Index tile, bool in_weights, bool in_sum) {
  const Eigen::ArrayXd right = (p - p.maxCoeff()).exp();
  double so_far = -HUGE_VAL;
  for (Index first = 0; first < p.size(); first += tile) {
    auto part = p.segment(first, std::min(tile, p.size() - first));
    so_far = std::max(so_far, part.maxCoeff());
    part = (part - so_far).exp();
  }
  const double total = in_sum ? p.sum() : right.sum();
  p = (in_weights ? p : right) / total;
}

// Each split has a softmax of its own, and they are merged without their weights. The last takes what is
// left.
void in_splits(Scores& p, Index size, bool averaged, Index most = INT32_MAX) {
  const Index splits = std::min(most, (p.size() + size - 1) / size);
  for (Index n = 0; n < splits; ++n)
    soften(elements(p.segment(n * size, n + 1 < splits ? size : p.size() - n * size)));
  if (averaged) p /= static_cast<double>(splits);
}

void propose_softmaxes(Rivals& rivals, const Call& op) {
  const auto add = [&](Cause cause, const std::string& what, auto weigh) {
    rivals.add<Softmax>(cause, op.site, fmt::format("the softmax in {} {}", name_of(op.site.stage), what),
                        [weigh](Softmax& s, const LaneView& lane) {
                          // The rounding of each score less the largest, of its exp, and of their sum.
                          lane.rounding.accumulated(lane.site, s.scores);
                          Scores p(s.scores.data(), std::ssize(s.scores));
                          weigh(p);
                          lane.rounding.accumulated(lane.site, s.scores);
                          const Eigen::ArrayXd sizes = p.abs();
                          double total = sizes.sum();
                          lane.rounding.positive_sum(lane.site, total, elements(sizes));
                          if (total > 0) p *= sizes.sum() / total;
                          s.done = true;
                        });
  };
  add(Cause::activation, "is left out", [](Scores&) {});
  add(Cause::activation, "is applied twice", [](Scores& p) {
    soften(elements(p));
    soften(elements(p));
  });
  add(Cause::activation, "does not divide by its sum", [](Scores& p) { p = (p - p.maxCoeff()).exp(); });
  add(Cause::activation, "is exp alone", [](Scores& p) { p = p.exp(); });
  add(Cause::activation, "is a sigmoid", [](Scores& p) { p = 1 / (1 + (-p).exp()); });
  add(Cause::activation, "adds 1 to its sum", [](Scores& p) {
    p = (p - p.maxCoeff()).exp();
    p /= p.sum() + 1;
  });
  if (rivals.stage(op.site).chosen > 0) return;

  for (const Index splits : {2, 4, 8}) {
    for (const auto& [spare, averaged] :
         {std::pair<Index, bool>(0, false), {0, true}, {splits - 1, false}, {splits - 1, true}}) {
      add(Cause::update_order,
          fmt::format("is taken in {} splits, which are merged without their weights", splits),
          [splits, spare = spare, averaged = averaged](Scores& p) {
            in_splits(p, std::max<Index>((p.size() + spare) / splits, 1), averaged, splits);
          });
    }
  }
  constexpr Index kMostSkipped = 64;     // runs of one size
  constexpr Index kLargestSplit = 4096;  // of a long cache among the blocks of a kernel
  for (Index tile = 1; tile < op.softmax && tile <= kLargestSplit; tile *= 2) {
    const auto skips = [&](const char* what, bool in_weights, bool in_sum) {
      add(Cause::update_order,
          fmt::format("goes in tiles of {}, and does not rescale {} when the maximum grows", tile, what),
          [=](Scores& p) { without_rescale(p, tile, in_weights, in_sum); });
    };
    skips("what it has summed", true, true);
    skips("the weighted values", true, false);
    skips("its denominator", false, true);
    for (const bool averaged : {false, true}) {
      add(Cause::update_order,
          fmt::format("is taken in splits of {}, which are merged without their weights", tile),
          [=](Scores& p) { in_splits(p, tile, averaged); });
    }
    for (Index first = tile; first < op.softmax && op.softmax <= kMostSkipped * tile; first += tile) {
      add(Cause::mask,
          fmt::format("skips {} of the positions that a token sees, from number {} on", tile, first),
          [=](Scores& p) {
            const Index count = std::min(tile, p.size() - first);
            const double top = p.maxCoeff();
            p = (p - top).exp();
            if (count > 0) p.segment(first, count).setZero();
            p /= p.sum();
          });
    }
  }
}

// These need the scores that the mask hides, too.
void propose_late_masks(Rivals& rivals, const Call& op) {
  const auto add = [&](const char* message, bool zeroes_scores) {
    rivals
        .add<Result>(Cause::mask, op.site, message,
                     [zeroes_scores, site = *op.scores](Result& r, const LaneView& lane) {
                       Matrix p = lane.notes[site];
                       if (p.size() != r.value.size()) return;
                       if (zeroes_scores) p = (r.value.array() != 0).select(p, 0);
                       for (auto row : p.rowwise()) soften(elements(row));
                       r.value = zeroes_scores ? p : (r.value.array() != 0).select(p, 0);
                     })
        .watches = {*op.scores};
  };
  add("the mask is applied after the softmax, whose sum has the hidden positions", false);
  add("the mask sets hidden scores to 0, not to -∞", true);
}

// The choice is right, and the chosen experts have other weights.
void propose_expert_weights(Rivals& rivals, const Call& op) {
  const StageInfo& stage = rivals.stage(op.site);
  const Site logits = stage.inputs.back().stage;
  const auto add = [&](Cause cause, const char* what, auto weigh) {
    rivals
        .add<Result>(cause, op.site, fmt::format("the chosen experts are weighted by {}", what),
                     [=](Result& r, const LaneView& lane) {
                       for (Index t = 0; t < r.value.rows(); ++t) {
                         std::vector<Index> chosen = reference::ranking(r.value, t);
                         chosen.resize(stage.chosen);
                         Eigen::ArrayXd p = r.value.row(t)(chosen);
                         weigh(p, Eigen::ArrayXd(lane.notes.at(logits).row(t)(chosen)));
                         r.value.row(t)(chosen) = p;
                       }
                     })
        .watches = {logits};
  };
  using Array = Eigen::ArrayXd;
  add(Cause::activation, "their raw logits", [](Array& p, const Array& raw) { p = raw; });
  add(Cause::activation, "their raw logits over the sum of those",
      [](Array& p, const Array& raw) { p = raw / raw.sum(); });
  add(Cause::activation, "a softmax of their weights", [](Array& p, const Array&) { soften(elements(p)); });
  add(Cause::activation, "equal shares", [](Array& p, const Array&) { p.setConstant(p.mean()); });
  add(Cause::head_mapping, "each other's weights", [](Array& p, const Array&) { p.reverseInPlace(); });
}

}  // namespace

void propose_formulas(Rivals& rivals, const Call& op) {
  if (op.softmax > 0) propose_softmaxes(rivals, op);
  if (op.value.size() == 0) return;
  const std::string name = describe(op.site);
  if (op.scores) propose_late_masks(rivals, op);
  if (op.is_stage() && rivals.stage(op.site).chosen > 0) propose_expert_weights(rivals, op);
  if (op.function) propose_functions(rivals, op);
  if (op.function || op.is_decay || (op.is_stage() && !rivals.is_in_target(op.site))) {
    rivals.add<Result>(Cause::term_dropped, op.site, name + " is left out: it is 1",
                       [](Result& r) { r.value.setOnes(); });
  }
  if (op.is_decay) {
    rivals.add_fit<reference::Decay>(
        Cause::scale, op.site, {1},
        [=](double factor) {
          return fmt::format("the logarithm of {} is off by a factor of {:.4g}", name, factor);
        },
        [](reference::Decay& d, double factor) { d.value = d.value.array().pow(factor); });
  }
  if (op.has_factor) {
    rivals.add<reference::Constant>(Cause::scale, op.site, name + " lacks its constant factor",
                                    [](reference::Constant& c) {
                                      if (c.kind == reference::Constant::factor) c.value = 1;
                                    });
  }
  if (op.cap) {
    rivals.add_fit<reference::Constant>(
        Cause::activation, op.site, {0.2, 0.6, 1.6, 5},
        [=, cap = *op.cap](double factor) {
          return fmt::format("{} has a softcap of about {:.3g}, not {:g}", name, factor * cap, cap);
        },
        [](reference::Constant& c, double factor) {
          c.value *= c.kind == reference::Constant::cap ? factor : 1;
        });
  }
  if (!op.is_decay) propose_bounds(rivals, op);  // on values so near to 1, any bound is a factor
  propose_narrow_types(rivals, op);
}

}  // namespace firstdiff
