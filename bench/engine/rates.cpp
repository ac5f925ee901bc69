// The engine's speed with taps off: two ceilings, each distinct operation of its plans, and whole passes.
//
//   engine_bench [Google Benchmark's options] [MODEL...]
//
// A model is a folder, a GGUF file, a preset, or `rwkv6-layer` for one layer of QRWKV6-32B.
#include <benchmark/benchmark.h>
#include <fmt/format.h>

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

// Per second, once measured.
struct Ceilings {
  double bytes = 0, flops = 0;
};

struct Timed {
  const gpu::Device* device;
  Timer::Kind kind;
  std::function<void()> run;
  std::function<void()> prepare = [] {};  // before each run
};

int iterations() { return gpu::is_emulated() ? 1 : 20; }

// The mean over the iterations, after a warm-up. `note` receives each time.
double mean_seconds(
    const Timed& timed, const std::function<void(double)>& note = [](double) {}) {
  const Timer timer(*timed.device);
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

void add(const std::string& name, const Timed& timed, double bytes, double flops, const Ceilings& ceilings,
         int tokens = 0) {
  const auto body = [=](benchmark::State& state) {
    double seconds = 0;
    while (state.KeepRunningBatch(iterations())) {
      seconds = mean_seconds(timed, [&](double each) { state.SetIterationTime(each); });
    }
    if (gpu::is_emulated()) state.SetLabel("emulated, so not timed");
    state.counters["GB/s"] = bytes / seconds / 1e9;
    state.counters["of_copy"] = bytes / seconds / ceilings.bytes;
    state.counters["TFLOP/s"] = flops / seconds / 1e12;
    state.counters["of_gemm"] = flops / seconds / ceilings.flops;
    if (tokens > 0) state.counters["tokens/s"] = tokens / seconds;
  };
  benchmark::RegisterBenchmark(name.c_str(),
                               body)  // NOLINT(clang-analyzer-cplusplus.NewDeleteLeaks): it owns it
      ->UseManualTime()
      ->Iterations(iterations())
      ->Unit(benchmark::kMicrosecond);
}

// They are measured here, so that no filter can leave the shares without them.
Ceilings measure_ceilings() {
  const gpu::Device device;
  const auto rate = [&](const Ceiling& ceiling) {
    return ceiling.amount / mean_seconds({&device, Timer::kLaunch, ceiling.run});
  };
  const Ceilings ceilings{rate(copy_ceiling(device)), rate(gemm_ceiling(device))};
  benchmark::AddCustomContext("device", device.name());
  benchmark::AddCustomContext("copy GB/s", fmt::format("{:.0f}", ceilings.bytes / 1e9));
  benchmark::AddCustomContext("bf16 GEMM TFLOP/s", fmt::format("{:.0f}", ceilings.flops / 1e12));
  return ceilings;
}

void add_operations(const Subject& subject, const char* phase, const gpu::Plan& plan, int position,
                    const Ceilings& ceilings) {
  std::set<std::pair<std::string, double>> seen;
  for (const gpu::Operation& operation : plan.operations) {
    const Work work = work_of(operation, position);
    if (!seen.emplace(operation.name, work.bytes()).second) continue;
    const std::string layer = operation.layer == kNoLayer ? "" : fmt::format("layers.{}.", operation.layer);
    add(fmt::format("kernel/{}/{}/{}{}", subject.name, phase, layer, operation.name),
        {&subject.device(), Timer::kLaunch, [&] { operation.launcher(operation.params, subject.device()); }},
        work.bytes(), work.flops, ceilings);
  }
}

// A whole pass is credited with its weights and state only.
void add_model(Subject& subject, const Ceilings& ceilings) {
  add_operations(subject, "prefill", subject.prefill_plan, 0, ceilings);
  add_operations(subject, "decode", subject.decode_plan, subject.prompt, ceilings);
  const Work prefill = work_of(subject.prefill_plan, 0),
             decode = work_of(subject.decode_plan, subject.prompt);
  add("model/" + subject.name + "/prefill",
      {&subject.device(), Timer::kPass, [&] { subject.prefill(); }, [&] { subject.reset(); }},
      prefill.weights + prefill.state, prefill.flops, ceilings, subject.prompt);
  add("model/" + subject.name + "/decode", {&subject.device(), Timer::kPass, [&] { subject.decode(); }},
      decode.weights + decode.state, decode.flops, ceilings, 1);
}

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

void run(std::vector<std::string> names) {
  gpu::require_device();
  const bool emulated = gpu::is_emulated();
  if (names.empty() && emulated) names = {"tiny:qwen3_5"};
  if (names.empty()) names = {"Qwen3.5-4B", "Qwen3.5-4B:q4_0", "rwkv6-layer"};
  const int prompt = emulated ? 65 : 2048;
  benchmark::AddCustomContext("prompt tokens", std::to_string(prompt));

  const Ceilings ceilings = measure_ceilings();
  const TempDir scratch;
  std::list<Subject> subjects;
  for (const std::string& name : names) {
    const std::filesystem::path path = name;
    const std::string label = (path.has_filename() ? path : path.parent_path()).filename();
    add_model(subjects.emplace_back(label, open_named(name, scratch.path()), prompt), ceilings);
  }
  benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
}

}  // namespace
}  // namespace firstdiff::bench

int main(int argc, char** argv) try {
  benchmark::Initialize(&argc, argv);
  firstdiff::bench::run({argv + 1, argv + argc});
  return 0;
} catch (const std::exception& error) {
  fmt::print(stderr, "engine_bench: {}\n", error.what());
  return 2;
}
