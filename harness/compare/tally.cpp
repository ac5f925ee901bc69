#include "harness/compare/tally.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>
#include <semaphore>

#include "core/interrupt.h"
#include "core/simd.h"

namespace firstdiff {
namespace {

constexpr int64_t kBlock = 1024;  // two of these, decoded, stay in the L1 cache
constexpr int64_t kDetailElements = 1 << 22;

void decode_at(DType type, const std::byte* row, int64_t first, std::span<double> out) {
  const int64_t size = info(type).block_bytes;
  decode(type, {row + first * size, out.size() * size}, out);
}

bool same_bytes(const RowPair& pair, int64_t first, size_t count) {
  const int64_t size = info(pair.a_type).block_bytes;
  return pair.a_type == pair.b_type &&
         std::memcmp(pair.a + first * size, pair.b + first * size, count * size) == 0;
}

template <class T>
FIRSTDIFF_ALSO_AVX2 double sum_of_squares(std::span<const std::byte> bytes) {
  std::array<T, 128 / sizeof(T)> sums{};  // so many that none waits for the one before
  const auto square = [&](size_t i) {
    T value;
    std::memcpy(&value, &bytes[i * sizeof(T)], sizeof(T));
    return value * value;
  };
  const size_t count = bytes.size() / sizeof(T), whole = count / sums.size() * sums.size();
  for (size_t i = 0; i < whole; i += sums.size()) {
#pragma omp simd
    for (size_t j = 0; j < sums.size(); ++j) sums[j] += square(i + j);
  }
  for (size_t i = whole; i < count; ++i) sums[0] += square(i);
  return std::reduce(sums.begin(), sums.end());
}

// Of as many values of A as `room` holds.
double squared_size(const RowPair& pair, int64_t first, std::span<double> room) {
  if (pair.a_type == DType::f32) {
    // A relative error is kept as a float, so those digits will do where the squares are in range.
    const double rough = sum_of_squares<float>({pair.a + first * sizeof(float), room.size() * sizeof(float)});
    if (rough > 1e-25 && std::isfinite(rough)) return rough;
  }
  decode_at(pair.a_type, pair.a, first, room);
  return sum_of_squares<double>(std::as_bytes(room));
}

double block_score(std::span<const double> a, std::span<const double> b, double max_abs, Bound bound) {
  if (max_abs == 0 || !std::isfinite(max_abs)) return max_abs;
  if (bound.rtol == 0) return max_abs / bound.atol;
  double score = 0;
  for (size_t i = 0; i < a.size(); ++i) {
    const double error = std::abs(b[i] - a[i]);
    if (error > score * bound.of(a[i])) score = error / bound.of(a[i]);
  }
  return score;
}

}  // namespace

bool DiffTally::add(const RowPair& pair, Bound bound) {
  const int64_t width = pair.width;
  std::array<double, kBlock> a_block, b_block;
  if (elements == 0) worst_row = pair.row;
  elements += width;
  bool same = true;
  for (int64_t first = 0; first < width; first += kBlock) {
    const size_t count = std::min(kBlock, width - first);
    const std::span a(a_block.data(), count), b(b_block.data(), count);
    // Equal bytes pass unless they are NaN, and the rest of the tensor needs only their size.
    if (const double size = same_bytes(pair, first, count) ? squared_size(pair, first, a) : NAN;
        std::isfinite(size)) {
      sums += {0, 0, size, size};
      continue;
    }
    same = false;
    decode_at(pair.a_type, pair.a, first, a);
    decode_at(pair.b_type, pair.b, first, b);
    const ErrorSums part = ErrorSums::of(b, a);
    sums += part;
    const double worst = block_score(a, b, part.max_abs, bound);
    if (is_worse(worst, score)) std::tie(score, worst_row) = std::pair(worst, pair.row);
    if (worst <= 1) continue;
    wrong_rows = {beyond == 0 ? pair.row : wrong_rows.first, pair.row + 1};
    for (size_t i = 0; i < count; ++i)
      beyond += a[i] == b[i] || (std::isfinite(a[i]) && std::abs(b[i] - a[i]) <= bound.of(a[i])) ? 0 : 1;
  }
  return same;
}

LogitShift logit_shift(const RowPair& pair) {
  std::vector<double> a(pair.width), b(pair.width);
  decode_at(pair.a_type, pair.a, 0, a);
  decode_at(pair.b_type, pair.b, 0, b);
  return LogitShift::of(b, a);
}

Detail detail_around(PairedTensor& tensor, int b_node, StageKind kind, int64_t worst_row, Bound bound) {
  const RowLayout layout = tensor.layout(b_node);
  const int64_t width = layout.width(), reach = kDetailElements / width / 2;
  const int64_t most = std::min(layout.rows, 2 * reach + 1) * width;
  // However many threads there are, few of them hold that much at once.
  static std::counting_semaphore<> large_ones(2);
  std::unique_ptr<std::counting_semaphore<>, void (*)(std::counting_semaphore<>*)> turn(
      nullptr, [](auto* held) { held->release(); });
  if (most > kDetailElements / 16) {
    while (!large_ones.try_acquire_for(std::chrono::milliseconds(20))) poll_interrupt();
    turn.reset(&large_ones);
  }
  std::vector<double> a, b, variance;
  a.reserve(most);
  b.reserve(most);
  std::optional<int64_t> first;
  const auto keep = [&](const RowPair& pair) {
    if (!first) first = pair.row;
    a.resize((pair.row - *first + 1) * width);
    b.resize(a.size());
    decode_at(pair.a_type, pair.a, 0, std::span(a).last(width));
    decode_at(pair.b_type, pair.b, 0, std::span(b).last(width));
  };
  if (layout.rows > 2 * reach) {
    tensor.visit(b_node, keep, {worst_row - reach, worst_row + reach + 1});
  } else {
    tensor.visit(b_node, keep);
  }
  if (bound.atol > 0 || bound.rtol > 0) {
    variance.reserve(a.size());
    for (const double value : a) variance.push_back(bound.of(value) * bound.of(value));
  }
  const int64_t head_width = kind == StageKind::accumulated ? width : layout.row.back();
  return Detail::of({b, a, variance, width, head_width, first.value_or(0)});
}

}  // namespace firstdiff
