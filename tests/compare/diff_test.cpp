#include "harness/compare/diff.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <numeric>

#include "harness/report/wording.h"
#include "tests/harness/memory_trace.h"

namespace firstdiff::test {
namespace {

using testing::HasSubstr;

constexpr TensorId kNorm{0, Stage::mixer_norm}, kCache{0, Stage::k_cache}, kState{1, Stage::recurrent_state},
    kOutput{1, Stage::output}, kLogits{kNoLayer, Stage::logits};
constexpr int kWidth = 6;

// The trace of a make-believe engine whose every value follows from the tokens before it.
MemoryTrace trace_of(const std::vector<Op>& steps) {
  MemoryTrace trace;
  TraceHeader header{.steps = static_cast<int>(steps.size())};
  History history(100);
  for (const Op& op : steps)
    history.add(header.events.emplace_back(Event{static_cast<int>(header.events.size()), op}));
  for (int n = 0; n < history.size(); ++n) {
    const Node& node = history[n];
    if (node.kind != Node::eval) continue;
    const Tokens tokens = history.tokens(n);
    const auto add = [&](TensorId id, int first, Shape shape) {
      std::vector<double> values;
      for (int t = first; t < node.length(); ++t) {
        for (int c = 0; c < kWidth; ++c) values.push_back(std::reduce(&tokens[0], &tokens[t] + 1) + c / 4.0);
      }
      shape.insert(shape.begin(), node.length() - first);
      trace.add({node.event, node.seq, id}, Tensor::from_values(DType::f32, shape, values).view());
    };
    add(kNorm, node.position, {kWidth});
    add(kCache, 0, {2, 3});
    add(kState, node.length() - 1, {2, 3});
    add(kOutput, node.position, {kWidth});
    add(kLogits, node.length() - 1, {kWidth});
  }
  trace.finish(header);
  return trace;
}

const std::vector<Op> kWhole{Op::eval(0, {1, 2, 3, 4, 5}), Op::eval(0, {6}), Op::eval(0, {7})};
const std::vector<Op> kSplit{Op::eval(0, {1, 2}), Op::eval(0, {3, 4, 5, 6}), Op::eval(0, {7})};

ScenarioResult diff(const Trace& a, const Trace& b, Bound bound = {}) {
  return diff_traces(MemoryTrace(a), b, {bound, true}).scenarios.at(0);
}

std::string first_of(const ScenarioResult& result) {
  if (!result.first) return std::string(name_of(result.verdict));
  return std::to_string(result.first->step) + " " + name_of(result.first->tensor.value());
}

void set(MemoryTrace& trace, const TensorKey& key, int element, double value) {
  trace.change(key, [&](std::vector<double>& values) { values.at(element) = value; });
}

TEST(Diff, ASplitPrefillMeetsAWholeOne) {
  const MemoryTrace whole = trace_of(kWhole);
  MemoryTrace split = trace_of(kSplit);
  EXPECT_EQ(diff(whole, whole).compared, 15);
  EXPECT_EQ(first_of(diff(whole, split)), "pass");
  EXPECT_EQ(first_of(diff(split, whole)), "pass");

  set(split, {1, 0, kOutput}, 3 * kWidth + 1, 0);
  const ScenarioResult result = diff(whole, split);
  EXPECT_EQ(first_of(result), "1 layers.1.output");
  EXPECT_EQ(result.first->extent, "position 5");
  EXPECT_EQ(result.first->message, "1 of 24 values, by up to 21.2");
  EXPECT_EQ(result.first->last_sound, kState);
  const Detail& detail = result.details.at(0);
  EXPECT_EQ(std::tuple(detail.first_row + detail.worst.at(0).row, detail.worst[0].column), std::tuple(5, 1));
  EXPECT_EQ(first_of(diff(split, whole)), "1 layers.1.output");
}

TEST(Diff, BatchesAndRollbacksAlignByTheirTokens) {
  const Op undo{OpKind::rollback, 0, 0, 1};
  const MemoryTrace alone = trace_of({Op::eval(1, {9, 8}), Op::eval(0, {1, 2}), undo, Op::eval(0, {3})});
  MemoryTrace batched = trace_of({{.pieces = {{0, {1, 2}}, {1, {9, 8}}}}, undo, Op::eval(0, {3})});
  EXPECT_EQ(first_of(diff(alone, batched)), "pass");
  set(batched, {0, 1, kNorm}, 0, 0);
  EXPECT_EQ(diff(alone, batched).first->seq, 1);

  // The second time through the same tokens may round otherwise, and must meet the other's second time.
  MemoryTrace again = trace_of({Op::eval(0, {1, 2}), undo, Op::eval(0, {2})});
  set(again, {2, 0, kOutput}, 0, 3.001);
  EXPECT_EQ(first_of(diff(again, again)), "pass");
}

TEST(Diff, TheFirstIsByStepAndThenByDataflow) {
  const MemoryTrace a = trace_of(kWhole);
  MemoryTrace b(a);
  for (const TensorKey key : {TensorKey{2, 0, kNorm}, {1, 0, kLogits}, {1, 0, kState}, {1, 0, kOutput}})
    set(b, key, 0, 99);
  const ScenarioResult result = diff(a, b);
  EXPECT_EQ(first_of(result), "1 layers.1.recurrent_state");
  EXPECT_EQ(result.diverged, 4);
  EXPECT_EQ(result.impact->first_changed_step, 1);
  const double sum = (std::exp(1.5) - 1) / (std::exp(0.25) - 1);  // of e^(c/4); A's logits are 21 + c/4
  EXPECT_NEAR(result.moments[1].kl.value(), (21 - 99) / sum - (21 + std::log(sum)) + 99, 1e-9);
}

TEST(Diff, TheBoundIsAbsolutePlusRelative) {
  const MemoryTrace a = trace_of(kWhole);
  MemoryTrace b(a);
  set(b, {0, 0, kOutput}, 3 * kWidth, 10.5);  // from 10
  EXPECT_EQ(first_of(diff(a, b, {0.5, 0})), "pass");
  EXPECT_EQ(first_of(diff(a, b, {0.3, 0.021})), "pass");
  EXPECT_DOUBLE_EQ(diff(a, b, {0.25, 0}).first->score.value(), 2);
  EXPECT_DOUBLE_EQ(diff(a, b, {0, 0.04}).first->score.value(), 1.25);
}

TEST(Diff, ANanNeverPassesButAMaskedLogitMay) {
  MemoryTrace a = trace_of(kWhole);
  const MemoryTrace finite(a);
  set(a, {1, 0, kLogits}, 2, -HUGE_VAL);
  EXPECT_EQ(first_of(diff(a, a)), "pass");
  EXPECT_EQ(first_of(diff(a, finite, {1, 1})), "1 logits");
  set(a, {0, 0, kNorm}, 2, NAN);
  EXPECT_EQ(diff(a, a, {1, 1}).first->cause, Cause::non_finite);
}

TEST(Diff, EqualValuesCountTowardsTheRelativeError) {
  constexpr int kCount = 1045;  // a block, a run of 16, and a rest
  for (const auto& [type, unit] :
       {std::pair(DType::f32, 1.0), {DType::f32, 0x1p-90}, {DType::f32, 0x1p90}, {DType::bf16, 1.0}}) {
    MemoryTrace a = trace_of(kWhole), b(a);
    std::vector<double> values(5 * kCount, 2 * unit);
    a.add({0, 0, kOutput}, Tensor::from_values(type, {5, kCount}, values).view());
    values[0] = 3 * unit;
    b.add({0, 0, kOutput}, Tensor::from_values(type, {5, kCount}, values).view());
    const std::vector<Measured> tensors = diff(a, b).tensors;
    EXPECT_FLOAT_EQ(std::ranges::max(tensors, {}, &Measured::relative_l2).relative_l2,
                    1 / std::sqrt(20.0 * kCount));
  }
}

TEST(Diff, ACacheRowCountsWhenItChangesAndOnlyUpToTheLastToken) {
  const MemoryTrace a = trace_of(kWhole);
  MemoryTrace b(a);
  std::vector<double> padded = b.read({0, 0, kCache}).view().values();
  padded.resize(9 * kWidth, NAN);
  b.add({0, 0, kCache}, Tensor::from_values(DType::f64, {9, 2, 3}, padded).view());
  EXPECT_EQ(first_of(diff(a, b)), "pass");

  b = MemoryTrace(a);
  for (const int event : {1, 2}) set(b, {event, 0, kCache}, 2 * kWidth, 0);
  const ScenarioResult result = diff(a, b);
  EXPECT_EQ(first_of(result), "1 layers.0.k_cache");
  EXPECT_EQ(result.diverged, 1);
  EXPECT_EQ(result.details.at(0).cache->written, (std::vector<RowRun>{{2, 3}, {5, 6}}));
}

TEST(Diff, AShapeMismatchFails) {
  const MemoryTrace a = trace_of(kWhole);
  const std::pair<TensorId, Shape> cases[] = {{kOutput, {5, 5}},   {kOutput, {4, 6}},   {kOutput, {0}},
                                              {kCache, {5, 3, 2}}, {kCache, {4, 2, 3}}, {kState, {1, 3, 2}},
                                              {kLogits, {1, 5}}};
  for (const auto& [id, shape] : cases) {
    MemoryTrace b(a);
    std::vector<double> values = a.read({0, 0, id}).view().values();
    values.resize(element_count(shape));
    b.add({0, 0, id}, Tensor::from_values(DType::f32, shape, values).view());
    for (const ScenarioResult& result : {diff(a, b, {1e9, 0}), diff(b, a, {1e9, 0})}) {
      ASSERT_EQ(first_of(result), "0 " + name_of(id)) << to_string(shape);
      EXPECT_THAT(result.first->message, HasSubstr(to_string(shape)));
    }
  }
}

TEST(Diff, WhatWasNotComparedIsNeverAPass) {
  const MemoryTrace a = trace_of(kWhole);
  const auto thinned = [&](const std::function<bool(const TensorKey&)>& wanted) {
    MemoryTrace trace(a);
    trace.keep(wanted);
    return trace;
  };
  const auto expect_doubt = [](const Trace& one, const Trace& other, const std::string& reason) {
    for (const ScenarioResult& result : {diff(one, other), diff(other, one)}) {
      EXPECT_EQ(result.verdict, Verdict::inconclusive);
      EXPECT_THAT(result.reason, HasSubstr(reason));
    }
  };
  const MemoryTrace logits = thinned([](const TensorKey& key) { return key.id == kLogits; });
  EXPECT_EQ(first_of(diff(a, logits)), "pass");
  expect_doubt(logits, thinned([](const TensorKey& key) { return key.id == kOutput; }), "nothing in common");
  expect_doubt(a, trace_of({Op::eval(0, {9, 2, 3})}), "nothing in common");
  expect_doubt(a, trace_of({kWhole[0], kWhole[1]}), "token 7 at position 6");
  expect_doubt(a, thinned([](const TensorKey& key) { return key.event != 1 || key.id == kNorm; }),
               "step 1 of");
  expect_doubt(thinned([](const TensorKey& key) { return key.id == kNorm || key.id == kLogits; }),
               thinned([](const TensorKey& key) { return key.id != kLogits; }), "is in both");

  MemoryTrace crashed(a);
  crashed.mutable_header().steps = 4;
  expect_doubt(a, crashed, "is partial");
  crashed.mutable_header().failure = {3, 0, Cause::crash, "it died"};
  EXPECT_EQ(diff(a, crashed).first->cause, Cause::crash);
}

TEST(Diff, EachPhaseMustBeComparedToTheEndOfTheModel) {
  MemoryTrace a = trace_of(kWhole), b = trace_of(kWhole);
  a.keep([](const TensorKey& key) { return key.id != kLogits; });
  EXPECT_EQ(first_of(diff(a, b)), "pass");
  const Schema deeper({}, {"attention", "attention", "attention"});
  EXPECT_EQ(first_of(diff_traces(a, b, {.schema = &deeper}).scenarios.at(0)), "inconclusive");
  b.keep([](const TensorKey& key) { return key.event == 0 || key.id != kOutput; });
  EXPECT_THAT(diff(a, b).reason, HasSubstr("no decode tensor"));
  a.keep([](const TensorKey& key) { return key.id != kOutput; });
  EXPECT_THAT(diff(a, a).reason, HasSubstr("step 0 of A has no tensor from the last layer's output on"));
}

TEST(Diff, OneWholeStepDoesNotVouchForAnother) {
  const MemoryTrace whole = trace_of(kWhole);
  const auto reason_with = [&](int event, const std::set<TensorId>& kept) {
    MemoryTrace cut(whole);
    cut.keep([&](const TensorKey& key) { return key.event != event || kept.contains(key.id); });
    EXPECT_EQ(diff(whole, cut).verdict, diff(cut, whole).verdict);
    return diff(whole, cut).reason;
  };
  EXPECT_THAT(reason_with(2, {kNorm, kCache, kState}), HasSubstr("step 2 of B has no tensor from the last"));
  EXPECT_THAT(reason_with(1, {kState}), HasSubstr("step 1 of B has no tensor from the last"));
  EXPECT_THAT(reason_with(2, {kNorm, kCache, kState, kOutput}),
              HasSubstr("step 2 of B stops before the logits"));
  EXPECT_EQ(reason_with(2, {kLogits}), "");

  // Each reaches the end in step 2, but not by the same tensor.
  MemoryTrace a(whole), b(whole);
  a.keep([](const TensorKey& key) { return key.event != 2 || key.id != kOutput; });
  b.keep([](const TensorKey& key) { return key.id != kLogits; });
  EXPECT_THAT(diff(a, b).reason, HasSubstr("in step 2, no decode tensor"));
}

TEST(Diff, APassWithoutLogitsSaysSo) {
  const MemoryTrace whole = trace_of(kWhole);
  MemoryTrace headless(whole);
  headless.keep([](const TensorKey& key) { return key.id != kLogits; });
  EXPECT_EQ(diff(whole, whole).unchecked, "");
  for (const Report& report : {diff_traces(whole, headless, {}), diff_traces(headless, whole, {})}) {
    EXPECT_EQ(report.verdict(), Verdict::pass);
    EXPECT_THAT(conclusion_of(report).headline,
                HasSubstr("not compared, since no logits are in both traces"));
  }
  MemoryTrace without_first(whole);
  without_first.keep([](const TensorKey& key) { return key.id != kLogits || key.event > 0; });
  EXPECT_THAT(diff(whole, without_first).unchecked, HasSubstr("step 0 has no logits"));
}

TEST(Diff, OnlyTheLastPieceOfAPromptNeedsLogits) {
  MemoryTrace whole = trace_of(kWhole),
              split = trace_of({Op::eval(0, {1, 2}), Op::eval(0, {3, 4, 5}), kWhole[1], kWhole[2]});
  MemoryTrace headless(split);
  headless.keep([](const TensorKey& key) { return key.event != 0 || key.id != kLogits; });
  EXPECT_EQ(first_of(diff(whole, headless)), "pass");
  for (MemoryTrace* trace : {&whole, &split})
    trace->keep([](const TensorKey& key) { return key.id == kLogits; });
  EXPECT_EQ(first_of(diff(whole, split)), "pass");
  EXPECT_EQ(first_of(diff(split, whole)), "pass");
}

TEST(Diff, TheSameBytesWithTheTokensOnAnotherAxisFail) {
  const MemoryTrace a = trace_of(kWhole);
  const TensorKey key{0, 0, kOutput};
  const auto reshaped = [&](Shape shape) {
    MemoryTrace trace(a);
    const Tensor tensor = a.read(key);
    trace.add(key, {tensor.dtype, std::move(shape), tensor.bytes});
    return trace;
  };
  EXPECT_EQ(first_of(diff(a, reshaped({1, 5, 6}))), "pass");
  EXPECT_EQ(first_of(diff(reshaped({6, 5}), reshaped({6, 5}))), "pass");
  EXPECT_EQ(first_of(diff(a, reshaped({6, 5}))), "0 layers.1.output");
  EXPECT_EQ(first_of(diff(reshaped({6, 5}), reshaped({2, 15}))), "0 layers.1.output");
}

TEST(Diff, OtherGeneratedTokensDiverge) {
  MemoryTrace a, b;
  const Op generate{OpKind::generate, 0, 0, 2, {{0, {1, 2}}}};
  a.finish({.steps = 1, .events = {{0, generate, false, {}, {5, 6}}}});
  b.finish({.steps = 1, .events = {{0, generate, false, {}, {5, 7}}}});
  EXPECT_EQ(diff(a, b).first->cause, Cause::wrong_tokens);
}

}  // namespace
}  // namespace firstdiff::test
