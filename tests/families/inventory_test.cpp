// What code that knows no family is told of a model.
#include "core/model/inventory.h"

#include <gmock/gmock.h>

#include <cmath>
#include <set>

#include "core/temp_dir.h"
#include "fixtures/models/plan.h"
#include "fixtures/models/presets.h"
#include "harness/jobs/model_source.h"
#include "reference/schema.h"
#include "tests/support/oracle.h"

namespace firstdiff::test {
namespace {

// `tolerance` is a share of each weight's largest value.
void expect_twins(const Model& a, const Model& b, double tolerance) {
  const Inventory first = read_inventory(a.path), second = read_inventory(b.path);
  ASSERT_EQ(first.weights.size(), second.weights.size());
  for (size_t i = 0; i < first.weights.size(); ++i) {
    const Weight &x = first.weights[i], &y = second.weights[i];
    ASSERT_EQ(std::pair(x.name, x.shape), std::pair(y.name, y.shape));
    const std::vector<double> left = x.values(0, x.rows()), right = y.values(0, y.rows());
    double largest = 0, gap = 0;
    for (size_t n = 0; n < left.size(); ++n) {
      largest = std::max(largest, std::abs(left[n]));
      gap = std::max(gap, std::abs(left[n] - right[n]));
    }
    EXPECT_LE(gap, (y.stored && is_quantised(*y.stored) ? 0.13 : tolerance) * largest) << x.name;
  }
}

TEST(Inventory, TwinOraclesHaveTheSameWeights) {
  int twins = 0;
  for (const Oracle& hf : oracles()) {
    for (const Oracle& gguf : oracles()) {
      if (gguf.name != hf.name + "_gguf") continue;
      SCOPED_TRACE(hf.name);
      expect_twins(load_model(hf.model), load_model(gguf.model), 1e-6);
      ++twins;
    }
  }
  EXPECT_GE(twins, 2);
}

TEST(Inventory, PresetsInGgufAreTwinsOfTheirFolders) {
  for (const char* preset : {"tiny:granitemoehybrid:gguf", "tiny:qwen3_5:q4_0"}) {
    models::Recipe recipe = models::recipe_of(preset);
    recipe.gguf.reset();
    const TempDir dir;
    models::write_model(recipe, 0, dir.path());
    expect_twins(load_model(dir.path()), open_model(preset), 1e-6);
  }
}

TEST(Inventory, KnowsWhatTheFileCallsEachWeight) {
  const auto stored_name = [](const std::string& preset, const std::string& name) {
    const Model model = open_model(preset);
    const Inventory inventory = read_inventory(model.path);
    const auto found = std::ranges::find(inventory.weights, name, &Weight::name);
    return found == inventory.weights.end() ? "none" : found->stored_name;
  };
  EXPECT_EQ(stored_name("tiny:gemma3", "layers.1.mixer_post_norm.weight"),
            "model.layers.1.post_attention_layernorm.weight");
  EXPECT_EQ(stored_name("tiny:gemma3", "head.weight"), "model.embed_tokens.weight");
  EXPECT_EQ(stored_name("tiny:gemma3", "layers.0.attention.rope.frequencies"), "");
  EXPECT_EQ(stored_name("tiny:nemotron_h", "layers.0.mamba2.dt.weight"),
            "backbone.layers.0.mixer.in_proj.weight");
  EXPECT_EQ(stored_name("tiny:rwkv6qwen2", "layers.2.rwkv6.mix_k.up.weight"),
            "model.layers.2.self_attn.time_maa_w2");
  EXPECT_EQ(stored_name("tiny:qwen3_5_moe:gguf", "layers.1.experts.3.up.weight"), "blk.1.ffn_up_exps.weight");
}

TEST(StageFacts, AgreeWithEveryTable) {
  std::set<Stage> seen;
  for (const models::Preset& preset : models::presets()) {
    if (!preset.name.starts_with("tiny:")) continue;
    SCOPED_TRACE(preset.name);
    const Model model = open_model(preset.name);
    const Schema table = reference::schema_of(model);
    for (const StageInfo& stage : table.all()) {
      if (is_common(stage.id.stage)) {
        seen.insert(stage.id.stage);
        EXPECT_EQ(common_kind(stage.id.stage), stage.kind);
      }
      for (const TensorId input : stage.inputs)
        EXPECT_TRUE(table.at(input).is_state() || table.order(input) < table.order(stage.id))
            << name_of(stage.id);
    }
    for (const Weight& weight : read_inventory(model.path).weights)
      EXPECT_TRUE(table.find({weight.layer, weight.stage})) << weight.name;
  }
  EXPECT_EQ(seen.size(), common_stages().size());
}

TEST(StageFacts, EveryTensorHasAFormulaThatNamesEachOfItsInputs) {
  for (const models::Preset& preset : models::presets()) {
    if (!preset.name.starts_with("tiny:")) continue;
    const auto model = open_reference(preset.name);
    const std::map<TensorId, std::string> formulas = model->equations();
    for (const StageInfo& stage : model->schema.all()) {
      for (const TensorId input : stage.inputs) {
        // A state has all its scan's inputs, though RWKV's r only reads it.
        if (stage.is_state() && input.stage == Stage::r_proj) continue;
        EXPECT_THAT(formulas.at(stage.id), testing::HasSubstr(std::string(name_of(input.stage))))
            << preset.name << " " << name_of(stage.id);
      }
    }
  }
}

TEST(StageFacts, AFormulaHasTheModelsOwnSettings) {
  const auto formula = [](const char* preset, const char* tensor) {
    return open_reference(preset)->equations().at(parse_tensor_name(tensor).value());
  };
  EXPECT_EQ(formula("tiny:llama:plain", "layers.1.input"), "layers.0.output");
  EXPECT_EQ(formula("tiny:llama:plain", "layers.1.mixer_norm"), "w ⊙ input / √(mean(input²) + 1e-05)");
  EXPECT_EQ(formula("tiny:gemma2", "layers.1.mixer_norm"), "(1 + w) ⊙ input / √(mean(input²) + 1e-06)");
  EXPECT_EQ(formula("tiny:llama:plain", "layers.0.q_proj"), "W_q · mixer_norm");
  EXPECT_EQ(formula("tiny:llama", "layers.0.q_proj"), "W_q · mixer_norm + b");
  EXPECT_EQ(formula("tiny:granitemoehybrid", "layers.0.output"), "mixer_residual + 0.6 · mlp_out");
  EXPECT_EQ(formula("tiny:llama:plain", "layers.0.k_rope"),
            "k_proj with each head's channels (i, i + 8) turned by position · 10000^(−i/8), for i < 8");
  EXPECT_THAT(formula("tiny:mistral", "layers.0.attn"),
              testing::EndsWith("g = ⌊n / 2⌋, over s ≤ position and s > position − 8"));
}

// A trace without a schema, and the report of `weights`, go by the order of the common stages.
TEST(StageFacts, TheCommonOrderIsThatOfTheDataflow) {
  for (const char* family : {"qwen3_5_moe", "rwkv6qwen2", "rwkv7", "granitemoehybrid", "lfm2",
                             "nemotron_h:latent", "kimi_linear", "afmoe", "gpt_oss"}) {
    const Schema table = reference::schema_of(open_model(std::string("tiny:") + family));
    for (int layer = 0; layer < table.layers(); ++layer) {
      const auto stage_of = [](const StageInfo& each) { return each.id.stage; };
      EXPECT_TRUE(table.layer_names()[layer] == "latent attention" ||
                  std::ranges::is_sorted(table.layer(layer), {}, stage_of))
          << family << " " << layer;
    }
  }
}

}  // namespace
}  // namespace firstdiff::test
