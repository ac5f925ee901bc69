#include <gtest/gtest.h>

#include <set>

#include "optimized/sim/launch_log.h"
#include "optimized/sim/order.h"
#include "optimized/sim/sanitizers.h"
#include "tests/kernels/probe.h"

namespace firstdiff::test {

std::string sanitizer() {
  if (sim::under_asan()) return "_asan";
  return sim::under_tsan() ? "_tsan" : "";
}

struct Probe::State {
  sim::LaunchLog log;
  std::set<std::string> kernels;
};

Probe::Probe() : state_(std::make_unique<State>()) { sim::set_order(sim::Order{}); }
Probe::~Probe() { sim::set_order(std::nullopt); }

void Probe::expect_ran(const std::string& kernel, bool wanted) {
  for (const sim::Launch& launch : state_->log.take()) state_->kernels.insert(launch.kernel);
  bool ran = false;
  for (const std::string& name : state_->kernels) ran |= name.find("::" + kernel) != std::string::npos;
  EXPECT_EQ(ran, wanted) << kernel << " among " << testing::PrintToString(state_->kernels);
}

void Probe::reverse_threads() { sim::set_order(sim::Order{sim::Order::kReverse}); }

}  // namespace firstdiff::test
