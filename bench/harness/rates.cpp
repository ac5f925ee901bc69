// How long the harness takes and how often it cries wolf, on the emulated engine. No figure here is engine
// speed.
#include <benchmark/benchmark.h>

#include <array>

#include "core/error.h"
#include "fixtures/models/presets.h"
#include "harness/jobs/model_source.h"
#include "harness/jobs/run.h"
#include "harness/scenario/builtin.h"
#include "reference/builtin.h"

namespace firstdiff {

namespace {
constexpr std::array kPrecisions{DType::bf16, DType::f16, DType::f32};

Launcher emulated(DType precision) {
  const std::filesystem::path build =
      std::filesystem::read_symlink("/proc/self/exe").parent_path().parent_path();
  return Launcher({build / "lib" / "firstdiff", "cuda-sim", precision});
}

void all_scenarios(benchmark::State& state, const char* preset) {
  for ([[maybe_unused]] auto iteration : state) {
    const reference::Builtin model(open_model(preset));
    Launcher launcher = emulated(DType::bf16);
    const Report report = run_scenarios(
        launcher, preset, model, select_scenarios("all", model.vocab, {.greedy = greedy_of(&model)}), {});
    if (report.verdict() != Verdict::pass) state.SkipWithError("the clean engine did not pass");
    state.counters["tensors"] = report.compared();
  }
}

// Run n is the scenario `random` with --seed n, on the tiny presets that the engine runs and the precisions
// in turn.
void clean_runs(benchmark::State& state) {
  std::vector<std::pair<std::string, reference::Builtin>> tiny;
  for (const models::Preset& preset : models::presets()) {
    if (!preset.name.starts_with("tiny:")) continue;
    const reference::Builtin model(open_model(preset.name));
    try {
      emulated(DType::f32).start(model.path, 1, 1, false);
      tiny.emplace_back(preset.name, model);
    } catch (const InputError&) {
      continue;  // the engine refuses a family that it does not implement
    }
  }
  uint64_t seed = 0;
  double worst = 0, tensors = 0, alarms = 0, inconclusive = 0;
  std::string failed;
  for ([[maybe_unused]] auto iteration : state) {
    const auto& [name, model] = tiny[seed / kPrecisions.size() % tiny.size()];
    DType precision = kPrecisions[seed % kPrecisions.size()];
    // That preset is made to overflow f16, so an alarm there would be a true one.
    if (name.ends_with(":f16-overflow") && precision == DType::f16) precision = DType::bf16;
    Launcher launcher = emulated(precision);
    const Report report =
        try_scenario(launcher, model, select_scenarios("random", model.vocab, {seed}).at(0));
    alarms += report.verdict() == Verdict::diverged ? 1 : 0;
    inconclusive += report.verdict() == Verdict::inconclusive ? 1 : 0;
    if (report.verdict() != Verdict::pass)
      failed += name + " " + std::string(info(precision).name) + " seed " + std::to_string(seed) + "; ";
    if (const auto highest = report.worst()) worst = std::max(worst, highest->value);
    tensors += report.compared();
    ++seed;
  }
  state.counters = {
      {"false_alarms", alarms}, {"inconclusive", inconclusive}, {"worst_score", worst}, {"tensors", tensors}};
  state.SetLabel(failed);
}

void once(benchmark::internal::Benchmark* b) { b->Iterations(1)->UseRealTime()->Unit(benchmark::kSecond); }

BENCHMARK_CAPTURE(all_scenarios, qwen3_5, "tiny:qwen3_5")->Apply(once);
BENCHMARK_CAPTURE(all_scenarios, rwkv6qwen2, "tiny:rwkv6qwen2")->Apply(once);
BENCHMARK_CAPTURE(all_scenarios, llama, "tiny:llama")->Apply(once);
BENCHMARK(clean_runs)->Iterations(1000)->UseRealTime()->Unit(benchmark::kSecond);

}  // namespace
}  // namespace firstdiff
