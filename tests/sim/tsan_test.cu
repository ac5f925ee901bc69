// Under TSan, a race is reported even in an order that gives the right answer.
#include <cstdlib>

#include "tests/sim/support.h"

namespace firstdiff::sim_test {
namespace {

class SimTsanDeathTest : public DeviceTest {
  // TSan counts fibers as threads, and checks nothing in the fork of a program with threads.
  void SetUp() override { GTEST_FLAG_SET(death_test_style, "threadsafe"); }
};

enum class Sync { kNone, kWarp, kBlock };

__device__ void wait(Sync sync) {
  if (sync == Sync::kWarp) __syncwarp();
  if (sync == Sync::kBlock) __syncthreads();
}

__global__ void broadcast_twice(int* total, Sync after_write, Sync after_read) {
  int* cell = dynamic_shared<int>();
  for (int round = 0; round < 2; ++round) {
    if (threadIdx.x == 0) *cell = 1;
    wait(after_write);
    atomicAdd(total, *cell);
    wait(after_read);
  }
}

int run(int threads, Sync after_write, Sync after_read) {
  int* total = upload<int>({0});
  launch(broadcast_twice, 3, threads, sizeof(int), nullptr, total, after_write, after_read);
  return download(total, 1)[0];
}

[[noreturn]] void run_forward_and_exit(int threads, Sync after_write, Sync after_read) {
  sim::set_order(sim::Order{sim::Order::kForward});
  run(threads, after_write, after_read);
  std::exit(0);
}

TEST_F(SimTsanDeathTest, CorrectKernelsAreNotReported) {
  in_every_order([] {
    EXPECT_EQ(run(96, Sync::kBlock, Sync::kBlock), 3 * 96 * 2);
    EXPECT_EQ(run(32, Sync::kWarp, Sync::kWarp), 3 * 32 * 2);
  });
}

TEST_F(SimTsanDeathTest, MissingBarriersAreReported) {
  EXPECT_DEATH(run_forward_and_exit(32, Sync::kNone, Sync::kWarp), "data race");
  EXPECT_DEATH(run_forward_and_exit(64, Sync::kWarp, Sync::kBlock), "data race");
  EXPECT_DEATH(run_forward_and_exit(64, Sync::kBlock, Sync::kNone), "data race");
}

}  // namespace
}  // namespace firstdiff::sim_test
