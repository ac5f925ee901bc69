#include "reference/linalg/gemm.h"

#include <Eigen/Core>
#include <cstring>

namespace firstdiff::reference {
namespace {

template <class T>
auto mapped(Strided<T> m) {
  using Dense = Eigen::Matrix<std::remove_const_t<T>, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
  return Dense::Map(m.data, m.rows, m.cols, Eigen::OuterStride<>(m.stride));
}

template <bool kTransposed>
void product(Strided<double> y, Strided<const double> a, Strided<const double> b) {
  if constexpr (kTransposed) {
    mapped(y).noalias() = mapped(a) * mapped(b).transpose();
  } else {
    mapped(y).noalias() = mapped(a) * mapped(b);
  }
}

template <class T>
using Packet = typename Eigen::internal::packet_traits<T>::type;
template <class T>
constexpr std::ptrdiff_t kPacketSize = sizeof(Packet<T>) / sizeof(T);

template <class T, int kPackets>
void add_block(T* sums, std::ptrdiff_t stride, Strided<const T> w, const T* x) {
  using namespace Eigen::internal;
  // A packet may fill a panel, and the second is then in the next.
  const std::ptrdiff_t second = kPacketSize<T> < kPanelWidth<T> ? kPacketSize<T> : w.cols * kPanelWidth<T>;
  Packet<T> block[kStripRows][kPackets]{};  // NOLINT(modernize-avoid-c-arrays): it must become registers
  for (std::ptrdiff_t k = 0; k < w.cols; ++k, x += kPanelWidth<T>) {
#pragma GCC unroll 6
    for (int row = 0; row < kStripRows; ++row) {
      const auto weight = pset1<Packet<T>>(w.data[row * w.stride + k]);
#pragma GCC unroll 2
      for (int i = 0; i < kPackets; ++i)
        block[row][i] = pmadd(ploadu<Packet<T>>(x + i * second), weight, block[row][i]);
    }
  }
#pragma GCC unroll 6
  for (int row = 0; row < kStripRows; ++row) {
#pragma GCC unroll 2
    for (int i = 0; i < kPackets; ++i) {
      T* at = sums + row * stride + i * kPacketSize<T>;
      pstoreu(at, padd(ploadu<Packet<T>>(at), block[row][i]));
    }
  }
}

template <class T>
void add_strip(Strided<T> sums, Strided<const T> w, const T* panels) {
  for (std::ptrdiff_t token = 0; token < sums.cols; token += 2 * kPacketSize<T>) {
    const T* x = panels + (token - token % kPanelWidth<T>)*w.cols + token % kPanelWidth<T>;
    if (sums.cols - token > kPacketSize<T>) {
      add_block<T, 2>(sums.data + token, sums.stride, w, x);
    } else {
      add_block<T, 1>(sums.data + token, sums.stride, w, x);
    }
  }
}

// Eigen's own loop gives unaligned ends to std::exp, so the last bit would depend on the address.
void exponentiate(double* values, std::ptrdiff_t count) {
  using namespace Eigen::internal;
  constexpr std::ptrdiff_t kSize = kPacketSize<double>;
  const auto one_packet = [](double* at) { pstoreu(at, pexp(ploadu<Packet<double>>(at))); };
  for (; count >= kSize; values += kSize, count -= kSize) one_packet(values);
  if (count == 0) return;
  double rest[kSize]{};
  std::memcpy(rest, values, count * sizeof(double));
  one_packet(rest);
  std::memcpy(values, rest, count * sizeof(double));
}

}  // namespace

#ifndef FIRSTDIFF_GEMM
#define FIRSTDIFF_GEMM kBuiltInGemm
#endif
constinit const Gemm FIRSTDIFF_GEMM{product<false>, product<true>, add_strip<double>, add_strip<float>,
                                    exponentiate};

}  // namespace firstdiff::reference
