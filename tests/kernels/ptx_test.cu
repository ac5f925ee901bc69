// Each PTX wrapper against the ISA. A layout that is wrong in both the kernels and the emulator would pass
// every emulated test, so these also run on a GPU.
#include "optimized/gpu/ptx.cuh"

#include <bit>
#include <random>

#include "optimized/gpu/overlap.cuh"
#include "optimized/gpu/streaming.cuh"
#include "optimized/tuned/tile.cuh"
#include "tests/sim/support.h"

namespace firstdiff::sim_test {
namespace {

using namespace gpu;
using Ptx = DeviceTest;

// Element (m, row, column) holds 64 m + 8 row + column. The rows lie in reverse, so only their addresses
// count.
template <bool kTransposed>
__global__ void load_numbered_matrices(unsigned* out) {
  uint16_t* row = dynamic_shared<uint16_t>() + (31 - threadIdx.x) * 8;
  for (int column = 0; column < 8; ++column) row[column] = threadIdx.x * 8 + column;
  __syncwarp();
  unsigned r[4];
  load_matrices<kTransposed>(r, row);
  for (int m = 0; m < 4; ++m) out[threadIdx.x * 4 + m] = r[m];
}

// A GPU that flushed subnormals would give the sum alone for each byte below 128.
__global__ void multiply_bytes(float* out) {
  const unsigned i = threadIdx.x % 4, word = (0xa5a5a5a5U & ~(255U << 8 * i)) | threadIdx.x << 8 * i;
  out[threadIdx.x] = add_byte_times(0x1p-69f, word, static_cast<int>(i), -0x1.8p64f) * 0x1p69f;
}

TEST_F(Ptx, EachByteMultipliesAsAFloat) {
  auto* out = allocate<float>(256);
  launch(multiply_bytes, 1, 256, 0, nullptr, out);
  std::vector<float> wanted(256);
  for (int byte = 0; byte < 256; ++byte) wanted[byte] = 1 - 1.5f * static_cast<float>(byte);
  EXPECT_EQ(download(out, 256), wanted);
}

TEST_F(Ptx, LdmatrixDealsRowsOrColumns) {
  for (const bool transposed : {false, true}) {
    auto* out = allocate<unsigned>(128);
    launch(transposed ? load_numbered_matrices<true> : load_numbered_matrices<false>, 1, 32, 512, nullptr,
           out);
    std::vector<unsigned> wanted;
    for (unsigned lane = 0; lane < 32; ++lane) {
      for (unsigned m = 0; m < 4; ++m) {
        const unsigned group = lane / 4, pair = lane % 4 * 2;
        const unsigned first = 64 * m + (transposed ? 8 * pair + group : 8 * group + pair);
        wanted.push_back(first | (first + (transposed ? 8 : 1)) << 16);
      }
    }
    EXPECT_EQ(download(out, 128), wanted) << transposed;
  }
}

// Small integers, exact in every type, and without symmetries.
__host__ __device__ float entry(int matrix, int row, int column) {
  return static_cast<float>((matrix * 5 + row * row * 3 + column * 7 + row * column) % 17 - 8);
}

std::vector<float> product_plus_third(int columns) {
  std::vector<float> result;
  for (int row = 0; row < 16; ++row) {
    for (int column = 0; column < columns; ++column) {
      float sum = entry(2, row, column);
      for (int k = 0; k < 16; ++k) sum += entry(0, row, k) * entry(1, k, column);
      result.push_back(sum);
    }
  }
  return result;
}

template <DType kType>
__global__ void multiply_by_the_book(float* out) {
  const int group = lane_index() / 4, pair = lane_index() % 4 * 2;
  const auto a = [](int row, int k) { return narrow_pair(kType, entry(0, row, k), entry(0, row, k + 1)); };
  const auto b = [&](int k) { return narrow_pair(kType, entry(1, k, group), entry(1, k + 1, group)); };
  const unsigned left[4] = {a(group, pair), a(group + 8, pair), a(group, pair + 8), a(group + 8, pair + 8)};
  float d[4];
  for (int i = 0; i < 4; ++i) d[i] = entry(2, group + i / 2 * 8, pair + i % 2);
  mma<kType>(d, left, b(pair), b(pair + 8));
  for (int i = 0; i < 4; ++i) out[(group + i / 2 * 8) * 8 + pair + i % 2] = d[i];
}

TEST_F(Ptx, MmaMultipliesItsFragments) {
  for (const auto kernel : {multiply_by_the_book<DType::bf16>, multiply_by_the_book<DType::f16>}) {
    auto* out = allocate<float>(128);
    launch(kernel, 1, 32, 0, nullptr, out);
    EXPECT_EQ(download(out, 128), product_plus_third(8));
  }
}

// Either factor may lie transposed in its tile.
template <bool kFlipLeft, bool kFlipRight>
__global__ void multiply_tiles(float* out) {
  const Tile x{dynamic_shared<uint16_t>(), 16}, y = x.after(16);
  for (int i = lane_index(); i < 256; i += kLanes) {
    const int row = i / 16, k = i % 16;
    *(kFlipLeft ? x.at(k, row) : x.at(row, k)) = narrow_pair(DType::bf16, entry(0, row, k), 0);
    *(kFlipRight ? y.at(k, row) : y.at(row, k)) = narrow_pair(DType::bf16, entry(1, k, row), 0);
  }
  __syncwarp();
  Sums sums;
  for (int i = 0; i < 8; ++i) sums.x[i] = entry(2, Sums::row(i), Sums::column(i));
  multiply<DType::bf16>(sums, x.block<Left, kFlipLeft>(0, 0), y.block<Right, kFlipRight>(0, 0));
  for (int i = 0; i < 8; ++i) out[Sums::row(i) * 16 + Sums::column(i)] = sums.x[i];
}

TEST_F(Ptx, LdmatrixFeedsMma) {
  for (const auto kernel :
       {multiply_tiles<false, false>, multiply_tiles<false, true>, multiply_tiles<true, false>}) {
    auto* out = allocate<float>(256);
    launch(kernel, 1, 32, Tile::bytes(16, 32), nullptr, out);
    EXPECT_EQ(download(out, 256), product_plus_third(16));
  }
}

// Two groups, of which the second wants only the even lanes' words. Each lane then reads its neighbour's.
__global__ void copy_in_groups(const uint4* from, unsigned* out, bool wait_for_both) {
  uint4* staged = dynamic_shared<uint4>();
  const int lane = lane_index();
  AsyncCopies copies;
  copies.start(staged + lane, from + lane);
  copies.commit();
  copies.start(staged + 32 + lane, lane % 2 == 0 ? from + lane : from + (1 << 28), lane % 2 == 0);
  copies.commit();
  copies.wait<1>();
  __syncthreads();
  out[lane] = staged[lane ^ 1].x;
  if (wait_for_both) copies.wait<0>();
  __syncthreads();
  out[32 + lane] = staged[32 + (lane ^ 1)].w;
}

std::vector<unsigned> copy_numbered_words(bool wait_for_both) {
  std::vector<uint4> words;
  for (unsigned i = 1; i <= 32; ++i) words.push_back({i, 0, 0, 100 + i});
  auto* out = allocate<unsigned>(64);
  launch(copy_in_groups, 1, 32, 64 * sizeof(uint4), nullptr, upload(words), out, wait_for_both);
  return download(out, 64);
}

TEST_F(Ptx, CpAsyncLandsByGroupsAndFillsWithZeros) {
  const std::vector<unsigned> got = copy_numbered_words(true);
  for (unsigned lane = 0; lane < 32; ++lane) {
    EXPECT_EQ(got[lane], (lane ^ 1) + 1);
    EXPECT_EQ(got[32 + lane], lane % 2 == 1 ? 100 + lane : 0);
  }
}

#ifdef FIRSTDIFF_EMULATED
TEST_F(Ptx, AnEmulatedCopyIsPoisonUntilItIsAwaited) {
  const std::vector<unsigned> got = copy_numbered_words(false);
  EXPECT_THAT(std::vector(got.begin() + 32, got.end()), Each(~0U));
}
#endif

struct Relay {
  const uint4* weights;
  int *from, *to;
};

// Every block reads what another block of the kernel before wrote last.
__global__ void relay(const Relay p) {
  prefetch(p.weights, sizeof(uint4));
  await_inputs();
  int value = p.from[(blockIdx.x + 1) % gridDim.x];
  for (int i = 0; i < 200; ++i)
    value += static_cast<int>(*static_cast<const volatile unsigned*>(&p.weights->x));
  p.to[blockIdx.x] = value;
}

TEST_F(Ptx, AnOverlappedKernelAwaitsItsInputs) {
  constexpr int kBlocks = 8, kLaunches = 50;
  const Device device(parse_switches(options_from_environment()));
  Relay p{upload(std::vector<uint4>{{1, 0, 0, 0}}), upload(std::vector<int>(kBlocks)),
          allocate<int>(kBlocks)};
  const auto launch_all = [&] {
    for (int i = 0; i < kLaunches; ++i, std::swap(p.from, p.to))
      launch_overlapped(relay, kBlocks, 1, 0, device, p);
  };
  launch_all();
  device.synchronise();
  EXPECT_THAT(download(p.from, kBlocks), Each(kLaunches * 200));
  if (!device.switches().graphs) return;
  const Graph graph(device, launch_all);
  graph.replay();
  graph.replay();
  device.synchronise();
  EXPECT_THAT(download(p.from, kBlocks), Each(3 * kLaunches * 200));
}

// The emulator's exponentials are a model. On a GPU, these say whether it is a good one.
using PtxExp = DeviceTest;
enum class Base { e, two };

__global__ void exponentiate(float* values, Base base) {
  float& x = values[blockIdx.x * blockDim.x + threadIdx.x];
  x = base == Base::e ? expf(x) : exp2f(x);
}

std::vector<float> powers(Base base, const std::vector<float>& exponents) {
  float* values = upload(exponents);
  const auto count = static_cast<unsigned>(exponents.size()), threads = std::min(count, 256U);
  launch(exponentiate, count / threads, threads, 0, nullptr, values, base);
  return download(values, count);
}

std::vector<float> drawn_between(double low, double high) {
  std::mt19937 random(0);
  std::vector<float> values(1 << 14);
  for (float& value : values) value = static_cast<float>(low + (high - low) * 0x1p-32 * random());
  return values;
}

// The CUDA programming guide's bound for both. The widest range has subnormal results.
TEST_F(PtxExp, IsWithinTwoUlpOfTheCorrectlyRoundedResult) {
  for (const Base base : {Base::e, Base::two}) {
    int most = 0;
    for (const double reach : {1e-6, 1e-3, 1.0, 20.0, 160.0}) {
      const std::vector<float> x = drawn_between(-reach, reach), y = powers(base, x);
      for (size_t i = 0; i < x.size(); ++i) {
        const auto exact =
            static_cast<float>(base == Base::e ? std::exp(double{x[i]}) : std::exp2(double{x[i]}));
        most = std::max(most, std::abs(std::bit_cast<int>(y[i]) - std::bit_cast<int>(exact)));
      }
    }
    EXPECT_EQ(most, 2);  // the host's would give 1 at most
  }
}

// A slow decay is the exponential of a small negative number.
TEST_F(PtxExp, IsTooLargeOnAverageJustBelowZero) {
  const std::vector<float> x = drawn_between(-1e-3, 0), y = powers(Base::e, x);
  double sum = 0;
  for (size_t i = 0; i < x.size(); ++i) sum += y[i] / std::exp(double{x[i]}) - 1;
  EXPECT_NEAR(sum / static_cast<double>(x.size()) * 0x1p24, 0.25, 0.03);
}

TEST_F(PtxExp, HasTheExactValuesAtZeroAndAtTheEnds) {
  for (const Base base : {Base::e, Base::two}) {
    EXPECT_THAT(powers(base, {0.0f, -0.0f, -1e30f, -INFINITY, 1e30f, INFINITY, NAN}),
                ElementsAre(1, 1, 0, 0, INFINITY, INFINITY, IsNan()));
  }
  EXPECT_THAT(powers(Base::two, {-126, -3, 5, 127}), ElementsAre(0x1p-126f, 0.125f, 32, 0x1p127f));
}

}  // namespace
}  // namespace firstdiff::sim_test
