// What makes the judge quick must not change what it finds.
#include <gmock/gmock.h>
#include <sched.h>

#include <atomic>
#include <barrier>
#include <cmath>
#include <cstdlib>
#include <set>

#include "core/temp_dir.h"
#include "harness/jobs/model_source.h"
#include "harness/jobs/run.h"
#include "harness/judge/appends.h"
#include "harness/judge/judge.h"
#include "harness/scenario/builtin.h"
#include "harness/trace/hdf5_trace.h"
#include "reference/linalg/gemm.h"
#include "reference/linalg/parallel.h"
#include "reference/linalg/rough_product.h"
#include "reference/schema.h"
#include "tests/harness/memory_trace.h"
#include "tests/reference/gemm_faults.h"
#include "tests/support/on_model.h"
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
      const Builtin builtin(model);
      const Evidence evidence(builtin, trace);
      const auto quick = judge(evidence).comparisons,
                 slow = judge(evidence, {.no_shortcuts = true}).comparisons;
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

// 70 tokens, then decode steps, with a snapshot in their midst that is later restored.
test::MemoryTrace long_decode(const Model& model) {
  Scenario scenario{"long", {Op::eval(0, Tokens(70, 5))}};
  for (int32_t token = 1; token <= 12; ++token) {
    scenario.steps.push_back(Op::eval(0, {token}));
    if (token == 7) scenario.steps.push_back({.kind = OpKind::save});
    if (token == 9) scenario.steps.push_back({.kind = OpKind::restore});
  }
  test::MemoryTrace trace;
  Launcher launcher({test::build_dir() / "lib/firstdiff", "cuda-sim", DType::bf16});
  record(launcher, model, scenario, trace);
  return trace;
}

std::vector<std::tuple<int, std::string, bool>> outcomes(const Judgement& judgement) {
  std::vector<std::tuple<int, std::string, bool>> all;
  all.reserve(judgement.comparisons.size());
  for (const Comparison& c : judgement.comparisons) all.emplace_back(c.step, name_of(c.id), c.diverged());
  return all;
}

TEST(Shortcuts, JoiningStepsThatAppendMissesNoChangeToACache) {
  const Model model = open_model("tiny:llama");
  const test::MemoryTrace clean = long_decode(model);
  const TensorId cache{1, Stage::v_cache};
  const int64_t width = reference::schema_of(model).at(cache).width();
  const TempDir dir;
  struct Spoil {
    int first_step, last_step, row;
  };
  // None; an old row for one step, and from a step on; a new row likewise.
  for (const Spoil spoil : {Spoil{-1, -1, 0}, {3, 3, 2}, {3, 99, 2}, {4, 4, 73}, {4, 99, 73}}) {
    test::MemoryTrace spoilt = clean;
    for (const auto& [key, shape] : clean.shapes()) {
      if (key.id == cache && key.event >= spoil.first_step && key.event <= spoil.last_step)
        spoilt.change(key, [&](std::vector<double>& values) { values.at(spoil.row * width) *= 1.01; });
    }
    const Schema table = reference::schema_of(model);
    const auto sink = create_hdf5_trace(dir.path() / "t.h5", table);
    for (const auto& [key, shape] : spoilt.shapes()) sink->add(key, spoilt.read(key).view());
    sink->finish(spoilt.header());

    const Builtin of_model(model);
    const Judgement whole = judge(Evidence(of_model, spoilt), {.no_shortcuts = true});
    EXPECT_EQ(whole.first() ? whole.first()->step : -1, spoil.first_step);
    const auto file = open_hdf5_trace(dir.path() / "t.h5");
    for (const Trace* trace : std::initializer_list<const Trace*>{&spoilt, file.get()}) {
      const Builtin builtin(model);
      const Evidence evidence(builtin, *trace);
      EXPECT_EQ(outcomes(judge(evidence)), outcomes(whole)) << spoil.first_step << " to " << spoil.last_step;
      const RowsByNode all = Selection::all(evidence).rows;
      const Appends appends(evidence, 0, all);
      std::vector<int> whole_caches;  // the prompt, and what the restore left
      for (int n = 0; n < evidence.history().size(); ++n) {
        if (!appends.allows({n, 0, evidence.history()[n].rows()})) whole_caches.push_back(n);
      }
      EXPECT_THAT(whole_caches, testing::ElementsAre(0, 11));
    }
  }
}

TEST(Shortcuts, TheFreeRunOfJoinedStepsIsThatOfSingleOnes) {
  const Model model = open_model("tiny:llama");
  for (const bool states : {true, false}) {
    test::MemoryTrace trace = long_decode(model), joined_out, single_out;
    trace.keep([&](const TensorKey& key) { return states || common_kind(key.id.stage) != StageKind::cache; });
    const Builtin builtin(model);
    const Evidence evidence(builtin, trace);
    FreeRun joined(evidence, &joined_out), single(evidence, &single_out);
    const Judgement judgement = judge(evidence, {.free_run = &joined});
    EXPECT_EQ(outcomes(judgement), outcomes(judge(evidence, {.free_run = &single, .no_shortcuts = true})));
    EXPECT_EQ(judgement.first(), nullptr);
    ASSERT_EQ(joined_out.shapes(), single_out.shapes());
    for (const auto& [key, shape] : single_out.shapes()) {
      EXPECT_LT(ErrorSums::of(joined_out.read(key).view().values(), single_out.read(key).view().values())
                    .relative_l2(),
                1e-12);
    }
    for (const Comparison& c : judgement.comparisons)
      EXPECT_NEAR(joined.drift(c.node, c.id).value_or(-1), single.drift(c.node, c.id).value_or(-1), 1e-12);
  }
}

// Nothing encodes Q4_0, so its blocks get arbitrary digits and a scale of 1/8.
Tensor stored_as(DType type, const Matrix& w) {
  const Shape shape{w.rows(), w.cols()};
  if (type != DType::q4_0) return Tensor::from_values(type, shape, reference::elements(w));
  Tensor tensor{type, shape, std::vector<std::byte>(byte_size(type, w.size()))};
  for (size_t i = 0; i < tensor.bytes.size(); ++i)
    tensor.bytes[i] = static_cast<std::byte>(i % 18 == 0 ? 0 : i % 18 == 1 ? 0x30 : i * i % 251);
  return tensor;
}

// Around the edges of a strip, a panel, a group of tokens and a run of channels.
TEST(Shortcuts, AProductWithStoredWeightsEqualsEigens) {
  for (const auto& [tokens, rows, channels] :
       {std::tuple(1, 1, 32), {4, 5, 96}, {5, 7, 1024}, {9, 49, 1056}, {17, 200, 2080}, {97, 13, 64}}) {
    const Matrix w = Matrix::Random(rows, channels), x = Matrix::Random(tokens, channels);
    for (const DType type : {DType::f64, DType::bf16, DType::q4_0}) {
      const Tensor stored = stored_as(type, w);
      Matrix held = reference::to_matrix(stored.view(), channels), squares = x.cwiseAbs2();
      round_to(DType::f16, reference::elements(held));
      const TensorView view = stored.view();
      const reference::Weights weights{view, DType::f16};
      const Matrix y = weights.apply(x, squares);
      EXPECT_TRUE(y.isApprox(reference::times_transposed(x, held), 1e-13)) << tokens;
      EXPECT_TRUE(y == weights.apply(x)) << tokens;
      EXPECT_TRUE(squares.isApprox(reference::times_transposed(x.cwiseAbs2(), held.cwiseAbs2()), 1e-5))
          << tokens;
    }
  }
}

TEST(Shortcuts, ARoughProductIsRightToFloat32InAnyRange) {
  for (const DType type : {DType::bf16, DType::q4_0}) {
    const Tensor stored = stored_as(type, Matrix::Random(49, 1056));
    const TensorView view = stored.view();
    Matrix x = Matrix::Random(17, 1056);
    x.row(1) *= 1e-60;
    x.row(2) *= 1e60;
    const Matrix exact = reference::Weights{view}.apply(x), rough = reference::rough_product({view}, x);
    for (Index t = 0; t < x.rows(); ++t) EXPECT_TRUE(rough.row(t).isApprox(exact.row(t), 3e-6)) << t;
    Matrix squares = x.cwiseAbs2(), expected = squares;
    EXPECT_EQ(reference::rough_product({view}, x, squares), rough);
    reference::Weights{view}.apply(x, expected);
    EXPECT_LT((squares.array() / expected.array() - 1).abs().maxCoeff<Eigen::PropagateNaN>(), 1e-5);
  }
  const Tensor large = stored_as(DType::bf16, Matrix::Constant(2, 32, 1e38));
  EXPECT_TRUE(reference::rough_product({large.view()}, Matrix::Ones(2, 32)).allFinite());
}

// Other tests reach only the best that the CPU has.
TEST(Shortcuts, EachInstructionSetGivesTheSameProductsAndExp) {
  for (const reference::Gemm* gemm : reference::usable_gemms())
    EXPECT_THAT(test::gemm_faults(*gemm), testing::IsEmpty());
}

// A matrix is aligned only for the build's own instruction set.
TEST(Shortcuts, NoBitOfAProductOrExpDependsOnWhereItsMatricesLie) {
  const Matrix values = Matrix::Random(2, 1024);
  constexpr Index kStep = EIGEN_MAX_ALIGN_BYTES / sizeof(double);
  for (const reference::Gemm* gemm : reference::usable_gemms()) {
    for (const auto& [m, n, k] :
         {std::tuple(1, 1, 37), {1, 9, 8}, {9, 1, 8}, {2, 9, 5}, {1, 31, 29}, {31, 1, 29}, {17, 19, 23}}) {
      std::set<std::vector<double>> results;
      for (Index offset = 0; offset < 8; offset += kStep) {
        Matrix room(4, 1032);
        room.block(0, offset, 2, 1024) = values;
        const double *a = &room(0, offset), *b = &room(1, offset);
        gemm->times({&room(2, offset), m, n, n}, {a, m, k, k}, {b, k, n, n});
        gemm->times_transposed({&room(3, offset), m, n, n}, {a, m, k, k}, {b, n, k, k});
        gemm->exp(&room(0, offset), m * n);
        const Matrix all = room({0, 2, 3}, Eigen::seqN(offset, m * n));
        results.emplace(all.data(), all.data() + all.size());
      }
      EXPECT_EQ(results.size(), 1) << m << " " << n << " " << k;
    }
  }
}

TEST(Shortcuts, TheReferenceGivesTheSameBitsWithTapsOff) {
  for (const char* preset : {"tiny:llama", "tiny:qwen3_5", "tiny:rwkv6qwen2"}) {
    const Model model = open_model(preset);
    Launcher launcher({test::build_dir() / "lib/firstdiff", "reference", DType::bf16});
    EXPECT_EQ(try_scenario(launcher, model, select_scenarios("taps-off", model, {}).at(0)).verdict(),
              Verdict::pass)
        << preset;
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
  std::atomic<int64_t> sum = 0;
  const auto run = [&] {
    reference::parallel_for(20, [&](int64_t i) {
      reference::parallel_for(500, [&](int64_t j) { sum += 500 * i + j; });
      if (i == 7) throw std::out_of_range("first");
      if (i == 11) throw std::runtime_error("second");
    });
  };
  EXPECT_THROW(reference::with_threads(run, 3), std::out_of_range);
  EXPECT_EQ(sum, 9999 * 10000 / 2);
}

// No item ends until all four have begun.
TEST(Shortcuts, NestedLoopsGetAllTheThreads) {
  std::barrier all(4);
  std::atomic<int> met = 0;
  const auto meet = [&](int64_t) {
    all.arrive_and_wait();
    ++met;
  };
  reference::with_threads(
      [&] { reference::parallel_for(2, [&](int64_t) { reference::parallel_for(2, meet); }); }, 4);
  EXPECT_EQ(met, 4);
}

TEST(Shortcuts, TheNumberOfThreadsHeedsTheVariableAndThenTheAffinity) {
  const auto print_on_one_core = [] {
    cpu_set_t one{};
    CPU_SET(sched_getcpu(), &one);
    sched_setaffinity(0, sizeof one, &one);
    for (const char* value : {"7", "3,2", "", "0", "many"}) {
      setenv("OMP_NUM_THREADS", value, 1);
      std::fprintf(stderr, "%d ", reference::default_threads());
    }
    std::_Exit(0);
  };
  EXPECT_EXIT(print_on_one_core(), testing::ExitedWithCode(0), "^7 3 1 1 1 $");
}

}  // namespace
}  // namespace firstdiff
