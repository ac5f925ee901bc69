// No false alarm, no silent pass, no wrong cause: matrices of models, precisions, scenarios and faults.
// Without FIRSTDIFF_FULL, each matrix is a sample in which every value of every axis appears.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <iterator>
#include <sstream>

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

constexpr const char* kRepin = "; if the change is meant, run tests/pinned/update.py and read the diff";

// The rows of a table in tests/pinned, without its heading.
std::vector<Words> pinned(const std::string& name) {
  std::istringstream file(read_file(fixtures_dir().parent_path() / "tests/pinned" / name));
  std::vector<Words> rows;
  for (std::string line; std::getline(file, line);) {
    std::istringstream cells(line);
    if (!line.starts_with('#'))
      rows.emplace_back(std::istream_iterator<std::string>(cells), std::istream_iterator<std::string>());
  }
  return rows;
}

// The presets that have pinned runs.
Words pinned_models() {
  Words names;
  for (const Words& row : pinned("clean.txt")) {
    if (std::ranges::count(names, row.at(0)) == 0) names.push_back(row.at(0));
  }
  return names;
}

// All other presets. The engine may refuse these.
Words other_models() {
  Words names = listed("models");
  const Words taken = pinned_models();
  std::erase_if(names, [&](const std::string& name) {
    return !name.starts_with("tiny:") || std::ranges::count(taken, name) > 0;
  });
  return names;
}

std::string test_name(const testing::TestParamInfo<std::string>& each) {
  std::string name = std::filesystem::path(each.param).filename();
  std::ranges::replace_if(
      name, [](unsigned char c) { return std::isalnum(c) == 0; }, '_');
  return name;
}

std::string repeated(const std::string& tokens, int times) {
  std::string list = tokens;
  for (int i = 1; i < times; ++i) list += "," + tokens;
  return list;
}

void expect_clean(const std::string& model, const std::string& precision, const Words& more = {}) {
  Words words{"run",         "--engine", "cuda-sim",      "--model", model,
              "--precision", precision,  "--require-all", "--json"};
  words.insert(words.end(), more.begin(), more.end());
  const Outcome run = firstdiff(words);
  EXPECT_EQ(run.first(), "pass") << testing::PrintToString(words) << run.json()["first"]
                                 << run.json()["reason"];
  EXPECT_EQ(run.status, 0);
  // In each layer of latent attention, the engine never forms the five tensors of the expanded keys and
  // values.
  const std::map<std::string, int> latent_layers{{"tiny:kimi_linear", 1}, {"tiny:deepseek_v3", 4}};
  const int unformed = latent_layers.contains(model) ? 5 * latent_layers.at(model) : 0;
  EXPECT_EQ(run.json()["coverage"]["tensors_tapped"].get<int>() + unformed,
            run.json()["coverage"]["tensors"]);
}

class CleanOracle : public testing::TestWithParam<Oracle> {};

TEST_P(CleanOracle, Passes) {
  for (const std::string& precision : precisions(GetParam().name.size()))
    expect_clean(GetParam().model, precision);
}

INSTANTIATE_TEST_SUITE_P(Folders, CleanOracle, testing::ValuesIn(oracles()),
                         [](const auto& each) { return each.param.name; });

class CleanPreset : public testing::TestWithParam<std::string> {};

// The engine's last bits depend on the maths library, and the judge's on the CPU. That moves a single score a
// good deal, and their mean a little. The two tests after this one take the other two precisions.
TEST_P(CleanPreset, KeepsItsPinnedScores) {
  int rows = 0, runs = 0;
  for (const Words& row : pinned("clean.txt")) {
    if (row.at(0) != GetParam()) continue;
    ++rows;
    if (std::ranges::count(precisions(GetParam().size() + 2), row.at(1)) == 0) continue;
    SCOPED_TRACE(testing::PrintToString(row) + kRepin);
    const TempDir out;
    expect_clean(row.at(0), row.at(1), {"--scenario", row.at(2), "--out", out.path()});
    const auto report = nlohmann::json::parse(read_file(out.path() / "report.json"));
    double sum = 0;
    for (const auto& tensor : report["tensors"]) sum += tensor["score"].get<double>();
    EXPECT_EQ(report["compared"], std::stoi(row.at(3)));
    EXPECT_NEAR(sum / static_cast<double>(report["tensors"].size()) / std::stod(row.at(4)), 1, 0.05);
    EXPECT_NEAR(report["worst_passing"]["score"].get<double>(), std::stod(row.at(5)), 0.8);
    EXPECT_NEAR(report["sensitivity"]["typical"].get<double>() / std::stod(row.at(6)), 1, 0.05);
    ++runs;
  }
  EXPECT_GE(runs, 1);
  EXPECT_GE(rows, 3) << "a preset needs a line for each precision in tests/pinned/clean.txt";
}

TEST_P(CleanPreset, PassesEveryScenario) {
  if (!full()) GTEST_SKIP() << "only in the full run; the pinned runs are a sample of these";
  for (const std::string& scenario : listed("scenarios")) {
    if (scenario.starts_with("pad-")) continue;  // The engine packs its batches.
    for (const std::string& precision : kPrecisions)
      expect_clean(GetParam(), precision, {"--scenario", scenario});
  }
}

TEST_P(CleanPreset, PassesRandomScenarios) {
  for (int seed = 1; seed <= (full() ? 2 : 1); ++seed) {
    for (const std::string& precision : precisions(GetParam().size() + seed)) {
      expect_clean(GetParam(), precision,
                   {"--scenario", "random", "--seed", std::to_string(seed * GetParam().size())});
    }
  }
}

// Equal tokens round alike, so their errors add up where those of random ones would cancel.
TEST_P(CleanPreset, PassesRepeatedTokens) {
  const size_t cell = GetParam().size();
  const std::string tokens = cell % 2 == 0 ? repeated("7", 70) : repeated("7,11", 35);
  for (const std::string& precision : precisions(cell)) {
    if (GetParam() == "tiny:rwkv6qwen2:outliers" && precision == "f16") {
      // In float64 this scan reaches 3 million, so in f16 it really does overflow.
      const Outcome run = firstdiff({"run", "--engine", "cuda-sim", "--model", GetParam(), "--precision",
                                     "f16", "--tokens", tokens, "--json"});
      EXPECT_EQ(run.first(), "step 0, layer 2, scan: non_finite");
      continue;
    }
    expect_clean(GetParam(), precision, {"--tokens", tokens, "--decode", "1"});
  }
}

INSTANTIATE_TEST_SUITE_P(Tiny, CleanPreset, testing::ValuesIn(pinned_models()), test_name);

TEST(OtherPresets, PassOrAreRefusedByName) {
  const Words names = other_models();
  for (size_t i = 0; i < names.size(); i += full() ? 1 : 8) {
    for (const std::string& precision : precisions(i)) {
      SCOPED_TRACE(names[i] + " " + precision);
      const Outcome run =
          firstdiff({"run", "--engine", "cuda-sim", "--model", names[i], "--precision", precision, "--json"});
      if (run.status == 2) {
        EXPECT_THAT(run.err, testing::HasSubstr("as it lacks what"));
      } else if (names[i] == "tiny:llama:f16-overflow" && precision == "f16") {
        EXPECT_THAT(run.first(), testing::EndsWith("non_finite"));
      } else {
        EXPECT_EQ(run.first(), "pass");
      }
    }
  }
}

// Selftest's clean runs add most of these in bf16.
TEST(QuantisedPresets, Pass) {
  const Words names{"qwen3_5:q2_k", "qwen3_5:q3_k",      "qwen3_5:q5_k",   "qwen3_5:q4_k",  "qwen3_5:q6_k",
                    "qwen3_5:q8_0", "qwen3_5:iq4_nl",    "qwen3_5:iq4_xs", "qwen3_5:mxfp4", "gpt_oss:mxfp4",
                    "qwen3:fp8",    "qwen3:fp8-channel", "qwen3:fp8-block"};
  const Words run =
      full() ? Words{"--scenario", "ragged-batch"} : Words{"--tokens", "3,200", "--decode", "1"};
  for (size_t i = 0; i < names.size(); ++i) {
    for (const std::string& precision : precisions(i + 1)) expect_clean("tiny:" + names[i], precision, run);
  }
}

// The first model has scales for its cache, the second has rings, and the third runs tokens again to roll
// back.
TEST(QuantisedCaches, PassInEveryStateScenario) {
  const std::pair<std::string, std::string> cells[]{
      {"tiny:qwen3:fp8", "fork"}, {"tiny:gemma3", "save-restore"}, {"tiny:qwen3_5:q4_0", "speculate"}};
  size_t n = 0;
  for (const std::string cache : {"kv_cache=q8_0", "kv_cache=fp8_e4m3"}) {
    for (const auto& [model, scenario] : cells) {
      expect_clean(model, kPrecisions[n++ % kPrecisions.size()],
                   {"--engine-option", cache, "--scenario", full() ? "all" : scenario});
    }
    ++n;
  }
  expect_clean("tiny:kimi_linear", "bf16",
               {"--engine-option", "kv_cache=fp8_e4m3", "--scenario", full() ? "all" : "prompt-2"});
}

// A quantised cache is still a copy, so it hides no fault in its rows' places, and none that comes after it.
TEST(QuantisedCaches, LeaveOtherFaultsPlacedAndNamed) {
  const std::pair<std::string, std::string> faults[]{
      {"bad-cache-offset", "step 2, layer 0, k_cache: cache_offset"},
      {"mask-top-left", "step 1, layer 0, attn: mask"}};
  const Words caches{"kv_cache=q8_0", "kv_cache=fp8_e4m3"};
  for (size_t f = 0; f < std::size(faults); ++f) {
    for (const std::string& cache : full() ? caches : Words{caches[f]}) {
      const Outcome run = firstdiff({"run", "--engine", "cuda-sim", "--model", "tiny:qwen3:fp8", "--json",
                                     "--engine-option", cache, "--fault", faults[f].first});
      EXPECT_EQ(run.first(), faults[f].second) << cache;
    }
  }
}

TEST(CleanTrainedModel, Passes) {
  const char* model = std::getenv("FIRSTDIFF_TRAINED_MODEL");
  if (!model) GTEST_SKIP() << "FIRSTDIFF_TRAINED_MODEL does not name a folder with SmolLM2-135M-Instruct";
  for (const std::string& precision : precisions(0)) {
    expect_clean(model, precision,
                 {"--tokens", "1,4093,198,1780,314,260,3575,282,4649,47,2,198", "--decode", "2"});
  }
  for (const std::string& precision : precisions(2))
    expect_clean(model, precision, {"--tokens", repeated("260", 12), "--decode", "1"});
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

// The rows of faults.txt that selftest gives in one precision, by fault: for one fault, or for all.
std::map<std::string, Words> selftest_rows(const std::string& precision, const std::string& only = "") {
  Words words{"selftest", "--engine", "cuda-sim", "--precision", precision, "--json"};
  if (!only.empty()) words.insert(words.end(), {"--fault", only});
  const Outcome run = firstdiff(words);
  const nlohmann::json card = run.json()["precisions"][precision];
  std::map<std::string, Words> found;
  for (const auto& fault : card["faults"]) {
    const nlohmann::json first =
        fault["first"].is_null() ? nlohmann::json{{"cause", "missed"}} : fault["first"];
    Words& row = found[fault["name"]] = {fault["name"], precision};
    for (const char* key : {"step", "layer", "stage", "cause"}) {
      const nlohmann::json cell = first.value(key, nlohmann::json());
      row.push_back(cell.is_null() ? "-" : cell.is_string() ? cell.get<std::string>() : cell.dump());
    }
  }
  EXPECT_EQ(card["cause_wrong"], 0) << only;
  EXPECT_EQ(card["false_alarms"], 0) << only;
  EXPECT_EQ(run.status, 0) << only;
  return found;
}

std::map<std::string, Words> pinned_faults(const std::string& precision) {
  std::map<std::string, Words> rows;
  for (const Words& row : pinned("faults.txt")) {
    if (row.at(1) == precision) rows[row[0]] = row;
  }
  return rows;
}

class Selftest : public testing::TestWithParam<std::string> {};

// The sample plants every fault in bf16, where it is hardest to see. In a finer precision, it plants those
// that show in another way there, and a few of the rest.
TEST_P(Selftest, EachFaultKeepsItsPinnedPlaceAndCause) {
  const std::map<std::string, Words> wanted = pinned_faults(GetParam()), coarsest = pinned_faults("bf16");
  ASSERT_EQ(wanted.size(), coarsest.size()) << "each fault needs a line for each precision" << kRepin;
  if (full() || GetParam() == "bf16") {
    std::map<std::string, Words> found = selftest_rows(GetParam());
    for (const auto& [name, row] : wanted) {
      EXPECT_EQ(found[name], row) << kRepin;
      found.erase(name);
    }
    EXPECT_THAT(found, testing::IsEmpty()) << "these are not pinned" << kRepin;
    return;
  }
  int place = GetParam() == "f16" ? 0 : 16;
  for (const auto& [name, row] : wanted) {
    const bool as_in_bf16 = std::equal(row.begin() + 2, row.end(), coarsest.at(name).begin() + 2);
    if (++place % 32 == 0 || !as_in_bf16) {
      EXPECT_EQ(selftest_rows(GetParam(), name)[name], row) << kRepin;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Precisions, Selftest, testing::ValuesIn(kPrecisions), test_name);

}  // namespace
}  // namespace firstdiff::test
