#include "harness/judge/quantiser.h"

#include <algorithm>
#include <cmath>

namespace firstdiff {
namespace {

using reference::Index;
using reference::Matrix;

// Two ends of a block that are this close in size may have changed places in the engine.
constexpr double kEndsInDoubt = 0.9;
// A scale that is not known may be meant for values this much larger than a head's.
constexpr double kDynamicHeadroom = 256;

// One value of a block.
struct Cell {
  QuantisedValue result;
  double centre = 0;     // the source, or the largest value that there is
  double half_step = 0;  // between the levels on either side
  double further = 0;    // how much more a right quantiser may move it
  double scaled = 0;     // the most that scale · level can be
};
using Run = std::span<const double>;
using Cells = std::span<Cell>;

double as_f16(double x) {
  round_to(DType::f16, {&x, 1});
  return x;
}

double level_of(double steps, double lowest, double highest) {
  return std::isnan(steps) ? 0 : std::clamp(std::floor(steps + 0.5), lowest, highest);
}

double extreme_of(Run x) {
  return std::ranges::max(x, {}, [](double value) { return std::abs(value); });
}

// ggml keeps a block's scale as f16, but has chosen the levels before it rounds that. `value` is the most
// that scale · level can be.
double f16_error(double value, double levels) {
  const Roundoff r = roundoff(DType::f16);
  return r.u * std::abs(value) + r.t * levels;
}

void to_float8(const Quantiser& quantiser, size_t block, Run x, Cells cells) {
  const Float8 type = float8_of(quantiser);
  const bool is_known = !quantiser.scales.empty();
  const double scale = is_known ? quantiser.scales[block % quantiser.scales.size()]
                                : std::max(std::abs(extreme_of(x)) / type.largest, 1e-300);
  for (size_t i = 0; i < x.size(); ++i) {
    const double clamped = std::clamp(x[i] / scale, -type.largest, type.largest);
    double level = clamped;
    round_to(type.type, {&level, 1});
    // The step doubles at a power of two, which the engine's input may have passed.
    const auto half_step_at = [&](double size) {
      return scale * std::max(type.t, type.u * std::exp2(std::logb(size)));
    };
    const double half_step = half_step_at(std::abs(clamped));
    const double most = is_known ? half_step_at(1.02 * std::abs(clamped))
                                 : scale * (type.u * std::abs(clamped) + kDynamicHeadroom * type.t);
    cells[i] = {{level, scale}, scale * clamped, half_step, std::max(0.0, most - half_step), 0};
  }
}

void to_symmetric(const Quantiser& quantiser, Run x, Cells cells) {
  const double step = std::abs(extreme_of(x)) / 127;
  const bool is_ggml = quantiser.name == "q8_0";  // the others may hold their scale as an activation
  const double scale = is_ggml ? as_f16(step) : step;
  for (size_t i = 0; i < x.size(); ++i) {
    cells[i] = {{std::copysign(level_of(std::abs(x[i]) / step, 0, 127), x[i]), scale},
                x[i],
                step / 2,
                f16_error(std::abs(x[i]) + step / 2, 127),
                is_ggml ? 0 : std::abs(x[i])};
  }
}

// The other side has one level fewer, so a value there may be a whole step out.
void to_signed_max(const Quantiser& quantiser, Run x, Cells cells) {
  const double half = 1 << (quantiser.bits - 1), step = -extreme_of(x) / half, scale = as_f16(step);
  const auto [least, most] = std::ranges::minmax(x);
  for (size_t i = 0; i < x.size(); ++i) {
    const bool may_be_clipped = x[i] > 0 ? -least > kEndsInDoubt * most : most > kEndsInDoubt * -least;
    const double clipped = may_be_clipped ? std::abs(x[i]) - (half - 0.5) * std::abs(step) : 0;
    cells[i] = {{level_of(x[i] / step, -half, half - 1), scale},
                x[i],
                std::abs(step) / 2,
                std::max(0.0, clipped) + f16_error(std::abs(x[i]) + std::abs(step) / 2, half),
                0};
  }
}

void to_min_max(const Quantiser& quantiser, Run x, Cells cells) {
  const auto [least, most] = std::ranges::minmax(x);
  const double top = (1 << quantiser.bits) - 1, step = (most - least) / top;
  const double scale = as_f16(step), offset = as_f16(least);
  for (size_t i = 0; i < x.size(); ++i) {
    cells[i] = {{level_of((x[i] - least) / step, 0, top), scale, offset},
                x[i],
                step / 2,
                f16_error(x[i] - least + step / 2, top) + f16_error(least, 1),
                x[i] - least};
  }
}

// Levels count from the end of larger magnitude. The step is then changed by up to `share` of itself, so that
// a whole number of steps leads to zero, and that may leave the other end out of range. MLX's GPU kernel
// takes the largest value to be at least 0.
void to_affine(const Quantiser& quantiser, Run x, Cells cells) {
  const auto [least, most] = std::ranges::minmax(x);
  const double top = (1 << quantiser.bits) - 1, plain = std::max((most - least) / top, 1e-7);
  const double edge = std::abs(least) > std::abs(most) ? least : most,
               steps = std::nearbyint(std::abs(edge) / plain);
  const double scale = steps > 0 ? -edge / steps : -plain, offset = steps > 0 ? edge : 0;
  const double widest = std::max((std::max(most, 0.0) - least) / top, plain);
  const double share = 0.5 / std::max(1.0, std::abs(edge) / widest - 0.5);
  const bool in_doubt = std::min(std::abs(least), std::abs(most)) > kEndsInDoubt * std::abs(edge);
  for (size_t i = 0; i < x.size(); ++i) {
    const double far = in_doubt ? std::max(x[i] - least, most - x[i]) : std::abs(x[i] - edge);
    const double error = std::max(widest * (1 + share) / 2, far - top * plain * (1 - share));
    cells[i] = {{level_of((x[i] - offset) / scale, 0, top), scale, offset},
                x[i],
                plain / 2,
                error - plain / 2,
                2 * far};
  }
}

// The levels are chosen as if the extreme value were the lowest. The scale is then fitted to them by least
// squares, weighted by x². Each level is off by at most `gap`, which bounds how far the fit moves the scale.
void to_table(Run x, Cells cells) {
  const std::vector<double>& levels = quantisation_of(DType::iq4_nl)->levels;
  const double extreme = extreme_of(x), step = extreme / levels[0];
  const auto gap = [](double level) { return 6.5 + 0.06 * std::abs(level); };
  double along = 0, squares = 0, sway = -extreme * extreme * std::abs(levels[0]) * gap(levels[0]);
  for (size_t i = 0; i < x.size(); ++i) {
    const double level =
        std::ranges::min(levels, {}, [&](double each) { return std::abs(x[i] - step * each); });
    const double weight = x[i] * x[i];
    cells[i].result.level = level;
    along += weight * level * x[i];
    squares += weight * level * level;
    sway += weight * std::abs(level) * gap(level);
  }
  const double scale = squares > 0 ? as_f16(along / squares) : 0, share = squares > 0 ? sway / squares : 0;
  for (size_t i = 0; i < x.size(); ++i) {
    const double half_step = step == 0 ? 0 : gap(x[i] / step) * std::abs(step);
    cells[i] = {{cells[i].result.level, scale},
                x[i],
                half_step,
                std::max(share, 0.0) * (std::abs(x[i]) + half_step) +
                    f16_error(2 * (std::abs(x[i]) + half_step), 127),
                0};
  }
}

// Calls use(row, column, cell).
template <class Use>
void for_each_cell(const Quantiser& quantiser, const Matrix& x, Use use) {
  const Index block = std::min<Index>(quantiser.block, x.cols());
  std::vector<Cell> all(block);
  for (Index row = 0; row < x.rows(); ++row) {
    for (Index first = 0; first < x.cols(); first += block) {
      const Run run(&x(row, first), std::min(block, x.cols() - first));
      const Cells cells = Cells(all).first(run.size());
      // clang-format off
      switch (quantiser.rule) {
        case Quantiser::float8:     to_float8(quantiser, first / block, run, cells); break;
        case Quantiser::symmetric:  to_symmetric(quantiser, run, cells); break;
        case Quantiser::signed_max: to_signed_max(quantiser, run, cells); break;
        case Quantiser::min_max:    to_min_max(quantiser, run, cells); break;
        case Quantiser::affine:     to_affine(quantiser, run, cells); break;
        case Quantiser::table:      to_table(run, cells); break;
      }
      // clang-format on
      for (Index i = 0; i < std::ssize(cells); ++i) use(row, first + i, cells[i]);
    }
  }
}

// The orthonormal Walsh-Hadamard transform of each run, which is its own inverse.
Matrix hadamard(Matrix x, Index run) {
  if (run <= 1) return x;
  for (Index half = 1; half < run; half *= 2) {
    for (auto pair : Matrix::Map(x.data(), x.size() / (2 * half), 2 * half).rowwise()) {
      pair.head(half) += pair.tail(half);
      pair.tail(half) = pair.head(half) - 2 * pair.tail(half);
    }
  }
  return x / std::sqrt(static_cast<double>(run));
}

Matrix rms_of_runs(Matrix x, Index run) {
  for (auto each : Matrix::Map(x.data(), x.size() / run, run).rowwise())
    each.setConstant(each.norm() / std::sqrt(static_cast<double>(run)));
  return x;
}

class KeptCells : public Codec {
 public:
  KeptCells(const Quantiser& quantiser, const Matrix& x) : width_(x.cols()), values_(x.size()) {
    for_each_cell(quantiser, x, [&](Index row, Index column, const Cell& cell) {
      values_[row * width_ + column] = cell.result;
    });
    const int count = 1 << quantiser.bits;
    form_ = {.name = quantiser.name, .group = static_cast<int>(std::min<Index>(quantiser.block, width_))};
    form_.has_offsets = quantiser.rule == Quantiser::min_max || quantiser.rule == Quantiser::affine;
    if (quantiser.rule == Quantiser::float8) {
      form_.kind = Quantisation::floats;
      form_.levels = float8_levels(float8_of(quantiser).type);
    } else if (quantiser.rule == Quantiser::table) {
      form_ = *quantisation_of(DType::iq4_nl);
    } else {
      form_.levels = form_.has_offsets ? whole_levels(0, count - 1) : whole_levels(-count / 2, count / 2 - 1);
    }
  }

  void decode(int64_t line, int64_t first, std::span<double> out) const override {
    for (size_t i = 0; i < out.size(); ++i) out[i] = values_[line * width_ + first + i].value();
  }
  const Quantisation* quantisation() const override { return &form_; }
  void take_apart(int64_t line, int64_t first, std::span<QuantisedValue> out) const override {
    std::copy_n(values_.begin() + line * width_ + first, out.size(), out.begin());
  }

 private:
  Index width_;
  std::vector<QuantisedValue> values_;
  Quantisation form_;
};

}  // namespace

Float8 float8_of(const Quantiser& quantiser) {
  return quantiser.bits == 3 ? Float8{DType::f8_e4m3, 0x1p-4, 0x1p-10, 448}
                             : Float8{DType::f8_e5m2, 0x1p-3, 0x1p-17, 57344};
}

Quantiser quantiser_for(const NumberFormat& scaled_input) {
  const bool has_f16_scale =
      scaled_input.rule == NumberFormat::q8_0 || scaled_input.rule == NumberFormat::q8_1;
  if (scaled_input.element == NumberFormat::int8)
    return {has_f16_scale ? "q8_0" : "int8", Quantiser::symmetric, 8, scaled_input.block};
  const bool is_e4m3 = scaled_input.element == NumberFormat::e4m3;
  return {is_e4m3 ? "fp8_e4m3" : "fp8_e5m2", Quantiser::float8, is_e4m3 ? 3 : 2, scaled_input.block};
}

Matrix quantised(const Quantiser& quantiser, Matrix x) {
  x = hadamard(std::move(x), quantiser.rotation);
  for_each_cell(quantiser, x,
                [&](Index row, Index column, const Cell& cell) { x(row, column) = cell.result.value(); });
  return hadamard(std::move(x), quantiser.rotation);
}

TensorView quantised_view(const Quantiser& quantiser, const Matrix& x) {
  return {DType::f64, {x.rows(), x.cols()}, {}, std::make_shared<KeptCells>(quantiser, x)};
}

Matrix steps_times(const Quantiser& quantiser, Matrix x, const Matrix& factors) {
  x = hadamard(std::move(x), quantiser.rotation);
  // A value under half a step becomes zero, unless there is an offset. So it errs by no more than its size.
  for_each_cell(quantiser, x, [&](Index row, Index column, const Cell& cell) {
    const bool has_zero = cell.result.offset == 0 && quantiser.rule != Quantiser::table;
    x(row, column) = factors(row, column) *
                     (has_zero ? std::min(cell.half_step, 2 * std::abs(cell.centre)) : cell.half_step);
  });
  return hadamard(std::move(x), quantiser.rotation);
}

Matrix sizes_on_the_way(const Quantiser& quantiser, const Matrix& x) {
  if (quantiser.rotation > 1) return rms_of_runs(x, quantiser.rotation);
  Matrix sizes = Matrix::Zero(x.rows(), x.cols());
  if (quantiser.rule == Quantiser::min_max || quantiser.rule == Quantiser::affine)
    for_each_cell(quantiser, x, [&](Index row, Index column, const Cell& cell) {
      sizes(row, column) = cell.result.scale * cell.result.level;
    });
  return sizes;
}

Matrix nearest_quantised(const Quantiser& quantiser, DType type, Matrix x, const Matrix& engine,
                         Matrix& reach) {
  // Scales are worked out in f32 at best, in several steps.
  const double u = roundoff(type).u + 4 * roundoff(DType::f32).u, t = roundoff(type).t;
  x = hadamard(std::move(x), quantiser.rotation);
  Matrix excess = hadamard(engine, quantiser.rotation), shared = Matrix::Zero(x.rows(), x.cols());
  // A rotated value has a part of the roundings of all the others.
  if (quantiser.rotation > 1) shared = 2 * rms_of_runs(x, quantiser.rotation);
  reach.resize(x.rows(), x.cols());
  for_each_cell(quantiser, x, [&](Index row, Index column, const Cell& cell) {
    const double moved = cell.half_step + cell.further,
                 size = std::max(std::abs(cell.centre), shared(row, column));
    const double most =
        moved + u * (2 * size + 3 * moved + cell.scaled + std::abs(cell.result.offset)) + 2 * t;
    const double error = excess(row, column) - cell.centre;
    reach(row, column) = most;
    excess(row, column) = std::abs(error) <= most ? 0 : error - std::copysign(most, error);
  });
  Matrix nearest = engine - hadamard(std::move(excess), quantiser.rotation);
  // Beside a value that is not finite, nothing is nearest.
  if (!nearest.allFinite())
    nearest = nearest.array().isFinite().select(nearest, hadamard(std::move(x), quantiser.rotation));
  return nearest;
}

}  // namespace firstdiff
