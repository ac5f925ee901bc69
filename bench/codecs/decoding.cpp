// How fast one core decodes each type, in the pieces in which the reference's products ask for it.
#include <benchmark/benchmark.h>

#include <array>
#include <random>
#include <vector>

#include "core/dtype.h"

namespace firstdiff {
namespace {

// The bytes are random, so no branch on them is foreseen, but their scales are ordinary numbers.
void decoding(benchmark::State& state) {
  const auto dtype = static_cast<DType>(state.range(0));
  constexpr int64_t kPiece = 1024, kPieces = 256;
  const int64_t piece_bytes = byte_size(dtype, kPiece);
  std::vector<std::byte> bytes(kPieces * piece_bytes);
  std::mt19937 random(0);
  for (std::byte& byte : bytes) byte = static_cast<std::byte>((random() | 0x04) & ~0x40U);
  alignas(64) std::array<double, kPiece> values{};
  for ([[maybe_unused]] auto iteration : state) {
    for (int64_t piece = 0; piece < kPieces; ++piece) {
      decode(dtype, std::span(bytes).subspan(piece * piece_bytes), values);
      benchmark::DoNotOptimize(values);
    }
  }
  state.SetItemsProcessed(state.iterations() * kPieces * kPiece);
  state.SetLabel(std::string(info(dtype).name));
}
BENCHMARK(decoding)->DenseRange(0, kDTypeCount - 1)->MinTime(0.05);

}  // namespace
}  // namespace firstdiff
