#include "bench/harness/workload.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cstdlib>
#include <numeric>

#include "fixtures/models/plan.h"

namespace firstdiff::bench {

RecordedRun::RecordedRun(const Workload& workload) {
  // The reference's traces are recorded each time, since that is measured too.
  const char* kept = workload.engine == "reference" ? nullptr : std::getenv("FIRSTDIFF_BENCH_DIR");
  const std::filesystem::path folder = kept ? kept : scratch.path();
  std::filesystem::create_directories(folder);
  const std::string name = workload.preset + (workload.layers > 0 ? fmt::format("-{}", workload.layers) : "");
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

}  // namespace firstdiff::bench
