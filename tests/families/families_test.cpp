// The judge and the diagnosis on every kind of layer.
#include <gmock/gmock.h>

#include "core/error.h"
#include "harness/jobs/model_source.h"
#include "reference/schema.h"
#include "tests/families/rig.h"
#include "tests/support/on_model.h"
#include "tests/support/support.h"

namespace firstdiff::test {
namespace {

using enum Stage;
using testing::AnyOf;
using testing::EndsWith;
using testing::HasSubstr;
using testing::StartsWith;

class Family : public testing::TestWithParam<std::string> {
 protected:
  const Model model = open_model("tiny:" + GetParam());
  // For the tests that plant many errors, each of which is diagnosed: the time goes with the tokens.
  const std::string scenario = full() ? "basic" : "prompt-3";
};

TEST_P(Family, HonestRoundingPassesWithAnyTaps) {
  for (const DType precision : {DType::bf16, DType::f16, DType::f32}) {
    for (uint64_t seed = 0; seed < (full() ? 8 : 1); ++seed) {
      SCOPED_TRACE(std::string(info(precision).name) + " " + std::to_string(seed));
      const MemoryTrace trace = simulate(model, {.precision = precision, .seed = seed});
      EXPECT_EQ(outcome_of(check_with(model, trace)), "pass");
      EXPECT_EQ(outcome_of(check_with(model, trace, {output, logits})), "pass");
      EXPECT_EQ(outcome_of(check_with(model, trace, {conv, scan_gated, mlp_act, mlp_out, output})), "pass");
      EXPECT_THAT(outcome_of(check_with(model, trace, {logits})),
                  AnyOf("pass", precision == DType::f32 ? "pass" : "inconclusive"));
    }
  }
}

TEST_P(Family, AnErrorInAnyTensorIsPlacedThere) {
  MemoryTrace clean = simulate(model, {.scenario = scenario});
  clean.keep([](const TensorKey& key) { return key.event <= 2; });
  const Schema table = reference::schema_of(model);
  std::set<Stage> done;
  for (const StageInfo& stage : table.all()) {
    if (!done.insert(stage.id.stage).second) continue;
    MemoryTrace trace = clean;
    trace.change({2, 0, stage.id}, [](std::vector<double>& values) {
      for (double& value : values) value *= 1.3;
    });
    EXPECT_THAT(outcome_of(check_with(model, trace)), StartsWith("2 " + name_of(stage.id) + " "));
  }
}

TEST_P(Family, EveryWrongTurnIsNamed) {
  const std::vector<WrongTurn> turns = departures_of(model);
  const std::map<std::string, size_t> least{{"apertus", 0},    {"granitemoehybrid", 5},  {"lfm2", 5},
                                            {"nemotron_h", 5}, {"nemotron_h:latent", 5}, {"qwen3_5_moe", 5},
                                            {"rwkv7", 5}};
  ASSERT_GE(turns.size(), least.contains(GetParam()) ? least.at(GetParam()) : 1U);
  for (const auto& [text, cause] : turns) {
    if (text.ends_with("lacks its ceiling")) continue;  // no preset reaches it; see the next test
    const std::string steps = text.ends_with("with the position") ? "basic" : scenario;  // it shows late
    const MemoryTrace trace =
        simulate(model, {.precision = DType::f16, .scenario = steps, .departure = text});
    const ScenarioResult fine = check_with(model, trace);
    ASSERT_TRUE(fine.first) << text;
    EXPECT_THAT(outcome_of(fine), EndsWith(cause)) << text << ": " << fine.first->message;
    // From layer outputs, a diagnosis tries every rival of the layer, which takes up to a minute.
    if (!full() || &text != &turns.back().text) continue;
    const ScenarioResult coarse = check_with(model, trace, {output, logits});
    EXPECT_THAT(outcome_of(coarse), AnyOf(EndsWith("output " + cause), EndsWith("output unexplained")))
        << text;
  }
}

TEST(Mamba2, ATimeStepWithoutItsCeilingIsNamed) {
  Model model = open_model("tiny:mamba2");
  const MemoryTrace trace = simulate(model);
  model.layers[1].get<Mamba2>().greatest_step = 0.2;
  EXPECT_EQ(outcome_of(check_with(model, trace)), "0 layers.1.scan activation");
}

// Between them, the first have every operation and most of their settings.
std::vector<std::string> tested_presets() {
  std::vector<std::string> names{
      "granitemoehybrid", "lfm2",    "rwkv7",       "qwen3_5_moe", "gemma4", "nemotron_h:latent", "jamba",
      "kimi_linear",      "gpt_oss", "deepseek_v3", "llama4"};
  if (full()) {
    names.insert(names.end(),
                 {"gemma2",        "gemma3",       "gemma4:experts", "nemotron_h", "falcon_h1",
                  "olmo_hybrid",   "qwen3_next",   "mamba2",         "lfm2_moe",   "phi3",
                  "llama:dynamic", "apertus",      "afmoe",          "laguna",     "mimo_v2_flash",
                  "cohere2_moe",   "ernie4_5_moe", "mistral4",       "olmo3",      "granite_swa"});
  }
  return names;
}

INSTANTIATE_TEST_SUITE_P(Tiny, Family, testing::ValuesIn(tested_presets()), [](const auto& each) {
  std::string name = each.param;
  std::ranges::replace(name, ':', '_');
  return name;
});

TEST(MambaNorm, TakesEachGroupAloneUnlessDeclared) {
  for (const char* preset : {"tiny:granitemoehybrid", "tiny:granitemoehybrid:gguf"}) {
    const Model model = open_model(preset);
    Model engine = model;
    for (Layer& layer : engine.layers) {
      if (auto* mamba = layer.find<Mamba2>()) mamba->norm.group = mamba->z.outputs();
    }
    const MemoryTrace whole = simulate(engine), grouped = simulate(model);
    const ScenarioResult result = check_with(model, whole);
    ASSERT_EQ(outcome_of(result), "0 layers.0.scan_gated norm_axis");
    EXPECT_THAT(result.first->message, HasSubstr("mamba-norm-whole"));
    EXPECT_EQ(outcome_of(check_with(model, whole, {}, {.conventions = {"mamba-norm-whole"}})), "pass");
    EXPECT_EQ(outcome_of(check_with(model, grouped)), "pass");
    EXPECT_EQ(outcome_of(check_with(model, grouped, {}, {.conventions = {"mamba-norm-whole"}})),
              "0 layers.0.scan_gated norm_axis");
  }
}

TEST(MambaNorm, ATraceOfTheFirstReleaseKeepsItsDefault) {
  for (const auto& [preset, outcome] : {std::pair("tiny:granitemoehybrid", "0 layers.0.scan_gated norm_axis"),
                                        {"tiny:granitemoehybrid:gguf", "pass"}}) {
    const Model model = open_model(preset);
    MemoryTrace grouped = simulate(model);
    grouped.mutable_header().fingerprint = model.fingerprint.substr(0, 16);
    EXPECT_EQ(outcome_of(check_with(model, grouped)), outcome);
    grouped.mutable_header().conventions = {"mamba-norm-per-group"};
    EXPECT_EQ(outcome_of(check_with(model, grouped)), "pass");
  }
}

TEST(MambaNorm, TheUsersConventionReplacesTheEngines) {
  const Model model = open_model("tiny:granitemoehybrid:gguf");
  MemoryTrace trace = simulate(model);
  trace.mutable_header().conventions = {"mamba-norm-whole"};
  EXPECT_EQ(outcome_of(check_with(model, trace)), "0 layers.0.scan_gated norm_axis");
  EXPECT_EQ(outcome_of(check_with(model, trace, {}, {.conventions = {"mamba-norm-per-group"}})), "pass");
  EXPECT_THAT(
      [&] {
        check_with(model, trace, {}, {.conventions = {"mamba-norm-whole", "mamba-norm-per-group"}});
      },
      testing::ThrowsMessage<InputError>(HasSubstr("cannot both hold")));
}

// An engine that has another model than the judge, in one respect.
std::string with_changed(const std::string& preset, const std::function<void(Model&)>& change,
                         const std::set<Stage>& stages = {}) {
  const Model model = open_model(preset);
  Model engine = model;
  change(engine);
  return outcome_of(check_with(model, simulate(engine), stages));
}

TEST(Granite, AMissingMultiplierOrAnotherGroupIsNamed) {
  const std::string preset = "tiny:granitemoehybrid";
  const auto mamba = [](Model& m) -> Mamba2& { return m.layers[1].get<Mamba2>(); };
  EXPECT_EQ(with_changed(preset, [](Model& m) { m.embedding_scale = 1; }), "0 embed scale");
  // The largest Gemma 3 scales its embedding by 73.
  EXPECT_EQ(with_changed("tiny:gemma3", [](Model& m) { m.embedding_scale /= 73; }), "0 embed scale");
  EXPECT_EQ(with_changed(preset, [](Model& m) { m.logit_scale = 1; }), "0 logits scale");
  EXPECT_EQ(with_changed(preset,
                         [](Model& m) {
                           for (Sublayer& sublayer : m.layers[1].sublayers) sublayer.branches[0].scale = 1;
                         }),
            "0 layers.1.mixer_residual scale");
  EXPECT_EQ(with_changed(preset, [](Model& m) { m.layers[2].get<Attention>().scale = 0.25; }),
            "0 layers.2.attn scale");
  EXPECT_EQ(with_changed(preset, [&](Model& m) { mamba(m).map.tiled = true; }),
            "0 layers.1.scan head_mapping");
  EXPECT_EQ(with_changed(preset, [&](Model& m) { mamba(m).conv.bias.clear(); }),
            "0 layers.1.conv term_dropped");
  EXPECT_EQ(with_changed(preset, [&](Model& m) { mamba(m).skip.assign(4, 0); }),
            "0 layers.1.scan term_dropped");
}

TEST(Rwkv7, LayerNormAndTheValueResidualAreChecked) {
  const auto no_residual = [](Model& m) { m.layers[2].get<Rwkv7>().value_mix->up.bias.assign(64, -50); };
  EXPECT_EQ(with_changed("tiny:rwkv7", no_residual), "0 layers.2.v_mixed term_dropped");
  EXPECT_EQ(with_changed("tiny:rwkv7", no_residual, {output}), "0 layers.2.output term_dropped");
  EXPECT_EQ(with_changed("tiny:rwkv7", [](Model& m) { m.layers[1].sublayers[1].before->centred = false; }),
            "0 layers.1.mlp_norm term_dropped");
  EXPECT_EQ(with_changed("tiny:rwkv7", [](Model& m) { m.embedding_norm->bias.clear(); }),
            "0 embed term_dropped");
}

TEST(Rwkv7, TheFreeRunCarriesTheFirstValueThroughEveryKindOfStep) {
  const Model model = open_model("tiny:rwkv7");
  const ScenarioResult result =
      check_trace(model, simulate(model, {.precision = DType::f32, .scenario = "rollback"}));
  EXPECT_EQ(outcome_of(result), "pass");
  EXPECT_LT(result.impact.value().max_kl, 1e-7);
}

TEST(Gemma3, MistakesOfAPortFromLlamaAreNamed) {
  const auto in_layer = [](int index, const std::function<void(Layer&)>& change,
                           const std::set<Stage>& stages = {}) {
    return with_changed(
        "tiny:gemma3", [&](Model& m) { change(m.layers[index]); }, stages);
  };
  const Rope global = open_model("tiny:gemma3").layers[2].get<Attention>().rope;
  Rope unscaled = global;
  for (double& frequency : unscaled.frequencies) frequency *= 2;
  EXPECT_EQ(in_layer(1, [&](Layer& l) { l.get<Attention>().rope = unscaled; }),
            "0 layers.1.q_rope rope_layout");
  EXPECT_EQ(in_layer(2, [&](Layer& l) { l.get<Attention>().rope = unscaled; }),
            "0 layers.2.q_rope rope_layout");
  EXPECT_EQ(in_layer(2, [](Layer& l) { l.get<Attention>().window = 8; }), "0 layers.2.attn mask");
  EXPECT_EQ(in_layer(1, [](Layer& l) { l.get<Mlp>().activation = Activation::silu; }),
            "0 layers.1.mlp_act activation");
  EXPECT_EQ(in_layer(1, [](Layer& l) { l.sublayers[1].after->offset = 0; }),
            "0 layers.1.mlp_post_norm norm_offset");
  EXPECT_EQ(in_layer(1, [](Layer& l) { l.sublayers[0].after.reset(); }),
            "0 layers.1.mixer_residual term_dropped");
  EXPECT_EQ(with_changed("tiny:gemma3", [](Model& m) { m.embedding_scale = 1; }), "0 embed scale");
  for (const int window : {7, 9}) {
    const auto change = [window](Layer& l) { l.get<Attention>().window = window; };
    EXPECT_EQ(in_layer(3, change), "0 layers.3.attn mask");
    EXPECT_EQ(in_layer(3, change, {output, logits}), "0 layers.3.output mask");
  }
}

TEST(NemotronH, ALayerHasOneSublayerAndItsMistakesAreNamed) {
  const Model model = open_model("tiny:nemotron_h");
  const auto first_with = [&]<class Op>(const Op&) {
    return static_cast<int>(
        std::ranges::find_if(model.layers, [](const Layer& l) { return l.find<Op>() != nullptr; }) -
        model.layers.begin());
  };
  const int mlp = first_with(Mlp()), experts = first_with(Experts());
  const auto at = [](int layer, const std::string& rest) {
    return "0 layers." + std::to_string(layer) + "." + rest;
  };
  const Schema schema = reference::schema_of(model);
  EXPECT_EQ(schema.layer(mlp).size(), 6U);
  EXPECT_EQ(schema.layer_names()[experts], "experts");

  const auto changed = [](const std::function<void(Model&)>& change) {
    return with_changed("tiny:nemotron_h", change);
  };
  EXPECT_EQ(changed([&](Model& m) { m.layers[mlp].get<Mlp>().squared = false; }),
            at(mlp, "mlp_act activation"));
  EXPECT_EQ(changed([&](Model& m) { m.layers[mlp].sublayers[0].branches[0].scale = 0; }),
            at(mlp, "output term_dropped"));
  EXPECT_EQ(changed([&](Model& m) { m.layers[experts].get<Experts>().rule.scale = 1; }),
            at(experts, "expert_weights scale"));
  EXPECT_EQ(changed([&](Model& m) { m.layers[experts].get<Experts>().rule.bias.assign(8, 0); }),
            at(experts, "router_scores term_dropped"));
  // A huge factor on the scores would drown the bias as well.
  const auto unbiased = [&](Model& m) { m.layers[experts].get<Experts>().rule.bias.assign(8, 0); };
  EXPECT_EQ(with_changed("tiny:nemotron_h", unbiased, {output, logits}), at(experts, "output term_dropped"));
}

}  // namespace
}  // namespace firstdiff::test
