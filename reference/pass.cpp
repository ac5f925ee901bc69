#include "reference/pass.h"

#include <numeric>
#include <utility>

#include "reference/given.h"
#include "reference/linalg/gemm.h"

namespace firstdiff::reference {

Matrix rotate(Rounding& rounding, Site site, Rotation rotation, Matrix x) {
  // A frequency is θ to a rounded power, so the exponent's error is magnified by ln f.
  for (double& frequency : rotation.frequencies) {
    const double exact = std::log(std::abs(frequency));
    double rounded = exact;
    rounding.angles(site, {&rounded, 1});
    if (frequency != 0) frequency *= std::exp(rounded - exact);
  }
  rounding.frequencies(site, std::span(rotation.frequencies));
  Matrix angles = rotation.angles();
  rounding.angles(site, elements(angles));
  Matrix cos = angles.array().cos(), sin = angles.array().sin();
  rounding.sine(site, angles, cos);
  rounding.sine(site, angles, sin);
  if (rotation.amplitude != 1) {
    for (Matrix* table : {&cos, &sin}) {
      *table *= rotation.amplitude;
      rounding.angles(site, elements(*table));
    }
  }
  rounding.stored(site, elements(cos));
  rounding.stored(site, elements(sin));
  rounding.stored(site, elements(x));  // each of the two products is rounded before they are added
  return rotation.apply(x, cos, sin);
}

Matrix Pass::finish(Site site, const Matrix& input, Matrix value) {
  edit(site, Result{value, input});
  rounding_.stored(site, by_token(value));
  // A fused kernel may have gone on with more bits than it showed, so a tapped value is not exact either.
  if (site.part.empty() && taps_.tap(site.stage, value)) rounding_.stored(site, by_token(value));
  return value;
}

Matrix Pass::linear(Site site, Linear linear, Matrix x) {
  if (!linear.scale.empty()) {
    const Parameters scale = std::exchange(linear.scale, {});
    rounding_.stored(site, by_token(x));  // a part of the multiplier may be applied to the input
    const Matrix y = this->linear({site.stage, "its product", site.branch}, std::move(linear), std::move(x));
    if (departs({site.stage, "the projection lacks its multiplier"}, Departure::scale)) return value(site, y);
    // An engine may hold the multiplier as an activation, or fold it into the weights before it rounds them.
    Matrix factors = Matrix::Map(scale.data(), 1, y.cols());
    Matrix ratio = Matrix::Constant(1, 1, scale[0] != 0 ? constant(site, scale[0]) / scale[0] : 1);
    rounding_.stored(site, elements(ratio));
    return value(site, y.array().rowwise() * (ratio(0, 0) * factors.row(0).array()));
  }
  edit(site, Product{linear, x});
  Matrix y = rounding_.product(site, linear, x);
  if (y.cols() == 0 && taps_.tap(site.stage, y)) {
    rounding_.stored(site, by_token(y));
    return y;
  }
  if (!linear.bias.empty()) {
    rounding_.stored(site, by_token(y));
    rounding_.parameters(site, std::span(linear.bias));
    y.rowwise() += Eigen::RowVectorXd::Map(linear.bias.data(), y.cols());
  }
  return finish(site, x, std::move(y));
}

Matrix Pass::normalise(Site site, Normalisation norm, const Matrix& x) {
  if (site.part.empty() && !taps_.needs(site.stage)) return given(*this, site.stage);
  norm.width = x.cols();
  edit(site, norm);
  Matrix y = x;
  Eigen::RowVectorXd squares(norm.group);
  for (auto group : Matrix::Map(y.data(), y.size() / norm.group, norm.group).rowwise()) {
    squares = group.cwiseAbs2();
    double total = squares.sum();
    rounding_.positive_sum(site, total, elements(squares));
    if (norm.centred) {
      // An engine may take the variance as mean(x²) - mean(x)², so the first sum's error stays.
      group.array() -= dot(site, group, Matrix::Ones(norm.group, 1))(0, 0) / static_cast<double>(norm.group);
      total = std::max(0.0, group.squaredNorm() + (total - squares.sum()));
    }
    double divisor = norm.divisor(total);
    rounding_.accumulated(site, {&divisor, 1});
    group /= divisor;
  }
  if (!norm.weight.empty()) {
    rounding_.stored(site, by_token(y));
    rounding_.parameters(site, std::span(norm.weight));
    const auto size = static_cast<Index>(norm.weight.size());
    Matrix::Map(y.data(), y.size() / size, size).array().rowwise() *=
        Eigen::RowVectorXd::Map(norm.weight.data(), size).array() + norm.offset;
  }
  if (!norm.bias.empty()) {
    rounding_.stored(site, by_token(y));
    rounding_.parameters(site, std::span(norm.bias));
    const auto size = static_cast<Index>(norm.bias.size());
    Matrix::Map(y.data(), y.size() / size, size).rowwise() += Eigen::RowVectorXd::Map(norm.bias.data(), size);
  }
  return finish(site, x, std::move(y));
}

Matrix Pass::norm(Site site, const Norm& norm, const Matrix& x) {
  return normalise(site,
                   {.group = norm.group_size(),
                    .weight = norm.weight,
                    .offset = norm.offset,
                    .eps = norm.eps,
                    .centred = norm.centred,
                    .bias = norm.bias},
                   x);
}

Matrix Pass::unit_length(Site site, Index head_size, double eps, const Matrix& x,
                         Normalisation::EpsRule rule) {
  return normalise(site, {.group = head_size, .mean = false, .eps = eps, .rule = rule}, x);
}

Matrix Pass::activate(Site site, Activation function, const Matrix& x) {
  edit(site, function);
  Matrix y = evaluate(function, x);
  if (function == Activation::relu) {
    Matrix near = x;
    rounding_.kink(site, near);
    y = evaluate(function, near);
  }
  rounding_.accumulated(site, by_token(y));  // library functions are not correctly rounded
  // The sigmoid may be computed as (1 + tanh(x / 2)) / 2, which cancels where x is very negative.
  if (function == Activation::softplus || function == Activation::sigmoid)
    rounding_.near_one(site, by_token(y));
  // These are x times such a gate, whose absolute error x magnifies. It also underflows before the product
  // does.
  if (function == Activation::silu || function == Activation::gelu || function == Activation::gelu_tanh) {
    Matrix error = Matrix::Zero(x.rows(), x.cols());
    rounding_.stored(site, by_token(error));
    rounding_.near_one(site, by_token(error));
    y += x.cwiseProduct(error);
  }
  rounding_.activated(site, function, x, y);
  return finish(site, x, std::move(y));
}

Matrix Pass::add(Site site, Matrix a, Matrix b, TermNames names) {
  edit(site, Terms{a, b, names});
  return finish(site, a, a + b);
}

Matrix Pass::softcap(Site site, double cap, const Matrix& x) {
  if (departs({site.stage, "the softcap is left out"}, Departure::function)) return value(site, x);
  cap = constant(site, cap, Constant::cap);
  const Matrix share = value({site.stage, "the softcap's argument"}, x / cap);
  return value(site, cap * activate({site.stage, "the softcap"}, Activation::tanh, share));
}

Matrix Pass::rotate(Site site, const Rope& rope, Index head_size, const Matrix& x, Index first) {
  Rotation rotation{.frequencies = rope.frequencies,
                    .theta = rope.theta,
                    .head_size = head_size,
                    .first = first,
                    .step = rope.interleaved ? 2 : 1,
                    .distance = rope.interleaved ? 1 : static_cast<Index>(rope.frequencies.size()),
                    .amplitude = constant(site, rope.amplitude),
                    .yarn = rope.yarn,
                    .context = rope.context,
                    .dynamic_factor = rope.dynamic_factor};
  for (size_t m = 0; m < rope.long_frequencies.size(); ++m)
    rotation.long_ratios.push_back(rope.long_frequencies[m] / rope.frequencies[m]);
  for (const Segment& segment : segments_) {
    for (Index t = 0; t < segment.rows; ++t)
      rotation.positions.push_back(static_cast<double>(segment.position + t));
    rotation.ends.resize(rotation.positions.size(), segment.step_end());
  }
  edit(site, rotation);
  return finish(site, x, reference::rotate(rounding_, site, std::move(rotation), x));
}

Matrix Pass::inner(Site site, const Matrix& x) {
  Matrix value = x;
  edit(site, Result{value, x});
  rounding_.accumulated(site, by_token(value));
  return value;
}

void Pass::softmax(Site site, std::span<double> scores) {
  if (scores.empty()) return;
  Softmax edited{scores};
  edit(site, edited);
  if (edited.done) return;
  auto p = Eigen::ArrayXd::Map(scores.data(), static_cast<Index>(scores.size()));
  p -= p.maxCoeff();
  gemm().exp(p.data(), p.size());
  rounding_.accumulated(site, scores);
  double total = p.sum();
  rounding_.positive_sum(site, total, scores);
  p /= total;
}

Matrix Pass::decay(Site site, Matrix log_decay) {
  for (const Segment& segment : segments_) rounding_.chunked(site, log_decay, segment);
  Matrix value = evaluate(Activation::exp, log_decay);
  rounding_.decays(site, elements(value));
  edit(site, Decay{value});
  return inner(site, value);
}

double Pass::constant(Site site, double value, Constant::Kind kind) {
  if (value != 1 || kind != Constant::factor) edit(site, Constant{kind, value});
  return value;
}

Matrix Pass::parameters(Site site, const Parameters& values, Index rows) {
  const Matrix stored = Matrix::Map(values.data(), rows, static_cast<Index>(values.size()) / rows);
  Matrix value = stored;
  edit(site, Result{value, stored});
  rounding_.parameters(site, elements(value));
  return value;
}

Matrix Pass::per_token(Site site, const Parameters& values) {
  return parameters(site, values).replicate(rows(), 1);
}

Matrix Pass::earlier(Site site, TensorId id) { return inner(site, taps_.earlier(id)); }

Routing Pass::route(Stage stage, const Matrix& scores, Matrix weights, int count, Groups groups) {
  Routing routing{count, Flags::Zero(scores.rows(), scores.cols()), {}, std::move(weights), groups};
  for (Index t = 0; t < scores.rows(); ++t) {
    const std::vector<Index> best = groups.ranking_within(groups.best(scores, t), scores, t);
    for (int i = 0; i < count; ++i) routing.taken(t, best[i]) = true;
  }
  routing.evaluated = routing.taken;
  taps_.route(stage, scores, routing);
  return routing;
}

Matrix Pass::pick(Site site, Slice slice, const Matrix& x) {
  edit(site, slice);
  Matrix value = slice.apply(x);
  edit(site, Result{value, x});
  return value;
}

HeadMap Pass::heads(Site site, HeadMap map) {
  edit(site, map);
  return map;
}

Mask Pass::causal_mask(Site site, const Segment& segment, Index reach, bool chunked) {
  Mask mask{segment,
            segment.position + segment.rows,
            std::vector<Index>(segment.rows),
            std::vector<Index>(segment.rows),
            reach,
            0,
            chunked};
  std::iota(mask.end.begin(), mask.end.end(), segment.position + 1);
  for (Index t = 0; t < segment.rows && reach > 0; ++t)
    mask.begin[t] = chunked ? (mask.end[t] - 1) / reach * reach : std::max<Index>(0, mask.end[t] - reach);
  edit(site, mask);
  return mask;
}

bool Pass::departs(Site site, Departure::Kind kind) {
  Departure departure{kind};
  edit(site, departure);
  return departure.taken;
}

Block Pass::extend_cache(Stage state, const Segment& segment, const Matrix& x) {
  Matrix rows = x.middleRows(segment.first, segment.rows);
  rounding_.stored_in_cache(state, segment, rows);  // the old ones are copies
  if (segment.appends) return taps_.append(state, segment, std::move(rows));
  Matrix& cache = caches_[state] = taps_.load(state, segment);
  cache.conservativeResize(cache.rows() + rows.rows(), rows.cols());
  cache.bottomRows(rows.rows()) = rows;
  edit(state, StateWritten{segment, cache});
  const bool replaced = taps_.store(state, segment, cache);
  if (segment.rows > 0) edit(state, StateRead{segment, cache});
  if (segment.rows > 0 && replaced) rounding_.stored_in_cache(state, segment, cache);
  return cache;
}

Matrix Pass::extend_window(Stage state, const Segment& segment, const Matrix& x, Index keep) {
  Matrix past = taps_.load(state, segment);
  if (past.rows() == 0) past.setZero(keep, x.cols());
  if (segment.rows > 0) edit(state, StateRead{segment, past});
  Matrix all(past.rows() + segment.rows, x.cols());
  all.topRows(past.rows()) = past;
  all.bottomRows(segment.rows) = x.middleRows(segment.first, segment.rows);
  rounding_.stored(state, elements(all.bottomRows(segment.rows)));
  Matrix window = all.bottomRows(keep);
  edit(state, StateWritten{segment, window});
  taps_.store(state, segment, window);
  rounding_.stored(state, elements(all.topRows(keep)));
  return all;
}

Matrix Pass::load(Stage state, const Segment& segment, Index rows, Index width) {
  Matrix value = taps_.load(state, segment);
  if (value.rows() == 0) value.setZero(rows, width);
  if (segment.rows > 0) {
    edit(state, StateRead{segment, value});
    rounding_.stored(state, elements(value));
  }
  return value;
}

void Pass::store(Stage state, const Segment& segment, Matrix value) {
  edit(state, StateWritten{segment, value});
  taps_.store(state, segment, value);
}

}  // namespace firstdiff::reference
