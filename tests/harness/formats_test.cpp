// Histories, scenario files, precision declarations and the trace file.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/temp_dir.h"
#include "harness/jobs/check.h"
#include "harness/jobs/model_source.h"
#include "harness/scenario/builtin.h"
#include "harness/trace/hdf5.h"
#include "harness/trace/hdf5_trace.h"
#include "reference/schema.h"
#include "tests/support/on_model.h"
#include "tests/support/oracle.h"
#include "tests/support/support.h"

namespace firstdiff {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

std::string error_of(const std::function<void()>& call) {
  try {
    call();
  } catch (const InputError& error) {
    return error.what();
  }
  return "no error";
}

History play(const std::vector<Event>& events) {
  History history(100);
  for (const Event& event : events) history.add(event);
  return history;
}

TEST(History, RollbackReplaysFromTheNearestAncestorThatTheEngineKept) {
  std::vector<Event> events{
      {0, Op::eval(0, {1, 2, 3})}, {1, Op::eval(0, {4, 5, 6})}, {2, {OpKind::rollback, 0, 0, 2}}};
  History history = play(events);
  EXPECT_EQ(history[2].kind, Node::replay);
  EXPECT_EQ(history[2].parent, 0);
  EXPECT_THAT(history[2].tokens, ElementsAre(4));

  events[2].recomputed_from = 1;
  history = play(events);
  EXPECT_EQ(history[2].parent, kEmpty);
  EXPECT_THAT(history[2].tokens, ElementsAre(1, 2, 3, 4));
}

TEST(History, ForkAndRestoreShareTheirSourcesTokens) {
  const History history = play({{0, Op::eval(0, {1, 2})},
                                {1, {OpKind::save, 0, 7}},
                                {2, Op::eval(0, {3})},
                                {3, {OpKind::fork, 1, 0}},
                                {4, {OpKind::restore, 0, 7}},
                                {5, Op::eval(0, {9})}});
  EXPECT_THAT(history.tokens(history.head(0)), ElementsAre(1, 2, 9));
  EXPECT_THAT(history.tokens(history.head(1)), ElementsAre(1, 2, 3));
}

TEST(History, GenerateIsCheckedAgainstItsRequest) {
  const auto mistake = [](const Tokens& evaluated, const Tokens& generated) {
    const History history =
        play({{0, Op::eval(0, evaluated), true},
              {0, {OpKind::generate, 0, 0, 3, {{0, {1, 2}}}, {50}}, false, {}, generated}});
    return history.missteps().empty() ? "" : history.missteps()[0].message;
  };
  EXPECT_EQ(mistake({1, 2, 7, 8}, {7, 8, 9}), "");
  EXPECT_EQ(mistake({1, 2, 7}, {7, 50}), "");
  EXPECT_THAT(mistake({1, 3, 7, 8}, {7, 8, 9}), HasSubstr("token 3 at position 1"));
  EXPECT_THAT(mistake({1, 2, 50, 8}, {50, 8, 9}), HasSubstr("after stop token 50"));
  EXPECT_THAT(mistake({1, 2, 7}, {7, 8}), HasSubstr("ended after 2 of 3"));
  EXPECT_THAT(mistake({1, 2, 7, 8, 9}, {7, 8, 9, 4}), HasSubstr("past its limit"));
  EXPECT_THAT(mistake({1, 2}, {}), HasSubstr("no token"));
}

TEST(ScenarioFile, EveryBuiltInOneSurvivesARoundTrip) {
  const Model model = open_model("tiny:llama");
  const TempDir dir;
  for (const Scenario& scenario : select_scenarios("all", model, {.seed = 5})) {
    test::write_file(dir.path() / "s.json", to_json_text(scenario));
    const Scenario back = read_scenario(dir.path() / "s.json", model.vocab);
    EXPECT_TRUE(back.steps == scenario.steps) << scenario.name;
    EXPECT_EQ(back.repeat, scenario.repeat) << scenario.name;
  }
}

TEST(ScenarioFile, MistakesNameTheFileTheStepAndTheCause) {
  const TempDir dir;
  const std::pair<const char*, const char*> cases[]{
      {R"({"op": "evil", "tokens": [1]})", "did you mean 'eval'"},
      {R"({"op": "eval", "token": [1]})", "did you mean 'tokens'"},
      {R"({"op": "eval", "tokens": []})", "given no tokens"},
      {R"({"op": "eval", "tokens": [100]})", "token 100 is outside the vocabulary of 100"},
      {R"({"op": "eval", "tokens": [-1]})", "outside the vocabulary"},
      {R"({"op": "eval", "tokens": [1], "seq": 999})", "sequence 999"},
      {R"({"op": "eval", "batch": [{"seq": 0, "tokens": [1]}, {"seq": 0, "tokens": [2]}]})",
       "in the batch twice"},
      {R"({"op": "restore", "snapshot": 3})", "snapshot 3 was never saved"},
      {R"({"op": "rollback", "count": 3})", "cannot roll back 3 of the 2 tokens"},
      {R"({"op": "fork", "seq": 1, "from": 2})", "not in use"},
      {R"({"op": "generate", "prompt": [1], "max_tokens": 0})", "1 or more"},
      {R"({"op": "eval", "tokens": [1], "pad": "top"})", R"("pad" must be "left" or "right")"},
      {R"({"op": "eval", "tokens": [1], "width": 3})", R"("width" needs "pad")"},
      {R"({"op": "eval", "tokens": [1, 2], "pad": "left", "width": 1})", "from 2, the longest piece"},
  };
  for (const auto& [step, cause] : cases) {
    test::write_file(dir.path() / "s.json",
                     std::string(R"({"steps": [{"op": "eval", "tokens": [1, 2]}, )") + step + "]}");
    EXPECT_THAT(error_of([&] { read_scenario(dir.path() / "s.json", 100); }),
                AllOf(HasSubstr("s.json: step 1"), HasSubstr(cause)));
  }
}

TEST(Precision, TheMostSpecificSettingWins) {
  const Precision p =
      Precision::parse(R"({"activations": "bf16", "kv_cache": "f16", "prefill": {"weights": "bf16"},
      "stages": {"logits": {"activations": "f32", "weights": "stored"}, "mlp_out": {"matmul_input": "int8:256"}},
      "decode": {"stages": {"attn": "f16"}}})"_json,
                       "test");
  const Arithmetics &prefill = p.in(Phase::prefill), &decode = p.in(Phase::decode);
  EXPECT_EQ(prefill.of(Stage::k_cache).type, DType::f16);
  EXPECT_EQ(prefill.of(Stage::conv_state).type, DType::bf16);
  EXPECT_EQ(prefill.of(Stage::recurrent_state).type, DType::f32);
  EXPECT_EQ(prefill.of(Stage::q_proj).weights, DType::bf16);
  EXPECT_EQ(decode.of(Stage::q_proj).weights, std::nullopt);
  EXPECT_EQ(p.in(Phase::unknown).of(Stage::q_proj).maybe_weights, DType::bf16);
  EXPECT_EQ(prefill.of(Stage::logits).weights, std::nullopt);
  EXPECT_EQ(prefill.of(Stage::logits).type, DType::f32);
  EXPECT_EQ(prefill.of(Stage::attn).type, DType::bf16);
  EXPECT_EQ(decode.of(Stage::attn).type, DType::f16);
  EXPECT_EQ(decode.of(Stage::mlp_out).matmul_input->block, 256);
}

TEST(Precision, ACacheIsQuantisedByStageAndByLayer) {
  const Precision p = Precision::parse(R"({"activations": "bf16", "kv_cache": "q8_0", "kv_rotation": 16,
      "stages": {"v_cache": "f16"}, "layers": {"0": {"kv_cache": "f32"},
      "1-2": {"stages": {"v_cache": {"kv_cache": "fp8_e4m3", "kv_scale": 0.5}}, "decode": {"matmul_input": "fp8_e4m3:128"}}}})"_json,
                                       "test");
  const Arithmetics& whole = p.in(Phase::decode);
  EXPECT_EQ(whole.of(Stage::k_cache).cache.value().rotation, 16);
  EXPECT_EQ(whole.of(Stage::k_cache).type, DType::bf16);
  EXPECT_EQ(whole.of(Stage::v_cache).cache, std::nullopt);
  EXPECT_EQ(whole.of(Stage::v_cache).type, DType::f16);
  EXPECT_EQ(whole.of(Stage::attn).cache, std::nullopt);
  EXPECT_EQ(p.summary(), "bf16 with q8_0 caches");

  const auto layers = p.by_layer(reference::schema_of(open_model("tiny:llama")));
  const auto of = [&](int layer, Phase phase, Stage stage) {
    return layers.at(layer)[static_cast<size_t>(phase)].of(stage);
  };
  EXPECT_EQ(of(0, Phase::decode, Stage::k_cache).cache, std::nullopt);
  EXPECT_EQ(of(0, Phase::decode, Stage::k_cache).type, DType::f32);
  EXPECT_EQ(of(2, Phase::decode, Stage::k_cache).cache.value().name, "q8_0");
  EXPECT_EQ(of(2, Phase::decode, Stage::v_cache).cache.value().scales, std::vector{0.5});
  EXPECT_EQ(of(2, Phase::decode, Stage::v_cache).type, DType::bf16);
  EXPECT_EQ(of(1, Phase::decode, Stage::q_proj).matmul_input, (NumberFormat{NumberFormat::e4m3, 128}));
  EXPECT_EQ(of(1, Phase::prefill, Stage::q_proj).matmul_input, std::nullopt);
}

TEST(Precision, MistakesAreNamed) {
  const Schema schema = reference::schema_of(open_model("tiny:llama"));
  const auto error = [&](const char* text) {
    return error_of([&] { Precision::parse(nlohmann::json::parse(text), "p").by_layer(schema); });
  };
  EXPECT_THAT(error("{}"), HasSubstr("\"activations\" is missing"));
  EXPECT_THAT(error(R"({"activations": "fp8"})"), HasSubstr("fp8"));
  EXPECT_THAT(error(R"({"activations": "f32", "kvcache": "f16"})"), HasSubstr("did you mean 'kv_cache'"));
  EXPECT_THAT(error(R"({"activations": "f32", "stages": {"logit": "f32"}})"),
              HasSubstr("did you mean 'logits'"));
  EXPECT_THAT(error(R"({"activations": "f32", "matmul_input": "int8:0"})"), HasSubstr("matmul_input"));
  EXPECT_THAT(error(R"({"activations": "f32", "chunk": 0})"), HasSubstr("chunk"));
  for (const auto& [more, words] : std::vector<std::pair<std::string, std::string>>{
           {R"("kv_cache": "fp8")", "fp8_e4m3"},
           {R"("kv_cache": "affine9:32")", "affine<bits>:<group>"},
           {R"("kv_cache": "affine:32")", "affine<bits>:<group>"},
           {R"("kv_cache": "int8:0")", "int8:<block>"},
           {R"("kv_cache": "fp8_e4m3", "kv_scale": 0)", "positive"},
           {R"("kv_cache": "q4_0", "kv_rotation": 48)", "power of two"},
           {R"("stages": {"attn": "q8_0"})", "stage attn is no cache"},
           {R"("kv_fresh": "x")", "unquantised"},
           {R"("layers": [])", "must be an object"},
           {R"("layers": {"2-1": {}})", "'2-1'"},
           {R"("layers": {"99": {}})", "names layer 99"},
           {R"("layers": {"0-1": {}, "1": {}})", "layer 1 twice"},
           {R"("layers": {"1": {"kvcache": "f16"}})", "p.layers.1"}})
    EXPECT_THAT(error((R"({"activations": "f32", )" + more + "}").c_str()), HasSubstr(words));
}

class TraceFile : public testing::Test {
 protected:
  static constexpr TensorId kCache{1, Stage::k_cache};

  // A cache that gains a row at each step. In step 3 an old row changes too, and in step 5 the type does.
  std::vector<Tensor> write_growing_cache(int steps) {
    const auto sink = create_hdf5_trace(path, table);
    const StageInfo& stage = table.at(kCache);
    TraceHeader header{"toy", "", "cpu", Precision::of(DType::bf16)};
    std::vector<double> values;
    std::vector<Tensor> written;
    for (header.steps = 0; header.steps < steps; ++header.steps) {
      const int step = header.steps;
      values.resize(values.size() + stage.width(), step % 200 + 1);
      if (step == 3) values[0] = -1;
      written.push_back(Tensor::from_values(step == 5 ? DType::f32 : DType::bf16,
                                            {step + 1, stage.row[0], stage.row[1]}, values));
      sink->add({step, 0, kCache}, written.back().view());
      header.events.push_back({step, Op::eval(0, {1})});
    }
    EXPECT_FALSE(fs::exists(path));
    sink->finish(header);
    return written;
  }

  const Model model = open_model("tiny:llama");
  const Schema table = reference::schema_of(model);
  const TempDir dir;
  const fs::path path = dir.path() / "trace.h5";
};

TEST_F(TraceFile, StatesComeBackBitForBitInAnyOrder) {
  const std::vector<Tensor> written = write_growing_cache(1200);  // enough for several flushes
  const auto trace = open_hdf5_trace(path);
  for (const int step : {0, 1, 2, 3, 4, 5, 6, 7, 1199, 4, 700, 2}) {
    const Tensor back = trace->read({step, 0, kCache});
    EXPECT_EQ(back.dtype, written[step].dtype) << step;
    EXPECT_EQ(back.shape, written[step].shape) << step;
    EXPECT_TRUE(back.bytes == written[step].bytes) << step;
  }
}

TEST_F(TraceFile, StoresOnlyChangedRowsAsNumbersThatPlainHdf5Reads) {
  write_growing_cache(5);
  const std::vector<double> values = test::read_dataset(path, "layers.1.k_cache/values");
  const int64_t width = table.at(kCache).width();
  ASSERT_EQ(std::ssize(values), 6 * width);
  EXPECT_EQ(values[2 * width], 3);
  EXPECT_EQ(values[3 * width], -1);
}

TEST_F(TraceFile, AnUnfinishedOneLeavesTheEarlierOneWhole) {
  write_growing_cache(2);
  const std::string before = test::read_file(path);
  create_hdf5_trace(path, table)->add({0, 0, kCache}, open_hdf5_trace(path)->read({0, 0, kCache}).view());
  EXPECT_TRUE(test::read_file(path) == before);
  EXPECT_EQ(std::distance(fs::directory_iterator(dir.path()), {}), 1);
}

TEST_F(TraceFile, ATruncatedOrNewerOneIsRefused) {
  write_growing_cache(2);
  const std::string whole = test::read_file(path);
  test::write_file(path, whole.substr(0, whole.size() / 2));
  EXPECT_THAT(error_of([&] { open_hdf5_trace(path); }), HasSubstr("trace.h5: not a whole firstdiff trace"));
  {
    const hdf5::Id file(H5Fcreate(path.c_str(), H5F_ACC_TRUNC, H5P_DEFAULT, H5P_DEFAULT));
    hdf5::write_text(file, "format", "firstdiff-trace/2");
  }
  EXPECT_THAT(error_of([&] { open_hdf5_trace(path); }), HasSubstr("'firstdiff-trace/2' is not known"));
}

// Every later release must open these files, and judge them the same.
TEST(StoredFormats, TheFirstTraceAndScenarioStillOpen) {
  const Model model = load_model(test::oracle("llama3_rope").model);
  const fs::path stored = test::fixtures_dir() / "formats";
  const auto trace = open_hdf5_trace(stored / "trace-1.h5");
  const ScenarioResult result = check_trace(model, *trace);
  EXPECT_EQ(result.verdict, Verdict::pass);
  EXPECT_EQ(result.compared, 192);
  EXPECT_EQ(result.tokens, 1);

  std::vector<Op> steps;
  for (const Event& event : trace->header().events) {
    if (!event.inner) steps.push_back(event.op);
  }
  EXPECT_TRUE(read_scenario(stored / "scenario-1.json", model.vocab).steps == steps);
}

}  // namespace
}  // namespace firstdiff
