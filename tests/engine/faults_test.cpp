// Each fault against the clean engine, bit by bit. Naming the cause is the harness's part.
#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "fixtures/faults/mutant.h"
#include "reference/schema.h"
#include "tests/engine/rig.h"
#include "tests/support/support.h"

namespace firstdiff::test {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

Rig mutant(const std::string& model, const std::string& fault, int layer = kNoLayer,
           const char* kv_cache = nullptr) {
  EngineConfig config = settings(model);
  if (kv_cache) config.options["kv_cache"] = kv_cache;
  config.fault = fault;
  config.fault_layer = layer;
  return {faults::create_mutant(config)};
}

// A ring must have gone round before the decode step.
std::vector<Tensors> two_prefills_and_a_decode(const Rig& rig, const Schema& table) {
  const bool slides =
      std::ranges::any_of(table.all(), [](const StageInfo& stage) { return stage.reach > 0; });
  return {rig.step(0, some_tokens(slides ? 15 : 4)), rig.step(0, some_tokens(2, 1)), rig.step(0, {5})};
}

// "2 layers.1.k_cache"
std::string first_difference(const Schema& table, const std::vector<Tensors>& a,
                             const std::vector<Tensors>& b) {
  for (size_t step = 0; step < a.size(); ++step) {
    for (const StageInfo& stage : table.all()) {
      if (is_formed(table, stage.id) && a[step].at(stage.id).bytes != b[step].at(stage.id).bytes) {
        return std::to_string(step) + " " + name_of(stage.id);
      }
    }
  }
  return "none";
}

std::vector<std::string> faults_in_layers() {
  std::vector<std::string> names;
  for (const faults::Fault& fault : faults::catalogue()) {
    if (fault.needs.suits && fault.scenario == "basic") names.push_back(fault.name);
  }
  return names;
}

class Faults : public testing::TestWithParam<std::string> {};

TEST_P(Faults, FirstShowWhereTheCatalogueSaysInAnyLayer) {
  const faults::Fault& fault = *std::ranges::find(faults::catalogue(), GetParam(), &faults::Fault::name);
  const Model model = load_model(settings(fault.needs.preset).model);
  const Schema table = reference::schema_of(model);
  const std::vector<Tensors> clean =
      two_prefills_and_a_decode(mutant(fault.needs.preset, "", kNoLayer, fault.needs.kv_cache), table);
  const auto layers = static_cast<int>(model.layers.size());

  std::vector<int> suited;
  for (int layer = 0; layer < layers; ++layer) {
    if (fault.needs.suits(model.layers[layer])) suited.push_back(layer);
  }
  ASSERT_FALSE(suited.empty());
  const int first = suited.front();
  if (!full()) suited = {suited.back()};  // selftest plants it in the first
  for (const int layer : suited) {
    const Rig rig = mutant(fault.needs.preset, fault.name, layer == first ? kNoLayer : layer);
    TensorId wanted{fault.expected.layer.value() + layer - first, fault.expected.stage.value()};
    if (wanted.layer == layers) wanted = {kNoLayer, Stage::final_norm};
    EXPECT_EQ(first_difference(table, clean, two_prefills_and_a_decode(rig, table)),
              std::to_string(fault.expected.step) + " " + name_of(wanted));
  }
}

INSTANTIATE_TEST_SUITE_P(Engine, Faults, testing::ValuesIn(faults_in_layers()), [](const auto& each) {
  std::string name = each.param;
  std::ranges::replace(name, '-', '_');
  return name;
});

// A fault finds its operations by name, so it must not be taken for a layer whose plan has other ones.
TEST(EngineFaults, CanBePlantedInEveryHybridThatTheySuit) {
  int planted = 0;
  for (const std::string& preset : kHybrids) {
    const EngineConfig config = settings(preset);
    const Model model = gpu::open_model(config);
    std::vector<gpu::Plan> plans;
    const Rig rig{gpu::create_engine(model, config, {[&](gpu::Plan& plan) { plans.push_back(plan); }})};
    rig.eval(0, some_tokens(2));
    const auto scratch = std::make_shared<faults::Scratch>();
    const auto layers = static_cast<int>(model.layers.size());
    for (const faults::Fault& fault : faults::catalogue()) {
      for (int layer = 0; layer < layers && fault.needs.suits; ++layer) {
        if (!fault.needs.suits(model.layers[layer])) continue;
        SCOPED_TRACE(fault.name + " in layer " + std::to_string(layer) + " of " + preset);
        Layer converted = model.layers[layer];
        EXPECT_NO_THROW(fault.convert ? fault.convert(converted) : void());
        for (gpu::Plan plan : plans) {
          const faults::PlanEdit& edit = plan.kind == gpu::PlanKind::decode ? fault.decode : fault.prefill;
          EXPECT_NO_THROW(edit ? edit(plan, {layer, layers, scratch, std::make_shared<Layer>(converted)})
                               : void());
        }
        ++planted;
      }
    }
  }
  EXPECT_GT(planted, 1000);
}

TEST(EngineFaults, BreakGeneration) {
  const Rig rig = mutant("tiny:qwen3_5", "checkpoint-at-prompt-end");
  EXPECT_EQ(rig.generate(some_tokens(9), 2).tokens.size(), 2);
  EXPECT_THAT([&] { rig.generate(some_tokens(8), 2); },
              ThrowsMessage<std::invalid_argument>(HasSubstr("no tokens")));
  EXPECT_THAT([] { mutant("tiny:qwen3_5", "step-without-token").generate(some_tokens(3), 2); },
              ThrowsMessage<NoProgress>(HasSubstr("last prompt token")));
}

TEST(EngineFaults, SayWhatWouldDoWhenTheyCannotBePlanted) {
  const auto refusal = [](const char* text) { return ThrowsMessage<InputError>(HasSubstr(text)); };
  EXPECT_THAT([] { mutant("tiny:qwen3_5", "bad-cache-offset", 0); }, refusal("would do: 1, 4"));
  EXPECT_THAT([] { mutant("tiny:qwen3_5", "bad-cache-offset", 99); }, refusal("would do: 1, 4"));
  EXPECT_THAT([] { mutant("tiny:qwen3_5", "stale-token-shift"); }, refusal("tiny:rwkv6qwen2 would do"));
  EXPECT_THAT([] { mutant("tiny:qwen3_5", "logit-softcap-missing"); }, refusal("tiny:gemma2 would do"));
  EXPECT_THAT([] { mutant("tiny:qwen3", "cache-scale-not-read"); }, refusal("tiny:qwen3:fp8 would do"));
  EXPECT_THAT([] { mutant("tiny:qwen3:fp8", "cache-scale-not-read", 0, "q8_0"); },
              refusal("needs kv_cache=fp8_e4m3"));
  EXPECT_THAT([] { mutant("tiny:qwen3_5", "spin", 1); }, refusal("no layer"));
  EXPECT_THAT([] { mutant("tiny:qwen3_5", "rope-on-gates"); }, refusal("did you mean 'rope-on-gate'"));
  EXPECT_THAT([] { mutant("tiny:qwen3_5", "something else"); },
              refusal("the faults are dropped-mlp-residual"));
}

TEST(EngineFaults, AreListedAsJson) {
  std::map<std::string, nlohmann::json> expected;
  for (const auto& fault : nlohmann::json::parse(faults::catalogue_json()))
    expected[fault.at("name")] = fault.at("expect");
  EXPECT_EQ(expected.size(), faults::catalogue().size());
  EXPECT_EQ(expected["bad-cache-offset"].dump(),
            R"({"cause":"cache_offset","layer":1,"stage":"k_cache","step":2})");
  EXPECT_EQ(expected["spin"].dump(), R"({"cause":"hang","layer":null,"stage":null,"step":0})");
}

}  // namespace
}  // namespace firstdiff::test
