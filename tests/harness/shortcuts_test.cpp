// What makes the judge quick must not change what it finds.
#include <gtest/gtest.h>
#include <omp.h>

#include <atomic>
#include <cmath>

#include "harness/jobs/model_source.h"
#include "harness/jobs/run.h"
#include "harness/judge/judge.h"
#include "harness/scenario/builtin.h"
#include "reference/parallel.h"
#include "tests/harness/memory_trace.h"
#include "tests/support/support.h"

namespace firstdiff {
namespace {

// Errors of growing size, from well under the noise to well over it, in whole tensors and in lone elements.
void plant_errors(test::MemoryTrace& trace, double roundoff) {
  int n = 0;
  for (const auto& [key, shape] : trace.shapes()) {
    if (key.event != 3 || ++n % 5 != 0) continue;
    const double size = roundoff * std::pow(1.5, n % 17);
    trace.change(key, [&](std::vector<double>& values) {
      for (size_t i = 0; i < values.size(); i += n % 2 == 0 ? 1 : values.size()) values[i] *= 1 + size;
    });
  }
}

TEST(Shortcuts, StoppingTheLanesEarlyChangesNoVerdict) {
  const Model model = open_model("tiny:qwen3_5");
  for (const auto& [precision, roundoff] :
       {std::pair(DType::bf16, 0x1p-10), std::pair(DType::f32, 0x1p-26)}) {
    test::MemoryTrace trace;
    Launcher launcher({test::build_dir() / "lib/firstdiff", "cuda-sim", precision});
    record(launcher, model, select_scenarios("basic", model, {}).at(0), trace);
    int diverged = 0, stopped_early = 0;
    for (const bool planted : {false, true}) {
      if (planted) plant_errors(trace, roundoff);
      const Evidence evidence(model, trace);
      const auto quick = judge(evidence).comparisons, slow = judge(evidence, {.all_lanes = true}).comparisons;
      ASSERT_EQ(quick.size(), slow.size());
      for (size_t i = 0; i < quick.size(); ++i) {
        EXPECT_EQ(quick[i].diverged(), slow[i].diverged()) << name_of(slow[i].id);
        EXPECT_NEAR(quick[i].sensitivity, slow[i].sensitivity, 0.9 * slow[i].sensitivity)
            << name_of(slow[i].id);
        diverged += slow[i].diverged() ? 1 : 0;
        stopped_early += quick[i].sensitivity != slow[i].sensitivity ? 1 : 0;
      }
    }
    EXPECT_GT(diverged, 5);
    EXPECT_GT(stopped_early, 50);
  }
}

TEST(Shortcuts, TheProductOfSquaresHoldsBeyondTheRangeOfFloat32) {
  for (const double size : {1.0, 1e-30, 1e25}) {
    Matrix w = Matrix::Random(5, 40), x = Matrix::Random(3, 40);
    w.row(2) *= size;
    x.row(1) *= 1e-60;
    const Tensor stored = reference::to_tensor(w, {40});
    Matrix squares = x.cwiseAbs2();
    reference::Weights{stored.view()}.apply(x, squares);
    const Matrix expected = reference::times_transposed(x.cwiseAbs2(), w.cwiseAbs2());
    EXPECT_LT((squares.array() / expected.array() - 1).abs().maxCoeff<Eigen::PropagateNaN>(), 1e-5) << size;
  }
}

TEST(Shortcuts, NestedLoopsRunEveryItemAndThrowTheFirstException) {
  omp_set_num_threads(3);
  std::atomic<int64_t> sum = 0;
  const auto run = [&] {
    reference::parallel_for(20, [&](int64_t i) {
      reference::parallel_for(500, [&](int64_t j) { sum += 500 * i + j; });
      if (i == 7) throw std::out_of_range("first");
      if (i == 11) throw std::runtime_error("second");
    });
  };
  EXPECT_THROW(run(), std::out_of_range);
  EXPECT_EQ(sum, 9999 * 10000 / 2);
}

}  // namespace
}  // namespace firstdiff
