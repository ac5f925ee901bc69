// Rivals for RoPE whose numbers are fitted or read off the tensor, and for the rotation's own arithmetic.
#include <fmt/format.h>

#include <cmath>
#include <complex>
#include <numbers>

#include "harness/diagnose/rival.h"

namespace firstdiff {
namespace {

using reference::elements;
using reference::Result;
using reference::Rotation;

void propose_fits(Rivals& rivals, std::optional<Site> site, const std::string& name, const Rotation& right) {
  // An angle is periodic, so the fit needs a start that is close already.
  std::vector<double> powers, ratios{1.0 / 3, 2.0 / 3, 0.75, 0.8, 0.9, 1.25, 1.5, 3};
  for (int i = 6; i <= 40; ++i) powers.push_back(0.05 * i);
  for (int i = -6; i <= 4; ++i) ratios.push_back(std::ldexp(1.0, i));
  rivals.add_fit<Rotation>(
      Cause::rope_layout, site, powers,
      [=, theta = right.theta](double power) {
        return fmt::format("{} has a base of about {:.4g}, where the model's is {:g}", name,
                           std::pow(theta, power), theta);
      },
      [](Rotation& r, double power) {
        const auto pairs = static_cast<double>(r.frequencies.size());
        for (size_t m = 0; m < r.frequencies.size(); ++m)
          r.frequencies[m] = std::pow(r.theta, -power * static_cast<double>(m) / pairs);
      });
  rivals.add_fit<Rotation>(
      Cause::rope_layout, site, ratios,
      [=](double ratio) { return fmt::format("{} scales its angles linearly, by {:.4g}", name, ratio); },
      [](Rotation& r, double ratio) {
        for (double& f : r.frequencies) f *= ratio;
      });
}

// `wrong` gives the result from the input and the angles.
template <class Wrong>
void propose_arithmetic(Rivals& rivals, const Call& op, Cause cause, const std::string& what, Wrong wrong) {
  Rotation whole = *op.rotation;
  whole.positions.clear();
  whole.ends.clear();
  for (const auto& s : rivals.of.window.segments(rivals.history())) {
    for (Index t = 0; t < s.rows; ++t) whole.positions.push_back(static_cast<double>(s.position + t));
    whole.ends.resize(whole.positions.size(), s.step_end());
  }
  const auto edit = [=](Result& r) {
    if (r.input.cols() % whole.head_size != 0 || r.input.rows() > std::ssize(whole.positions)) return;
    const Matrix angles = whole.angles();
    r.value += whole.amplitude *
               (wrong(whole, r.input) - whole.apply(r.input, angles.array().cos(), angles.array().sin()));
  };
  rivals.add<Result>(cause, op.site, describe(op.site) + what, edit);
  if (!rivals.is_first_untapped(op.site, Role::rotation)) return;
  rivals.add<Result>(cause, std::nullopt, "RoPE" + what, [edit](Result& r, const LaneView& lane) {
    if (lane.site.part.empty() && common_role(lane.site.stage) == Role::rotation) edit(r);
  });
}

void propose_wrong_turns(Rivals& rivals, const Call& op) {
  for (const DType type : {DType::bf16, DType::f16}) {
    for (const bool factors_too : {false, true}) {
      propose_arithmetic(rivals, op, Cause::precision, fmt::format(" has its angles in {}", info(type).name),
                         [=](Rotation r, const Matrix& x) {
                           if (factors_too) round_to(type, r.frequencies);
                           if (factors_too) round_to(type, r.positions);
                           Matrix angles = r.angles();
                           round_to(type, elements(angles));
                           return r.apply(x, angles.array().cos(), angles.array().sin());
                         });
    }
  }
  propose_arithmetic(rivals, op, Cause::rope_layout, " has its sine and cosine swapped",
                     [](const Rotation& r, const Matrix& x) {
                       return r.apply(x, r.angles().array().sin(), r.angles().array().cos());
                     });
  // `change` takes a pair's input and its right result, with the angle.
  const auto by_pair = [](auto change) {
    return [change](const Rotation& r, const Matrix& x) {
      const Matrix angles = r.angles();
      Matrix y = r.apply(x, angles.array().cos(), angles.array().sin());
      for (Index t = 0; t < x.rows(); ++t) {
        for (Index head = 0; head < x.cols(); head += r.head_size) {
          for (Index m = 0; m < angles.cols(); ++m) {
            const Index a = head + r.first + m * r.step, b = a + r.distance;
            change(x(t, a), x(t, b), y(t, a), y(t, b), angles(t, m));
          }
        }
      }
      return y;
    };
  };
  propose_arithmetic(rivals, op, Cause::rope_layout, " lacks the minus sign of its rotation",
                     by_pair([](double, double b, double& first, double&, double angle) {
                       first += 2 * b * std::sin(angle);
                     }));
  propose_arithmetic(rivals, op, Cause::update_order,
                     " turns in place: a pair's second channel reads the first one's result",
                     by_pair([](double a, double, double& first, double& second, double angle) {
                       second += (first - a) * std::sin(angle);
                     }));
}

// A loop over a token's channels must start its count of pairs anew with each head. The exponent's divisor
// may then be a head's size, the tensor's width or the model's.
void propose_count_across_heads(Rivals& rivals, const Call& op) {
  const Index hidden = rivals.of.evidence->schema.hidden(), size = op.rotation->head_size;
  if (op.rotation->theta <= 0 || op.value.cols() <= size) return;
  for (const Index divisor : {size, Index{0}, hidden}) {
    propose_arithmetic(rivals, op, Cause::rope_layout,
                       fmt::format(" counts its pairs on across the heads, and not from 0 in each{}",
                                   divisor == size ? "" : ", as if all were one head"),
                       [divisor](const Rotation& right, const Matrix& x) {
                         const auto pairs = static_cast<double>(right.frequencies.size());
                         const double power = static_cast<double>(right.head_size) /
                                              static_cast<double>(divisor > 0 ? divisor : x.cols());
                         Matrix y(x.rows(), x.cols());
                         for (Index head = 0; head < x.cols() / right.head_size; ++head) {
                           Rotation own = right;
                           for (size_t m = 0; m < own.frequencies.size(); ++m) {
                             const double share = static_cast<double>(m) / pairs;
                             own.frequencies[m] *=
                                 std::pow(own.theta, share - power * (static_cast<double>(head) + share));
                           }
                           const Matrix angles = own.angles();
                           y.middleCols(head * own.head_size, own.head_size) =
                               own.apply(x.middleCols(head * own.head_size, own.head_size),
                                         angles.array().cos(), angles.array().sin());
                         }
                         return y;
                       });
  }
}

// By row and pair: the engine's pair times the conjugate of the input's, in one head. Its argument is the
// angle by which the engine turned.
using Turns = Eigen::Matrix<std::complex<double>, Eigen::Dynamic, Eigen::Dynamic>;

Turns turns_of(const Rotation& r, const Matrix& x, const Matrix& y, Index head) {
  Turns turns(x.rows(), std::ssize(r.frequencies));
  for (Index t = 0; t < x.rows(); ++t) {
    for (Index m = 0; m < turns.cols(); ++m) {
      const Index a = head * r.head_size + r.first + m * r.step, b = a + r.distance;
      turns(t, m) = std::complex(y(t, a), y(t, b)) * std::complex(x(t, a), -x(t, b));
    }
  }
  return turns;
}

// From one token to the next, a pair turns by its frequency. Least squares over all positions then refines
// that.
void propose_any_frequencies(Rivals& rivals, const Call& op, const Turns& turns) {
  constexpr Index kLeastRows = 4;  // fewer would fit a wrong position as well
  if (turns.rows() < kLeastRows) return;
  const std::vector<double>& positions = op.rotation->positions;
  Parameters found(turns.cols());
  for (Index m = 0; m < turns.cols(); ++m) {
    found[m] = std::arg(turns.col(m).head(turns.rows() - 1).dot(turns.col(m).tail(turns.rows() - 1)));
    double sum = 0, weight = 0;
    for (Index t = 0; t < turns.rows(); ++t) {
      const double p = positions[t], size = std::abs(turns(t, m));
      sum += size * p * std::arg(turns(t, m) * std::polar(1.0, -found[m] * p));
      weight += size * p * p;
    }
    found[m] += weight > 0 ? sum / weight : 0;
  }
  // A scaling of the frequencies often brings a factor with it.
  const Matrix zeros = Matrix::Zero(turns.rows(), turns.cols());
  const double amplitude =
      turns.cwiseAbs().sum() / (op.input - op.rotation->apply(op.input, zeros, zeros)).squaredNorm();
  const Parameters& right = op.rotation->frequencies;
  const size_t middle = right.size() / 2;
  // Where the factor alone accounts for the error, the frequencies are not at fault.
  const Matrix error = rivals.target.engine() - op.value;
  const Matrix scaled =
      (op.value - op.rotation->apply(op.value, zeros, zeros)) * (amplitude / op.rotation->amplitude - 1);
  if ((error - scaled).squaredNorm() < error.squaredNorm() / 20) return;
  rivals
      .add<Rotation>(
          Cause::rope_layout, op.site,
          fmt::format(
              "{} turns at other frequencies: pairs 0 and {} at {:.4g} and {:.4g}, not {:.4g} and {:.4g}",
              describe(op.site), middle, found[0], found[middle], right[0], right[middle]),
          [found, amplitude](Rotation& r) {
            if (r.frequencies.size() != found.size()) return;
            r.frequencies = found;
            r.amplitude = amplitude;
            r.context = 0;
          })
      .loose = true;
}

// Each head of each token is turned for some whole position.
void propose_any_positions(Rivals& rivals, const Call& op, const std::vector<Turns>& by_head) {
  constexpr Index kLeastSearched = 1024, kMostWork = Index{1} << 30;
  const Rotation& right = *op.rotation;
  const Index rows = op.value.rows(), heads = std::ssize(by_head);
  const Index end = 2 * static_cast<Index>(right.positions.back()) + kLeastSearched;
  if (end * op.value.size() > kMostWork) return;
  Matrix found = Matrix::Zero(rows, heads), best = Matrix::Constant(rows, heads, -HUGE_VAL);
  Eigen::VectorXcd back(right.frequencies.size());
  for (Index p = 0; p < end; ++p) {
    for (Index m = 0; m < back.size(); ++m)
      back[m] = std::polar(1.0, -right.frequencies[m] * static_cast<double>(p));
    for (Index i = 0; i < found.size(); ++i) {
      const double fit = by_head[i % heads].row(i / heads).transpose().cwiseProduct(back).sum().real();
      if (fit > best(i)) std::tie(best(i), found(i)) = std::pair(fit, static_cast<double>(p));
    }
  }
  Index wrong = 0;
  while (wrong < found.size() && found(wrong) == right.positions[wrong / heads]) ++wrong;
  if (wrong == found.size()) return;
  Rival& rival = rivals.add<Result>(
      Cause::rope_position, op.site,
      fmt::format("{} uses other positions: the first is {:g} for {:g}, in head {}", describe(op.site),
                  found(wrong), right.positions[wrong / heads], wrong % heads),
      [found, right](Result& r, const LaneView& lane) {
        Rotation each = right;
        each.positions.assign(found.data(), found.data() + found.size());
        each.ends.clear();
        const auto by_head = [&](auto& x) { return Matrix::Map(x.data(), found.size(), right.head_size); };
        by_head(r.value) = reference::rotate(lane.rounding, lane.site, each, by_head(r.input));
      });
  // Position 0 comes near to any slow turn, so whole positions must fit to the last digit.
  rival.loose = rival.exact = true;
}

}  // namespace

void propose_other_rotations(Rivals& rivals, const Call& op) {
  propose_fits(rivals, op.site, describe(op.site), *op.rotation);
  if (rivals.is_first_untapped(op.site, Role::rotation))
    propose_fits(rivals, std::nullopt, "RoPE", *op.rotation);
  // A traced model's rotation makes the tables of angles, and its result is no rotated value.
  if (rivals.of.evidence->model.is_lazy() || op.value.size() == 0) return;
  propose_wrong_turns(rivals, op);
  propose_count_across_heads(rivals, op);
  if (!rivals.is_in_target(op.site)) return;
  std::vector<Turns> by_head(op.value.cols() / op.rotation->head_size);
  Turns all = Turns::Zero(op.value.rows(), std::ssize(op.rotation->frequencies));
  for (Index head = 0; head < std::ssize(by_head); ++head)
    all += by_head[head] = turns_of(*op.rotation, op.input, rivals.target.engine(), head);
  propose_any_frequencies(rivals, op, all);
  propose_any_positions(rivals, op, by_head);
}

}  // namespace firstdiff
