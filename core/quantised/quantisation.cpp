#include "core/quantised/quantisation.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/quantised/lattices.h"

namespace firstdiff {
namespace {

std::vector<double> with_negatives(std::span<const int8_t> magnitudes) {
  std::vector<double> levels(magnitudes.begin(), magnitudes.end());
  for (const int8_t magnitude : magnitudes) levels.push_back(-magnitude);
  std::ranges::sort(levels);
  return levels;
}

Quantisation describe_blocks(DType dtype) {
  using Q = Quantisation;
  const auto of = [&](Q::Kind kind, std::vector<double> levels, int group, bool has_offsets = false) {
    return Q{std::string(info(dtype).name), kind, std::move(levels), group, group > 0 ? 1 : 0, has_offsets};
  };
  const auto whole = [&](int first, int last, int group, bool has_offsets = false) {
    return of(Q::integers, whole_levels(first, last), group, has_offsets);
  };
  const std::vector<double> iq1{-1.125, -0.875, -0.125, 0.125, 0.875, 1.125};
  // clang-format off
  switch (dtype) {
    case DType::q1_0:    return of(Q::table, {-1, 1}, 128);
    case DType::q2_0:    return whole(-1, 2, 64);
    case DType::q4_0:    return whole(-8, 7, 32);
    case DType::q4_1:    return whole(0, 15, 32, true);
    case DType::q5_0:    return whole(-16, 15, 32);
    case DType::q5_1:    return whole(0, 31, 32, true);
    case DType::q8_0:    return whole(-128, 127, 32);
    case DType::q2_k:    return whole(0, 3, 16, true);
    case DType::q3_k:    return whole(-4, 3, 16);
    case DType::q4_k:    return whole(0, 15, 32, true);
    case DType::q5_k:    return whole(0, 31, 32, true);
    case DType::q6_k:    return whole(-32, 31, 16);
    case DType::tq1_0:
    case DType::tq2_0:   return whole(-1, 1, 256);
    case DType::iq1_s:   return of(Q::lattice, iq1, 32);
    case DType::iq1_m:   return of(Q::lattice, iq1, 16);
    case DType::iq2_xxs: return of(Q::lattice, with_negatives(lattice::kIq2Levels), 32);
    case DType::iq2_xs:
    case DType::iq2_s:   return of(Q::lattice, with_negatives(lattice::kIq2Levels), 16);
    case DType::iq3_xxs: return of(Q::lattice, with_negatives(lattice::kIq3XxsLevels), 32);
    case DType::iq3_s:   return of(Q::lattice, with_negatives(lattice::kIq3SLevels), 32);
    case DType::iq4_nl:
    case DType::iq4_xs:  return of(Q::table, {lattice::kIq4Levels.begin(), lattice::kIq4Levels.end()}, 32);
    case DType::mxfp4:   return of(Q::floats, e2m1_levels(), 32);
    case DType::nvfp4:   return of(Q::floats, e2m1_levels(), 16);
    case DType::f8_e4m3:
    case DType::f8_e5m2: return of(Q::floats, float8_levels(dtype), 0);
    case DType::f32: case DType::f16: case DType::bf16: case DType::f64: break;
  }
  // clang-format on
  return {};
}

}  // namespace

std::vector<double> whole_levels(int first, int last) {
  std::vector<double> levels(last - first + 1);
  std::iota(levels.begin(), levels.end(), first);
  return levels;
}

std::vector<double> e2m1_levels() { return {-6, -4, -3, -2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3, 4, 6}; }

std::vector<double> float8_levels(DType type) {
  std::vector<std::byte> codes(256);
  for (size_t code = 0; code < codes.size(); ++code) codes[code] = static_cast<std::byte>(code);
  std::vector<double> levels(codes.size());
  decode_blocks(type, codes, levels);
  std::erase_if(levels, [](double x) { return !std::isfinite(x) || (x == 0 && std::signbit(x)); });
  std::ranges::sort(levels);
  return levels;
}

const Quantisation* quantisation_of(DType dtype) {
  static const std::vector<Quantisation> kAll = [] {
    std::vector<Quantisation> all;
    all.reserve(kDTypeCount);
    for (int i = 0; i < kDTypeCount; ++i) all.push_back(describe_blocks(static_cast<DType>(i)));
    return all;
  }();
  return is_quantised(dtype) ? &kAll[static_cast<size_t>(dtype)] : nullptr;
}

}  // namespace firstdiff
