// What code that knows no family is told of a model.
#include "core/model/inventory.h"

#include <gmock/gmock.h>

#include <cmath>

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
  const Inventory first = inventory_of(a), second = inventory_of(b);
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
    for (const Weight& weight : inventory_of(model).weights)
      EXPECT_TRUE(table.find({weight.layer, weight.stage})) << weight.name;
  }
  EXPECT_GE(seen.size(), 47U);
}

}  // namespace
}  // namespace firstdiff::test
