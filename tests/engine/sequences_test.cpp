// Sequence operations and generation, each against an engine that saw only the tokens.
#include <gmock/gmock.h>

#include <algorithm>

#include "tests/engine/rig.h"

namespace firstdiff::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::ThrowsMessage;

class Sequences : public testing::TestWithParam<std::string> {
 protected:
  static Rig fresh() { return start(settings(GetParam(), DType::f32)); }

  // The states of `seq`, and a decode step from them, have the bits that these pieces give a fresh engine.
  void expect_history(int seq, const std::vector<Tokens>& pieces) const {
    const Rig other = fresh();
    for (const Tokens& piece : pieces) other.eval(0, piece);
    EXPECT_THAT(differing(other.states(0), rig.states(seq)), IsEmpty());
    EXPECT_THAT(differing(other.step(0, {9}), rig.step(seq, {9})), IsEmpty());
  }
  // Returns the positions that the engine recomputed from.
  std::vector<int> roll_back(int seq, int count) const {
    const Recorder sent = rig.apply({.kind = OpKind::rollback, .seq = seq, .count = count});
    EXPECT_TRUE(sent.tensors.empty());
    return sent.recomputed_from;
  }
  static std::vector<int> from(int position) {
    return GetParam() == "tiny:qwen3" ? std::vector<int>{} : std::vector{position};
  }

  const Rig rig = fresh();
  const Tokens a = some_tokens(5, 1), b = some_tokens(3, 2), c = some_tokens(2, 3);
};

TEST_P(Sequences, ShareOnePrefillInARaggedBatch) {
  int prefills = 0;
  const Rig batched = start(settings(GetParam(), DType::f32),
                            {[&](gpu::Plan& plan) { prefills += plan.kind == gpu::PlanKind::prefill; }});
  const std::vector<std::vector<Piece>> batches{{{2, a}, {0, {4}}, {1, c}}, {{0, b}, {2, c}}};
  for (const std::vector<Piece>& pieces : batches) {
    Recorder got = batched.apply({.pieces = pieces});
    for (const Piece& piece : pieces) {
      EXPECT_THAT(differing(rig.eval(piece.seq, piece.tokens), got.tensors[piece.seq]), IsEmpty());
    }
    for (const int seq : {0, 1, 2}) EXPECT_THAT(differing(rig.states(seq), batched.states(seq)), IsEmpty());
  }
  EXPECT_EQ(prefills, 2);
}

TEST_P(Sequences, AreEmptyAfterAReset) {
  rig.eval(1, a);
  rig.apply({.kind = OpKind::reset, .seq = 1});
  for (const auto& [id, state] : rig.states(1)) {
    EXPECT_THAT(state.bytes, testing::Each(std::byte{0})) << name_of(id);
    EXPECT_EQ(state.bytes.empty(), id.stage == Stage::k_cache || id.stage == Stage::v_cache);
  }
  expect_history(1, {});
}

TEST_P(Sequences, PartAfterAFork) {
  rig.eval(0, b);
  rig.eval(2, a);
  rig.apply({.kind = OpKind::fork, .seq = 2, .source = 0});
  rig.eval(0, c);
  expect_history(2, {b});
  expect_history(0, {b, c});
}

TEST_P(Sequences, RestoreASnapshotTwiceAndAnywhere) {
  rig.eval(1, b);
  rig.apply({.kind = OpKind::save, .seq = 1, .source = 7});
  rig.eval(1, c);
  for (const int seq : {1, 2}) {
    rig.apply({.kind = OpKind::restore, .seq = seq, .source = 7});
    expect_history(seq, {b});
  }
}

TEST_P(Sequences, RollBackByEveryCount) {
  const std::vector<std::vector<Tokens>> left{{b, c}, {b, {c[0]}}, {b}, {{b[0], b[1]}}, {{b[0]}}, {}};
  for (int count = 1; count < std::ssize(left); ++count) {
    SCOPED_TRACE(count);
    rig.apply({.kind = OpKind::reset});
    rig.eval(0, b);
    rig.eval(0, c);
    EXPECT_EQ(roll_back(0, count), from(count <= 2 ? 3 : 0));
    const Rig other = fresh();
    for (const Tokens& piece : left[count]) other.eval(0, piece);
    // A cache that was cut short has prefill's rounding where the other engine has decode's.
    const Tensors got = rig.step(0, {9});
    for (const auto& [id, wanted] : other.step(0, {9})) {
      EXPECT_LT(largest_gap(wanted.view().values(), got.at(id).view().values()), 5e-4) << name_of(id);
    }
  }
}

TEST_P(Sequences, NeverRollBackIntoAnotherHistory) {
  rig.eval(1, a);
  rig.apply({.kind = OpKind::save, .seq = 1});
  const std::vector<Op> changes{{.kind = OpKind::reset},
                                {.kind = OpKind::rollback, .count = 5},
                                {.kind = OpKind::fork, .source = 1},
                                {.kind = OpKind::restore}};
  for (const Op& change : changes) {
    rig.apply({.kind = OpKind::reset});
    rig.eval(0, b);
    rig.eval(0, c);  // leaves an anchor at position 3
    rig.apply(change);
    if (change.kind == OpKind::reset || change.kind == OpKind::rollback) rig.eval(0, a);
    EXPECT_EQ(roll_back(0, 1), from(0));
    expect_history(0, {Tokens(a.begin(), a.end() - 1)});
  }
}

INSTANTIATE_TEST_SUITE_P(Engine, Sequences, testing::ValuesIn(kEveryKindOfLayer),
                         [](const auto& each) { return each.param.substr(each.param.find(':') + 1); });

TEST(EngineArguments, AreCheckedBeforeAnythingChanges) {
  const Rig rig = start(settings("tiny:qwen3_5"));
  rig.eval(0, {1, 2});
  const Tensors before = rig.states(0);
  const std::vector<std::pair<Op, std::string>> cases{
      {Op::eval(3, {1}), "no sequence 3"},
      {Op::eval(0, {}), "no tokens"},
      {Op::eval(0, {1, -1}), "token -1 is outside the vocabulary"},
      {Op::eval(0, some_tokens(39)), "41 tokens, past the context of 40"},
      {{}, "no pieces"},
      {{.pieces = {{0, {1}}, {1, {1 << 20}}}}, "outside the vocabulary"},
      {{.pieces = {{0, {1}}, {0, {2}}}}, "twice"},
      {{.kind = OpKind::reset, .seq = -1}, "no sequence -1"},
      {{.kind = OpKind::fork, .source = 5}, "no sequence 5"},
      {{.kind = OpKind::save, .seq = 3}, "no sequence 3"},
      {{.kind = OpKind::restore, .source = 4}, "snapshot 4 was never saved"},
      {{.kind = OpKind::rollback, .count = 3}, "cannot remove 3"},
      {{.kind = OpKind::rollback, .count = -1}, "cannot remove -1"},
      {{.kind = OpKind::generate, .count = 1}, "one prompt"},
      {{.kind = OpKind::generate, .count = 1, .pieces = {{0, {}}}}, "no tokens"},
      {{.kind = OpKind::generate, .count = -1, .pieces = {{0, {1}}}}, "cannot produce -1"},
      {{.kind = OpKind::generate, .count = 41, .pieces = {{0, {1}}}}, "past the context"},
  };
  for (const auto& each : cases) {
    EXPECT_THAT([&] { rig.apply(each.first); }, ThrowsMessage<std::invalid_argument>(HasSubstr(each.second)));
  }
  EXPECT_THAT(differing(before, rig.states(0)), IsEmpty());
}

// "reset", "prefill 8", "save", ...
std::vector<std::string> story(const Recorder& sent) {
  const std::map<OpKind, std::string> words{
      {OpKind::reset, "reset"}, {OpKind::restore, "restore"}, {OpKind::save, "save"}};
  std::vector<std::string> lines;
  for (const Op& op : sent.ops) {
    const bool is_pass = op.kind == OpKind::eval;
    lines.push_back(is_pass ? op.name + " " + std::to_string(op.pieces[0].tokens.size()) : words.at(op.kind));
  }
  return lines;
}

class EngineGeneration : public testing::Test {
 protected:
  static Rig fresh(const gpu::Hooks& hooks = {}) {
    return start(settings("tiny:qwen3_5", DType::f32), hooks);
  }
  const Rig rig = fresh();
};

TEST_F(EngineGeneration, IsGreedyAndLeavesTheFinalTokenUnevaluated) {
  const Recorder sent = rig.generate(some_tokens(9), 3);
  EXPECT_THAT(story(sent),
              ElementsAre("reset", "prefill 8", "save", "last prompt token 1", "decode 1", "decode 1"));
  rig.eval(1, some_tokens(8));
  int32_t token = some_tokens(9).back();
  ASSERT_EQ(sent.tokens.size(), 3);
  for (const int32_t produced : sent.tokens) {
    const std::vector<double> logits = rig.eval(1, {token}).at(kLogits).view().values();
    token = static_cast<int32_t>(std::ranges::max_element(logits) - logits.begin());
    EXPECT_EQ(produced, token);
  }
  EXPECT_THAT(differing(rig.states(1), rig.states(0)), IsEmpty());
}

TEST_F(EngineGeneration, TakesTheNextBestCheckpointWhenTheBestLeavesNoToken) {
  rig.generate(some_tokens(5), 1);  // a checkpoint at 4
  EXPECT_THAT(story(rig.generate(some_tokens(9), 1)),
              ElementsAre("restore", "prefill 4", "save", "last prompt token 1"));
  const Recorder shorter = rig.generate(some_tokens(8), 2);
  EXPECT_THAT(story(shorter), ElementsAre("restore", "prefill 3", "save", "last prompt token 1", "decode 1"));
  EXPECT_EQ(shorter.tokens, fresh().generate(some_tokens(8), 2).tokens);
  EXPECT_THAT(story(rig.generate(some_tokens(9), 1)), ElementsAre("restore", "last prompt token 1"));
}

TEST_F(EngineGeneration, EndsWithAStopTokenOrAtItsCount) {
  const Tokens free = rig.generate({3}, 4).tokens;
  const Tokens wanted(free.begin(), std::ranges::find(free, free[1]) + 1);
  EXPECT_EQ(rig.generate({3}, 4, {free[1]}).tokens, wanted);
  const Recorder none = rig.generate({3}, 0);
  EXPECT_THAT(story(none), ElementsAre("reset", "last prompt token 1"));
  EXPECT_THAT(none.tokens, IsEmpty());
}

TEST_F(EngineGeneration, KeepsItsCheckpointsApartFromTheCallersSnapshots) {
  rig.eval(0, {1, 2});
  rig.apply({.kind = OpKind::save});
  const Tensors saved = rig.states(0);
  rig.generate(some_tokens(4), 1);
  rig.apply({.kind = OpKind::restore});
  EXPECT_THAT(differing(saved, rig.states(0)), IsEmpty());
}

TEST_F(EngineGeneration, NamesAPassThatHandsBackNoToken) {
  for (const std::string name : {"prefill", "last prompt token", "decode"}) {
    const gpu::GenerationParts parts{
        .apply = [&](const Op& op, Sink&) { return op.name == name ? std::nullopt : std::optional(1); },
        .find = [](const Tokens&, size_t) { return std::nullopt; },
        .admit = [](const Tokens&) { return 0; }};
    Recorder sent;
    const Op request{.kind = OpKind::generate, .count = 5, .pieces = {{0, {1, 2}}}};
    EXPECT_THAT([&] { gpu::generate(request, parts, sent); },
                ThrowsMessage<NoProgress>(HasSubstr('"' + name + '"')));
    EXPECT_EQ(sent.ops.back().name, name);
  }
}

TEST(EnginePrefixCache, ReplacesTheLeastRecentlyUsed) {
  gpu::PrefixCache cache(2);
  const int first = cache.admit({1, 2}), second = cache.admit({3});
  EXPECT_EQ(cache.find({1, 2, 9}, 2).value().snapshot, first);
  EXPECT_EQ(cache.admit({4}), second);
  EXPECT_FALSE(cache.find({3, 9}, 1));
  EXPECT_FALSE(cache.find({1, 9, 9}, 2));
  EXPECT_FALSE(cache.find({1, 2}, 1));
}

}  // namespace
}  // namespace firstdiff::test
