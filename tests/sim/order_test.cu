// Races show as results that depend on the order.
#include <algorithm>
#include <cstdlib>
#include <numeric>

#include "tests/sim/support.h"

namespace firstdiff::sim_test {
namespace {

using sim::Order;

class SimOrder : public DeviceTest {
  void TearDown() override {
    sim::set_order(std::nullopt);
    DeviceTest::TearDown();
  }
};

enum class Sync { kNone, kShuffle, kWarp, kBlock };

// Every thread reads what `writer` put in shared memory.
__global__ void broadcast(float* out, unsigned writer, Sync sync) {
  auto* cell = dynamic_shared<float>();
  if (threadIdx.x == writer) *cell = 7;
  if (sync == Sync::kShuffle) gpu::warp_sum(0);
  if (sync == Sync::kWarp) __syncwarp();
  if (sync == Sync::kBlock) __syncthreads();
  out[threadIdx.x] = *cell;
}

bool broadcast_works(unsigned threads, unsigned writer, Sync sync) {
  auto* out = allocate<float>(threads);
  launch(broadcast, 1, threads, sizeof(float), nullptr, out, writer, sync);
  return download(out, threads) == std::vector<float>(threads, 7);
}

TEST_F(SimOrder, MissingBarrierFailsInForwardOrReverseOrder) {
  for (const Sync sync : {Sync::kNone, Sync::kShuffle, Sync::kWarp}) {
    sim::set_order(Order{Order::kForward});
    EXPECT_TRUE(broadcast_works(128, 0, sync));
    EXPECT_FALSE(broadcast_works(128, 127, sync));
    sim::set_order(Order{Order::kReverse});
    EXPECT_FALSE(broadcast_works(128, 0, sync));
    EXPECT_TRUE(broadcast_works(128, 127, sync));
  }
}

TEST_F(SimOrder, BarrierMendsItInEveryOrder) {
  in_every_order([] {
    for (const unsigned threads : {1, 31, 32, 33, 128, 1024}) {
      EXPECT_TRUE(broadcast_works(threads, 0, Sync::kBlock)) << threads;
      EXPECT_TRUE(broadcast_works(threads, threads - 1, Sync::kBlock)) << threads;
    }
  });
}

TEST_F(SimOrder, LanesOfAWarpAreNotInLockstep) {
  sim::set_order(Order{Order::kReverse});
  EXPECT_FALSE(broadcast_works(32, 0, Sync::kNone));
  in_every_order([] { EXPECT_TRUE(broadcast_works(32, 0, Sync::kWarp)); });
}

// Without the second barrier, a thread overwrites its cell before its neighbour has read it.
__global__ void rotate_twice(unsigned* out, bool second_barrier) {
  auto* cells = dynamic_shared<unsigned>();
  unsigned value = threadIdx.x;
  for (int round = 0; round < 2; ++round) {
    cells[threadIdx.x] = value;
    __syncthreads();
    value = cells[(threadIdx.x + 1) % blockDim.x];
    if (second_barrier) __syncthreads();
  }
  out[threadIdx.x] = value;
}

TEST_F(SimOrder, MissingBarrierAfterAReadFailsInEveryOrder) {
  std::vector<unsigned> expected(64);
  for (unsigned i = 0; i < 64; ++i) expected[i] = (i + 2) % 64;
  in_every_order([&] {
    for (const bool barrier : {true, false}) {
      auto* out = allocate<unsigned>(64);
      launch(rotate_twice, 1, 64, 64 * sizeof(unsigned), nullptr, out, barrier);
      EXPECT_EQ(download(out, 64) == expected, barrier);
    }
  });
}

__global__ void take_ticket(int* counter, int* tickets) {
  __syncthreads();
  tickets[blockIdx.x * blockDim.x + threadIdx.x] = atomicAdd(counter, 1);
}

std::vector<int> tickets(std::optional<Order> order, int blocks, int threads) {
  sim::set_order(order);
  const int count = blocks * threads;
  int* out = allocate<int>(count);
  launch(take_ticket, blocks, threads, 0, nullptr, upload<int>({0}), out);
  return download(out, count);
}

TEST_F(SimOrder, OrdersBlocksWarpsAndLanes) {
  std::vector<int> rising(size_t{3} * 96);
  std::iota(rising.begin(), rising.end(), 0);
  EXPECT_EQ(tickets(Order{Order::kForward}, 3, 96), rising);
  EXPECT_EQ(tickets(Order{Order::kReverse}, 3, 96), std::vector<int>(rising.rbegin(), rising.rend()));
  EXPECT_THAT(tickets(Order{Order::kShuffled}, 3, 96), testing::UnorderedElementsAreArray(rising));
}

TEST_F(SimOrder, TheSeedFixesTheShuffle) {
  for (const auto& [blocks, threads] : {std::pair{32, 1}, std::pair{1, 32}}) {
    const auto first = tickets(Order{Order::kShuffled, 1}, blocks, threads);
    EXPECT_EQ(tickets(Order{Order::kShuffled, 1}, blocks, threads), first);
    EXPECT_NE(tickets(Order{Order::kShuffled, 2}, blocks, threads), first);
  }
}

TEST_F(SimOrder, TheEnvironmentGivesTheDefault) {
  const char* before = std::getenv("FIRSTDIFF_SIM_ORDER");
  const std::string saved = before != nullptr ? before : "";
  setenv("FIRSTDIFF_SIM_ORDER", "reverse", 1);
  EXPECT_THAT(tickets(std::nullopt, 1, 3), ElementsAre(2, 1, 0));
  EXPECT_THAT(tickets(Order{Order::kForward}, 1, 3), ElementsAre(0, 1, 2));

  setenv("FIRSTDIFF_SIM_ORDER", "backward", 1);
  sim::set_order(std::nullopt);
  launch(take_ticket, 1, 1, 0, nullptr, upload<int>({0}), allocate<int>(1));
  EXPECT_TRUE(
      failed_with(cudaDeviceSynchronize(), cudaErrorInvalidValue, "FIRSTDIFF_SIM_ORDER is 'backward'"));
  setenv("FIRSTDIFF_SIM_ORDER", saved.c_str(), 1);
}

TEST_F(SimOrder, ParsesSeeds) {
  EXPECT_EQ(sim::parse_order("shuffled:42"), (Order{Order::kShuffled, 42}));
  for (const char* bad : {"", "shuffled:", "shuffled:-1", "shuffled:4x", "forward:1"}) {
    EXPECT_EQ(sim::parse_order(bad), std::nullopt) << bad;
  }
}

}  // namespace
}  // namespace firstdiff::sim_test
