// Files as people really write them, and files past the limits.
#include <nlohmann/json.hpp>

#include "core/formats/limits.h"
#include "core/formats/safetensors.h"
#include "core/json.h"
#include "harness/trace/run_json.h"
#include "tests/files/rig.h"
#include "tests/support/oracle.h"

namespace firstdiff::test {
namespace {

using Pairs = std::vector<std::pair<std::string, std::string>>;

std::string replaced(std::string text, const std::string& from, const std::string& to) {
  for (size_t at = 0; (at = text.find(from, at)) != std::string::npos; at += to.size())
    text.replace(at, from.size(), to);
  return text;
}

std::string repeated(const std::string& item, int count) {
  std::string list;
  for (int i = 0; i < count; ++i) list.append(item).append(",");
  return list;
}

// `text` is ASCII, and has no empty list or object.
std::vector<std::string> ways_to_write(const std::string& text) {
  const std::string lines = nlohmann::json::parse(text).dump(2);
  std::string little = "\xff\xfe", big = "\xfe\xff";
  for (const char c : lines) {
    little += {c, 0};
    big += {0, c};
  }
  return {"\xef\xbb\xbf" + lines,
          replaced(lines, "\n", "\r\n"),
          replaced(lines, "\n", " // it's \"a note\", ]\r\n"),
          "# first\n" + replaced(lines, "\n", " /* , } */\n") + " # last",
          replaced(replaced(lines, "]", ", ]"), "}", ", // end\n}"),
          little,
          big};
}

TEST(Written, JsonKeepsItsStringsAndNamesItsMistakes) {
  EXPECT_EQ(parse_json(R"(["a,]", "\"//#", "\\", "/*",])", "").dump(), R"(["a,]","\"//#","\\","/*"])");
  EXPECT_EQ(parse_json(std::string("\xff\xfe\"\0\xe9\0\x3d\xd8\x00\xde\"\0", 12), ""), "é😀");
  EXPECT_EQ(parse_json(R"({"a": [1], "b": {"a": 2}, "a": [1]})", "").dump(), R"({"a":[1],"b":{"a":2}})");
  for (const auto& [text, cause] :
       Pairs{{"[,]", "not valid JSON"},
             {"[" + repeated("[]", 150'001) + "]", "more than 150000 keys in an object, or"},
             {"{" + repeated(R"("a": 0)", 150'001) + "}", "more than 150000 keys"},
             {std::string(2 << 20, '\n'), "spaces and comments in a row"},
             {'"' + std::string(17 << 20, 'a'), "a string of more than"},
             {"[1,,]", "not valid JSON"},
             {"[1] /* open", "not valid JSON"},
             {"/* a\nb */ [1,\n'x']", "line 3, column 1"},
             {R"({"a": {"b": 1, "\u0062": 2}})", "key 'b' is there twice"}}) {
    const std::string& json = text;
    EXPECT_THAT(input_error([&] { parse_json(json, "f"); }), HasSubstr(cause));
  }
}

class WrittenFiles : public testing::Test {
 protected:
  // The message with which a manifest with these members is refused.
  std::string manifest_error(const std::string& members) const {
    write_file(folder / "manifest.json", "{" + members + "}");
    return input_error([&] { open_trace(folder); });
  }
  std::string scenario_error(const std::string& steps) const {
    write_file(folder / "s.json", R"({"steps": [)" + steps + "]}");
    return input_error([&] { read_scenario(folder / "s.json", 100); });
  }
  void SetUp() override { fs::create_directory(folder); }

  const std::string start = R"("format": "firstdiff-dump/1", "precision": {"activations": "f32"}, )";
  const TempDir temp;
  const fs::path folder = temp.path() / "mes données (1)";
};

TEST_F(WrittenFiles, EachKindGivesTheCleanResult) {
  const fs::path scenario = fixtures_dir() / "formats/scenario-1.json", model = oracle("llama3_rope").model;
  for (const std::string& text : ways_to_write(read_file(scenario))) {
    write_file(folder / "s.json", text);
    EXPECT_TRUE(read_scenario(folder / "s.json", 512).steps == read_scenario(scenario, 512).steps);
  }
  for (const std::string& text : ways_to_write(R"({"waivers": [{"layer": 2, "reason": "a # b // c"}]})")) {
    write_file(folder / "w.json", text);
    EXPECT_EQ(read_waivers(folder / "w.json").at(0).reason, "a # b // c");
  }

  write_safetensors(folder / "0.safetensors",
                    {{"out", Tensor::from_values(DType::f32, {1}, std::vector{1.0}).view()}});
  const auto mappings = ways_to_write(R"({"names": {"out": "logits"}, "ignore": ["x"]})");
  for (const char* type : {"bfloat16", "BF16", "torch.bfloat16"}) {
    const auto manifests =
        ways_to_write("{" + replaced(start, "f32", type) + R"("steps": [{"op": "eval", "tokens": [5, 9]}]})");
    for (size_t i = 0; i < manifests.size(); ++i) {
      write_file(folder / "manifest.json", manifests[i]);
      write_file(folder / "mapping.json", mappings[i]);
      const auto dump = open_trace(folder);
      EXPECT_EQ(dump->header().precision.activations(), DType::bf16);
      EXPECT_EQ(dump->header().events.at(0).op, Op::eval(0, {5, 9}));
      EXPECT_TRUE(dump->has({0, 0, {kNoLayer, Stage::logits}}));
    }
  }

  fs::create_symlink(model / "model.safetensors", folder / "model.safetensors");
  for (const std::string& text : ways_to_write(read_file(model / "config.json"))) {
    write_file(folder / "config.json", text);
    EXPECT_EQ(load_model(folder).fingerprint, load_model(model).fingerprint);
  }
}

TEST_F(WrittenFiles, AMisspeltKeyGetsASuggestion) {
  EXPECT_THAT(manifest_error(R"("fromat": "firstdiff-dump/1")"),
              HasSubstr("'fromat'; did you mean 'format'?"));
  EXPECT_THAT(manifest_error(start + R"("step": [])"), HasSubstr("did you mean 'steps'?"));
  for (const auto& [step, key] :
       Pairs{{R"("Op": "reset")", "op"},
             {R"("op": "rollback", "count": 1, "recomputed_form": 0)", "recomputed_from"},
             {R"("op": "generate", "prompt": [1], "max_tokens": 1, "generatd": [1])", "generated"},
             {R"("op": "eval", "batch": [{"seq": 0, "tokns": [1]}])", "tokens"}}) {
    EXPECT_THAT(manifest_error(start + R"("steps": [{)" + step + "}]"),
                HasSubstr("did you mean '" + key + "'?"));
  }
  EXPECT_THAT(scenario_error(R"({"op": "eval", "tokens": [5.0, 5.5]})"),
              HasSubstr("token 5.5 in \"tokens\" is not a whole number"));
  EXPECT_THAT(manifest_error(R"("format": "firstdiff-dump/2", "new": 1)"),
              HasSubstr("\"firstdiff-dump/2\" is not known"));
}

TEST_F(WrittenFiles, StepsAndTokensHaveLimits) {
  const std::string too_many = repeated("{}", limits::kSteps + 1);
  EXPECT_THAT(scenario_error(too_many), HasSubstr("100001 steps are over the limit of 100000"));
  EXPECT_THAT(manifest_error(start + R"("steps": [)" + too_many + "]"),
              HasSubstr("over the limit of 100000"));
  EXPECT_THAT(scenario_error(repeated(R"({"op": "generate", "prompt": [1], "max_tokens": 2147483647})", 2)),
              HasSubstr("4294967294 steps and generated tokens are over the limit"));
  EXPECT_THAT(input_error([] {
                needs_of({"long", {Op::eval(0, Tokens(limits::kTokens + 1))}}, 9);
              }),
              HasSubstr("tokens are over the limit"));
  // Each rollback replays the long prompt.
  EXPECT_THAT(scenario_error(R"({"op": "eval", "tokens": [)" + repeated("1", 20'000) + "]}," +
                             repeated(R"({"op": "rollback", "count": 1})", 1000)),
              HasSubstr("the steps have over 16777216 tokens"));

  const auto run_error = [](const std::string& text) {
    TraceHeader header;
    return input_error([&] { parse_run(text, "t.h5", header); });
  };
  EXPECT_THAT(run_error(R"({"steps": 100001, "events": []})"), HasSubstr("over the limit"));
  EXPECT_THAT(run_error(R"({"steps": 2, "events": [{"step": 1, "did": {"op": "reset"}}]})"),
              HasSubstr("step 1 is out of place"));
}

// As huggingface_hub lays it out: snapshots/REVISION/NAME is a relative link to blobs/HASH.
TEST_F(WrittenFiles, ACacheFolderOfLinksLoads) {
  const fs::path original = oracle("qwen3_5_sharded").model, snapshot = folder / "snapshots/abc";
  fs::create_directories(snapshot);
  fs::create_directory(folder / "blobs");
  int blob = 0;
  for (const auto& entry : fs::directory_iterator(original)) {
    fs::copy_file(entry, folder / "blobs" / std::to_string(++blob));
    fs::create_symlink("../../blobs/" + std::to_string(blob), snapshot / entry.path().filename());
  }
  EXPECT_EQ(load_model(snapshot).fingerprint, load_model(original).fingerprint);
}

class SplitGguf : public WrittenFiles {
 protected:
  fs::path part(int number) const {
    return folder / ("my model-0000" + std::to_string(number) + "-of-00003.gguf");
  }

  // Part 1 has no tensors, part 2 those of the layers, and part 3 the others.
  void write_part(int number, const std::string& patch = "{}") const {
    Edit edit("qwen3_gguf");
    for (const auto& [name, tensor] : whole.tensors) {
      if (number != (name.starts_with("blk.") ? 2 : 3)) edit.remove(name);
    }
    edit.set(nlohmann::json{
        {"split.no", number - 1}, {"split.count", 3}, {"split.tensors.count", whole.tensors.size()}}
                 .dump());
    write_file(part(number), read_file(edit.set(patch).write()));
  }
  void SetUp() override {
    WrittenFiles::SetUp();
    for (const int number : {1, 2, 3}) write_part(number);
  }
  std::string error() const {
    return input_error([&] { load_model(part(1)); });
  }

  const Checkpoint whole = read_gguf(oracle("qwen3_gguf").model);
};

TEST_F(SplitGguf, IsTheSameModelByAnyOfItsParts) {
  for (const fs::path& path : {part(1), part(3), folder})
    EXPECT_EQ(load_model(path).fingerprint, load_model(whole.settings_file).fingerprint);
  EXPECT_EQ(find_gguf(folder), part(1));
}

TEST_F(SplitGguf, APartThatIsMissingOrMisplacedIsNamed) {
  fs::remove(part(2));
  EXPECT_THAT(error(), AllOf(HasSubstr(part(2)), HasSubstr("No such file")));
  fs::copy_file(part(3), part(2));
  EXPECT_THAT(error(), AllOf(HasSubstr(part(2)), HasSubstr("does not fit split.no = 2")));
  write_part(3, R"({"split.no": 1})");
  fs::rename(part(3), part(2));
  write_part(3);
  EXPECT_THAT(error(), HasSubstr("is in an earlier part too"));
  write_part(2);
  write_part(1, R"({"split.tensors.count": 999})");
  EXPECT_THAT(error(), HasSubstr("split.tensors.count = 999, but the parts have"));
  fs::rename(part(1), folder / "renamed.gguf");
  EXPECT_THAT(input_error([&] { load_model(folder / "renamed.gguf"); }),
              HasSubstr("NAME-00001-of-00003.gguf"));
}

}  // namespace
}  // namespace firstdiff::test
