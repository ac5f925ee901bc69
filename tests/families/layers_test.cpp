// Layers that no built-in family has, put together from the operations of those that there are.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "tests/families/rig.h"
#include "tests/support/on_model.h"

namespace firstdiff::test {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

std::string stages_in(const Model& model, int layer) {
  const Schema schema = reference::schema_of(model);
  std::string names;
  for (const StageInfo& stage : schema.layer(layer)) names.append(" ").append(name_of(stage.id.stage));
  return names.substr(1);
}

// Attention and Mamba-2 side by side, then an MLP with its norm after it rather than before.
Model side_by_side() {
  Model model = open_model("tiny:granitemoehybrid");
  Layer layer = model.layers[2];
  layer.sublayers[0].branches.push_back({model.layers[0].get<Mamba2>(), 0.5});
  layer.sublayers[1].before.swap(layer.sublayers[1].after);
  model.layers = {layer, layer};
  return model;
}

TEST(Layers, BranchesHaveTheirOwnResultsAndAreSummed) {
  const Model model = side_by_side();
  EXPECT_THAT(stages_in(model, 1), testing::AllOf(HasSubstr("attn mixer_out_0 z_proj"),
                                                  HasSubstr("mixer_out_1 mixer_out mixer_residual mlp_gate"),
                                                  testing::EndsWith("mlp_out mlp_post_norm output")));
  EXPECT_EQ(reference::schema_of(model).layer_names()[0], "attention + Mamba-2");
  const MemoryTrace trace = simulate(model);
  EXPECT_EQ(outcome_of(check_with(model, trace)), "pass");
  EXPECT_EQ(outcome_of(check_with(model, trace, {Stage::output, Stage::logits})), "pass");

  Model unscaled = model;
  unscaled.layers[1].sublayers[0].branches[1].scale = 1;
  EXPECT_EQ(outcome_of(check_with(model, simulate(unscaled))), "0 layers.1.mixer_out scale");
}

TEST(Layers, ANormThatIsLeftOutIsNamed) {
  const Model model = side_by_side();
  Model without = model;
  without.layers[1].sublayers[1].after.reset();
  const ScenarioResult result = check_with(model, simulate(without));
  ASSERT_EQ(outcome_of(result), "0 layers.1.output term_dropped");
  EXPECT_THAT(result.first->message, HasSubstr("mlp_post_norm is left out"));
}

TEST(Layers, ADeclarationMayNameAStageOfTheModelsOwn) {
  const Model model = side_by_side();
  MemoryTrace trace = simulate(model, {DType::f32});
  const TensorKey key{0, 0, {0, own_stage("mixer_out_1")}};
  trace.change(key, [](std::vector<double>& values) { round_to(DType::bf16, values); });
  EXPECT_EQ(outcome_of(check_with(model, trace)), "0 layers.0.mixer_out_1 precision");

  const auto declare = [&](const char* stage) {
    trace.mutable_header().precision =
        Precision::parse({{"activations", "f32"}, {"stages", {{stage, "bf16"}}}}, "here");
    return outcome_of(check_with(model, trace));
  };
  EXPECT_EQ(declare("mixer_out_1"), "pass");
  EXPECT_THAT([&] { declare("mixer_out_2"); }, ThrowsMessage<InputError>(HasSubstr("here.stages")));
}

// Whole numbers, with one scale for each row.
class RowScaled : public Codec {
 public:
  explicit RowScaled(const TensorView& weight) : width_(weight.row_elements()) {
    const std::vector<double> values = weight.values();
    for (auto row = values.begin(); row != values.end(); row += width_) {
      scales_.push_back(
          std::abs(*std::ranges::max_element(row, row + width_, {}, [](double x) { return std::abs(x); })) /
          7);
      for (int64_t c = 0; c < width_; ++c)
        numbers_.push_back(static_cast<int8_t>(std::lround(row[c] / scales_.back())));
    }
  }

  void decode(int64_t row, int64_t first, std::span<double> out) const override {
    for (size_t i = 0; i < out.size(); ++i) out[i] = scales_[row] * numbers_[row * width_ + first + i];
  }

 private:
  int64_t width_;
  std::vector<int8_t> numbers_;
  std::vector<double> scales_;
};

TEST(Layers, AWeightMayHaveACodecOverSeveralTensors) {
  const Model plain = open_model("tiny:llama");
  Model coded = plain, decoded = plain;
  Linear& down = coded.layers[1].get<Mlp>().down;
  down.weight = {DType::f64, down.weight.shape, {}, std::make_shared<RowScaled>(down.weight)};
  const Tensor same = Tensor::copy_of(down.weight);
  decoded.layers[1].get<Mlp>().down.weight = same.view();

  EXPECT_EQ(outcome_of(check_with(coded, simulate(decoded, {DType::f32}))), "pass");
  EXPECT_THAT(outcome_of(check_with(coded, simulate(plain, {DType::f32}))),
              testing::StartsWith("0 layers.1.mlp_out"));
}

TEST(Layers, ASchemaComesBackFromItsJson) {
  for (const Model& model : {side_by_side(), open_model("tiny:rwkv7"), open_model("tiny:qwen3_5_moe")}) {
    const Schema schema = reference::schema_of(model);
    EXPECT_TRUE(parse_schema(to_json_text(schema), "here") == schema) << model.family;
  }
}

TEST(Layers, ASchemaThatContradictsItselfIsRefused) {
  const nlohmann::json sound = nlohmann::json::parse(to_json_text(reference::schema_of(side_by_side())));
  const std::tuple<const char*, nlohmann::json, const char*> edits[]{
      {"/tensors/2/name", "layers.0.input", "layers.0.input is there twice"},
      {"/tensors/2/name", "layers.1.other", "is out of its block"},
      {"/tensors/2/name", "a/b", "'a/b' is not a name for a tensor"},
      {"/tensors/2/row", {0}, "impossible shape"},
      {"/tensors/2/axes", {"token"}, "needs a name for its rows"},
      {"/tensors/2/inputs", {"layers.0.absent"}, "which is not there"},
      {"/tensors/2/reach", 3, "impossible reach"},
      {"/tensors/2/role", "hero", "'hero' is not a known role"},
      {"/tensors/2/rows", "many", "number"}};
  for (const auto& [where, value, message] : edits) {
    nlohmann::json edited = sound;
    edited[nlohmann::json::json_pointer(where)] = value;
    EXPECT_THAT([&] { parse_schema(edited.dump(), "here"); },
                ThrowsMessage<InputError>(testing::AllOf(testing::StartsWith("here: "), HasSubstr(message))));
  }
}

}  // namespace
}  // namespace firstdiff::test
