// `firstdiff diff` beside `h5diff -d`, on one pair of 500 MB traces in the page cache; and its memory on
// traces of one very large step.
#include <benchmark/benchmark.h>

#include <algorithm>
#include <random>

#include "bench/harness/measured_process.h"
#include "bench/report/rig.h"
#include "core/temp_dir.h"
#include "harness/trace/hdf5_trace.h"

namespace firstdiff::bench {
namespace {

// The same values at each call, but for the noise.
Tensor normal_values(DType type, double noise) {
  std::mt19937 random(1);
  std::normal_distribution<double> normal;
  std::vector<double> pool(1 << 21);
  for (double& value : pool) {
    value = normal(random);
    value += noise * normal(random);
  }
  return Tensor::from_values(type, {std::ssize(pool)}, pool);
}

// 24 layers; a prefill, then decode steps of one token.
void write_trace(const std::filesystem::path& path, DType type, double noise) {
  const int64_t size = byte_size(type, 1), prompt = 512 / size, steps = 340 / size;
  const Schema table = table_of(24, 1024, 32000);
  const Tensor values = normal_values(type, noise);
  std::mt19937 random(2);

  const auto sink = create_hdf5_trace(path, table);
  TraceHeader header{"benchmark", "", "cpu", Precision::of(type)};
  for (int step = 0; step < steps; ++step) {
    const int64_t tokens = step == 0 ? prompt : 1;
    header.events.push_back({header.steps++, Op::eval(0, Tokens(tokens, step))});
    for (const StageInfo& stage : table.all()) {
      Shape shape = stage.row;
      shape.insert(shape.begin(), stage.is_state()                  ? prompt + step
                                  : stage.id.stage == Stage::logits ? 1
                                                                    : tokens);
      const size_t start = stage.is_state() ? 0 : size * (random() % 4096);
      sink->add({step, 0, stage.id},
                {type, shape, std::span(values.bytes).subspan(start, size * element_count(shape))});
    }
  }
  sink->finish(header);
}

// Two builds of an engine usually differ by rounding in every value. If none differs, h5diff only compares
// bytes.
void diff_of_500_mb(benchmark::State& state, DType type, double noise) {
  if (seconds_for("command -v h5diff") < 0) return state.SkipWithError("h5diff is not installed");
  const TempDir dir;
  const std::string a = dir.path() / "a.h5", b = dir.path() / "b.h5";
  write_trace(a, type, 0);
  write_trace(b, type, noise);
  const std::string pair = " 0.1 " + a + " " + b;
  double best_ours = HUGE_VAL, best_theirs = HUGE_VAL;
  while (state.KeepRunning()) {
    const double ours = seconds_for(FIRSTDIFF_PROGRAM " diff --atol" + pair);
    const double theirs = seconds_for("h5diff -d" + pair);
    if (ours < 0 || theirs < 0) return state.SkipWithError("one of the two did not pass the pair");
    state.SetIterationTime(ours);
    best_ours = std::min(best_ours, ours);
    best_theirs = std::min(best_theirs, theirs);
  }
  state.counters["trace_MB"] = static_cast<double>(std::filesystem::file_size(a)) / 1e6;
  state.counters["diff_s"] = best_ours;
  state.counters["h5diff_s"] = best_theirs;
  state.counters["times_as_fast"] = best_theirs / best_ours;
}

struct OneStep {
  int tokens, vocab;  // It has a row of logits for each token.
};

void write_step(const std::filesystem::path& path, OneStep step, double noise) {
  const Schema table = table_of(1, 512, step.vocab);
  const Tensor values = normal_values(DType::bf16, noise);
  std::mt19937 random(2);
  const auto sink = create_hdf5_trace(path, table);
  for (const StageInfo& stage : table.all()) {
    for (int row = 0; row < step.tokens; ++row) {
      const auto bytes = std::span(values.bytes).subspan(2 * (random() % 4096), 2 * stage.width());
      sink->add_rows({0, 0, stage.id}, row, step.tokens, {DType::bf16, {1, stage.width()}, bytes});
    }
  }
  TraceHeader header{"benchmark", "", "cpu", Precision::of(DType::bf16)};
  header.events.push_back({header.steps++, Op::eval(0, Tokens(step.tokens, 1))});
  sink->finish(header);
}

// With --out, so that the page's pictures are made too. The baseline is a step of a tenth of the tokens.
void diff_of_one_step(benchmark::State& state, OneStep step) {
  const TempDir dir;
  const std::string a = dir.path() / "a.h5", b = dir.path() / "b.h5";
  const auto cost_of = [&](OneStep size) {
    write_step(a, size, 0);
    write_step(b, size, 1e-3);
    return run_measured({FIRSTDIFF_PROGRAM, "diff", "--atol", "0.1", "--out", dir.path() / "out", a, b});
  };
  while (state.KeepRunning()) {
    state.counters["tenth_peak_MB"] = 1e3 * cost_of({step.tokens / 10, step.vocab}).peak_gb;
    const Cost cost = cost_of(step);
    state.SetIterationTime(cost.seconds);
    state.counters["cpu_s"] = cost.cpu_seconds;
    state.counters["peak_MB"] = 1e3 * cost.peak_gb;
  }
  state.counters["trace_MB"] = static_cast<double>(std::filesystem::file_size(a)) / 1e6;
}

template <int kRuns>
void best_of(benchmark::internal::Benchmark* b) {
  b->Iterations(kRuns)->UseManualTime()->Unit(benchmark::kMillisecond);
}

// h5diff is slow on bf16, which is not one of HDF5's own types.
BENCHMARK_CAPTURE(diff_of_500_mb, bf16_within_the_bound, DType::bf16, 1e-3)->Apply(best_of<1>);
BENCHMARK_CAPTURE(diff_of_500_mb, f32_within_the_bound, DType::f32, 1e-5)->Apply(best_of<7>);
BENCHMARK_CAPTURE(diff_of_500_mb, f32_equal, DType::f32, 0)->Apply(best_of<7>);
BENCHMARK_CAPTURE(diff_of_one_step, big_logits, OneStep{2000, 250000})->Apply(best_of<1>);
BENCHMARK_CAPTURE(diff_of_one_step, long_prompt, OneStep{32768, 256})->Apply(best_of<1>);

}  // namespace
}  // namespace firstdiff::bench
