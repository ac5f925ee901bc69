// Each command's files, output and exit status, and its answer to bad input.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>

#include "core/formats/safetensors.h"
#include "tests/cli/cli.h"
#include "tests/support/oracle.h"
#include "tests/support/support.h"

namespace firstdiff::test {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;
using testing::AllOf;
using testing::HasSubstr;

class Commands : public testing::Test {
 protected:
  std::string at(const std::string& name) const { return dir.path() / name; }

  // Exit status 2, nothing on stdout, and one line that has each of `parts`.
  static void expect_refusal(const Words& arguments, const Words& parts) {
    const Outcome run = firstdiff(arguments);
    EXPECT_EQ(run.status, 2) << testing::PrintToString(arguments);
    EXPECT_EQ(run.out, "");
    EXPECT_EQ(std::ranges::count(run.err, '\n'), 1) << run.err;
    for (const std::string& part : parts) EXPECT_THAT(run.err, HasSubstr(part));
  }

  // A tiny llama whose tensors have been changed.
  std::string edited_model(const std::string& name,
                           const std::function<void(std::map<std::string, TensorView>&)>& edit) const {
    firstdiff({"make-model", "tiny:llama", at(name)});
    fs::rename(at(name + "/model.safetensors"), at("original"));
    SafetensorsFile file = read_safetensors(at("original"));
    edit(file.tensors);
    write_safetensors(at(name + "/model.safetensors"), file.tensors);
    return at(name);
  }

  const TempDir dir;
};

TEST_F(Commands, RunKeepsBothTracesAndItsReport) {
  const Outcome run = firstdiff({"run", "--model", "tiny:qwen3_5", "--engine", "cuda-sim", "--fault",
                                 "dropped-mlp-residual:1", "--out", at("out"), "--json"});
  const json& report = run.json();
  EXPECT_EQ(run.status, 1);
  EXPECT_EQ(report, json::parse(read_file(at("out/report.json"))));
  EXPECT_EQ(report["schema"], "firstdiff-report/1");
  EXPECT_EQ(report["engine"]["kernels"], "emulated");
  EXPECT_EQ(report["first"]["scenario"], "basic");
  EXPECT_GT(report["impact"]["max_kl"], 0.01);

  const Outcome again =
      firstdiff({"check", "--model", "tiny:qwen3_5", at("out/candidate.h5"), "--json", "--out", at("again")});
  EXPECT_EQ(again.json()["first"], report["first"]);
  for (const char* file : {"report.json", "report.html", "report.md", "junit.xml"})
    EXPECT_THAT(read_file(dir.path() / "again" / file), HasSubstr("term_dropped")) << file;
  const Outcome reference = firstdiff({"check", "--model", "tiny:qwen3_5", at("out/reference.h5"), "--json"});
  EXPECT_EQ(reference.first(), "pass");
  EXPECT_EQ(reference.json()["compared"], report["compared"]);
}

TEST_F(Commands, SeveralScenariosGetAFolderEach) {
  EXPECT_EQ(firstdiff({"run", "--model", "tiny:llama", "--engine", "reference", "--scenario", "all",
                       "--decode", "1", "--out", at("out")})
                .status,
            0);
  const json report = json::parse(read_file(at("out/report.json")));
  for (const json& scenario : report["scenarios"]) {
    for (const char* file : {"candidate.h5", "reference.h5", "report.json", "report.html"}) {
      EXPECT_TRUE(fs::exists(dir.path() / "out" / scenario["name"].get<std::string>() / file))
          << scenario["name"];
    }
  }
  EXPECT_EQ(std::distance(fs::directory_iterator(at("out")), {}), std::ssize(report["scenarios"]) + 4);
}

TEST_F(Commands, TheTerminalReportSaysWhereWhyAndOnWhat) {
  EXPECT_THAT(
      firstdiff({"run", "--model", "tiny:qwen3_5", "--engine", "cuda-sim", "--fault", "bad-cache-offset:4"})
          .out,
      AllOf(HasSubstr("kernels were emulated"),
            HasSubstr("DIVERGED  step 2 (decode, position 22), layer 4 (attention), k_cache"),
            HasSubstr("cache_offset: k_cache is written 1 row early"),
            HasSubstr("up to layers.4.k_rope is within noise"), HasSubstr("impact  KL")));
}

TEST_F(Commands, DiffComparesTracesAndDumpsWithoutAModel) {
  const auto record = [&](const std::string& name, const Words& more) {
    Words words{"record",      "--model", "tiny:qwen3_5", "--engine", "cuda-sim",
                "--precision", "f32",     "--out",        at(name)};
    words.insert(words.end(), more.begin(), more.end());
    EXPECT_EQ(firstdiff(words).status, 0);
    return at(name);
  };
  write_file(at("split.json"), R"({"steps": [{"op": "eval", "tokens": [1, 2]}, {"op": "eval", "tokens": [3]},
                                            {"op": "eval", "tokens": [4, 5, 6]}]})");
  write_file(at("whole.json"), R"({"steps": [{"op": "eval", "tokens": [1, 2, 3, 4, 5, 6]}]})");
  const std::string whole = record("whole.h5", {"--scenario", at("whole.json")}),
                    split = record("split.h5", {"--scenario", at("split.json")}),
                    wrong = record("wrong.h5",
                                   {"--scenario", at("split.json"), "--fault", "dropped-mlp-residual:2"});
  EXPECT_EQ(firstdiff({"diff", split, split}).status, 0);
  EXPECT_EQ(firstdiff({"diff", whole, split, "--atol", "1e-3"}).status, 0);
  EXPECT_EQ(firstdiff({"diff", whole, wrong, "--atol", "1e-3", "--json"}).first(),
            "step 1, layer 2, output: undiagnosed");
  EXPECT_EQ(firstdiff({"diff", whole, record("other.h5", {"--tokens", "(9,", "8)"})}).status, 3);

  const fs::path dumps = fixtures_dir() / "dumps";
  const Outcome dump =
      firstdiff({"diff", dumps / "clean_fp32", dumps / "kv_wrong_offset", "--atol", "0.5", "--json"});
  EXPECT_EQ(dump.first(), "step 2, layer 3, k_cache: undiagnosed");
  expect_refusal({"diff", whole, at("absent.h5")}, {"absent.h5"});
  expect_refusal({"diff", whole, split, "--rtol", "nan"}, {"--rtol"});
}

TEST_F(Commands, WeightsComparesTwoFormats) {
  const fs::path oracles = fixtures_dir() / "oracles";
  EXPECT_THAT(firstdiff({"weights", oracles / "llama3_rope", oracles / "llama3_rope_gguf"}).out,
              HasSubstr("PASS"));
  const Outcome other = firstdiff({"weights", oracles / "qwen2", oracles / "qwen3_gguf", "--json"});
  EXPECT_EQ(other.status, 1);
  EXPECT_EQ(other.json()["first"]["message"], "it is qwen2 in A, but qwen3 in B");
}

TEST_F(Commands, CudaWithoutAGpuIsAnErrorAndAutoFallsBack) {
  const auto without_gpu = [](const char* engine) {
    return Started({"env", "CUDA_VISIBLE_DEVICES=-1", program(), "run", "--model", "tiny:llama", "--engine",
                    engine, "--json"})
        .wait();
  };
  const Outcome cuda = without_gpu("cuda");
  EXPECT_EQ(cuda.status, 2);
  EXPECT_THAT(cuda.err, HasSubstr("GPU"));
  EXPECT_EQ(without_gpu("auto").json()["engine"]["name"], "cuda-sim");
}

TEST_F(Commands, ARecordedTraceOfAMadeModelChecks) {
  EXPECT_EQ(firstdiff({"make-model", "tiny:rwkv6qwen2", at("my model"), "--seed", "3"}).status, 0);
  EXPECT_EQ(firstdiff({"record", "--model", at("my model"), "--tokens", "[5, 9, 2, 7, 1]", "--decode", "2",
                       "--out", at("t.h5")})
                .status,
            0);
  const Outcome check = firstdiff({"check", "--model", at("my model"), at("t.h5"), "--json"});
  EXPECT_EQ(check.first(), "pass");
  EXPECT_EQ(check.json()["scenarios"][0]["steps"], 4);
  EXPECT_EQ(firstdiff({"check", "--model", at("my model"), at("t.h5"), "--max-kl", "1e-12"}).status, 1);
  expect_refusal({"check", "--model", "tiny:rwkv6qwen2", at("t.h5")}, {"t.h5", "another model"});
}

TEST_F(Commands, GenerateGivesTheReferencesTokensAndStops) {
  const auto generate = [](const char* engine, const Words& more = {}) {
    Words words{"generate", "--model",  "tiny:qwen3_5", "--engine", engine, "--precision",
                "f32",      "--tokens", "5,9,2",        "--decode", "8",    "--json"};
    words.insert(words.end(), more.begin(), more.end());
    return firstdiff(words);
  };
  const json tokens = generate("reference").json()["tokens"];
  ASSERT_EQ(tokens.size(), 8);
  EXPECT_EQ(generate("cuda-sim").json()["tokens"], tokens);
  EXPECT_EQ(generate("cuda-sim", {"--stop", tokens[0].dump()}).json()["tokens"], json::array({tokens[0]}));

  const Outcome stuck = generate("cuda-sim", {"--fault", "step-without-token"});
  EXPECT_EQ(stuck.status, 1);
  EXPECT_EQ(stuck.json()["failure"]["cause"], "no_progress");
}

TEST_F(Commands, ShrinkLeavesAFewTokensAndACommandThatReplaysThem) {
  std::string prompt = "1";
  for (int i = 1; i < 280; ++i) prompt += "," + std::to_string(i * 37 % 256);
  const Outcome shrunk =
      firstdiff({"shrink", "--model", "tiny:llama", "--engine", "cuda-sim", "--fault", "bad-cache-offset:2",
                 "--tokens", prompt, "--decode", "20", "--out", at("it's small.json"), "--json"});
  const json result = shrunk.json()["shrunk"];
  EXPECT_EQ(shrunk.status, 1);
  EXPECT_LE(result["steps"], 3);
  EXPECT_LE(result["tokens"], 8);
  EXPECT_EQ(Started({"sh", "-c", result["command"].get<std::string>() + " --json"}).wait().first(),
            "step 1, layer 2, k_cache: cache_offset");

  EXPECT_EQ(firstdiff({"shrink", "--model", "tiny:llama", "--out", at("none.json")}).status, 0);
  EXPECT_FALSE(fs::exists(at("none.json")));
}

TEST_F(Commands, ShrinkKeepsTheStepsThatAFaultNeeds) {
  const Outcome shrunk = firstdiff({"shrink", "--model", "tiny:qwen3_5", "--engine", "cuda-sim", "--fault",
                                    "checkpoint-at-prompt-end", "--scenario", "generate-two-checkpoints",
                                    "--out", dir.path(), "--json"});
  EXPECT_EQ(shrunk.first(), "step 1: engine_error");
  EXPECT_EQ(shrunk.json()["shrunk"]["tokens"], 3);
}

TEST_F(Commands, ListNamesWhatThereIs) {
  const std::pair<const char*, const char*> cases[]{
      {"engines", "cuda-sim"},    {"models", "Qwen3.5-4B"},  {"scenarios", "ragged-batch"},
      {"faults", "rope-on-gate"}, {"stages", "shift_state"}, {"conventions", "l2-norm-floor"}};
  for (const auto& [what, item] : cases) EXPECT_THAT(firstdiff({"list", what}).out, HasSubstr(item));
  EXPECT_THAT(firstdiff({"list", "stages", "--model", "tiny:qwen3_5"}).out,
              testing::ContainsRegex("layers.0.conv_state +state .tap, channel. = .3, "));
}

TEST_F(Commands, ABadCheckpointIsRefusedInOneLine) {
  const std::string weight = "model.layers.1.mlp.up_proj.weight";
  expect_refusal({"run", "--model", edited_model("missing", [&](auto& tensors) { tensors.erase(weight); })},
                 {at("missing"), weight});
  expect_refusal(
      {"run", "--model",
       edited_model("shape", [&](auto& tensors) { tensors[weight] = tensors[weight].slice_rows(0, 3); })},
      {"shape/model.safetensors", weight, "[3, "});

  const std::string cut = edited_model("cut", [](auto&) {});
  fs::resize_file(cut + "/model.safetensors", 100000);
  expect_refusal({"run", "--model", cut}, {"cut/model.safetensors", "truncated"});
  write_file(at("cut.gguf"), read_file(oracle("qwen3_gguf").model).substr(0, 50000));
  expect_refusal({"run", "--model", at("cut.gguf")}, {"cut.gguf", "truncated"});

  const std::string strange = edited_model("strange", [](auto&) {});
  json config = json::parse(read_file(strange + "/config.json"));
  config["model_type"] = "gpt9";
  write_file(strange + "/config.json", config.dump());
  expect_refusal({"run", "--model", strange}, {"strange/config.json", "gpt9"});

  expect_refusal({"run", "--model", oracle("qwen2").model, "--tokens", "1,263"},
                 {oracle("qwen2").model, "token 263", "outside the vocabulary"});
}

TEST_F(Commands, BadUsageIsRefusedInOneLine) {
  expect_refusal({}, {"a command is needed"});
  expect_refusal({"rum"}, {"did you mean 'run'"});
  expect_refusal({"run"}, {"--model"});
  expect_refusal({"run", "--model", "tiny:qwen35"}, {"no such folder, file or preset", "did you mean"});
  expect_refusal({"check", "--model", "tiny:llama", at("nowhere")}, {"nowhere", "no such file"});
  write_file(at("text"), "text");
  expect_refusal({"check", "--model", "tiny:llama", at("text")}, {at("text"), "not a whole firstdiff trace"});
  const std::pair<Words, const char*> options[]{{{"--precision", "fp8"}, "expected bf16, f16 or f32"},
                                                {{"--scenario", "basik"}, "did you mean 'basic'"},
                                                {{"--engine", "cudasim"}, "did you mean 'cuda-sim'"},
                                                {{"--engine", at("text")}, "text"},
                                                {{"--engine-option", "speed=11"}, "'speed'"},
                                                {{"--fault", "bad-cache-ofset"}, "bad-cache-offset"},
                                                {{"--fault", "bad-cache-offset:99"}, "99"},
                                                {{"--fault", "bad-cache-offset:x"}, "NAME:LAYER"},
                                                {{"--tokens", "1,b"}, "'b' is not a token"},
                                                {{"--decode", "-1"}, "--decode"},
                                                {{"--timeout", "0"}, "--timeout"},
                                                {{"--convention", "l2-norm-flor"}, "did you mean"},
                                                {{"--out", at("text/out")}, "cannot be made"}};
  for (auto [words, message] : options) {
    words.insert(words.begin(), {"run", "--model", "tiny:llama"});
    expect_refusal(words, {message});
  }
}

TEST_F(Commands, ImportAndPythonEnginesGiveThePythonCommandToRun) {
  expect_refusal({"import", "sglang", "my dumps", "dump", "--precision", "bf16"},
                 {"python -m firstdiff import sglang 'my dumps' dump --precision bf16"});
  for (const std::string engine : {"transformers", "mlx", "vllm", "llama-cpp-python"}) {
    expect_refusal({"run", "--model", "tiny:llama", "--engine", engine},
                   {"python -m firstdiff run --model tiny:llama --engine " + engine});
  }
}

TEST_F(Commands, TextAndNamesOnTheHubGiveThePythonCommandToRun) {
  for (const Words& words :
       {Words{"run", "--model", "acme/llama"}, Words{"run", "--model", "acme/llama@v2/q4/model.gguf"},
        Words{"weights", "tiny:llama", "acme/llama"},
        Words{"run", "--model", "tiny:llama", "--prompt", "hi", "--chat"},
        Words{"check", "--model", "tiny:llama", "--prompt", "hi", "dump"}, Words{"--include-dir"}}) {
    std::string line = "python -m firstdiff";
    for (const std::string& word : words) line += " " + word;
    expect_refusal(words, {line});
  }
}

TEST_F(Commands, MakeModelLikeGivesThePythonCommandToRun) {
  expect_refusal({"make-model", "--like", "my model", at("tiny")},
                 {"python -m firstdiff make-model --like 'my model' " + at("tiny")});
  const Words usage{"PRESET DIR, or --like MODEL DIR"};
  expect_refusal({"make-model", "tiny:llama"}, usage);
  expect_refusal({"make-model", "--like", "m"}, usage);
  expect_refusal({"make-model", "--like", "m", "tiny:llama", at("tiny")}, usage);
  EXPECT_FALSE(fs::exists(at("tiny")));
}

}  // namespace
}  // namespace firstdiff::test
