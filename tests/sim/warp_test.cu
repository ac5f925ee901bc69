// Shuffles, votes, reductions, atomics, and waits that cannot end.
#include <random>

#include "tests/sim/support.h"

namespace firstdiff::sim_test {
namespace {

using SimWarp = DeviceTest;
constexpr unsigned kAll = 0xffffffff;

struct Shuffled {
  int index, up, down, butterfly;
  double wide;
};

__global__ void shuffle_all_ways(Shuffled* out, int step, int width) {
  const int id = static_cast<int>(threadIdx.y * blockDim.x + threadIdx.x);
  out[id] = {__shfl_sync(kAll, id, step, width), __shfl_up_sync(kAll, id, step, width),
             __shfl_down_sync(kAll, id, step, width), __shfl_xor_sync(kAll, id, step, width),
             __shfl_sync(kAll, id + 0.1, step, width)};
}

TEST_F(SimWarp, ShufflesFollowTheProgrammingGuide) {
  in_every_order([] {
    for (const int width : {32, 8, 1}) {
      for (const int step : {0, 1, 5, 16, 31}) {
        auto* out = allocate<Shuffled>(64);
        launch(shuffle_all_ways, 1, dim3(16, 4), 0, nullptr, out, step, width);
        const auto got = download(out, 64);
        for (int id = 0; id < 64; ++id) {
          SCOPED_TRACE(testing::Message() << "width " << width << ", step " << step << ", thread " << id);
          const int first = id - id % width, end = first + width;
          ASSERT_EQ(got[id].index, first + step % width);
          ASSERT_EQ(got[id].up, id - step >= first ? id - step : id);
          ASSERT_EQ(got[id].down, id + step < end ? id + step : id);
          ASSERT_EQ(got[id].butterfly, (id ^ step) < end ? id ^ step : id);
          ASSERT_EQ(got[id].wide, got[id].index + 0.1);
        }
      }
    }
  });
}

__global__ void reduce_both_ways(const float* values, uint4* out) {
  const float value = values[threadIdx.x];
  float sum = value, largest = value;
  for (int step = 16; step > 0; step /= 2) {
    sum += __shfl_xor_sync(kAll, sum, step);
    largest = fmaxf(largest, __shfl_xor_sync(kAll, largest, step));
  }
  out[threadIdx.x] = make_uint4(__float_as_uint(sum), __float_as_uint(gpu::warp_sum(value)),
                                __float_as_uint(largest), __float_as_uint(gpu::warp_max(value)));
}

TEST_F(SimWarp, ReductionsHaveTheBitsOfAButterfly) {
  std::mt19937 random(1);
  std::vector<float> values(1024);
  for (float& value : values) value = std::normal_distribution<float>(-1, 100)(random);
  in_every_order([&] {
    auto* out = allocate<uint4>(values.size());
    launch(reduce_both_ways, 1, 1024, 0, nullptr, upload(values), out);
    for (const uint4& bits : download(out, values.size())) {
      ASSERT_EQ(bits.x, bits.y);
      ASSERT_EQ(bits.z, bits.w);
    }
  });
}

__global__ void max_with_a_nan(float* out) {
  out[threadIdx.x] = gpu::warp_max(threadIdx.x % 3 == 0 ? NAN : static_cast<float>(threadIdx.x));
}

TEST_F(SimWarp, MaxIgnoresNanAsFmaxfDoes) {
  auto* out = allocate<float>(32);
  launch(max_with_a_nan, 1, 32, 0, nullptr, out);
  EXPECT_THAT(download(out, 32), Each(31));
}

// The halves of the warp go separate ways, then meet again.
__global__ void split_and_vote(unsigned* out) {
  const unsigned lane = threadIdx.x;
  unsigned value = lane;
  if (lane < 16) value = __shfl_sync(0x0000ffff, value, 3);
  if (lane >= 16) value = __shfl_sync(0xffff0000, __shfl_xor_sync(0xffff0000, value, 1), 20);
  const unsigned votes = __ballot_sync(kAll, value == 21);
  out[lane] = votes | __any_sync(kAll, value == 3) << 1 | __all_sync(kAll, value == 3);
}

TEST_F(SimWarp, PartsOfAWarpMeetSeparately) {
  in_every_order([] {
    auto* out = allocate<unsigned>(32);
    launch(split_and_vote, 1, 32, 0, nullptr, out);
    EXPECT_THAT(download(out, 32), Each(0xffff0002));
  });
}

__global__ void leave_early(float* out) {
  if (threadIdx.x < 2 || threadIdx.x >= 5) return;
  __syncthreads();
  out[threadIdx.x - 2] = __shfl_down_sync(kAll, static_cast<float>(threadIdx.x), 1);
}

TEST_F(SimWarp, EndedThreadsAreNotAwaitedAndGivePoison) {
  in_every_order([] {
    auto* out = allocate<float>(3);
    launch(leave_early, 1, 96, 0, nullptr, out);
    EXPECT_THAT(download(out, 3), ElementsAre(3, 4, IsNan()));
  });
}

enum class Misuse { kNone, kShuffleInBranch, kTwoMasks, kTwoBarriers, kAbsentLane, kPartialSum, kWidth };

__global__ void misuse(Misuse kind, int width) {
  const bool low = threadIdx.x % 32 < 16;
  if (kind == Misuse::kShuffleInBranch && low) __shfl_sync(kAll, 1, 0);
  if (kind == Misuse::kTwoMasks) __syncwarp(low ? 0x0001ffff : 0xffff8000);
  if (kind == Misuse::kAbsentLane) __syncwarp(0x0000ffff);
  if (kind == Misuse::kWidth) __shfl_sync(kAll, 1, 0, width);
  if (kind == Misuse::kPartialSum) {
    if (low) gpu::warp_sum(1);
    return;
  }
  if (kind == Misuse::kTwoBarriers && low) {
    __syncthreads();
    return;
  }
  __syncthreads();
}

TEST_F(SimWarp, WaitsThatCannotEndAreErrors) {
  const std::pair<Misuse, const char*> cases[] = {
      {Misuse::kShuffleInBranch, "waits for lanes that are at __syncthreads"},
      {Misuse::kTwoMasks, "use another mask"},
      {Misuse::kTwoBarriers, "different __syncthreads calls"},
      {Misuse::kAbsentLane, "missing from the mask"},
      {Misuse::kPartialSum, "need all 32 lanes"},
      {Misuse::kWidth, "not a power of two"},
  };
  for (const auto& test : cases) {
    in_every_order([&] {
      launch(misuse, 2, 64, 0, nullptr, Misuse::kNone, 12);
      EXPECT_EQ(cudaDeviceSynchronize(), cudaSuccess);
      launch(misuse, 2, 64, 0, nullptr, test.first, 12);
      EXPECT_TRUE(failed_with(cudaDeviceSynchronize(), cudaErrorLaunchFailure, test.second));
    });
  }
}

// totals: sum, maximum, minimum, blocks done, and the sum as the last block sees it.
__global__ void gather(int* totals) {
  const int id = static_cast<int>(blockIdx.x * blockDim.x + threadIdx.x);
  atomicAdd(&totals[0], id);
  atomicMax(&totals[1], min(id, 150));
  atomicMin(&totals[2], max(id, 3));
  __threadfence();
  __syncthreads();
  if (threadIdx.x == 0 && atomicAdd(&totals[3], 1) == static_cast<int>(gridDim.x) - 1) {
    atomicCAS(&totals[4], 0, atomicExch(&totals[0], -1));
  }
}

TEST_F(SimWarp, AtomicsCombineBlocks) {
  in_every_order([] {
    int* totals = upload<int>({0, 0, 99, 0, 0});
    launch(gather, 5, 40, 0, nullptr, totals);
    EXPECT_THAT(download(totals, 5), ElementsAre(-1, 150, 3, 5, 199 * 200 / 2));
  });
}

}  // namespace
}  // namespace firstdiff::sim_test
