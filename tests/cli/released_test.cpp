// Files that release 0.1.0 wrote or read. Each opens whole, and gets the verdict that it got then.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "tests/cli/cli.h"
#include "tests/support/support.h"

namespace firstdiff::test {
namespace {

std::string released(const std::string& name) { return fixtures_dir() / "formats/released" / name; }

struct StoredVerdict {
  const char *model, *trace, *waivers;
  int compared;
  const char* first;
};

TEST(Released, TracesDumpsAndWaiversKeepTheirVerdicts) {
  const StoredVerdict cases[]{
      {"qwen3_5", "qwen3_5.h5", nullptr, 74, "pass"},
      // Its engine normalises all of Mamba-2's groups together, and the trace declares no convention.
      {"granitemoehybrid", "mamba2.h5", nullptr, 18, "pass"},
      {"rwkv7", "rwkv7.h5", nullptr, 10, "pass"},
      {"llama", "out/candidate.h5", nullptr, 2, "pass"},
      {"llama", "out/reference.h5", nullptr, 2, "pass"},
      {"granitemoehybrid", "mamba2-conv-bias.h5", nullptr, 8, "step 1, layer 0, conv: term_dropped"},
      {"qwen3", "qwen3-cache-offset.h5", nullptr, 6, "step 1, layer 1, k_cache: cache_offset"},
      {"lfm2", "lfm2-activation.h5", nullptr, 8, "step 1, layer 0, conv: activation"},
      {"qwen3_5", "qwen3_5-crash.h5", nullptr, 10, "step 4: crash"},
      {"qwen2", "qwen2-scale.h5", nullptr, 8, "step 1, layer 3, mlp_out: scale"},
      {"qwen2", "qwen2-scale.h5", "scale-waivers.json", 8, "pass"},
      {"llama", "dump", nullptr, 16, "step 1, layer 2, q_rope: rope_position"},
      {"llama", "dump", "rope-waivers.json", 16, "step 1, layer 2, k_cache: rope_position"}};
  for (const auto& [model, trace, waivers, compared, first] : cases) {
    Words words{"check", "--model", std::string("tiny:") + model, released(trace), "--json"};
    if (waivers) words.insert(words.end(), {"--waivers", released(waivers)});
    const Outcome check = firstdiff(words);
    EXPECT_EQ(check.first(), first) << trace;
    EXPECT_EQ(check.json()["compared"], compared) << trace;
  }
}

TEST(Released, ScenarioFilesRunTheSameSteps) {
  const Outcome shrunk = firstdiff({"run", "--model", "tiny:qwen3", "--engine", "cuda-sim", "--fault",
                                    "bad-cache-offset:1", "--scenario", released("shrunk.json"), "--json"});
  EXPECT_EQ(shrunk.first(), "step 1, layer 1, k_cache: cache_offset");

  const Words model{"--model", "tiny:qwen3_5", "--json"};
  const auto timeline = [&](Words words) {
    words.insert(words.end(), model.begin(), model.end());
    const Outcome outcome = firstdiff(words);
    EXPECT_EQ(outcome.first(), "pass");
    std::vector<nlohmann::json> passes;
    for (const auto& each : outcome.json()["timeline"]) {
      if (!each["tokens"].empty())
        passes.push_back({each["step"], each["seq"], each["position"], each["tokens"]});
    }
    return passes;
  };
  const auto stored = timeline({"check", released("qwen3_5.h5")});
  EXPECT_GT(stored.size(), 4);
  EXPECT_EQ(timeline({"run", "--engine", "cuda-sim", "--scenario", released("every-op.json")}), stored);
}

TEST(Released, ATraceIsStillABaselineForDiff) {
  const TempDir dir;
  const std::string fresh = dir.path() / "fresh.h5";
  const auto diff_with = [&](const std::string& fault) {
    firstdiff({"record", "--model", "tiny:llama", "--engine", "cuda-sim", "--precision", "f32", "--tokens",
               "5,9,2", "--decode", "1", "--fault", fault, "--out", fresh});
    return firstdiff(
        {"diff", released("out/candidate.h5"), fresh, "--atol", "1e-3", "--model", "tiny:llama", "--json"});
  };
  EXPECT_EQ(diff_with("").first(), "pass");
  const Outcome wrong = diff_with("dropped-mlp-residual");
  EXPECT_THAT(wrong.first(), testing::StartsWith("step 1, logits"));
  EXPECT_THAT(wrong.json()["first"]["message"].get<std::string>(),
              testing::Not(testing::HasSubstr("checkpoints")));
}

}  // namespace
}  // namespace firstdiff::test
