// One source for SSE2, AVX2, AVX-512 and NEON, in the compiler's vector types. Every sum is taken in an order
// that depends on the shapes alone.
//
// Nothing here may call an inline function of a library: the linker keeps one copy of each, which could be
// one that was compiled for a wider instruction set than the CPU has.
#include "reference/linalg/gemm.h"

#include <cstdint>
#include <cstring>

// GCC would otherwise load all of a block's factors first, and run out of registers.
#if defined(__aarch64__) && !defined(__clang__)
#pragma GCC optimize("no-schedule-insns")
#endif

// NOLINTBEGIN(modernize-avoid-c-arrays): they must become registers
namespace firstdiff::reference {
namespace {

using Size = std::ptrdiff_t;

// A block of sums has kStripRows rows of kBlockVectors. With one row of the other factor, it fills 15 of the
// 16 registers of SSE2 or AVX2, and 29 of NEON's 32.
#if defined(__AVX512F__)
constexpr int kVectorBytes = 64, kBlockVectors = 2;
#elif defined(__AVX__)
constexpr int kVectorBytes = 32, kBlockVectors = 2;
#elif defined(__aarch64__)
constexpr int kVectorBytes = 16, kBlockVectors = 4;
#else
constexpr int kVectorBytes = 16, kBlockVectors = 2;
#endif

template <class T>
struct VectorOf {
  using Type [[gnu::vector_size(kVectorBytes)]] = T;
};
template <class T>
using Vector = typename VectorOf<T>::Type;
template <class T>
constexpr Size kLanes = kVectorBytes / sizeof(T);

template <class V, class T>
V load(const T* at) {
  V values;
  std::memcpy(&values, at, sizeof values);
  return values;
}

template <class V, class T>
void store(T* at, V values) {
  std::memcpy(at, &values, sizeof values);
}

Size least(Size a, Size b) { return a < b ? a : b; }

// The second factor of a block. Its row k starts at `data + k * step`, and goes on in another panel after
// each kPanelWidth columns.
template <class T>
struct Columns {
  const T* data;
  Size step, to_next_panel;
};

// y = a b, or with `adds` y += a b, for kRows rows and kVectors vectors of y.
template <class T, int kRows, int kVectors>
void multiply_block(T* y, Size y_stride, Strided<const T> a, Columns<T> b, bool adds) {
  Vector<T> sums[kRows][kVectors]{};
  const T* line = b.data;
  for (Size k = 0; k < a.cols; ++k, line += b.step) {
    Vector<T> values[kVectors];
#pragma GCC unroll 8
    for (Size i = 0; i < kVectors; ++i) {
      const Size column = i * kLanes<T>;
      values[i] = load<Vector<T>>(line + column / kPanelWidth<T> * b.to_next_panel + column % kPanelWidth<T>);
    }
#pragma GCC unroll 6
    for (int row = 0; row < kRows; ++row) {
      const T factor = a.data[row * a.stride + k];
#pragma GCC unroll 8
      for (int i = 0; i < kVectors; ++i) sums[row][i] += factor * values[i];
    }
  }
#pragma GCC unroll 6
  for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 8
    for (int i = 0; i < kVectors; ++i) {
      T* at = y + row * y_stride + i * kLanes<T>;
      store(at, adds ? load<Vector<T>>(at) + sums[row][i] : sums[row][i]);
    }
  }
}

// The same for the columns of y from `first` on, which are taken in whole vectors.
template <class T, int kRows, int kVectors>
void multiply_strip(Strided<T> y, Strided<const T> a, Columns<T> b, bool adds, Size first = 0) {
  for (; y.cols - first > (kVectors - 1) * kLanes<T>; first += kVectors * kLanes<T>) {
    const T* from = b.data + first / kPanelWidth<T> * b.to_next_panel + first % kPanelWidth<T>;
    multiply_block<T, kRows, kVectors>(y.data + first, y.stride, a, {from, b.step, b.to_next_panel}, adds);
  }
  if constexpr (kVectors > 1) multiply_strip<T, kRows, kVectors / 2>(y, a, b, adds, first);
}

template <class T>
void add_strip(Strided<T> sums, Strided<const T> w, const T* panels) {
  multiply_strip<T, kStripRows, kBlockVectors>(sums, w, {panels, kPanelWidth<T>, w.cols * kPanelWidth<T>},
                                               true);
}

constexpr Size kWidth = kPanelWidth<double>, kDoubles = kLanes<double>;
constexpr Size kMostDepth = 128, kPackedValues = 2048;  // of b at a time, which stay in the L1 cache
constexpr Size kRowsAtOnce = 32 * kStripRows;           // of a, which stay in the L2 cache
static_assert(kPackedValues >= kMostDepth * 2 * kWidth);

template <class T>
Strided<T> part_of(Strided<T> m, Size row, Size column, Size rows, Size columns) {
  return {m.data + row * m.stride + column, least(rows, m.rows - row), least(columns, m.cols - column),
          m.stride};
}

// For any number of rows, and whole vectors of columns. One row gets a wider block, since each sum must wait
// for its last addition.
void multiply_vectors(Strided<double> y, Strided<const double> a, Columns<double> b, bool adds) {
  const auto strips = [&](Size rows, auto multiply) {
    for (; y.rows >= rows; y.rows -= rows, y.data += rows * y.stride, a.data += rows * a.stride)
      multiply(y, a, b, adds, 0);
  };
  strips(kStripRows, multiply_strip<double, kStripRows, kBlockVectors>);
  strips(4, multiply_strip<double, 4, kBlockVectors>);
  strips(2, multiply_strip<double, 2, 4>);
  strips(1, multiply_strip<double, 1, 8>);
}

// For any number of columns, of which those beyond the last whole vector are summed one at a time.
void multiply_part(Strided<double> y, Strided<const double> a, Columns<double> b, bool adds) {
  const Size whole = y.cols / kDoubles * kDoubles;
  multiply_vectors({y.data, y.rows, whole, y.stride}, a, b, adds);
  for (Size column = whole; column < y.cols; ++column) {
    const double* from = b.data + column / kWidth * b.to_next_panel + column % kWidth;
    for (Size row = 0; row < y.rows; ++row) {
      double sum = 0;
      for (Size k = 0; k < a.cols; ++k) sum += a.data[row * a.stride + k] * from[k * b.step];
      double& result = y.data[row * y.stride + column];
      result = adds ? result + sum : sum;
    }
  }
}

void pack(Strided<const double> b, double* panels) {
  const Size whole = b.cols / kWidth * kWidth;
  for (Size k = 0; k < b.rows; ++k) {
    const double* row = b.data + k * b.stride;
    for (Size first = 0; first < whole; first += kWidth)
      std::memcpy(panels + first * b.rows + k * kWidth, row + first, kWidth * sizeof(double));
    for (Size j = whole; j < b.cols; ++j) panels[whole * b.rows + k * kWidth + j - whole] = row[j];
  }
}

// Two rows by two columns at a time.
void pack_transposed(Strided<const double> b, double* panels) {
  using Two [[gnu::vector_size(16)]] = double;
  for (Size j = 0; j < b.rows; j += 2) {
    const double *one = b.data + j * b.stride, *other = j + 1 < b.rows ? one + b.stride : one;
    double* out = panels + j / kWidth * kWidth * b.cols + j % kWidth;
    Size k = 0;
#pragma GCC unroll 4
    for (; k + 2 <= b.cols; k += 2) {
      const Two u = load<Two>(one + k), v = load<Two>(other + k);
      store(out + k * kWidth, Two{u[0], v[0]});
      store(out + (k + 1) * kWidth, Two{u[1], v[1]});
    }
    if (k < b.cols) store(out + k * kWidth, Two{one[k], other[k]});
  }
}

// y[j] = a · b[j] for kRows rows of b.
template <int kRows>
void dot_rows(double* y, const double* a, Strided<const double> b) {
  Vector<double> sums[kRows]{};
  const Size whole = b.cols / kDoubles * kDoubles;
  for (Size k = 0; k < whole; k += kDoubles) {
#pragma GCC unroll 8
    for (int j = 0; j < kRows; ++j)
      sums[j] += load<Vector<double>>(a + k) * load<Vector<double>>(b.data + j * b.stride + k);
  }
#pragma GCC unroll 8
  for (int j = 0; j < kRows; ++j) {
    double sum = sums[j][0];
#pragma GCC unroll 8
    for (int i = 1; i < kDoubles; ++i) sum += sums[j][i];
    for (Size k = whole; k < b.cols; ++k) sum += a[k] * b.data[j * b.stride + k];
    y[j] = sum;
  }
}

template <bool kTransposed>
void packed_product(Strided<double> y, Strided<const double> a, Strided<const double> b) {
  alignas(64) double panels[kPackedValues];
  const Size depth = least(a.cols, kMostDepth), width = kPackedValues / depth / (2 * kWidth) * 2 * kWidth;
  for (Size row = 0; row < y.rows; row += kRowsAtOnce) {
    for (Size k = 0; k < a.cols; k += depth) {
      const Strided<const double> rows = part_of(a, row, k, kRowsAtOnce, depth);
      for (Size column = 0; column < y.cols; column += width) {
        if constexpr (kTransposed) {
          pack_transposed(part_of(b, column, k, width, depth), panels);
        } else {
          pack(part_of(b, k, column, depth, width), panels);
        }
        multiply_part(part_of(y, row, column, kRowsAtOnce, width), rows, {panels, kWidth, rows.cols * kWidth},
                      k > 0);
      }
    }
  }
}

// Packing b pays only if several strips of a use it.
void times(Strided<double> y, Strided<const double> a, Strided<const double> b) {
  if (y.rows > kStripRows && a.cols > 0) return packed_product<false>(y, a, b);
  for (Size k = 0; k == 0 || k < a.cols; k += kMostDepth)
    multiply_part(y, part_of(a, 0, k, a.rows, kMostDepth), {b.data + k * b.stride, b.stride, kWidth}, k > 0);
}

void times_transposed(Strided<double> y, Strided<const double> a, Strided<const double> b) {
  constexpr int kFewRows = 2, kTogether = kStripRows;
  if (y.rows > kFewRows && a.cols > 0) return packed_product<true>(y, a, b);
  for (Size j = 0, rows = 0; j < b.rows; j += rows) {
    rows = b.rows - j >= kTogether ? kTogether : 1;
    for (Size t = 0; t < y.rows; ++t) {
      (rows > 1 ? dot_rows<kTogether> : dot_rows<1>)(y.data + t * y.stride + j, a.data + t * a.stride,
                                                     part_of(b, j, 0, rows, b.cols));
    }
  }
}

// eˣ = 2ⁿ eʳ with |r| ≤ ln 2 / 2, where fourteen terms of the series leave 6·10⁻¹⁸. It is within a last
// place. Several vectors go together, since each step of the series waits for the one before.
template <int kVectors>
void exp_of(double* values) {
  using Doubles = Vector<double>;
  using Bits = Vector<uint64_t>;
  constexpr double kLog2E = 0x1.71547652b82fep0, kLn2High = 0x1.62e42feep-1, kLn2Low = 0x1.a39ef35793c76p-33;
  constexpr double kZeroBelow = -746, kInfiniteAbove = 710;
  // Adding this rounds to a whole number, and leaves it in the lowest bits, with two exponents' biases.
  constexpr double kShift = 0x1.8p52 + 2 * 1023;
  constexpr double kSeries[]{
      1.0 / 6227020800, 1.0 / 479001600, 1.0 / 39916800, 1.0 / 3628800, 1.0 / 362880, 1.0 / 40320, 1.0 / 5040,
      1.0 / 720,        1.0 / 120,       1.0 / 24,       1.0 / 6,       1.0 / 2,      1.0,         1.0};
  Doubles shifted[kVectors], r[kVectors], sum[kVectors];
#pragma GCC unroll 4
  for (int i = 0; i < kVectors; ++i) {
    auto x = load<Doubles>(values + i * kDoubles);
    x = x < kZeroBelow ? Doubles{} : x;  // masked scores are common, and an underflow is slow on some CPUs
    x = x > kInfiniteAbove ? Doubles{} + kInfiniteAbove : x;
    shifted[i] = x * kLog2E + kShift;
    const Doubles n = shifted[i] - kShift;
    r[i] = x - n * kLn2High - n * kLn2Low;
    sum[i] = Doubles{} + kSeries[0];
  }
#pragma GCC unroll 14
  for (size_t term = 1; term < sizeof kSeries / sizeof(double); ++term) {
#pragma GCC unroll 4
    for (int i = 0; i < kVectors; ++i) sum[i] = sum[i] * r[i] + kSeries[term];
  }
#pragma GCC unroll 4
  for (int i = 0; i < kVectors; ++i) {
    // 2ⁿ comes in two halves, since it may be out of range where the result is not.
    const auto both = reinterpret_cast<Bits>(shifted[i]);
    const Doubles result = sum[i] * reinterpret_cast<Doubles>(both >> 1 << 52) *
                           reinterpret_cast<Doubles>((both + 1) >> 1 << 52);
    double* at = values + i * kDoubles;
    store(at, load<Doubles>(at) < kZeroBelow ? Doubles{} : result);
  }
}

void exponentiate(double* values, Size count) {
  for (; count >= 4 * kDoubles; values += 4 * kDoubles, count -= 4 * kDoubles) exp_of<4>(values);
  for (; count >= kDoubles; values += kDoubles, count -= kDoubles) exp_of<1>(values);
  if (count == 0) return;
  double rest[kDoubles]{};
  std::memcpy(rest, values, count * sizeof(double));
  exp_of<1>(rest);
  std::memcpy(values, rest, count * sizeof(double));
}

}  // namespace

constinit const Gemm FIRSTDIFF_GEMM{times, times_transposed, add_strip<double>, add_strip<float>,
                                    exponentiate};

}  // namespace firstdiff::reference
// NOLINTEND(modernize-avoid-c-arrays)
