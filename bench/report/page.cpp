// The page for 32 layers and 300 steps: its size, and the time from its first byte to its first frame.
#include <benchmark/benchmark.h>

#include <fstream>
#include <random>

#include "bench/report/rig.h"
#include "core/temp_dir.h"
#include "harness/report/html.h"
#include "harness/trace/staged_file.h"

namespace firstdiff::bench {
namespace {

// Every tensor is tapped, every figure is random, and a third of the run diverges, so details fill their
// budget.
Report long_report() {
  constexpr int kLayers = 32, kSteps = 300, kPrompt = 64;
  const Schema table = table_of(kLayers, 2560, 4096);
  std::mt19937 random(1);
  std::uniform_real_distribution<float> unit(0, 1);
  std::vector<double> actual(kPrompt * 8192), expected(actual.size()), variance(actual.size(), 0.1);
  for (double& value : actual) value = unit(random);

  Report report{.model = "synthetic", .family = "qwen3", .engine = {"benchmark", "", "cpu", "{}", "bf16"}};
  ScenarioResult result{"long", Verdict::diverged, "", kSteps};
  DetailKeeper keeper;
  for (int step = 0; step < kSteps; ++step) {
    result.moments.push_back({step, 0, step, {step}, "decode", unit(random), 1});
    for (const StageInfo& stage : table.all()) {
      if (step == 0) report.tensors.push_back(stage.id);
      const bool wrong = step >= 200 && stage.id.layer >= 12;
      const Measured& tensor =
          result.tensors.emplace_back(Measured{step, stage.id, wrong ? Measured::diverged : Measured::pass,
                                               wrong ? 5 + 200 * unit(random) : 2 * unit(random),
                                               unit(random), unit(random), unit(random), unit(random)});
      keeper.offer(tensor, [&] {
        const size_t count = std::min<size_t>(kPrompt, actual.size() / stage.width()) * stage.width();
        return Detail::of(
            {std::span(actual).first(count), expected, variance, stage.width(), stage.head_width()});
      });
      if (wrong && !result.first) result.first = {.step = step, .tensor = stage.id, .moment = step};
    }
  }
  result.details = std::move(keeper).take();
  report.scenarios.push_back(std::move(result));
  return report;
}

void page_of_32_layers_by_300_steps(benchmark::State& state) {
  if (seconds_for("command -v chromium") < 0) return state.SkipWithError("chromium is not installed");
  const Report report = long_report();
  const TempDir dir;
  std::string page;
  while (state.KeepRunning()) page = to_html_text(report);
  state.counters["tensors"] = static_cast<double>(report.scenarios[0].tensors.size());
  state.counters["page_MB"] = static_cast<double>(page.size()) / 1e6;

  // The page's own clock leaves out the start of the browser. Reading a pixel waits for the map to be drawn.
  const std::string file = dir.path() / "report.html", log = dir.path() / "log";
  write_whole_file(file, page + R"(<script>$("#map").getContext("2d").getImageData(0, 0, 1, 1);
    if ($("#tensor h2").offsetHeight) document.documentElement.innerText = `ms ${performance.now()} `</script>)");
  seconds_for(
      "chromium --headless --no-sandbox --window-size=1280,800 --user-data-dir=" + dir.path().string() +
      " --dump-dom file://" + file + " | grep -om1 'ms [0-9.]* ' | cut -c4- >" + log);
  double milliseconds = 0;
  if (!(std::ifstream(log) >> milliseconds)) return state.SkipWithError("the page did not open");
  state.counters["open_s"] = milliseconds / 1000;
  state.SetLabel(page.size() < 10'000'000 && milliseconds < 2000 ? "under 10 MB and 2 s"
                                                                 : "MISSES 10 MB or 2 s");
}
BENCHMARK(page_of_32_layers_by_300_steps)->Iterations(1)->Unit(benchmark::kMillisecond);

}  // namespace
}  // namespace firstdiff::bench
