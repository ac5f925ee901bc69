// Rivals for norms: the weight's offset, ε, the formula, and which values share a statistic.
#include <fmt/format.h>

#include <set>

#include "harness/diagnose/rival.h"

namespace firstdiff {
namespace {

using reference::Normalisation;
using reference::Result;
using EpsRule = Normalisation::EpsRule;

constexpr std::array kEpsilons{1e-5, 1e-6, 0.0, 1e-12, 1e-8, 1e-7, 1e-4, 1e-3, 1e-2};

std::string divisor_text(const Normalisation& norm, double eps, EpsRule rule) {
  const char* sum = norm.mean ? "mean(x²)" : "Σx²";
  if (rule == EpsRule::floor) return fmt::format("max(√{}, {:g})", sum, eps);
  if (rule == EpsRule::after_root) return fmt::format("√{} + {:g}", sum, eps);
  return fmt::format("√({} + {:g})", sum, eps);
}

void propose_settings(Rivals& rivals, std::optional<Site> site, const Normalisation& norm) {
  const std::string name = site ? describe(*site) : "every norm";
  if (!norm.weight.empty()) {
    const bool offset = norm.offset != 0;
    rivals.add<Normalisation>(
        Cause::norm_offset, site,
        fmt::format("{} multiplies by {}", name, offset ? "w, not 1 + w" : "w - 1, not w"),
        [same = norm.offset](Normalisation& n) { n.offset -= n.offset == same ? 1 : 0; });
    rivals.add<Normalisation>(
        Cause::norm_offset, site,
        fmt::format("{} multiplies by {}", name, offset ? "2 + w, not 1 + w" : "1 + w, not w"),
        [same = norm.offset](Normalisation& n) { n.offset += n.offset == same ? 1 : 0; });
  }
  if (norm.centred) {
    rivals.add<Normalisation>(Cause::term_dropped, site, name + " does not subtract the mean",
                              [](Normalisation& n) { n.centred = false; });
  }
  if (!norm.bias.empty()) {
    rivals.add<Normalisation>(Cause::term_dropped, site, "the bias is missing from " + name,
                              [](Normalisation& n) { n.bias.clear(); });
  }
  std::vector<double> values{norm.eps, norm.eps * static_cast<double>(norm.group),
                             norm.eps / static_cast<double>(norm.group)};
  values.insert(values.end(), kEpsilons.begin(), kEpsilons.end());
  for (const double eps : values) {
    for (const EpsRule rule : {EpsRule::under_root, EpsRule::floor, EpsRule::after_root}) {
      if (eps == norm.eps && rule == norm.rule) continue;
      rivals.add<Normalisation>(Cause::norm_eps, site,
                                fmt::format("{} divides by {}, not {}", name, divisor_text(norm, eps, rule),
                                            divisor_text(norm, norm.eps, norm.rule)),
                                [eps, rule, mean = norm.mean](Normalisation& n) {
                                  if (n.mean != mean) return;
                                  n.eps = eps;
                                  n.rule = rule;
                                });
    }
  }
}

// Gives each element the divisor of another sum of squares: sum(x, row, column). Rescaling keeps the noise.
template <class Sum>
void regroup(Result& result, const Normalisation& norm, Sum sum) {
  if (result.input.cols() != norm.width) return;  // in a traced model, one site may have several shapes
  const Matrix squares = result.input.cwiseAbs2();
  for (Index t = 0; t < squares.rows(); ++t) {
    for (Index first = 0; first < squares.cols(); first += norm.group) {
      const double right = norm.divisor(squares.row(t).segment(first, norm.group).sum());
      for (Index c = first; c < first + norm.group; ++c)
        result.value(t, c) *= right / norm.divisor(sum(squares, t, c));
    }
  }
}

// The same with one sum for a whole group: sum(x, row, its first column).
template <class Sum>
void regroup_whole(Result& result, const Normalisation& norm, Sum sum) {
  double of_group = 0;
  regroup(result, norm, [&](const Matrix& squares, Index t, Index c) {
    if (c % norm.group == 0) of_group = sum(squares, t, c);
    return of_group;
  });
}

// A kernel that finds head n at n · stride. In place, heads that it misses keep their input.
void propose_stride(Rivals& rivals, Site site, const Normalisation& norm, Index stride) {
  const Index d = norm.group;
  const auto start = [=](Index column, Index width) { return column / d * stride % width; };
  const std::string walks =
      fmt::format("{} steps {} channels from head to head, not {}", describe(site), stride, d);
  rivals.add<Result>(Cause::norm_axis, site, walks + ", to sum their squares", [=](Result& r) {
    regroup(r, norm, [&](const Matrix& squares, Index t, Index c) {
      return squares.row(t).segment(start(c, squares.cols()), d).sum();
    });
  });
  for (const bool in_place : {false, true}) {
    rivals.add<Result>(
        Cause::norm_axis, site, walks + (in_place ? ", in place" : ", to read them"),
        [=](Result& r, const LaneView& lane) {
          const Index width = r.input.cols();
          if (width != norm.width) return;
          if (in_place) r.value = r.input;
          for (Index t = 0; t < r.value.rows(); ++t) {
            for (Index c = 0; c < width && (!in_place || c / d * stride + d <= width); c += d) {
              Eigen::ArrayXd head = (in_place ? r.value : r.input).row(t).segment(start(c, width), d);
              double total = head.square().sum();
              lane.rounding.positive_sum(site, total, reference::elements(Eigen::ArrayXd(head.square())));
              head /= norm.divisor(total);
              if (std::ssize(norm.weight) >= d)
                head *= Eigen::ArrayXd::Map(norm.weight.data(), d) + norm.offset;
              lane.rounding.stored(site, reference::elements(head));
              r.value.row(t).segment(in_place ? start(c, width) : c, d) = head;
            }
          }
        });
  }
}

void propose_any_eps(Rivals& rivals, Site site, const Normalisation& norm) {
  const std::string name = describe(site);
  // The fitted number is ε in units of the norm's own, or where that is 0, of a usual one.
  const double unit = norm.eps > 0 ? norm.eps : kEpsilons[0];
  rivals.add_fit<Normalisation>(
      Cause::norm_eps, site, {0.1, 1, 10, 100, 1e4},
      [=](double factor) {
        return factor > 0
                   ? fmt::format("{} has an ε of about {:.3g}, not {:g}", name, unit * factor, norm.eps)
                   : "";
      },
      [unit](Normalisation& n, double factor) { n.eps = unit * std::max(factor, 0.0); });
}

// A factor on such an input is the same as another ε, so the two must be tried together. The residual stream
// is also read elsewhere, which tells them apart.
bool has_untraced_input(const Rivals& rivals, Site site) {
  const StageInfo& stage = rivals.stage(site);
  return std::ranges::any_of(stage.inputs, [&](TensorId id) {
    const StageInfo& input = rivals.of.evidence->schema.at(id);
    return !input.is_state() && input.role != Role::residual && !rivals.of.has_every_row(id.stage);
  });
}

// A statistic over the channels [first, end) of each group alone.
void propose_part(Rivals& rivals, const Call& op, Index first, Index end) {
  const Normalisation& norm = *op.norm;
  for (const bool of_those : {false, true}) {
    const double weight = of_those ? static_cast<double>(norm.group) / static_cast<double>(end - first) : 1;
    rivals.add<Result>(
        Cause::term_dropped, op.site,
        fmt::format("{} {} the squares of channels {} to {} alone, of its {}", describe(op.site),
                    of_those ? "averages" : "sums", first, end - 1, norm.group),
        [=](Result& r) {
          regroup_whole(r, norm, [=](const Matrix& squares, Index t, Index start) {
            return weight * squares.row(t).segment(start + first, end - first).sum();
          });
        });
  }
}

void propose_other_statistics(Rivals& rivals, const Call& op) {
  const Normalisation& norm = *op.norm;
  const Index n = norm.group;
  const auto add = [&](Cause cause, const std::string& what, const auto& sum) {
    rivals.add<Result>(cause, op.site, describe(op.site) + what,
                       [=](Result& r) { regroup_whole(r, norm, sum); });
  };
  const double terms = norm.mean ? static_cast<double>(n) : 1;
  add(Cause::activation, " divides by its statistic, without the root",
      [=](const Matrix& squares, Index t, Index start) {
        return terms * std::pow(squares.row(t).segment(start, n).sum() / terms + norm.eps, 2) -
               terms * norm.eps;
      });
  add(Cause::activation, " takes the absolute values, not the squares",
      [=](const Matrix& squares, Index t, Index start) {
        return std::pow(squares.row(t).segment(start, n).cwiseSqrt().sum(), 2) / terms;
      });
  add(Cause::wrong_row, " gives every token the statistic of the step's first",
      [=](const Matrix& squares, Index, Index start) { return squares.row(0).segment(start, n).sum(); });
  add(Cause::wrong_row, " gives each token the statistic of the one before",
      [=](const Matrix& squares, Index t, Index start) {
        return squares.row(std::max<Index>(t - 1, 0)).segment(start, n).sum();
      });
  for (const DType type : {DType::bf16, DType::f16}) {
    for (const bool rounded_terms : {false, true}) {
      add(Cause::precision, fmt::format(" keeps its running sum of squares in {}", info(type).name),
          [=](const Matrix& squares, Index t, Index start) {
            double total = 0;
            for (double term : squares.row(t).segment(start, n)) {
              if (rounded_terms) round_to(type, {&term, 1});
              total += term;
              round_to(type, {&total, 1});
            }
            return total;
          });
    }
  }
  std::set<std::pair<Index, Index>> parts{{n / 2, n}, {0, n / 2}, {0, n / 4}, {0, 3 * n / 4}};
  for (Index count = 1; count < n; count *= 2)
    parts.insert({{0, n - count}, {count, n}, {0, count}, {0, n - n % count}});
  for (const auto& [first, end] : parts) {
    if (end - first > 1 && end - first < n) propose_part(rivals, op, first, end);
  }
}

}  // namespace

void propose_other_norms(Rivals& rivals, const Call& op) {
  const Normalisation& norm = *op.norm;
  const std::string name = describe(op.site);
  const auto for_site_or_all = [&](std::optional<Site> site, const std::string& which) {
    if (!norm.centred) {
      rivals.add<Normalisation>(Cause::activation, site, which + " subtracts the mean, as LayerNorm does",
                                [mean = norm.mean](Normalisation& n) { n.centred |= n.mean == mean; });
    }
    if (!norm.weight.empty()) {
      rivals.add<Normalisation>(Cause::term_dropped, site, which + " does not apply its weight",
                                [](Normalisation& n) { n.weight.clear(); });
    }
  };
  for_site_or_all(op.site, name);
  if (rivals.is_first_untapped(op.site, Role::norm)) for_site_or_all(std::nullopt, "every norm");

  if (!has_untraced_input(rivals, op.site)) propose_any_eps(rivals, op.site, norm);
  if (!norm.weight.empty()) {
    rivals.add<Result>(Cause::update_order, op.site,
                       name + " applies its weight before it takes the statistic",
                       [norm](Result& r, const LaneView& lane) {
                         if (r.input.cols() != norm.width) return;
                         Normalisation bare = norm;
                         bare.weight.clear();
                         Matrix x = r.input;
                         const Index size = std::ssize(norm.weight);
                         Matrix::Map(x.data(), x.size() / size, size).array().rowwise() *=
                             Eigen::RowVectorXd::Map(norm.weight.data(), size).array() + norm.offset;
                         r.value = normalised(lane, bare, x);
                       });
  }
  if (!norm.centred && norm.bias.empty()) propose_other_statistics(rivals, op);
}

void propose(Rivals& rivals, Site site, const Normalisation& norm) {
  propose_settings(rivals, site, norm);
  if (has_untraced_input(rivals, site)) propose_any_eps(rivals, site, norm);
  if (rivals.is_first_untapped(site, Role::norm)) propose_settings(rivals, std::nullopt, norm);
}

void propose_norm_axes(Rivals& rivals, Site site, const Normalisation& norm, const Matrix& input) {
  const std::string name = describe(site);
  const Index width = input.cols(), heads = width / norm.group, rows = input.rows();
  rivals.add<Result>(Cause::term_dropped, site, name + " is left out: it equals its input",
                     [](Result& r) { r.value = r.input; });
  for (Index group = 2; group <= width; ++group) {
    if (width % group != 0 || group == norm.group || (group < norm.group && norm.group / group > 32))
      continue;
    const std::string convention =
        rivals.convention_for(site, norm, [group](const Normalisation& n) { return n.group == group; });
    rivals.add<Normalisation>(
        Cause::norm_axis, site,
        fmt::format("{} normalises {} channels together, not {}{}", name, group, norm.group, convention),
        [group](Normalisation& n) { n.group = n.width % group == 0 ? group : n.group; });
  }
  if (rows > 1) {
    rivals.add<Result>(Cause::norm_axis, site, name + " normalises across tokens, not channels",
                       [=](Result& r) {
                         regroup(r, norm, [&](const Matrix& squares, Index, Index c) {
                           return squares.col(c).head(std::min(rows, squares.rows())).mean() *
                                  static_cast<double>(norm.group);
                         });
                       });
  }
  if (heads == 1) return;
  rivals.add<Result>(
      Cause::norm_axis, site,
      fmt::format("{} walks each head with a stride of {}, not 1: it mixes the heads", name, heads),
      [=](Result& r) {
        regroup(r, norm, [&](const Matrix& squares, Index t, Index c) {
          return Matrix::Map(&squares(t, 0), norm.group, heads).col(c % heads).sum();
        });
      });
  rivals.add<Result>(Cause::norm_axis, site, name + " normalises across heads, not within each",
                     [=](Result& r) {
                       regroup(r, norm, [&](const Matrix& squares, Index t, Index c) {
                         return Matrix::Map(&squares(t, 0), heads, norm.group).col(c % norm.group).mean() *
                                static_cast<double>(norm.group);
                       });
                     });
  for (const Index stride : {Index{0}, Index{1}, norm.group / 4, norm.group / 2, 2 * norm.group})
    propose_stride(rivals, site, norm, stride);
}

}  // namespace firstdiff
