// The engine's speed with taps off: two ceilings, each distinct operation of its plans, and whole passes.
//
//   engine_bench [Google Benchmark's options] [MODEL...]
//
// A model is a folder, a GGUF file, a preset, or `rwkv6-layer` for one layer of QRWKV6-32B.
// FIRSTDIFF_SWITCHES holds the engine's options. The exit status is 1 if any row has an error.
#include <benchmark/benchmark.h>
#include <fmt/format.h>

#include <cmath>
#include <list>
#include <set>

#include "bench/engine/subject.h"
#include "bench/engine/timer.h"
#include "bench/engine/work.h"
#include "core/temp_dir.h"
#include "fixtures/models/plan.h"
#include "fixtures/models/presets.h"

namespace firstdiff::bench {
namespace {

struct Timed {
  const gpu::Device* device;
  Timer::Kind kind;
  std::function<void()> run;
  std::function<void()> prepare = [] {};  // before each run
  std::function<void()> begin = [] {};    // before the first
};

int iterations() { return gpu::is_emulated() ? 1 : 20; }

// The mean over the iterations, after a warm-up. `note` receives each time.
double mean_seconds(
    const Timed& timed, const std::function<void(double)>& note = [](double) {}) {
  const Timer timer(*timed.device);
  timed.begin();
  double total = 0;
  for (int i = -iterations() / 4; i < iterations(); ++i) {
    timed.prepare();
    const double seconds = timer.seconds(timed.kind, timed.run);
    if (i < 0) continue;
    total += seconds;
    note(seconds);
  }
  return total / iterations();
}

// A ceiling that cannot be measured is NaN, and so are the shares of it.
double rate_of(const char* name, Ceiling (*make)(const gpu::Device&), int& failures) try {
  const gpu::Device device;
  const Ceiling ceiling = make(device);
  return ceiling.amount / mean_seconds({&device, Timer::kLaunch, ceiling.run});
} catch (const std::exception& error) {
  fmt::print(stderr, "engine_bench: the {} ceiling: {}\n", name, error.what());
  ++failures;
  return NAN;
}

// Registers the benchmarks. Whatever throws becomes a row with its error, and the other rows still run.
class Suite {
 public:
  // The ceilings are measured here, so that no filter can leave the shares without them.
  Suite()
      : copy_rate_(rate_of("copy", copy_ceiling, failures_)),
        gemm_rate_(rate_of("GEMM", gemm_ceiling, failures_)) {
    benchmark::AddCustomContext("copy GB/s", fmt::format("{:.0f}", copy_rate_ / 1e9));
    benchmark::AddCustomContext("bf16 GEMM TFLOP/s", fmt::format("{:.0f}", gemm_rate_ / 1e12));
  }

  void add_model(const std::string& label, const std::function<Model()>& open, int prompt) {
    or_error_row("model/" + label, [&] {
      Subject& subject = subjects_.emplace_back(label, open(), prompt);
      if (subjects_.size() == 1) benchmark::AddCustomContext("device", subject.device().name());
      add_operations(subject, "prefill", subject.prefill_plan, 0);
      add_operations(subject, "decode", subject.decode_plan, prompt);
      const auto reset = [&subject] { subject.reset(); };
      const auto prefill = [&subject] { subject.prefill(); };
      add_pass(subject, "prefill", subject.prefill_plan, 0, prompt,
               {&subject.device(), Timer::kPass, prefill, reset});
      Timed decode{&subject.device(), Timer::kPass, [&subject] { subject.decode(); }};
      decode.begin = [=] {
        reset();
        prefill();
      };
      add_pass(subject, "decode", subject.decode_plan, prompt, 1, decode);
    });
  }

  int failures() const { return failures_; }

 private:
  void add_operations(const Subject& subject, const char* phase, const gpu::Plan& plan, int position) {
    std::set<std::pair<std::string, double>> seen;
    for (const gpu::Operation& operation : plan.operations) {
      const std::string layer = operation.layer == kNoLayer ? "" : fmt::format("layers.{}.", operation.layer);
      const std::string name = fmt::format("kernel/{}/{}/{}{}", subject.name, phase, layer, operation.name);
      or_error_row(name, [&] {
        const Work work = work_of(operation, position);
        if (!seen.emplace(operation.name, work.bytes()).second) return;
        const auto launch = [&] { operation.launcher(operation.params, subject.device()); };
        add_timed(name, {&subject.device(), Timer::kLaunch, launch}, work.bytes(), work.flops, 0);
      });
    }
  }

  // A whole pass is credited with its weights and state only.
  void add_pass(const Subject& subject, const char* phase, const gpu::Plan& plan, int position, int tokens,
                const Timed& timed) {
    const std::string name = fmt::format("model/{}/{}", subject.name, phase);
    or_error_row(name, [&] {
      const Work work = work_of(plan, position);
      add_timed(name, timed, work.weights + work.state, work.flops, tokens);
    });
  }

  void add_timed(const std::string& name, const Timed& timed, double bytes, double flops, int tokens) {
    add_row(name, [=, this](benchmark::State& state) {
      double seconds = 0;
      while (state.KeepRunningBatch(iterations())) {
        seconds = mean_seconds(timed, [&](double each) { state.SetIterationTime(each); });
      }
      if (gpu::is_emulated()) state.SetLabel("emulated, so not timed");
      state.counters["GB/s"] = bytes / seconds / 1e9;
      state.counters["of_copy"] = bytes / seconds / copy_rate_;
      state.counters["TFLOP/s"] = flops / seconds / 1e12;
      state.counters["of_gemm"] = flops / seconds / gemm_rate_;
      if (tokens > 0) state.counters["tokens/s"] = tokens / seconds;
    });
  }

  // The error goes to stderr as well, since a filter may leave its row out.
  void or_error_row(const std::string& name, const std::function<void()>& add_rows) try {
    add_rows();
  } catch (const std::exception& error) {
    fmt::print(stderr, "engine_bench: {}: {}\n", name, error.what());
    ++failures_;
    add_row(name, [thrown = std::current_exception()](benchmark::State&) { std::rethrow_exception(thrown); });
  }

  void add_row(const std::string& name, const std::function<void(benchmark::State&)>& body) {
    const auto guarded = [body, this](benchmark::State& state) {
      try {
        body(state);
      } catch (const std::exception& error) {
        state.SkipWithError(error.what());
        ++failures_;
      }
    };
    benchmark::RegisterBenchmark(name.c_str(), guarded)
        ->UseManualTime()
        ->Iterations(iterations())
        ->Unit(benchmark::kMicrosecond);
  }

  int failures_ = 0;
  double copy_rate_, gemm_rate_;  // bytes and FLOP a second
  std::list<Subject> subjects_;
};

Model open_named(const std::string& name, const std::filesystem::path& scratch) {
  if (name == "rwkv6-layer") {
    models::Recipe recipe = qrwkv6_32b();
    recipe.layers = "R";
    recipe.vocab = 1024;
    models::write_model(recipe, 0, scratch / name);
  } else if (models::is_preset(name)) {
    models::write_preset(name, scratch / name);
  } else {
    return load_model(name);
  }
  return load_model(scratch / name);
}

// Returns the number of failures.
int run(std::vector<std::string> names) {
  gpu::require_device();
  const bool emulated = gpu::is_emulated();
  if (names.empty() && emulated) names = {"tiny:qwen3_5"};
  if (names.empty()) names = {"Qwen3.5-4B", "Qwen3.5-4B:q4_0", "rwkv6-layer"};
  const int prompt = emulated ? 65 : 2048;
  benchmark::AddCustomContext("prompt tokens", std::to_string(prompt));

  const TempDir scratch;
  Suite suite;
  for (const std::string& name : names) {
    const std::filesystem::path path = name;
    const std::string label = (path.has_filename() ? path : path.parent_path()).filename();
    suite.add_model(
        label, [&] { return open_named(name, scratch.path()); }, prompt);
  }
  benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
  return suite.failures();
}

}  // namespace
}  // namespace firstdiff::bench

int main(int argc, char** argv) try {
  benchmark::Initialize(&argc, argv);
  return firstdiff::bench::run({argv + 1, argv + argc}) == 0 ? 0 : 1;
} catch (const std::exception& error) {
  fmt::print(stderr, "engine_bench: {}\n", error.what());
  return 2;
}
