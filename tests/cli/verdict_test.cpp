// No false alarm, no silent pass, no wrong cause: matrices of models, precisions, scenarios and faults.
// Without FIRSTDIFF_FULL, each matrix is a sample in which every value of every axis appears.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>

#include "tests/cli/cli.h"
#include "tests/support/oracle.h"
#include "tests/support/support.h"

namespace firstdiff::test {
namespace {

const Words kPrecisions{"bf16", "f16", "f32"};

// The n-th cell of a sample has one precision.
Words precisions(size_t n) { return full() ? kPrecisions : Words{kPrecisions[n % kPrecisions.size()]}; }

Words listed(const std::string& what) {
  Words names;
  const nlohmann::json list = firstdiff({"list", what, "--json"}).json();
  for (const auto& item : list.at(what)) names.push_back(item.at("name"));
  return names;
}

Words tiny_models() {
  Words names = listed("models");
  std::erase_if(names, [](const std::string& name) { return !name.starts_with("tiny:"); });
  return names;
}

std::string test_name(const testing::TestParamInfo<std::string>& each) {
  std::string name = std::filesystem::path(each.param).filename();
  std::ranges::replace_if(
      name, [](unsigned char c) { return std::isalnum(c) == 0; }, '_');
  return name;
}

void expect_clean(const std::string& model, const std::string& precision, const Words& more = {}) {
  Words words{"run",         "--engine", "cuda-sim",      "--model", model,
              "--precision", precision,  "--require-all", "--json"};
  words.insert(words.end(), more.begin(), more.end());
  const Outcome run = firstdiff(words);
  EXPECT_EQ(run.first(), "pass") << testing::PrintToString(words) << run.json()["first"]
                                 << run.json()["reason"];
  EXPECT_EQ(run.status, 0);
  EXPECT_EQ(run.json()["coverage"]["tensors_tapped"], run.json()["coverage"]["tensors"]);
}

class CleanOracle : public testing::TestWithParam<Oracle> {};

TEST_P(CleanOracle, Passes) {
  for (const std::string& precision : kPrecisions) expect_clean(GetParam().model, precision);
}

INSTANTIATE_TEST_SUITE_P(Folders, CleanOracle, testing::ValuesIn(oracles()),
                         [](const auto& each) { return each.param.name; });

class CleanPreset : public testing::TestWithParam<std::string> {};

TEST_P(CleanPreset, PassesTheScenarios) {
  const Words models = tiny_models(), scenarios = listed("scenarios");
  const size_t index = std::ranges::find(models, GetParam()) - models.begin();
  for (size_t s = 0; s < scenarios.size(); ++s) {
    if (!full() && s % 6 != index % 6) continue;
    for (const std::string& precision : precisions(index + s / 6))
      expect_clean(GetParam(), precision, {"--scenario", scenarios[s]});
  }
}

TEST_P(CleanPreset, PassesRandomScenarios) {
  for (int seed = 1; seed <= 2; ++seed) {
    for (const std::string& precision : precisions(GetParam().size() + seed)) {
      expect_clean(GetParam(), precision,
                   {"--scenario", "random", "--seed", std::to_string(seed * GetParam().size())});
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Tiny, CleanPreset, testing::ValuesIn(tiny_models()), test_name);

TEST(CleanTrainedModel, Passes) {
  const char* model = std::getenv("FIRSTDIFF_TRAINED_MODEL");
  if (!model) GTEST_SKIP() << "FIRSTDIFF_TRAINED_MODEL does not name a folder with SmolLM2-135M-Instruct";
  for (const std::string& precision : precisions(0)) {
    expect_clean(model, precision,
                 {"--tokens", "1,4093,198,1780,314,260,3575,282,4649,47,2,198", "--decode", "2"});
  }
}

TEST(Dumps, EachHasItsExpectedFirstDivergence) {
  const auto expected = nlohmann::json::parse(read_file(fixtures_dir() / "dumps/expected.json"));
  int checked = 0;
  for (const auto& folder : data_folders("dumps")) {
    if (folder.filename() == "model") continue;
    const Outcome check = firstdiff({"check", "--model", fixtures_dir() / "dumps/model", folder, "--json"});
    const nlohmann::json &want = expected.at(folder.filename().string()), got = check.json()["first"];
    EXPECT_EQ(check.status, want.is_null() ? 0 : 1) << folder;
    for (const auto& [key, value] : want.items()) EXPECT_EQ(got.at(key), value) << folder;
    ++checked;
  }
  EXPECT_GE(checked, 2);
}

struct Planted {
  std::string fault, model;
  std::vector<int> layers;
  int step, layers_on;
  std::string stage_and_cause;
};

class AnyLayer : public testing::TestWithParam<Planted> {};

TEST_P(AnyLayer, IsPlacedAndNamed) {
  const Planted& p = GetParam();
  for (const int layer : p.layers) {
    for (const std::string& precision : precisions(layer)) {
      const Outcome run = firstdiff({"run", "--engine", "cuda-sim", "--model", p.model, "--precision",
                                     precision, "--json", "--fault", p.fault + ":" + std::to_string(layer)});
      EXPECT_EQ(run.status, 1);
      EXPECT_EQ(run.first(), "step " + std::to_string(p.step) + ", layer " +
                                 std::to_string(layer + p.layers_on) + ", " + p.stage_and_cause)
          << precision;
      if (p.layers_on > 0) {
        EXPECT_THAT(run.json()["first"]["message"].get<std::string>(),
                    testing::HasSubstr("MLP output of layer " + std::to_string(layer)));
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(
    Faults, AnyLayer,
    testing::Values(
        Planted{"dropped-mlp-residual", "tiny:qwen3_5", {0, 1, 2, 3, 4, 5}, 2, 0, "output: term_dropped"},
        Planted{"dropped-mlp-residual", "tiny:rwkv6qwen2", {0, 3}, 2, 0, "output: term_dropped"},
        Planted{
            "stale-residual-buffer", "tiny:qwen3_5", {0, 1, 2, 3, 4}, 2, 1, "mixer_residual: term_dropped"},
        Planted{"stale-token-shift", "tiny:rwkv6qwen2", {0, 1, 2, 3}, 0, 0, "shift_state: state_not_written"},
        Planted{"stale-conv-state", "tiny:qwen3_5", {0, 2, 3, 5}, 0, 0, "conv_state: state_not_written"},
        Planted{"bad-cache-offset", "tiny:qwen3_5", {1, 4}, 2, 0, "k_cache: cache_offset"},
        Planted{"bad-cache-offset", "tiny:llama", {0, 3}, 2, 0, "k_cache: cache_offset"},
        Planted{"k-norm-stride", "tiny:qwen3_5", {1, 4}, 2, 0, "k_norm: norm_axis"},
        Planted{"k-norm-stride", "tiny:qwen3", {0, 1, 2, 3}, 2, 0, "k_norm: norm_axis"},
        Planted{"rope-on-gate", "tiny:qwen3_5", {1, 4}, 2, 0, "attn_gated: rope_layout"}),
    [](const auto& each) {
      return test_name({each.param.fault + "_" + each.param.model, 0});
    });

TEST(LastLayer, AStaleResidualBufferShowsInTheFinalNorm) {
  EXPECT_EQ(firstdiff({"run", "--engine", "cuda-sim", "--model", "tiny:qwen3_5", "--fault",
                       "stale-residual-buffer:5", "--json"})
                .first(),
            "step 2, final_norm: term_dropped");
}

class Selftest : public testing::TestWithParam<std::string> {};

TEST_P(Selftest, MeetsItsRates) {
  if (!full() && GetParam() == "f16") GTEST_SKIP() << "only in the full run";
  const Outcome run = firstdiff({"selftest", "--engine", "cuda-sim", "--precision", GetParam(), "--json"});
  const nlohmann::json card = run.json()["precisions"][GetParam()];
  const double planted = card["planted"];
  EXPECT_GE(planted, 40);
  EXPECT_GE(card["placed_exactly"].get<double>(), (GetParam() == "f32" ? 1.0 : 0.9) * planted);
  EXPECT_GE(card["cause_right"].get<double>(), 0.8 * planted);
  EXPECT_EQ(card["cause_wrong"], 0);
  EXPECT_EQ(card["false_alarms"], 0);
  EXPECT_EQ(run.status, 0);
}

INSTANTIATE_TEST_SUITE_P(Precisions, Selftest, testing::ValuesIn(kPrecisions), test_name);

}  // namespace
}  // namespace firstdiff::test
