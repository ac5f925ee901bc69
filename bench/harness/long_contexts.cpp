// How `check` grows with the length of one prompt, on tiny:qwen3_5 in bf16 with every tap.
#include <benchmark/benchmark.h>
#include <fmt/format.h>

#include <fstream>
#include <nlohmann/json.hpp>
#include <random>

#include "bench/harness/measured_process.h"
#include "core/temp_dir.h"
#include "harness/jobs/model_source.h"
#include "harness/runner/recorder.h"
#include "harness/trace/hdf5_trace.h"
#include "reference/builtin.h"
#include "reference/engine.h"

namespace firstdiff::bench {
namespace {

constexpr const char* kTinyHybrid = "tiny:qwen3_5";

// The emulator would take hours over the longest prompt. So the engine is the reference, which rounds each
// stage to bf16 and its sums and running states to f32.
struct RoundingHooks : reference::Rounding, reference::Edits {
  static DType type_of(Stage stage) { return stage == Stage::recurrent_state ? DType::f32 : DType::bf16; }

  void stored(reference::Site site, Values x) override {
    if (site.part.empty()) round_to(type_of(site.stage), x);
  }
  void carried(Stage, Values x) override { round_to(DType::f32, x); }

  void edit(reference::Site, Subject subject) override {
    auto* rotation = reference::as<reference::Rotation>(subject);
    if (!rotation || positions_wrap_at == 0) return;
    for (double& position : rotation->positions) position = std::fmod(position, positions_wrap_at);
  }

  int positions_wrap_at = 0;  // a bug, unless it is 0
};

// Stores what that engine sends in the types that it has rounded to.
class NarrowingSink : public TraceSink {
 public:
  explicit NarrowingSink(std::unique_ptr<TraceSink> file) : file_(std::move(file)) {}

  void add(const TensorKey& key, const TensorView& value) override {
    file_->add(key,
               Tensor::from_values(RoundingHooks::type_of(key.id.stage), value.shape, value.values()).view());
  }
  void finish(const TraceHeader& header) override {
    TraceHeader narrow = header;
    narrow.precision = Precision::of(DType::bf16);
    file_->finish(narrow);
  }

 private:
  std::unique_ptr<TraceSink> file_;
};

struct Checked {
  Cost cost;
  nlohmann::json report;
};

Checked check_prompt(int length, int positions_wrap_at = 0) {
  const TempDir work(std::filesystem::temp_directory_path());
  const std::string trace = work.path() / "trace.h5", out = work.path() / "out";
  {
    const Model model = open_model(kTinyHybrid);
    std::mt19937 random(length);
    Tokens prompt(length);
    for (int32_t& token : prompt) token = static_cast<int32_t>(random() % model.vocab);
    RoundingHooks hooks;
    hooks.positions_wrap_at = positions_wrap_at;
    Launcher launcher({.engine = "rounding", .make = [&](const EngineConfig&) {
                         return reference::make_engine(model, true, &hooks, &hooks);
                       }});
    record(launcher, reference::Builtin(model), {"long", {Op::eval(0, prompt)}}, [&](const Schema& schema) {
      return std::make_shared<NarrowingSink>(create_hdf5_trace(trace, schema));
    });
  }
  const Cost cost = run_measured({FIRSTDIFF_PROGRAM, "check", "--model", kTinyHybrid, trace, "--out", out},
                                 positions_wrap_at > 0 ? 1 : 0);
  return {cost, nlohmann::json::parse(std::ifstream(out + "/report.json"))};
}

void ten_times_the_prompt(benchmark::State& state) {
  for ([[maybe_unused]] auto iteration : state) {
    const Cost brief = check_prompt(400).cost, tenfold = check_prompt(4000).cost;
    state.SetIterationTime(tenfold.seconds);
    state.counters["cpu_s_of_400"] = brief.cpu_seconds;
    state.counters["GB_of_400"] = brief.peak_gb;
    const double cpu = state.counters["cpu_ratio"] = tenfold.cpu_seconds / brief.cpu_seconds;
    const double memory = state.counters["memory_ratio"] = tenfold.peak_gb / brief.peak_gb;
    state.SetLabel(fmt::format("{} 25 times the CPU and 4 times the memory",
                               cpu <= 25 && memory <= 4 ? "within" : "BEYOND"));
  }
}

void whole_prompt(benchmark::State& state, int positions_wrap_at) {
  for ([[maybe_unused]] auto iteration : state) {
    const auto [cost, report] = check_prompt(32768, positions_wrap_at);
    state.SetIterationTime(cost.seconds);
    state.counters["check_cpu_s"] = cost.cpu_seconds;
    state.counters["check_GB"] = cost.peak_gb;
    const nlohmann::json& first = report.at("first");
    state.SetLabel(fmt::format(
        "{} 1 GB; {}", cost.peak_gb < 1 ? "within" : "BEYOND",
        first.is_null()
            ? "pass"
            : fmt::format("layer {}, {}, {}: {}", first.at("layer").dump(), first.at("stage").dump(),
                          first.at("cause").dump(), first.at("extent").dump())));
  }
}

void once_in_seconds(benchmark::internal::Benchmark* b) {
  b->Iterations(1)->UseManualTime()->Unit(benchmark::kSecond);
}

BENCHMARK(ten_times_the_prompt)->Name("long/ten_times_the_prompt")->Apply(once_in_seconds);
BENCHMARK_CAPTURE(whole_prompt, clean, 0)->Name("long/32768_tokens")->Apply(once_in_seconds);
BENCHMARK_CAPTURE(whole_prompt, bug, 30000)->Name("long/bug_at_30000")->Apply(once_in_seconds);

}  // namespace
}  // namespace firstdiff::bench
