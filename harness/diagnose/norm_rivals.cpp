// Rivals for norms: the weight's offset, ε, and which values share a statistic.
#include <fmt/format.h>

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

}  // namespace

void propose(Rivals& rivals, Site site, const Normalisation& norm) {
  propose_settings(rivals, site, norm);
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
