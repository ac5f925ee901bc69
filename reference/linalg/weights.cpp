// Eigen packs both factors of each product, and with a few dozen tokens that takes as long as the arithmetic.
// Here the tokens are packed once, and weights are multiplied where they were decoded.
#include "reference/linalg/weights.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <memory>
#include <stdexcept>

#include "core/load_value.h"
#include "core/simd.h"
#include "reference/linalg/gemm.h"
#include "reference/linalg/parallel.h"
#include "reference/linalg/rough_product.h"

namespace firstdiff::reference {
namespace {

template <class T>
using Rows = Eigen::Matrix<T, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

constexpr Index kDepth = 1024;  // channels at a time, which are whole blocks of any type
constexpr Index kTileTokens = 96;
constexpr Index kTileRows = 8 * kStripRows, kTileElements = Index{1} << 17;  // the least, and the usual

// With the largest factor near 1, a float32 sum above this has lost nothing that matters to underflow.
constexpr float kLeastSoundSum = 1e-25F;

Index round_up(Index count, Index unit) { return (count + unit - 1) / unit * unit; }

template <class T>
using Strip =
    std::array<std::array<T, kDepth + kPanelWidth<T>>, kStripRows>;  // padded against cache conflicts

FIRSTDIFF_ALSO_AVX512 void widen_bf16(const uint8_t* in, std::span<float> out) {
#pragma omp simd
  for (size_t i = 0; i < out.size(); ++i) out[i] = load_bf16(in + 2 * i);
}

FIRSTDIFF_ALSO_AVX512 void narrow(const double* in, std::span<float> out) {
#pragma omp simd
  for (size_t i = 0; i < out.size(); ++i) out[i] = static_cast<float>(in[i]);
}

class Decoder {
 public:
  explicit Decoder(const Weights& weights)
      : stored_(weights.stored),
        row_bytes_(stored_.row_bytes()),
        depth_bytes_(byte_size(stored_.dtype, kDepth)) {
    const DType type = weights.rounded_to.value_or(DType::f64);
    if (!holds(type, stored_.dtype)) rounded_to_ = type;
  }

  // `channel` is a multiple of kDepth.
  void decode_row(Index row, Index channel, std::span<double> values) const {
    if (stored_.codec) {
      stored_.decode(row, channel, values);
    } else {
      decode(stored_.dtype, stored_.bytes.subspan(offset(row, channel)), values);
    }
    if (rounded_to_ != DType::f64) round_to(rounded_to_, values);
  }

  void decode_row(Index row, Index channel, std::span<float> values) const {
    if (!stored_.codec && stored_.dtype == DType::bf16 && rounded_to_ == DType::f64 &&
        offset(row, channel) + 2 * std::ssize(values) <= std::ssize(stored_.bytes))
      return widen_bf16(reinterpret_cast<const uint8_t*>(&stored_.bytes[offset(row, channel)]), values);
    alignas(64) std::array<double, kDepth> wide;
    decode_row(row, channel, std::span(wide).first(values.size()));
    narrow(wide.data(), values);
  }

  // The processor does not foresee pieces that are a whole row apart.
  void prefetch(Index row, Index channel) const {
    const Index first = offset(row, channel),
                end = std::min<Index>(first + depth_bytes_, std::ssize(stored_.bytes));
    for (Index at = first; at < end; at += 64) __builtin_prefetch(&stored_.bytes[at], 0, 2);
  }

 private:
  Index offset(Index row, Index channel) const { return row * row_bytes_ + channel / kDepth * depth_bytes_; }

  const TensorView& stored_;
  Index row_bytes_, depth_bytes_;
  DType rounded_to_ = DType::f64;
};

// Some tokens as Gemm::Strip takes them, for each run of kDepth channels.
template <class T>
class Panels {
 public:
  static constexpr Index kWidth = kPanelWidth<T>;

  // Each token is divided by its unit. They are all 1 for float64.
  Panels(const Block& x, const Eigen::VectorXd& units)
      : tokens_(x.rows()),
        lines_(std::make_unique_for_overwrite<Line[]>(round_up(tokens_, kWidth) / kWidth * x.cols())) {
    Line* out = lines_.get();
    for (Index channel = 0; channel < x.cols(); channel += kDepth) {
      const Index depth = std::min(kDepth, x.cols() - channel);
      for (Index first = 0; first < tokens_; first += kWidth, out += depth) {
        if (first + kWidth > tokens_) std::fill_n(out, depth, Line{});
        for (Index t = first; t < std::min(first + kWidth, tokens_); ++t) {
          const double *in = x.row(t).data() + channel, factor = 1 / units[t];
          for (Index k = 0; k < depth; ++k) out[k][t - first] = static_cast<T>(factor * in[k]);
        }
      }
    }
    if (tokens_ == 1 && std::is_same_v<T, double>) lone_ = x.data();
  }

  Rows<T> zero_sums(Index rows) const {
    return Rows<T>::Zero(round_up(rows, kStripRows), round_up(tokens_, kWidth));
  }

  void add(Rows<T>& sums, Index row, const Strip<T>& strip, Index channel, Index depth) const {
    const Strided<T> y{&sums(row, 0), kStripRows, tokens_, sums.cols()};
    const Strided<const T> w{strip[0].data(), kStripRows, depth, std::ssize(strip[0])};
    const T* panels = lines_[channel * sums.cols() / kWidth].data();
    if constexpr (std::is_same_v<T, float>) {
      gemm().strip_f32(y, w, panels);
    } else if (lone_) {
      std::array<double, kStripRows> dots;
      gemm().times_transposed({dots.data(), 1, kStripRows, kStripRows}, {lone_ + channel, 1, depth, depth},
                              w);
      for (Index i = 0; i < kStripRows; ++i) sums(row + i, 0) += dots[i];
    } else {
      gemm().strip(y, w, panels);
    }
  }

 private:
  struct alignas(64) Line : std::array<T, kWidth> {};  // no load straddles two lines of the cache

  Index tokens_ = 0;
  std::unique_ptr<Line[]> lines_;
  const double* lone_ = nullptr;  // a single token, which would leave most of each vector empty
};

template <class T>
FIRSTDIFF_ALSO_AVX512 void square(const Strip<T>& strip, Index depth, Strip<float>& squares) {
  for (Index row = 0; row < kStripRows; ++row) {
#pragma omp simd
    for (Index i = 0; i < depth; ++i) squares[row][i] = static_cast<float>(strip[row][i] * strip[row][i]);
  }
}

// The columns that share a scale, as far as one strip can see them.
Index peak_group(const TensorView& stored) {
  const Quantisation* quantisation = stored.quantisation();
  return quantisation && quantisation->group > 0 && kDepth % quantisation->group == 0 ? quantisation->group
                                                                                      : kDepth;
}

template <class T>
FIRSTDIFF_ALSO_AVX512 void add_peaks(std::span<T> squares, size_t group, T share) {
  for (size_t first = 0; first < squares.size(); first += group) {
    const size_t end = std::min(first + group, squares.size());
    T peak = 0;
#pragma omp simd reduction(max : peak)
    for (size_t i = first; i < end; ++i) peak = squares[i] > peak ? squares[i] : peak;
#pragma omp simd
    for (size_t i = first; i < end; ++i) squares[i] += share * peak;
  }
}

// Calls use(the strip's first row in the tile, the strip, its first channel, its depth).
template <class T, class Use>
void for_each_strip(const Weights& weights, Index first, Index rows, Use use) {
  const Decoder decoder(weights);
  const Index channels = weights.stored.row_elements();
  alignas(64) Strip<T> strip;
  for (Index channel = 0; channel < channels; channel += kDepth) {
    const Index depth = std::min(kDepth, channels - channel);
    for (Index row = 0; row < rows; row += kStripRows) {
      const bool last = row + kStripRows >= rows;
      for (Index i = 0; i < kStripRows; ++i) {
        const auto values = std::span(strip[i]).first(depth);
        decoder.prefetch(first + i + (last ? 0 : row + kStripRows), last ? channel + kDepth : channel);
        if (row + i < rows) {
          decoder.decode_row(first + row + i, channel, values);
        } else {
          std::ranges::fill(values, 0);
        }
      }
      use(row, strip, channel, depth);
    }
  }
}

// Calls use(first row, rows). Threads share out the tiles. Each sum is taken in the same order whatever their
// number, so no result depends on it.
template <class Use>
void for_each_tile(const TensorView& stored, Use use) {
  const Index step = kTileRows * std::max<Index>(1, kTileElements / kTileRows / stored.row_elements());
  parallel_for((stored.rows() + step - 1) / step,
               [&](Index i) { use(i * step, std::min(step, stored.rows() - i * step)); });
}

// Calls use(first token, tokens).
template <class Use>
void for_each_group(const Matrix& x, const TensorView& stored, Use use) {
  if (x.rows() > 0 && x.cols() != stored.row_elements())
    throw std::invalid_argument("a product's factors do not fit");
  for (Index first = 0; first < x.rows(); first += kTileTokens)
    use(first, std::min(kTileTokens, x.rows() - first));
}

// What each token is divided by on its way into a T. For float32 that is a power of two near its largest
// value.
template <class T>
Eigen::VectorXd units_of(const Block& x) {
  if (std::is_same_v<T, double>) return Eigen::VectorXd::Ones(x.rows());
  return x.cwiseAbs().rowwise().maxCoeff().unaryExpr(
      [](double peak) { return std::isnormal(peak) ? std::ldexp(1.0, std::ilogb(peak)) : 1; });
}

// A tile's sums are [row, token], with padding.
template <class T>
void put_tile(const Rows<T>& sums, const Eigen::VectorXd& units, Eigen::Block<Matrix> y) {
  for (Index t = 0; t < y.rows(); ++t) {
    for (Index row = 0; row < y.cols(); ++row) y(t, row) = units[t] * sums(row, t);
  }
}

template <class T>
Matrix product_in(const Weights& weights, const Matrix& x) {
  Matrix y(x.rows(), weights.stored.rows());
  for_each_group(x, weights.stored, [&](Index token, Index tokens) {
    const Eigen::VectorXd units = units_of<T>(x.middleRows(token, tokens));
    const Panels<T> panels(x.middleRows(token, tokens), units);
    for_each_tile(weights.stored, [&](Index first, Index count) {
      Rows<T> sums = panels.zero_sums(count);
      for_each_strip<T>(weights, first, count,
                        [&](Index row, const Strip<T>& strip, Index channel, Index depth) {
                          panels.add(sums, row, strip, channel, depth);
                        });
      put_tile(sums, units, y.block(token, first, tokens, count));
    });
  });
  return y;
}

// A variance needs few digits, so the product of squares is in float32 wherever that range will do.
template <class T>
Matrix product_and_squares(const Weights& weights, const Matrix& x, const Matrix& squares, double of_peak,
                           Matrix& y_squares) {
  const TensorView& stored = weights.stored;
  const Index group = of_peak > 0 ? peak_group(stored) : 0;
  Matrix y(x.rows(), stored.rows());
  y_squares.resizeLike(y);
  for_each_group(x, stored, [&](Index token, Index tokens) {
    const auto own = squares.middleRows(token, tokens);
    const Eigen::VectorXd units = units_of<T>(x.middleRows(token, tokens)),
                          square_units = units_of<float>(own);
    const Panels<T> panels(x.middleRows(token, tokens), units);
    const Panels<float> scaled(own, square_units);
    for_each_tile(stored, [&](Index first, Index count) {
      Rows<T> sums = panels.zero_sums(count);
      Rows<float> rough_sums = scaled.zero_sums(count);
      alignas(64) Strip<float> squared;
      for_each_strip<T>(weights, first, count,
                        [&](Index row, const Strip<T>& strip, Index channel, Index depth) {
                          square(strip, depth, squared);
                          for (auto& values : std::span(squared).first(group > 0 ? kStripRows : 0))
                            add_peaks(std::span(values).first(depth), group, static_cast<float>(of_peak));
                          panels.add(sums, row, strip, channel, depth);
                          scaled.add(rough_sums, row, squared, channel, depth);
                        });
      put_tile(sums, units, y.block(token, first, tokens, count));
      const auto rough = rough_sums.topLeftCorner(count, tokens);
      if (std::isfinite(rough.sum()) && rough.minCoeff() > kLeastSoundSum)
        return put_tile(rough_sums, square_units, y_squares.block(token, first, tokens, count));
      Matrix wide = weights.rows(first, count).cwiseAbs2();
      for (Index row = 0; row < count && group > 0; ++row) add_peaks(elements(wide.row(row)), group, of_peak);
      y_squares.block(token, first, tokens, count) = times_transposed(own, wide);
    });
  });
  return y;
}

}  // namespace

Matrix Weights::rows(Index first, Index count) const {
  if (first < 0 || count > stored.rows() - first) throw std::out_of_range("no such row of a weight matrix");
  Matrix tile(count, stored.row_elements());
  const Decoder decoder(*this);
  for (Index row = 0; row < count; ++row) decoder.decode_row(first + row, 0, elements(tile.row(row)));
  return tile;
}

Matrix Weights::apply(const Matrix& x) const { return product_in<double>(*this, x); }

Matrix Weights::apply(const Matrix& x, Matrix& squares, double of_peak) const {
  Matrix y_squares, y = product_and_squares<double>(*this, x, squares, of_peak, y_squares);
  squares = std::move(y_squares);
  return y;
}

Matrix rough_product(const Weights& weights, const Matrix& x) {
  if (x.rows() < 2 || weights.stored.dtype == DType::f64) return weights.apply(x);
  Matrix y = product_in<float>(weights, x);
  return std::isfinite(y.sum()) ? std::move(y) : weights.apply(x);
}

Matrix rough_product(const Weights& weights, const Matrix& x, Matrix& squares) {
  if (x.rows() < 2 || weights.stored.dtype == DType::f64) return weights.apply(x, squares);
  Matrix y_squares, y = product_and_squares<float>(weights, x, squares, 0, y_squares);
  squares = std::move(y_squares);
  return std::isfinite(y.sum()) ? std::move(y) : weights.apply(x);
}

bool may_be_rough(DType values, const TensorView& weights) {
  constexpr Index kFewestWeights = Index{1} << 18;
  return (values == DType::bf16 || values == DType::f16) &&
         weights.rows() * weights.row_elements() >= kFewestWeights;
}

}  // namespace firstdiff::reference
