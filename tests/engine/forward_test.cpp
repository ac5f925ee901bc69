// The arithmetic of a forward pass, and its taps.
#include <gmock/gmock.h>

#include <algorithm>

#include "core/error.h"
#include "optimized/plan/fuse.h"
#include "optimized/sim/launch_log.h"
#include "optimized/sim/order.h"
#include "reference/schema.h"
#include "tests/engine/rig.h"
#include "tests/support/oracle.h"
#include "tests/support/support.h"

namespace firstdiff::test {
namespace {

using testing::IsEmpty;

constexpr double kOracleTolerance = 5e-4;

class Oracles : public testing::TestWithParam<Oracle> {};

TEST_P(Oracles, MatchInTwoPrefillsAndDecodeSteps) {
  const auto expected = [](const std::string& name) { return read_dataset(GetParam().expected, name); };
  const std::vector<double> ids = expected("tokens");
  EngineConfig config = settings(GetParam().model, DType::f32);
  config.context = static_cast<int>(ids.size());
  const Rig rig = start(config);

  int done = 0;
  for (const int length : {74, 2, 1, 1, 1, 1}) {
    const Tensors got = rig.eval(1, Tokens(ids.begin() + done, ids.begin() + done + length));
    done += length;
    for (const auto& [id, tensor] : got) {
      if (id != kLogits && id.stage != Stage::output) continue;
      const auto all = expected(id == kLogits ? "logits" : "layer_out/" + std::to_string(id.layer));
      const std::vector<double> values = tensor.view().values();
      const auto wanted = std::span(all).first(done * tensor.view().row_elements()).last(values.size());
      EXPECT_LT(largest_gap(values, wanted), kOracleTolerance) << name_of(id) << " after " << done;
    }
    ASSERT_TRUE(got.contains(kLogits));
  }

  const std::map<Stage, std::string> datasets{{Stage::k_cache, "k"},
                                              {Stage::v_cache, "v"},
                                              {Stage::conv_state, "conv"},
                                              {Stage::shift_state, "shift"},
                                              {Stage::recurrent_state, "recurrent"}};
  const Tensors states = rig.states(1);
  for (const auto& [id, tensor] : states) {
    if (id.stage == Stage::mlp_shift_state) continue;
    std::vector<double> values = tensor.view().values();
    if (const auto second = states.find({id.layer, Stage::mlp_shift_state});
        id.stage == Stage::shift_state && second != states.end()) {  // the oracle has both as one
      std::ranges::copy(second->second.view().values(), std::back_inserter(values));
    }
    const auto wanted = expected("state/" + std::to_string(id.layer) + "/" + datasets.at(id.stage));
    EXPECT_LT(largest_gap(values, wanted), kOracleTolerance) << name_of(id);
  }
}

INSTANTIATE_TEST_SUITE_P(Engine, Oracles, testing::ValuesIn(oracles()),
                         [](const auto& each) { return each.param.name; });

TEST(EngineForward, AttentionSplitAcrossBlocksAgreesWithPrefill) {
  EngineConfig config = settings(oracle("llama3_rope").model, DType::f32);
  config.context = 400;
  config.taps = false;
  const Rig rig = start(config);
  const Tokens tokens = some_tokens(258);
  const auto wanted = rig.eval(0, tokens).at(kLogits).view().values();
  rig.apply({.kind = OpKind::rollback, .count = 3});
  rig.eval(0, {tokens[255]});  // two full shares
  rig.eval(0, {tokens[256]});  // and a third of one position
  EXPECT_LT(largest_gap(rig.eval(0, {tokens[257]}).at(kLogits).view().values(), wanted), kOracleTolerance);
}

TEST(EngineForward, DecodeIsOnePlanOfFewOperations) {
  const std::map<std::string, int> others{{"tiny:rwkv6qwen2", 8}, {"tiny:rwkv7", 9}, {"tiny:qwen3_5_moe", 9}};
  for (const std::string& name : kEveryKindOfLayer) {
    std::map<int, int> operations;
    const auto count = [&](gpu::Plan plan) {
      if (plan.kind != gpu::PlanKind::decode) return;
      gpu::fuse_neighbours(plan);
      for (const auto& operation : plan.operations) ++operations[operation.layer];
    };
    const Rig rig = start(settings(name), {count});
    for (const int seq : {0, 2, 0}) rig.eval(seq, {5});
    for (const auto& [layer, number] : operations) {
      const int in_layer = others.contains(name) ? others.at(name) : 5,
                outside = name == "tiny:rwkv7" ? 3 : 2;
      EXPECT_EQ(number, layer == kNoLayer ? outside : in_layer) << name << " " << layer;
    }
  }
}

TEST(EngineForward, GraphsOffChangesNoBitAndTunedOffOnlyTheRounding) {
  for (const std::string& name : kEveryKindOfLayer) {
    const auto run = [&](const char* option) {
      EngineConfig config = settings(name, DType::f32);
      if (option) config.options[option] = "off";
      const Rig rig = start(config);
      rig.eval(1, some_tokens(5));
      return rig.step(1, {5});
    };
    const Tensors usual = run(nullptr), general = run("tuned");
    EXPECT_THAT(differing(usual, run("graphs")), IsEmpty()) << name;
    EXPECT_THAT(differing(usual, general), testing::Not(IsEmpty())) << name;
    for (const auto& [id, tensor] : usual) {
      EXPECT_LT(largest_gap(tensor.view().values(), general.at(id).view().values()), kOracleTolerance)
          << name << " " << name_of(id);
    }
  }
}

TEST(EngineForward, OverlapOffKeepsTheKernelsAndOverlapsNone) {
  // The kernels of a prefill and a decode step, and how many of them may start early.
  const auto launches = [](const char* option) {
    EngineConfig config = settings("tiny:qwen3_5");
    if (option) config.options[option] = "off";
    const Rig rig = start(config);
    sim::LaunchLog log;
    rig.eval(0, some_tokens(2));
    rig.eval(0, {5});
    std::pair<std::vector<std::string>, int> seen;
    for (const sim::Launch& launch : log.take()) {
      seen.first.push_back(launch.kernel);
      seen.second += launch.overlapped;
    }
    return seen;
  };
  const auto [kernels, overlapped] = launches(nullptr);
  EXPECT_GT(overlapped, 0);
  EXPECT_EQ(launches("overlap"), std::pair(kernels, 0));
  EXPECT_EQ(launches("tuned").second, 0);
}

TEST(EngineForward, RefusesAnUnknownOptionBeforeReadingTheModel) {
  const auto open_with = [](const char* key, const char* value) {
    return [=] { gpu::open_model({.model = "missing", .context = 1, .options = {{key, value}}}); };
  };
  EXPECT_THAT(open_with("graph", "off"),
              testing::ThrowsMessage<InputError>(testing::HasSubstr("graphs, overlap and tuned")));
  EXPECT_THAT(open_with("tuned", "no"), testing::ThrowsMessage<InputError>(testing::HasSubstr("on or off")));
}

TEST(EngineForward, ALackOfDeviceMemoryIsNotTheEnginesFailure) {
  EXPECT_THROW(gpu::Buffer(int64_t{1} << 50), Unavailable);
  EngineConfig config = settings("tiny:llama");
  config.sequences = config.context = 1 << 18;
  EXPECT_THAT([&] { start(config); }, testing::ThrowsMessage<InputError>(testing::HasSubstr("does not fit")));
}

TEST(EngineForward, RefusesFloat64BeforeReadingTheModel) {
  EXPECT_THAT([] { gpu::open_model(settings("missing", DType::f64)); },
              testing::ThrowsMessage<InputError>(testing::HasSubstr("bf16, f16 or f32")));
}

struct Variant {
  std::string name, model;
  DType precision;
};

std::vector<Variant> variants() {
  const std::vector<std::string> families{
      "qwen3_5",          "rwkv6qwen2",        "qwen3",      "qwen2",   "llama",       "lfm2",      "rwkv7",
      "granitemoehybrid", "qwen3_5_moe",       "gemma3",     "gpt_oss", "olmo_hybrid", "falcon_h1", "jamba",
      "kimi_linear",      "nemotron_h:latent", "deepseek_v3"};
  const std::vector<DType> precisions{DType::bf16, DType::f16, DType::f32};
  std::vector<Variant> all;
  for (size_t f = 0; f < families.size(); ++f) {
    for (size_t p = 0; p < precisions.size(); ++p) {
      std::string name = families[f] + "_" + std::string(info(precisions[p]).name);
      std::ranges::replace(name, ':', '_');
      if (full() || p == f % precisions.size()) all.push_back({name, "tiny:" + families[f], precisions[p]});
    }
  }
  return all;
}

class Taps : public testing::TestWithParam<Variant> {
 protected:
  static std::vector<Tensors> run(bool taps) {
    EngineConfig config = settings(GetParam().model, GetParam().precision);
    config.taps = taps;
    const Rig rig = start(config);
    std::vector<Tensors> steps;
    for (const int length : {2, 5, 1, 1}) steps.push_back(rig.step(1, some_tokens(length, steps.size())));
    return steps;
  }
};

TEST_P(Taps, HaveEveryStageInItsShapeWithExactCopies) {
  const Schema table = reference::schema_of(load_model(settings(GetParam().model).model));
  std::map<TensorId, std::vector<double>> copies;  // everything that a state has taken in, after any zeros
  for (const Tensors& step : run(true)) {
    for (const StageInfo& stage : table.all()) {
      SCOPED_TRACE(name_of(stage.id));
      ASSERT_EQ(step.contains(stage.id), is_formed(table, stage.id));
      if (!step.contains(stage.id)) continue;
      const Tensor& tensor = step.at(stage.id);
      const std::vector<double> values = tensor.view().values();
      EXPECT_EQ(tensor.dtype, stage.kind == StageKind::accumulated ? DType::f32 : GetParam().precision);
      EXPECT_EQ(Shape(tensor.shape.begin() + 1, tensor.shape.end()), stage.row);
      EXPECT_EQ(largest_gap(values, values), 0) << "not finite";
      if (!stage.source) continue;

      auto& wanted = copies.try_emplace(stage.id, stage.rows * stage.width()).first->second;
      if (!stage.is_state()) wanted.clear();
      std::ranges::copy(step.at(*stage.source).view().values(), std::back_inserter(wanted));
      if (stage.kind == StageKind::window)
        wanted.erase(wanted.begin(), wanted.end() - stage.rows * stage.width());
      EXPECT_EQ(values, wanted);
    }
  }
}

TEST_P(Taps, ChangeNoBitAndNeitherDoesThreadOrder) {
  const std::vector<Tensors> tapped = run(true), untapped = run(false);
  sim::set_order(sim::Order{sim::Order::kReverse});
  const std::vector<Tensors> reversed = run(true);
  sim::set_order(std::nullopt);
  for (size_t i = 0; i < tapped.size(); ++i) {
    EXPECT_TRUE(untapped[i].contains(kLogits));
    EXPECT_FALSE(untapped[i].contains({0, Stage::output}));
    EXPECT_THAT(differing(untapped[i], tapped[i]), IsEmpty()) << "step " << i;
    EXPECT_THAT(differing(tapped[i], reversed[i]), IsEmpty()) << "step " << i;
  }
}

INSTANTIATE_TEST_SUITE_P(Engine, Taps, testing::ValuesIn(variants()),
                         [](const auto& each) { return each.param.name; });

}  // namespace
}  // namespace firstdiff::test
