// The llama.cpp engine. The findings are those of b9222 and of the copy in llama-cpp-python 0.3.38.
#include "tests/core/edit.h"
#include "tests/llama/fixture.h"
#include "tests/llama/gguf_file.h"

namespace firstdiff::test {
namespace {

// The families that have no stored GGUF file.
constexpr std::array kPresets{"tiny:granitemoehybrid:gguf", "tiny:lfm2:gguf", "tiny:rwkv7:head-64",
                              "tiny:qwen3_5_moe:gguf"};

// One layer with one head of 128 and θ = 10000, as in Llama 2.
std::string wide_head_model() {
  constexpr int64_t kSize = 128;
  std::map<std::string, Shape> shapes{{"attn_norm", {kSize}}, {"ffn_norm", {kSize}}};
  for (const char* name : {"attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"})
    shapes[name] = {kSize, kSize};
  return GgufFile::random("llama", 1, kSize, json::object(), shapes).bytes();
}

TEST_F(Llama, PassesWithEveryTensorTapped) {
  const std::vector<std::string> sample{"basic", "prompt-65", "fork", "save-restore"};
  std::vector<fs::path> models(kPresets.begin(), kPresets.end());
  for (const fs::path& folder : data_folders("oracles")) {
    if (fs::exists(folder / "model.gguf")) models.push_back(folder);
  }
  EXPECT_GE(models.size(), 9U);
  size_t turn = 0;
  for (const fs::path& model : models) {
    const std::string name = model.filename();
    for (const std::string flash : {"on", "off"}) {
      const std::string options = "--engine-option flash-attn=" + flash;
      if (!full()) {
        expect_pass(model, options + " --scenario " + sample[turn++ % sample.size()]);
        continue;
      }
      const Outcome outcome = run(model, options + " --scenario all");
      for (const json& scenario : outcome.report.at("scenarios")) {
        const bool known = name.starts_with("rwkv6") && scenario["name"] == "ragged-batch";
        EXPECT_THAT(scenario["verdict"].get<std::string>(),
                    testing::MatchesRegex(known ? "diverged" : "pass|skipped"))
            << name << ", flash attention " << flash << ": " << scenario.dump(1);
      }
    }
  }
}

TEST_F(Llama, GivesRowsBackToTheirSequencesHoweverTheBatchIsCut) {
  for (const char* model : {"qwen3_5_mtp_gguf", "qwen3_gguf"}) {
    expect_pass(stored(model), "--scenario ragged-batch");
    expect_pass(stored(model),
                "--scenario ragged-batch --engine-option kv-unified=off --engine-option ubatch-size=5");
  }
  for (const char* preset : kPresets) expect_pass(preset, "--scenario ragged-batch");
  expect_pass(stored("qwen3_5_mtp_gguf"), steps(R"({"op": "eval", "seq": 0, "tokens": [3]},
      {"op": "eval", "batch": [{"seq": 2, "tokens": [7, 7, 7]}, {"seq": 0, "tokens": [7, 7]},
                               {"seq": 1, "tokens": [7, 7, 7, 7]}]})"));
}

TEST_F(Llama, RollsBackOnlyWhereItsMemoryCan) {
  expect_pass(stored("qwen3_gguf"), "--scenario rollback");
  for (const fs::path& model : {stored("qwen3_5_mtp_gguf"), fs::path("tiny:lfm2:gguf")}) {
    const Outcome outcome = run(model, "--scenario rollback");
    EXPECT_EQ(outcome.status, 3);
    EXPECT_THAT(outcome.report["scenarios"][0]["reason"].get<std::string>(), HasSubstr("rollback"));
  }
}

TEST_F(Llama, ResetsRestoresNothingAndRunsWithoutTaps) {
  std::vector<fs::path> models(kPresets.begin(), kPresets.end());
  for (const char* name : {"qwen3_5_mtp_gguf", "rwkv6qwen2_fast_decay_gguf", "llama3_rope_gguf"})
    models.push_back(stored(name));
  for (const fs::path& model : models) {
    expect_pass(model, "--scenario taps-off");
    expect_pass(model, steps(R"({"op": "eval", "tokens": [1, 2]}, {"op": "reset"},
        {"op": "save", "snapshot": 0}, {"op": "eval", "tokens": [3, 4]}, {"op": "restore", "snapshot": 0},
        {"op": "eval", "tokens": [5]})"));
  }
}

// The steps are few, since ggml's threads spin while they wait for each other, and other tests run meanwhile.
TEST_F(Llama, GivesTheSameBitsAgainOnSeveralThreads) {
  set_environment("OMP_NUM_THREADS=2");
  for (const std::string how : {"bitwise", "taps-off"}) {
    const json scenario{{"repeat", how}, {"steps", {{{"op", "eval"}, {"tokens", {1, 2, 3, 4, 5}}}}}};
    const std::string options = fmt::format("--scenario '{}'", write("twice.json", scenario.dump()).string());
    const Outcome outcome = expect_pass(stored("llama3_rope_gguf"), options);
    EXPECT_THAT(outcome.report["engine"]["device"].get<std::string>(), HasSubstr(", 2 threads, "));
  }
}

TEST_F(Llama, DeclaresItsOwnArithmetic) {
  const json engine =
      run(stored("qwen3_5_q4_k_m"), "--precision bf16 --tokens 1 --decode 0").report.at("engine");
  EXPECT_EQ(engine["kernels"], "cpu");
  EXPECT_EQ(engine["precision"]["activations"], "f32");
  EXPECT_EQ(engine["precision"]["stages"]["k_cache"], "f16");
  EXPECT_EQ(engine["precision"]["stages"]["mlp_out"]["matmul_input"], "q8_k");
}

TEST_F(Llama, WiderCachesShowSmallerErrors) {
  const auto worst = [&](const std::string& type) {
    const Outcome outcome =
        run(stored("qwen3_gguf"), fmt::format("--engine-option flash-attn=off --engine-option "
                                              "cache-type-k={0} --engine-option cache-type-v={0}",
                                              type));
    EXPECT_EQ(outcome.status, 0) << type;
    return outcome.report.at("sensitivity").at("worst").get<double>();
  };
  const double f16 = worst("f16");
  EXPECT_LT(worst("f32"), f16 / 100);
  EXPECT_GT(worst("bf16"), f16);
}

TEST_F(Llama, SteppedRopeIsWithinNoiseOnWideHeads) {
  expect_pass(write("wide.gguf", wide_head_model()), "--scenario prompt-129");
}

TEST_F(Llama, QuantisedExpertsPassWithAndWithoutTheRoutingTaps) {
  if (!can_quantise()) GTEST_SKIP() << "this llama.cpp has no llama-quantize";
  const fs::path model = quantised(made("tiny:qwen3_5_moe:gguf"), "Q4_0");
  EXPECT_EQ(run(model).report["engine"]["precision"]["stages"]["experts_out"]["matmul_input"], "q8_0");
  expect_pass(model, "--scenario prompt-65");
  for (const std::string stages : {"mlp_norm,router,mlp_out,output,logits", "output,logits"}) {
    const Outcome outcome = run(model, "--scenario prompt-65 --stages " + stages);
    EXPECT_EQ(outcome.status, 0) << outcome.report.dump(1);
  }
}

TEST_F(Llama, FindsThatRwkv7sKernelNeedsWholeVectorsInAHead) {
#ifdef __x86_64__
  std::string file = read_file(made("tiny:rwkv7"));
  EXPECT_EQ(run(write("16.gguf", file)).first(), R"(step 0, sequence 0, layer 0, "scan")");
  // No tensor's shape depends on the head size.
  const std::string key = "wkv.head_size";
  file.replace(file.find(key), key.size() + 8, key + bytes_of(4, 64));
  expect_pass(write("64.gguf", file), "");
#else
  GTEST_SKIP() << "the width of the kernel's steps is known only for x86-64";
#endif
}

TEST_F(Llama, FindsTheWrongTokenShiftOfABatchedRwkv6Prefill) {
  const fs::path model = stored("rwkv6qwen2_fast_decay_gguf");
  const auto batch = [&](const char* a, const char* b) {
    return steps(fmt::format(
        R"({{"op": "eval", "batch": [{{"seq": 0, "tokens": {}}}, {{"seq": 1, "tokens": {}}}]}})", a, b));
  };
  EXPECT_EQ(run(model, batch("[1, 2]", "[3, 4]")).first(), R"(step 0, sequence 1, layer 0, "shift_state")");
  expect_pass(model, batch("[1]", "[3]"));
}

TEST_F(Llama, FindsThatAForkBetweenStreamsIsSavedBeforeItIsCopied) {
  const std::string scenario = steps(R"({"op": "eval", "tokens": [1, 2]}, {"op": "fork", "seq": 1, "from": 0},
      {"op": "save", "seq": 1, "snapshot": 0}, {"op": "restore", "snapshot": 0}, {"op": "eval", "tokens": [3]})");
  const Outcome outcome = run(stored("qwen3_gguf"), scenario + " --engine-option kv-unified=off");
  EXPECT_EQ(outcome.first(), R"(step 1, sequence 1, layer 0, "k_cache")");
  EXPECT_GT(outcome.report.at("impact").at("max_kl"), 0.1);
  expect_pass(stored("qwen3_gguf"), scenario);
}

TEST_F(Llama, FindsThatSnapshotsReachBackOnlyWithinTheLastBatch) {
  const fs::path model = stored("qwen3_5_mtp_gguf");
  const auto roll_back = [&](int count) {
    return "--engine-option rollback-snapshots=4 " +
           steps(fmt::format(R"({{"op": "eval", "tokens": [1, 2]}}, {{"op": "eval", "tokens": [3, 4]}},
               {{"op": "rollback", "count": {}}}, {{"op": "eval", "tokens": [5]}})",
                             count));
  };
  if (!expect_pass(model, roll_back(1)).is_b9222()) {
    expect_pass(model, roll_back(2));  // llama.cpp declines, and the plugin runs the tokens again
    return;
  }
  const Outcome outcome = run(model, roll_back(2));
  EXPECT_EQ(outcome.report.at("first").at("step"), 2);
  // The state comes from memory that was never written, so the KL may be infinite, which JSON has as null.
  const json& kl = outcome.report.at("impact").at("max_kl");
  EXPECT_TRUE(kl.is_null() || kl > 0.1) << kl;
}

TEST_F(Llama, RefusesBadInputInOneLine) {
  const fs::path model = stored("qwen3_gguf");
  std::string file = read_file(model);
  const std::string key = "tokenizer.ggml.model";
  const fs::path no_tokenizer = write("bad.gguf", file.replace(file.find(key), 1, "x"));
  const std::vector<std::pair<Outcome, std::string>> cases{
      {run(fixtures_dir() / "oracles/qwen2"), "takes a GGUF file"},
      {run(model, "--engine-option flash=on"), "no option 'flash'"},
      {run(model, "--engine-option flash-attn=maybe"), "not on or off"},
      {run(model, "--engine-option cache-type-k=q4_k"), "q8_0, q5_1, q5_0, q4_1, q4_0, iq4_nl"},
      {run(model, "--engine-option threads=0"), "from 1 to"},
      {run(no_tokenizer), key},  // the reason is in llama.cpp's log
  };
  for (const auto& [outcome, reason] : cases) {
    EXPECT_EQ(outcome.status, 2) << reason;
    EXPECT_THAT(outcome.errors, HasSubstr(reason));
    EXPECT_LE(std::ranges::count(outcome.errors, '\n'), 2) << outcome.errors;  // after a line of progress
  }
}

}  // namespace
}  // namespace firstdiff::test
