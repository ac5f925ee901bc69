// The reference against the outputs of transformers, llama.cpp and the RWKV6Qwen2 authors' code.
#include "tests/support/oracle.h"

#include <gtest/gtest.h>

#include <cmath>
#include <map>

#include "core/temp_dir.h"
#include "fixtures/models/presets.h"
#include "reference/engine.h"
#include "reference/schema.h"
#include "tests/support/support.h"

namespace firstdiff {
namespace {

constexpr double kTolerance = 5e-4;  // the oracles ran in float32

// Joins the rows of successive steps.
struct Collector : Sink {
  std::map<TensorId, std::vector<double>> values;

  void tensor(int, TensorId id, const TensorView& value) override {
    const std::vector<double> rows = value.values();
    values[id].insert(values[id].end(), rows.begin(), rows.end());
  }
};

void expect_close(std::span<const double> got, std::span<const double> expected, const std::string& what) {
  ASSERT_EQ(got.size(), expected.size()) << what;
  for (size_t i = 0; i < got.size(); ++i)
    ASSERT_NEAR(got[i], expected[i], kTolerance) << what << "[" << i << "]";
}

class ReferenceOracle : public testing::TestWithParam<test::Oracle> {
 protected:
  // Evaluates the oracle's tokens as one prefill of `prefill` tokens, then one at a time.
  static void compare(int prefill) {
    const Model model = load_model(GetParam().model);
    const auto expected = [](const std::string& name) {
      return test::read_dataset(GetParam().expected, name);
    };
    const std::vector<double> stored = expected("tokens");
    const Tokens tokens(stored.begin(), stored.end());
    const auto engine = reference::make_engine(model, true);
    Collector got;
    engine->apply(Op::eval(0, {tokens.begin(), tokens.begin() + prefill}), got);
    for (size_t t = prefill; t < tokens.size(); ++t) engine->apply(Op::eval(0, {tokens[t]}), got);
    engine->states(0, got);

    const std::vector<double> logits = expected("logits");
    expect_close(got.values[{kNoLayer, Stage::logits}],
                 std::span(logits).subspan((prefill - 1) * model.vocab), "logits");
    const std::map<Stage, std::string> states{{Stage::k_cache, "k"},
                                              {Stage::v_cache, "v"},
                                              {Stage::conv_state, "conv"},
                                              {Stage::recurrent_state, "recurrent"},
                                              {Stage::shift_state, "shift"}};
    const Schema table = reference::schema_of(model);
    for (const StageInfo& stage : table.all()) {
      const std::string layer = std::to_string(stage.id.layer);
      if (stage.id.stage == Stage::output) {
        expect_close(got.values[stage.id], expected("layer_out/" + layer), name_of(stage.id));
      } else if (stage.is_state() && stage.id.stage != Stage::mlp_shift_state) {
        std::vector<double> state = got.values[stage.id];
        if (stage.id.stage == Stage::shift_state) {  // an oracle has both shifts in one dataset
          const std::vector<double>& second = got.values[{stage.id.layer, Stage::mlp_shift_state}];
          state.insert(state.end(), second.begin(), second.end());
        }
        expect_close(state, expected("state/" + layer + "/" + states.at(stage.id.stage)), name_of(stage.id));
      }
    }
  }
};

TEST_P(ReferenceOracle, MatchesInOnePrefill) { compare(80); }

TEST_P(ReferenceOracle, MatchesTokenByToken) { compare(1); }

INSTANTIATE_TEST_SUITE_P(Folders, ReferenceOracle, testing::ValuesIn(test::oracles()),
                         [](const auto& each) { return each.param.name; });

// A preset has the same bytes everywhere, so only the other implementation's last logits need storing.
TEST(PresetOracle, MatchTheStoredLogits) {
  const std::filesystem::path file = test::fixtures_dir() / "oracles/presets.h5";
  const std::vector<double> stored = test::read_dataset(file, "tokens");
  const Tokens tokens(stored.begin(), stored.end());
  const std::string granite = "tiny:granitemoehybrid", granite_gguf = granite + ":gguf";
  const std::pair<std::string, std::string> cases[] = {{granite, granite},
                                                       {granite, granite_gguf},
                                                       {granite_gguf, granite_gguf},
                                                       {"tiny:lfm2", "tiny:lfm2"},
                                                       {"tiny:qwen3_5_moe", "tiny:qwen3_5_moe"},
                                                       {"tiny:rwkv7:head-64", "tiny:rwkv7:head-64"}};
  for (const auto& [preset, dataset] : cases) {
    const TempDir dir;
    models::write_preset(preset, dir.path());
    Model model = load_model(dir.path());
    for (Layer& layer : model.layers) {  // transformers 5.17 normalised all of Mamba-2's channels together
      if (auto* mamba = layer.find<Mamba2>(); mamba && dataset == granite)
        mamba->norm.group = mamba->z.outputs();
    }
    const auto engine = reference::make_engine(model, false);
    Collector got;
    engine->apply(Op::eval(0, {tokens.begin(), tokens.end() - 7}), got);
    for (const int32_t token : std::span(tokens).last(7)) engine->apply(Op::eval(0, {token}), got);
    expect_close(got.values[{kNoLayer, Stage::logits}], test::read_dataset(file, dataset), preset);
  }
}

}  // namespace
}  // namespace firstdiff
