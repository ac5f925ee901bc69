// docs/pytorch.md gives the reason for each rounding here that the built-in reference lacks.
#include "reference/traced/operations.h"

#include <cmath>
#include <map>
#include <stdexcept>
#include <utility>

namespace firstdiff::reference::traced {
namespace {

constexpr double kLeastExponent = -700;  // under this, exp is zero in every type

Matrix reshaped(Matrix x, Index columns) {
  x.resize(x.size() / columns, columns);  // Eigen keeps the elements if their number is the same
  return x;
}

Parameters parameters_of(const Node& node, size_t index) {
  return index < node.data.size() ? node.data[index].values() : Parameters();
}

class Operation {
 public:
  Operation(Pass& pass, Site site, const Node& node, const Rows& rows, std::vector<Matrix> operands)
      : pass_(pass), site_(site), node_(node), rows_(rows), in_(std::move(operands)) {}

  Matrix run() {
    switch (node_.op) {
      case Op::constant:
        return to_matrix(node_.data.at(0), node_.columns);
      case Op::table:
        return table();
      case Op::weight:
        return pass_.parameters(site_, parameters_of(node_, 0), node_.rows);
      case Op::positions:
        return positions();
      case Op::lookup:
        return lookup();
      case Op::subtract:
        in_[1] = -in_[1];
        return sum_of_two();
      case Op::add:
        return sum_of_two();
      case Op::multiply:
        return lacks(0, Departure::term)   ? finish(in_[1])
               : lacks(1, Departure::term) ? finish(in_[0])
                                           : finish(in_[0].cwiseProduct(in_[1]));
      case Op::divide:
        return lacks(1, Departure::scale) ? finish(in_[0]) : from_library(in_[0].cwiseQuotient(in_[1]));
      case Op::power:
        return lacks(1, Departure::function) ? finish(in_[0])
                                             : from_library(in_[0].binaryExpr(in_[1], [](double x, double p) {
                                                 return std::pow(x, p);
                                               }));
      case Op::maximum:
        return selected((in_[0].array().isNaN() || in_[0].array() > in_[1].array()).select(in_[0], in_[1]));
      case Op::less:
        return (in_[0].array() < in_[1].array()).cast<double>();
      case Op::equal:
        return (in_[0].array() == in_[1].array()).cast<double>();
      case Op::where:
        return selected((in_[0].array() != 0).select(in_[1], in_[2]));
      case Op::round:  // numbers: whether the source has no such cast
        if (site_.part.empty()) return finish(in_[0]);
        return number(0) != 0 ? in_chunk(in_[0]) : rounded(std::move(in_[0]));
      case Op::negate:
        return selected(-in_[0]);
      case Op::abs:
        return selected(in_[0].cwiseAbs());
      case Op::floor:
        return selected(in_[0].array().floor());
      case Op::sqrt:
        return from_library(in_[0].cwiseSqrt());
      case Op::log:
        return from_library(each(std::log));
      case Op::log1p:
        return near_one(each(std::log1p));
      case Op::exp:
        return exponential();
      case Op::expm1:
        return near_one(each(std::expm1));
      case Op::erf:
        return from_library(each(std::erf));
      case Op::sin:
        return sine(each(std::sin));
      case Op::cos:
        return sine(each(std::cos));
      case Op::activate:  // numbers: the Activation
        return pass_.activate(site_, static_cast<Activation>(number(0)), in_[0]);
      case Op::norm:
        return norm();
      case Op::rotate:
        return rotation();
      case Op::mask:
        return mask();
      case Op::share:
        return shared_heads();
      case Op::softmax:
        return softmax();
      case Op::sum:
        return sum();
      case Op::largest:
        return in_[0].rowwise().maxCoeff();
      case Op::cumsum:
        return running_sum();
      case Op::linear:  // data: the weight, and any bias
        return pass_.linear(site_, {node_.data.at(0), parameters_of(node_, 1)},
                            reshaped(std::move(in_[0]), node_.data[0].shape.at(1)));
      case Op::experts:
        return experts();
      case Op::product:
        return product();
      case Op::solve:
        return solution();
      case Op::choose:
        return choice();
      case Op::take:
        return taken();
      case Op::put:
        return put();
      case Op::copy:
        return pass_.value(site_, in_[0]);
      default:
        throw std::logic_error("a state is not an operation");
    }
  }

 private:
  Index number(size_t index) const { return static_cast<Index>(node_.numbers.at(index)); }
  Rounding& rounding() const { return pass_.rounding(); }
  Matrix each(double (*function)(double)) const { return in_[0].unaryExpr(function); }

  // Noise is a share of each value, and would turn a mask's infinities into NaN.
  static Matrix with_infinities(const Matrix& exact, Matrix noisy) {
    if (noisy.size() != exact.size() || std::isfinite(exact.sum())) return noisy;
    return (exact.array().isInf() && noisy.array().isNaN()).select(exact, noisy);
  }

  Matrix rounded(Matrix y) const {
    const Matrix exact = y;
    if (node_.held == Held::narrow) {
      rounding().stored(site_, elements(y));
    } else {
      rounding().angles(site_, elements(y));
    }
    return with_infinities(exact, std::move(y));
  }

  // Rounds a result where the source does, and always where it is a stage. Constants have no rivals.
  Matrix finish(const Matrix& y) const {
    if (site_.part.empty()) return with_infinities(y, pass_.value(site_, y));
    if (node_.held == Held::exact) return y;
    if (node_.is_static) return rounded(y);
    return with_infinities(y, node_.held == Held::narrow ? pass_.value(site_, y) : pass_.inner(site_, y));
  }

  // For a result that is one of the operands' values.
  Matrix selected(Matrix y) const { return site_.part.empty() ? finish(y) : std::move(y); }

  // Library functions are not correctly rounded.
  Matrix from_library(const Matrix& y) const {
    if (node_.held == Held::exact) return y;
    Matrix noisy = y;
    if (node_.is_static) {
      rounding().angles(site_, elements(noisy));
    } else {
      rounding().accumulated(site_, elements(noisy));
    }
    return finish(with_infinities(y, std::move(noisy)));
  }

  Matrix near_one(Matrix y) const {
    rounding().near_one(site_, elements(y));
    return from_library(y);
  }

  Matrix sine(Matrix y) const {
    rounding().sine(site_, in_[0], y);
    return from_library(y);
  }

  Matrix exponential() const {
    Matrix y = each(std::exp);
    rounding().decays(site_, elements(y));
    return from_library(y);
  }

  // Whether a rival leaves out an operand. A constant factor is not offered, since a fitted one covers it.
  bool lacks(size_t operand, Departure::Kind kind) const {
    return number(0) != 0 && pass_.departs({site_.stage, node_.place->without.at(operand)}, kind);
  }

  Matrix sum_of_two() {
    if (!node_.is_static && node_.held != Held::exact) pass_.edit(site_, Terms{in_[0], in_[1], {}});
    return finish(in_[0] + in_[1]);
  }

  // A buffer that the model computed in f32 as it loaded, and that an engine computes in its own way.
  // numbers: for sines and cosines, the largest angle; else 0.
  Matrix table() const {
    Matrix y = to_matrix(node_.data.at(0), node_.columns);
    const Matrix exact = y;
    // The error of an angle is in its sine, and that of an exponent is magnified by the logarithm.
    const Matrix cause = number(0) > 0
                             ? Matrix(Matrix::Constant(y.rows(), y.cols(), 2 * node_.numbers[0]))
                             : Matrix((y.array() == 0).select(0, y.array() * y.array().abs().log()));
    Matrix error = cause;
    rounding().angles(site_, elements(error));
    error -= cause;
    if (y.rows() == 1 || y.cols() == 1) {
      rounding().frequencies(site_, elements(y));
    } else {
      rounding().angles(site_, elements(y));
    }
    return with_infinities(exact, y + error);
  }

  std::vector<double> pass_positions() const {
    std::vector<double> all;
    for (const Segment& segment : pass_.segments()) {
      for (Index t = 0; t < segment.rows; ++t) all.push_back(static_cast<double>(segment.position + t));
    }
    return all;
  }

  // data: the tokens' positions, perhaps plus a constant
  Matrix positions() const {
    Matrix y = to_matrix(node_.data.at(0), node_.columns);
    const Segment& segment = *rows_.segment;
    Rotation rotation{.positions = pass_positions()};
    pass_.edit(site_, rotation);
    for (Index t = 0; t < segment.rows && segment.first + t < std::ssize(rotation.positions); ++t)
      y(rows_.past + t) += rotation.positions[segment.first + t] - static_cast<double>(segment.position + t);
    return y;
  }

  // operands: the rows' numbers. data: the table.
  Matrix lookup() const {
    const Weights table{node_.data.at(0), rounding().weight_type(site_)};
    Matrix y(in_[0].size(), table.stored.row_elements());
    for (Index t = 0; t < y.rows(); ++t) y.row(t) = table.rows(index_in(in_[0](t), table.stored.rows()), 1);
    return pass_.value(site_, y);
  }

  // A rival or a NaN may have made an index that is out of range.
  static Index index_in(double value, Index size) {
    return value >= 0 ? static_cast<Index>(std::min(value, static_cast<double>(size - 1))) : 0;
  }

  // numbers: the group, ε, whether it takes the mean of the squares, whether it centres, the weight's offset.
  // data: any weight, and any bias.
  Matrix norm() const {
    return pass_.normalise(site_,
                           {.group = number(0),
                            .mean = number(2) != 0,
                            .weight = parameters_of(node_, 0),
                            .offset = node_.numbers.at(4),
                            .eps = node_.numbers.at(1),
                            .centred = number(3) != 0,
                            .bias = parameters_of(node_, 1)},
                           in_[0]);
  }

  // The source's own sum, unless a rival or a convention changes the rotation.
  // operands: x·cos, turned x·sin, x. numbers: the head's size, whether pairs are neighbours, a factor, θ.
  // data: the frequencies.
  Matrix rotation() {
    if (rows_.segment) return sum_of_two();
    const Index pairs = number(0) / 2;
    const bool neighbours = number(1) != 0;
    const Rotation right{parameters_of(node_, 0), node_.numbers.at(3),    number(0),       0,
                         neighbours ? 2 : 1,      neighbours ? 1 : pairs, pass_positions()};
    Rotation edited = right;
    pass_.edit(site_, edited);
    if (edited == right) return finish(in_[0] + in_[1]);
    return finish(node_.numbers.at(2) * rotate(rounding(), site_, std::move(edited), in_[2]));
  }

  // operands: scores, as [head and token, the last positions]. numbers: the reach, and what a hidden one
  // becomes.
  Matrix mask() {
    const Segment& segment = *rows_.segment;
    const Index reach = number(0), tokens = rows_.past + segment.rows;
    const Mask mask = pass_.causal_mask(site_, segment, reach);
    *rows_.padding = mask.padding;
    Matrix& y = in_[0];
    const Index dropped = mask.length - y.cols();
    for (Index row = 0; row < y.rows(); ++row) {
      const Index t = row % tokens - rows_.past, own_end = segment.position + t + 1;
      const Index begin = t >= 0      ? mask.begin[t]
                          : reach > 0 ? own_end - reach
                                      : 0,
                  end = t >= 0 ? mask.end[t] : own_end;
      y.row(row).head(std::clamp<Index>(begin - dropped, 0, y.cols())).setConstant(node_.numbers.at(1));
      y.row(row).tail(std::clamp<Index>(mask.length - end, 0, y.cols())).setConstant(node_.numbers.at(1));
    }
    return std::move(y);
  }

  // operands: rows of shared heads. numbers: how many heads read how many of those.
  Matrix shared_heads() const {
    const HeadMap map = pass_.heads(site_, {static_cast<int>(number(0)), static_cast<int>(number(1))});
    Matrix y(in_[0].rows() / number(1) * number(0), in_[0].cols());
    for (Index row = 0; row < y.rows(); ++row)
      y.row(row) = in_[0].row(row / number(0) * number(1) + map.source(static_cast<int>(row % number(0))));
    return y;
  }

  Matrix softmax() {
    const Index padding = std::exchange(*rows_.padding, 0);
    std::vector<double> seen;
    for (auto row : in_[0].rowwise()) {
      const double least = row.maxCoeff() + kLeastExponent;
      const auto is_seen = [least](double score) { return !(score < least) && score != -INFINITY; };
      seen.clear();
      std::ranges::copy_if(row, std::back_inserter(seen), is_seen);
      seen.resize(seen.size() + padding);
      pass_.softmax(site_, seen);
      auto next = seen.begin();
      for (double& score : row) score = is_seen(score) ? *next++ : 0;
    }
    return finish(in_[0]);
  }

  Matrix sum() const {
    const Matrix& x = in_[0];
    if (node_.held == Held::exact) return x.rowwise().sum();
    if (x.minCoeff() < 0) return finish(pass_.dot(site_, x, Matrix::Ones(x.cols(), 1)));
    Matrix y = x.rowwise().sum();
    for (Index row = 0; row < x.rows(); ++row) rounding().positive_sum(site_, y(row), elements(x.row(row)));
    return finish(y);
  }

  // Negative terms are taken for log decays. An engine may multiply by each decay in turn instead, and where
  // a token repeats, it makes the same error in each: that of exp, and that of the product.
  Matrix running_sum() const {
    Matrix y = in_[0].transpose();
    if (node_.held != Held::exact && y.maxCoeff() <= 0) {
      Matrix factor = Matrix::Ones(1, y.cols());
      rounding().decays(site_, elements(factor));
      for (int step = 0; step < 2; ++step) rounding().accumulated(site_, elements(factor));
      y += (y.array() < 0).select((factor.array() - 1).replicate(y.rows(), 1), 0).matrix();
    }
    for (Index i = 1; i < y.rows(); ++i) {
      y.row(i) += y.row(i - 1);
      if (node_.held != Held::exact) rounding().accumulated(site_, elements(y.row(i)));
    }
    return finish(y.transpose());
  }

  // operands: rows, and each one's expert. data: the experts' matrices.
  Matrix experts() const {
    const TensorView& all = node_.data.at(0);
    const Index shift =
        pass_.departs({site_.stage, "each expert's matrices are those of the next one"}, Departure::mapping)
            ? 1
            : 0;
    std::map<Index, std::vector<Index>> rows;
    for (Index row = 0; row < in_[0].rows(); ++row)
      rows[(index_in(in_[1](row), all.rows()) + shift) % all.rows()].push_back(row);
    Matrix y(in_[0].rows(), all.shape.at(1));
    for (const auto& [expert, given] : rows) {
      Linear linear{all.slice_rows(expert, 1)};
      linear.weight.shape = {all.shape[1], all.shape.at(2)};
      y(given, Eigen::indexing::all) = pass_.linear({site_.stage, site_.part, Site::kUnshared}, linear,
                                                    in_[0](given, Eigen::indexing::all));
    }
    return y;
  }

  // The stage whose declaration covers products of activations.
  Site product_site() const {
    return {common_role(site_.stage) == Role::scan ? site_.stage : Stage::attn, site_.part};
  }

  // operands: matrices, one under the other, and as many more. numbers: how many, and whether the source has
  // them in f32.
  Matrix product() const {
    const Index count = number(0), rows = in_[0].rows() / count, terms = in_[0].cols();
    Matrix y(in_[0].rows(), in_[1].cols());
    for (Index i = 0; i < count; ++i) {
      const auto a = in_[0].middleRows(i * rows, rows), b = in_[1].middleRows(i * terms, terms);
      y.middleRows(i * rows, rows) = node_.is_static ? times(a, b) : pass_.dot(product_site(), a, b);
    }
    return number(1) != 0 ? in_chunk(std::move(y)) : finish(y);
  }

  // A factor or a result of a product that the source does in f32, and a kernel in the activations' type.
  Matrix in_chunk(Matrix y) const {
    if (node_.op != Op::round) pass_.edit(site_, Result{y, in_[0]});
    rounding().stored_in_chunk(site_, y);
    return y;
  }

  // Kernels store the inverse, and multiply by that. operands: lower triangular matrices, and right-hand
  // sides.
  Matrix solution() const {
    const Index size = in_[0].cols();
    Matrix y(in_[1].rows(), in_[1].cols());
    for (Index first = 0; first < y.rows(); first += size) {
      const auto a = in_[0].middleRows(first, size);
      const Eigen::VectorXd scale = a.diagonal().cwiseInverse();
      y.middleRows(first, size) = pass_.dot(product_site(), rounding().inverse(site_, scale.asDiagonal() * a),
                                            scale.asDiagonal() * in_[1].middleRows(first, size));
    }
    return in_chunk(std::move(y));
  }

  // The best columns of each row. numbers: how many rows in a run belong to one token, or 0 if that is not
  // known; and how many choices the block has made before.
  Matrix choice() {
    Matrix& scores = in_[0];
    const Segment& segment = *rows_.segment;
    if (node_.held == Held::exact) return best_columns(scores, node_.columns).cast<double>();
    scores = rounded(std::move(scores));
    Contest contest{{segment.id, number(1)}, scores, best_columns(scores, node_.columns)};
    for (Index row = 0; row < scores.rows(); ++row) {
      const Index t = number(0) > 0 ? row / number(0) % (rows_.past + segment.rows) - rows_.past : -1;
      contest.tokens.push_back(t < 0 ? -1 : segment.first + t);
    }
    pass_.taps().choose(contest);
    return contest.picks.cast<double>();
  }

  // operands: rows, and the columns to take of each. numbers: whether those are a choice's, best first.
  Matrix taken() const {
    Matrix y = in_[1];
    for (Index row = 0; row < y.rows(); ++row) {
      for (double& value : y.row(row)) value = in_[0](row, index_in(value, in_[0].cols()));
    }
    // What is taken may be weights, or logits of weights.
    if (number(0) != 0 && y.cols() > 1) {
      if (pass_.departs({site_.stage, "the last of a token's choices gets no weight"}, Departure::term))
        y.rightCols(1).setZero();
      if (pass_.departs({site_.stage, "the last of a token's choices is left out"}, Departure::term))
        y.rightCols(1).setConstant(-INFINITY);
    }
    return y;
  }

  // operands: rows, the columns to write in each, and the values. numbers: whether they are added.
  Matrix put() {
    for (Index row = 0; row < in_[1].rows(); ++row) {
      for (Index i = 0; i < in_[1].cols(); ++i) {
        double& value = in_[0](row, index_in(in_[1](row, i), in_[0].cols()));
        value = (number(0) != 0 ? value : 0) + in_[2](row, i);
      }
    }
    return number(0) != 0 ? finish(in_[0]) : std::move(in_[0]);
  }

  Pass& pass_;
  Site site_;
  const Node& node_;
  const Rows& rows_;
  std::vector<Matrix> in_;
};

}  // namespace

Matrix apply(Pass& pass, Site site, const Node& node, const Rows& rows, std::vector<Matrix> operands) {
  return reshaped(Operation(pass, site, node, rows, std::move(operands)).run(), node.columns);
}

}  // namespace firstdiff::reference::traced
