// The time and memory of `check` on the released shapes, as whole processes. The time shown is that of
// `check` alone. The largest case needs 13 GB in the temporary folder.
#include <benchmark/benchmark.h>
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <fstream>
#include <map>
#include <nlohmann/json.hpp>

#include "bench/harness/workload.h"

namespace firstdiff::bench {
namespace {

std::string peer_python() {
  const char* python = std::getenv("FIRSTDIFF_PEER_PYTHON");
  return python ? python : "python3";
}

// The best of a few runs each, in turn, so that both find their files in the page cache.
void race_transformers(benchmark::State& state, const std::vector<std::string>& check,
                       const std::string& model, double target, Cost& ours) {
  Cost peer{INFINITY};
  for (int run = 0; run < 3; ++run) {
    const Cost theirs = run_measured({peer_python(), FIRSTDIFF_PEER_SCRIPT, model,
                                      std::to_string(kPromptTokens), std::to_string(kDecodeSteps)});
    if (theirs.seconds < peer.seconds) peer = theirs;
    if (run > 0) ours.seconds = std::min(ours.seconds, run_measured(check).seconds);
  }
  state.counters["transformers_s"] = peer.seconds;
  state.counters["transformers_GB"] = peer.peak_gb;
  constexpr double kMostGb = 0.5;
  const double ratio = state.counters["time_ratio"] = ours.seconds / peer.seconds;
  if (target > 0) {
    state.SetLabel(fmt::format("{} {} times transformers and {} GB",
                               ratio <= target && ours.peak_gb < kMostGb ? "within" : "BEYOND", target,
                               kMostGb));
  }
}

Cost measure(benchmark::State& state, const Workload& workload) {
  const RecordedRun recorded(workload);
  const std::string &model = recorded.model, &trace = recorded.trace;
  std::vector<std::string> check{FIRSTDIFF_PROGRAM};
  if (workload.by_source) check = {peer_python(), "-m", "firstdiff"};
  check.insert(check.end(), {"check", "--model", model, "--reference",
                             workload.by_source ? "transformers" : "builtin", trace});
  Cost checking = run_measured(check);
  if (workload.with_peer) race_transformers(state, check, model, workload.target, checking);
  state.counters["check_cpu_s"] = checking.cpu_seconds;
  state.counters["check_GB"] = checking.peak_gb;
  state.counters["trace_GB"] = static_cast<double>(std::filesystem::file_size(trace)) / 1e9;
  if (workload.engine == "reference") {
    state.counters["record_s"] = recorded.cost.seconds;
    state.counters["record_GB"] = recorded.cost.peak_gb;
  }
  return checking;
}

void check(benchmark::State& state, const Workload& workload) {
  for ([[maybe_unused]] auto iteration : state) {
    try {
      state.SetIterationTime(measure(state, workload).seconds);
    } catch (const std::exception& error) {
      state.SkipWithError(error.what());
    }
  }
}

// With layer outputs alone: a run with a planted bug, whose cause must be named, beside a clean one.
void diagnosis(benchmark::State& state, const std::string& fault, const std::string& cause) {
  for ([[maybe_unused]] auto iteration : state) {
    try {
      const Cost pass = measure(state, {.outputs_only = true});
      const RecordedRun faulty({.outputs_only = true, .fault = fault});
      const std::string report = faulty.scratch.path() / "report.json";
      const Cost own = run_measured(
          {FIRSTDIFF_PROGRAM, "check", "--model", faulty.model, "--json", faulty.trace}, 1, report);
      const std::string named = nlohmann::json::parse(std::ifstream(report)).at("first").at("cause");
      if (named != cause)
        throw std::runtime_error(fmt::format("the cause is {}, but the report says {}", cause, named));
      state.SetIterationTime(own.seconds);
      state.counters = {{"check_cpu_s", own.cpu_seconds},
                        {"check_GB", own.peak_gb},
                        {"pass_s", pass.seconds},
                        {"pass_cpu_s", pass.cpu_seconds},
                        {"time_ratio", own.seconds / pass.seconds}};
    } catch (const std::exception& error) {
      state.SkipWithError(error.what());
    }
  }
}

// A quantised preset beside its bf16 one, which is measured once in each run of this program.
void quantised(benchmark::State& state, const std::string& shape, const std::string& format,
               size_t layers = 0) {
  constexpr double kTarget = 1.2;
  static std::map<std::pair<std::string, size_t>, Cost> baselines;
  for ([[maybe_unused]] auto iteration : state) {
    try {
      Workload workload{.preset = shape, .engine = "reference", .layers = layers};
      if (format.empty() || !baselines.contains({shape, layers}))
        baselines[{shape, layers}] = measure(state, workload);
      const Cost plain = baselines.at({shape, layers});
      if (format.empty()) {
        state.SetIterationTime(plain.seconds);
        continue;
      }
      workload.preset += ":" + format;
      const Cost own = measure(state, workload);
      state.SetIterationTime(own.seconds);
      const double time = state.counters["time_ratio"] = own.seconds / plain.seconds;
      const double memory = state.counters["memory_ratio"] = own.peak_gb / plain.peak_gb;
      state.counters["cpu_ratio"] = own.cpu_seconds / plain.cpu_seconds;
      state.SetLabel(
          fmt::format("{} {} times bf16", std::max(time, memory) <= kTarget ? "within" : "BEYOND", kTarget));
    } catch (const std::exception& error) {
      state.SkipWithError(error.what());
    }
  }
}

void timed_once(benchmark::internal::Benchmark* b) {
  b->Iterations(1)->UseManualTime()->Unit(benchmark::kSecond);
}

BENCHMARK_CAPTURE(check, beside_transformers, {.with_peer = true, .target = 0.5})->Apply(timed_once);
BENCHMARK_CAPTURE(check, f32, {.precision = "f32", .with_peer = true, .target = 0.8})->Apply(timed_once);
BENCHMARK_CAPTURE(check, layer_outputs, {.outputs_only = true})->Apply(timed_once);
BENCHMARK_CAPTURE(diagnosis, layer_outputs, "gate-before-norm:12", "update_order")->Apply(timed_once);
BENCHMARK_CAPTURE(check, pytorch_reference, {.with_peer = true, .by_source = true})->Apply(timed_once);
BENCHMARK_CAPTURE(check, quarter_of_the_layers, {.layers = 6})->Apply(timed_once);
BENCHMARK_CAPTURE(check, quarter_ten_times_the_steps, {.decode = 178, .layers = 6})->Apply(timed_once);
BENCHMARK_CAPTURE(quantised, 4B_bf16, "Qwen3.5-4B", "")->Apply(timed_once);
BENCHMARK_CAPTURE(quantised, 4B_q4_k, "Qwen3.5-4B", "q4_k")->Apply(timed_once);
BENCHMARK_CAPTURE(quantised, 4B_fp8, "Qwen3.5-4B", "fp8-block")->Apply(timed_once);
BENCHMARK_CAPTURE(quantised, 4B_q4_0, "Qwen3.5-4B", "q4_0")->Apply(timed_once);
BENCHMARK_CAPTURE(quantised, small_bf16, "Qwen3.5-0.8B", "", 4)->Apply(timed_once);
BENCHMARK_CAPTURE(quantised, small_q4_k, "Qwen3.5-0.8B", "q4_k", 4)->Apply(timed_once);
BENCHMARK_CAPTURE(quantised, small_fp8, "Qwen3.5-0.8B", "fp8-block", 4)->Apply(timed_once);

}  // namespace
}  // namespace firstdiff::bench
