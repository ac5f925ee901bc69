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
    if (!preset.name.starts_with("tiny:") || std::ranges::count(preset.name, ':') > 1) continue;
    const Model model = open_model(preset.name);
    const Schema table = reference::schema_of(model);
    const StageInfo* last = nullptr;
    for (const StageInfo& stage : table.all()) {
      seen.insert(stage.id.stage);
      EXPECT_EQ(common_kind(stage.id.stage), stage.kind);
      EXPECT_TRUE(!last || stage.id.stage == Stage::input || last->id.stage < stage.id.stage)
          << name_of(stage.id);
      for (const TensorId input : stage.inputs) EXPECT_TRUE(table.find(input)) << name_of(stage.id);
      last = &stage;
    }
    int order = 0;
    const Inventory inventory = read_inventory(model.path);
    for (const Weight& weight : inventory.weights) {
      ASSERT_TRUE(table.find({weight.layer, weight.stage})) << weight.name;
      EXPECT_GE(table.order({weight.layer, weight.stage}), order) << weight.name;
      order = table.order({weight.layer, weight.stage});
    }
  }
  EXPECT_EQ(seen.size(), common_stages().size());
}

}  // namespace
}  // namespace firstdiff::test
