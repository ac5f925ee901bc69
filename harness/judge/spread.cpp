#include "harness/judge/spread.h"

#include <utility>

#include "core/simd.h"
#include "harness/judge/noise.h"

namespace firstdiff {
namespace {

using reference::elements;

// Turns a lane's values into the sums of squared errors, which were `before` if that is not null. Returns the
// error's projection on `direction`.
FIRSTDIFF_ALSO_AVX512 double square_errors(std::span<double> lane, const double* exact,
                                           const double* direction, const double* before) {
  double projection = 0;
  if (before) {
#pragma omp simd reduction(+ : projection)
    for (size_t i = 0; i < lane.size(); ++i) {
      const double error = lane[i] - exact[i];
      projection += error * direction[i];
      lane[i] = before[i] + error * error;
    }
  } else {
#pragma omp simd reduction(+ : projection)
    for (size_t i = 0; i < lane.size(); ++i) {
      const double error = lane[i] - exact[i];
      projection += error * direction[i];
      lane[i] = error * error;
    }
  }
  return projection;
}

}  // namespace

Spread::Spread(Check& check, DType type, const Matrix& direction, std::optional<Matrix> closed_form)
    : check_(check),
      type_(type),
      direction_(direction),
      is_final_(closed_form.has_value()),
      projections_(0, check.exact.rows()) {
  if (!closed_form) return;
  check.variance = std::move(*closed_form);
  add_rounding_variance(type, check.exact, check.variance);
}

void Spread::add(int lane, Matrix noisy) {
  if (is_final_) return;
  const std::lock_guard lock(mutex_);
  early_[lane] = std::move(noisy);
  for (; early_.contains(added_ + 1); ++added_) {
    Matrix next = std::move(early_.extract(added_ + 1).mapped());
    projections_.conservativeResize(added_ + 1, Eigen::NoChange);
    for (Index row = 0; row < next.rows(); ++row) {
      projections_(added_, row) =
          square_errors(elements(next.row(row)), check_.replayed().row(row).data(),
                        direction_.row(row).data(), added_ > 0 ? squares_.row(row).data() : nullptr);
    }
    squares_ = std::move(next);
  }
}

bool Spread::settle(int lanes, const std::function<bool(const Check&)>& enough) {
  if (settled_) return true;
  if (is_final_) return settled_ = enough(check_);
  at_least_one_rounding(type_, check_.exact, 1.0 / lanes, squares_, check_.variance);
  check_.projected_variance = projections_.colwise().squaredNorm() / lanes;
  settled_ = enough(check_);
  check_.variance = Matrix();
  if (settled_) finish();
  return settled_;
}

void Spread::finish() {
  if (std::exchange(is_final_, true)) return;
  at_least_one_rounding(type_, check_.exact, 1.0 / added_, squares_, squares_);
  check_.variance = std::move(squares_);
  check_.projected_variance = projections_.colwise().squaredNorm() / added_;
  check_.projections = std::move(projections_);
}

}  // namespace firstdiff
