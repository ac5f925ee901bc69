// `record` and `diff` on a family that no reference knows, with tensor names of the engine's own.
#include <gtest/gtest.h>

#include "harness/compare/diff.h"
#include "tests/files/rig.h"
#include "tests/support/on_model.h"

namespace firstdiff::test {
namespace {

// Each token's rows depend on its value and position alone.
class NovelEngine : public Engine {
 public:
  NovelEngine(std::string spoilt, int from) : spoilt_(std::move(spoilt)), from_(from) {}

  EngineInfo info() const override { return {"novel", "", FD_ON_CPU, R"({"activations": "f32"})"}; }

  void apply(const Op& op, Sink& sink) override {
    const Tokens& fresh = op.pieces.at(0).tokens;
    const auto first = std::ssize(tokens_);
    tokens_.insert(tokens_.end(), fresh.begin(), fresh.end());
    // Their order is not that of the alphabet.
    for (const char* name :
         {"embed", "layers.0.zeta.gate", "layers.0.alpha", "layers.0.output", "pooled", "logits"})
      send(sink, name, first, std::ssize(fresh));
  }

  void states(int, Sink& sink) override { send(sink, "layers.0.latent", 0, std::ssize(tokens_)); }

 private:
  void send(Sink& sink, const std::string& name, int64_t first, int64_t rows) const {
    constexpr int64_t kWidth = 6;
    std::vector<double> values;
    for (int64_t t = first; t < first + rows; ++t) {
      const bool wrong = t >= from_ && spoilt_.find(name) != std::string::npos;
      for (int64_t c = 0; c < kWidth; ++c)
        values.push_back(static_cast<double>(tokens_[t] + t * c + (wrong ? 1 : 0)));
    }
    sink.tensor(0, parse_tensor_name(name).value(),
                Tensor::from_values(DType::f32, {1, rows, kWidth}, values).view());
  }

  std::string spoilt_;
  int from_;
  Tokens tokens_;
};

class UnknownModel : public testing::Test {
 protected:
  UnknownModel() {
    // The weights are never read.
    fs::copy(fixtures_dir() / "oracles/qwen2", folder.path() / "model", fs::copy_options::recursive);
    write_file(folder.path() / "model/config.json", R"({"model_type": "novel", "vocab_size": 50})");
  }

  std::unique_ptr<Trace> record_on(const std::string& model, const std::vector<Tokens>& pieces,
                                   const std::string& spoilt = "", int from = 0,
                                   const Capture& capture = {}) {
    Launcher launcher(
        {.engine = "novel",
         .make = [&](const EngineConfig&) { return std::make_unique<NovelEngine>(spoilt, from); },
         .capture = capture});
    Scenario scenario{"s"};
    for (const Tokens& piece : pieces) scenario.steps.push_back(Op::eval(0, piece));
    const fs::path file = folder.path() / (std::to_string(++files) + ".h5");
    EXPECT_EQ(record_to_file(launcher, *open_any_model({model}).facts, scenario, file, {}).describe_failure(),
              "");
    return open_hdf5_trace(file);
  }

  std::string first_difference(const std::vector<Tokens>& pieces, const std::string& spoilt = "",
                               int from = 0) {
    const auto a = record_on(novel, {{1, 2, 3, 4}, {5}}), b = record_on(novel, pieces, spoilt, from);
    const ScenarioResult result = diff_traces(*a, *b, {.details = true}).scenarios.at(0);
    if (!result.first) return std::string(name_of(result.verdict));
    return std::to_string(result.first->step) + " " + name_of(result.first->tensor.value());
  }

  const TempDir folder;
  const std::string novel = folder.path() / "model";
  int files = 0;
};

TEST_F(UnknownModel, ItsTraceHasTheTensorsInTheOrderThatTheyCame) {
  const auto trace = record_on(novel, {{1, 2, 3}});
  std::vector<std::string> names;
  for (const StageInfo& stage : trace->header().schema.all()) names.push_back(name_of(stage.id));
  EXPECT_THAT(names, testing::ElementsAre("embed", "layers.0.zeta.gate", "layers.0.alpha", "layers.0.output",
                                          "layers.0.latent", "pooled", "logits"));
}

TEST_F(UnknownModel, DiffFindsTheFirstOfItsOwnTensorsThatDiffers) {
  EXPECT_EQ(first_difference({{1, 2, 3, 4}, {5}}), "pass");
  EXPECT_EQ(first_difference({{1, 2}, {3, 4}, {5}}), "pass");
  EXPECT_EQ(first_difference({{1, 2}, {3, 4}, {5}}, "layers.0.alpha layers.0.zeta.gate logits", 2),
            "1 layers.0.zeta.gate");
  EXPECT_EQ(first_difference({{1, 2, 3, 4}, {5}}, "layers.0.latent", 4), "1 layers.0.latent");
  EXPECT_EQ(first_difference({{1, 2, 3, 4}, {5}}, "pooled logits"), "0 pooled");
}

TEST_F(UnknownModel, AStageToCaptureThatNeverComesIsAnError) {
  EXPECT_EQ(record_on(novel, {{1, 2}}, "", 0, parse_capture({}, "alpha", 1))->shapes().size(), 1U);
  EXPECT_THAT(input_error([&] {
                record_on(novel, {{1, 2}}, "", 0, parse_capture({}, "alpah", 1));
              }),
              AllOf(HasSubstr("unknown stage 'alpah'"), HasSubstr("alpha")));
}

TEST_F(UnknownModel, ATensorWithOneAxisMayHaveAValueForEachToken) {
  EXPECT_EQ(stage_as_sent({0, own_stage("chosen")}, {5}).width(), 1);
  EXPECT_EQ(stage_as_sent({kNoLayer, Stage::logits}, {5}).width(), 5);
}

TEST_F(UnknownModel, ItCannotBeJudged) {
  EXPECT_THAT(input_error([&] { open_reference(novel); }), HasSubstr("unknown family"));
  EXPECT_THAT(input_error([&] { open_reference({novel}, {.arguments = "check dump"}); }),
              ::testing::EndsWith("run: python -m firstdiff check dump"));
}

TEST(KnownModel, ItsTraceCarriesItsSchemaAndTakesNoOtherName) {
  const TempDir folder;
  const Builtin model(open_model("tiny:lfm2"));
  Launcher right = launcher_of("reference");
  record_to_file(right, model, {"s", {Op::eval(0, {1})}}, folder.path() / "a.h5", {});
  EXPECT_TRUE(open_hdf5_trace(folder.path() / "a.h5")->header().schema == model.schema);

  struct Misspelling : NovelEngine {
    using NovelEngine::NovelEngine;
    void apply(const Op&, Sink& sink) override {
      sink.tensor(0, {0, own_stage("mixer_nrom")},
                  Tensor::from_values(DType::f32, {1}, std::vector{1.0}).view());
    }
  };
  Launcher wrong(
      {.engine = "novel", .make = [](const EngineConfig&) { return std::make_unique<Misspelling>("", 0); }});
  EXPECT_THAT(
      record_to_file(wrong, model, {"s", {Op::eval(0, {1})}}, folder.path() / "b.h5", {}).describe_failure(),
      AllOf(HasSubstr("unknown tensor name 'layers.0.mixer_nrom'"), HasSubstr("layers.0.mixer_norm")));
}

}  // namespace
}  // namespace firstdiff::test
