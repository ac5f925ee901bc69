// The time and memory of `check` on the released shapes, as whole processes. The time shown is that of
// `check` alone. The largest case needs 13 GB in the temporary folder.
//
// If FIRSTDIFF_BENCH_DIR names a folder, the checkpoints and the emulated engine's traces stay there for the
// next run.
#include <benchmark/benchmark.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <fstream>
#include <map>
#include <nlohmann/json.hpp>
#include <numeric>

#include "bench/harness/measured_process.h"
#include "core/temp_dir.h"
#include "fixtures/models/plan.h"

namespace firstdiff::bench {
namespace {

constexpr int kPromptTokens = 64, kDecodeSteps = 16;

struct Workload {
  std::string preset = "Qwen3.5-0.8B";
  std::string engine = "cuda-sim";
  std::string precision = "bf16";
  int decode = kDecodeSteps;
  size_t layers = 0;  // 0 for all
  bool outputs_only = false;
  std::string fault;
  bool with_peer = false;
  double target = 0;       // the most time, as a share of the peer's
  bool by_source = false;  // against the PyTorch reference, in the peer's Python
};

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

// A checkpoint, and an engine's trace of it.
class Recorded {
 public:
  explicit Recorded(const Workload& workload) {
    // The reference's traces are recorded each time, since that is measured too.
    const char* kept = workload.engine == "reference" ? nullptr : std::getenv("FIRSTDIFF_BENCH_DIR");
    const std::filesystem::path folder = kept ? kept : scratch.path();
    std::filesystem::create_directories(folder);
    const std::string name =
        workload.preset + (workload.layers > 0 ? fmt::format("-{}", workload.layers) : "");
    models::Recipe recipe = models::recipe_of(workload.preset);
    if (workload.layers > 0) recipe.layers.resize(workload.layers);
    if (!std::filesystem::exists(folder / name)) {
      const TempDir unfinished(folder);
      models::write_model(recipe, 0, unfinished.path() / "model");
      std::filesystem::rename(unfinished.path() / "model", folder / name);
    }
    model = recipe.gguf ? folder / name / "model.gguf" : folder / name;
    trace = folder / fmt::format("{}.{}.{}{}{}{}.h5", name, workload.precision, workload.decode,
                                 workload.outputs_only ? ".outputs" : "", workload.fault.empty() ? "" : ".",
                                 workload.fault);
    if (std::filesystem::exists(trace)) return;

    std::vector<int> tokens(kPromptTokens);
    std::iota(tokens.begin(), tokens.end(), 1);
    std::vector<std::string> record{FIRSTDIFF_PROGRAM, "record", "--model", model, "--out", trace};
    record.insert(record.end(), {"--engine", workload.engine, "--precision", workload.precision, "--tokens",
                                 fmt::format("{}", fmt::join(tokens, ",")), "--decode",
                                 std::to_string(workload.decode), "--timeout", "3600"});
    if (workload.outputs_only)
      record.insert(record.end(), {"--stages", "output,logits", "--states-every", "0"});
    if (!workload.fault.empty()) record.insert(record.end(), {"--fault", workload.fault});
    cost = run_measured(record);
  }

  const TempDir scratch{std::filesystem::temp_directory_path()};
  std::string model, trace;
  Cost cost;
};

Cost measure(benchmark::State& state, const Workload& workload) {
  const Recorded recorded(workload);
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
      const Recorded faulty({.outputs_only = true, .fault = fault});
      const std::string report = faulty.scratch.path() / "report.json";
      const Cost own = run_measured(
          {FIRSTDIFF_PROGRAM, "check", "--model", faulty.model, "--json", faulty.trace}, 1, report);
      const std::string named = nlohmann::json::parse(std::ifstream(report)).at("first").at("cause");
      if (named != cause)
        throw std::runtime_error("the cause is " + cause + ", but the report says " + named);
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
