// What makes the search for a cause quick must not change what it finds.
#include "harness/diagnose/preview.h"
#include "harness/judge/judge.h"
#include "tests/harness/judge_fixture.h"

namespace firstdiff {
namespace {

class QuickSearch : public Judge {
 protected:
  // Gives `use` the trial of the first divergence, with layer outputs alone.
  void with_trial(const std::function<void(const Trial&)>& use) {
    keep_stages({Stage::embed, Stage::output});
    const Builtin builtin(model);
    const Evidence evidence(builtin, trace);
    const Judgement judgement = judge(evidence);
    ASSERT_TRUE(judgement.first());
    const Case c(evidence, judgement.scenes.at(judgement.first()->id));
    use(Trial(c, judgement.first()->id));
  }
};

TEST_F(QuickSearch, TheFirstRowsAloneAreThoseOfAFullReplay) {
  const size_t step = test::full() ? 1 : 13;
  for (const int layer : {1, 3}) {  // attention, and a delta net
    record_on("tiny:qwen3_5", DType::bf16);
    scale({0, 0, {layer, Stage::output}}, 2);
    with_trial([&](const Trial& trial) {
      const Preview preview(trial, 4);
      const Survey rivals = trial.rivals(Survey::both);
      int tried = 0, previewed = 0;
      for (const auto* some : {&rivals.usual, &rivals.further}) {
        for (size_t i = 0; i < some->size(); i += step, ++tried) {
          const Rival& rival = (*some)[i];
          const double factor = rival.starts.empty() ? 1.25 : rival.starts[0];
          const std::optional<Matrix> rows = preview.predict(rival, factor);
          if (!rows) continue;
          ++previewed;
          const Matrix all = trial.predict(Trial::Screened{&rival, factor, 0}).topRows(4);
          EXPECT_TRUE(all.allFinite() ? rows->isApprox(all, 1e-9) : !rows->allFinite()) << rival.message;
        }
      }
      EXPECT_GT(previewed, 0.75 * tried) << layer;
    });
  }
}

TEST_F(QuickSearch, TheFirstRowsKeepTheRightRivalWithTheFitOfAllRows) {
  record_on("tiny:qwen3_5", DType::bf16, "gate-before-norm:2");
  with_trial([&](const Trial& trial) {
    const std::vector<Rival> rivals = trial.rivals(Survey::only_usual).usual;
    const std::vector<Trial::Screened> screened = Preview(trial, 4).screen(rivals);
    ASSERT_FALSE(screened.empty());
    EXPECT_EQ(screened[0].rival->message, "the gate is applied before the norm");
    EXPECT_EQ(screened[0].misfit, trial.screen(std::span(screened[0].rival, 1)).at(0).misfit);
  });
}

TEST(KnownProducts, OnlyTheSameWeightsAndInputGiveTheKnownResult) {
  Tensor one = reference::to_tensor(Matrix::Random(3, 5), {5});
  const Tensor other = reference::to_tensor(Matrix::Random(3, 5), {5});
  const TensorView w = one.view(), v = other.view();
  const Matrix x = Matrix::Random(2, 5);
  KnownProducts products;
  const Matrix y = products.learn(Stage::mlp_up, {w}, x);
  std::ranges::fill(one.bytes, std::byte{});  // so a product that is taken again is zero
  EXPECT_EQ(products.recall(Stage::mlp_up, {w}, x), y);
  EXPECT_TRUE(products.recall(Stage::mlp_up, {w}, 2 * x).isZero(0));
  EXPECT_TRUE(products.recall(Stage::mlp_up, {w, DType::bf16}, x).isZero(0));
  EXPECT_EQ(products.recall(Stage::mlp_up, {v}, x), reference::Weights{v}.apply(x));
}

}  // namespace
}  // namespace firstdiff
