// tests/python/test_weights.py converts and quantises Qwen3.5 with gguf-py, and plants mistakes there too.
#include "harness/compare/weights.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>

#include "core/error.h"
#include "core/formats/checkpoint.h"
#include "core/temp_dir.h"
#include "fixtures/models/presets.h"
#include "tests/core/edit.h"
#include "tests/support/support.h"

namespace firstdiff::test {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;
using Values = std::vector<double>;

WeightsReport weights(const fs::path& a, const fs::path& b) {
  return compare_weights(a, b, [](const std::string& path) { return load_model(path); });
}

TEST(Weights, EveryTwinPasses) {
  std::map<std::string, fs::path> folders;
  for (const fs::path& folder : data_folders("oracles")) folders[folder.filename()] = folder;
  std::vector<std::pair<std::string, std::string>> twins{{"qwen3_5", "qwen3_5_mtp_gguf"},
                                                         {"qwen3_5_q8_0", "qwen3_5_q4_0"},
                                                         {"qwen3_5_q8_0", "qwen3_5_q4_k_m"},
                                                         {"qwen3_5_q4_0", "qwen3_5_q4_k_m"}};
  for (const auto& [name, folder] : folders) twins.emplace_back(name, name + "_gguf");
  std::erase_if(twins, [&](const auto& twin) {
    return !folders.contains(twin.first) || !folders.contains(twin.second);
  });
  EXPECT_GE(twins.size(), 2);
  for (const auto& [a, b] : twins) {
    for (const WeightsReport& report : {weights(folders[a], folders[b]), weights(folders[b], folders[a])}) {
      EXPECT_EQ(report.verdict(), Verdict::pass) << to_terminal_text(report);
      EXPECT_GT(report.tensors, 10);
    }
  }
}

TEST(Weights, AFaithfulConversionWithSeveralMambaGroupsPasses) {
  const TempDir dir;
  models::write_preset("tiny:granitemoehybrid", dir.path() / "hf");
  models::write_preset("tiny:granitemoehybrid:gguf", dir.path() / "gguf");
  const WeightsReport report = weights(dir.path() / "hf", dir.path() / "gguf");
  EXPECT_EQ(report.verdict(), Verdict::pass) << to_terminal_text(report);
}

TEST(Weights, AWindowIsASetting) {
  const WeightsReport report = weights(Edit("llama3_rope").set(R"({"sliding_window": 4})").write(),
                                       fixtures_dir() / "oracles/llama3_rope_gguf");
  EXPECT_EQ(report.diverged, 2);
  EXPECT_EQ(report.wrong.at(0).name + ": " + report.wrong[0].message,
            "layers.0.attention.window: it is 4 in A, but absent in B");
}

// A GGUF file of a llama with 3 heads of 16 channels, and a hidden size of 48.
class WrongConversion : public testing::Test {
 protected:
  void replace(const std::string& old, const std::string& with) {
    const size_t at = content.find(old);
    ASSERT_NE(at, std::string::npos);
    content.replace(at, old.size(), with);
  }

  // Element (r, c) becomes value(the old values, r, c).
  void change(const std::string& name, const std::function<double(const Values&, int, int)>& value) {
    const TensorView& old = original.tensors.at(name).view;
    const Values before = old.values();
    Values after = before;
    for (int i = 0; i < std::ssize(before); ++i)
      after[i] = value(before, i / old.shape.back(), i % old.shape.back());
    const auto text = [](std::span<const std::byte> bytes) {
      return std::string(reinterpret_cast<const char*>(bytes.data()), bytes.size());
    };
    replace(text(old.bytes), text(Tensor::from_values(old.dtype, old.shape, after).bytes));
  }

  // Whichever of the two comes first.
  void expect_first(const std::string& name, const std::string& cause, const std::string& words) {
    write_file(dir.path() / "wrong.gguf", content);
    for (const auto& report : {weights(folder, dir.path()), weights(dir.path() / "wrong.gguf", folder)}) {
      ASSERT_EQ(report.verdict(), Verdict::diverged);
      EXPECT_EQ(report.wrong[0].cause, cause);
      EXPECT_THAT(to_terminal_text(report), HasSubstr(name + "\n"));
      EXPECT_THAT(report.wrong[0].message, HasSubstr(words));
    }
    content = read_file(gguf);
  }

  void expect_unreadable(const std::string& words) {
    write_file(dir.path() / "wrong.gguf", content);
    EXPECT_THAT(input_error([&] { weights(folder, dir.path()); }), HasSubstr(words));
    EXPECT_THAT(input_error([&] { weights(dir.path(), folder); }), HasSubstr(words));
  }

  const fs::path folder = fixtures_dir() / "oracles/llama3_rope",
                 gguf = fixtures_dir() / "oracles/llama3_rope_gguf/model.gguf";
  const Checkpoint original = read_gguf(gguf);
  std::string content = read_file(gguf);
  const TempDir dir;
};

TEST_F(WrongConversion, AddsOne) {
  change("blk.1.ffn_norm.weight", [](const Values& w, int, int c) { return w[c] + 1; });
  change("output_norm.weight", [](const Values& w, int, int c) { return w[c] + 1; });
  expect_first("blk.1.ffn_norm.weight", "norm_offset", "1 was added");
}

TEST_F(WrongConversion, Transposes) {
  for (const std::string name : {"blk.0.attn_output.weight", "blk.1.attn_q.weight"}) {
    change(name, [](const Values& w, int r, int c) { return w[c * 48 + r]; });
    expect_first(name, "layout", "transposed");
  }
  change("blk.0.ffn_up.weight",
         [](const Values& w, int r, int c) { return w[(r * 48 + c) % 72 * 48 + (r * 48 + c) / 72]; });
  expect_first("blk.0.ffn_up.weight", "layout", "transposed");

  const auto record = [](char first, char second) {
    return "blk.0.ffn_up.weight\2" + std::string(3, 0) + first + std::string(7, 0) + second;
  };
  replace(record(48, 72), record(72, 48));
  expect_unreadable("'blk.0.ffn_up.weight' has shape [48, 72]");
}

TEST_F(WrongConversion, InAnUnknownLayoutIsNotCalledWrong) {
  replace("blk.1.ffn_gate.weight", "blk.1.ffn_both.weight");
  expect_unreadable("missing tensor 'blk.1.ffn_gate.weight'");
}

// The damage is in the folder, and the GGUF file is right.
TEST_F(WrongConversion, IsNotAssumedToBeTheGgufFile) {
  const std::string name = "model.layers.1.mlp.gate_proj.weight";
  Values values = read_hf_folder(folder).tensors.at(name).view.values();
  for (double& value : values) value *= 2;
  EXPECT_EQ(
      weights(Edit("llama3_rope").put(name, Tensor::from_values(DType::f32, {72, 48}, values)).write(), gguf)
          .wrong.at(0)
          .message,
      "B has the values of A multiplied by 0.5");
  EXPECT_EQ(weights(gguf, Edit("llama3_rope").put(name, {72, 48}, NAN).write()).wrong.at(0).message,
            "it has NaN or infinity in B");
}

TEST_F(WrongConversion, LosesAHeadThatTheConfigCallsTied) {
  Edit merged("llama3_rope");
  const fs::path with_head = merged.put("lm_head.weight", {263, 48}).write();
  EXPECT_EQ(weights(with_head, gguf).wrong.at(0).name, "head.weight");
  EXPECT_EQ(weights(with_head, Edit("llama3_rope_gguf").put("output.weight", {263, 48}).write()).verdict(),
            Verdict::pass);
}

TEST_F(WrongConversion, Reorders) {
  change("blk.1.attn_q.weight", [](const Values& w, int r, int c) { return w[(r + 16) % 48 * 48 + c]; });
  expect_first("layers.1.attention.q.weight", "head_mapping", "heads are reordered: row 0 of");
  change("blk.0.attn_output.weight", [](const Values& w, int r, int c) { return w[r * 48 + (c + 32) % 48]; });
  expect_first("model.layers.0.self_attn.o_proj.weight", "head_mapping", "column 0");
  change("blk.0.attn_k.weight",
         [](const Values& w, int r, int c) { return w[(r % 8 * 2 + r / 8) * 48 + c]; });
  expect_first("blk.0.attn_k.weight", "rope_layout", "both files have one order");
}

TEST_F(WrongConversion, ChangesValues) {
  const std::string name = "blk.1.ffn_gate.weight";
  const Values up = original.tensors.at("blk.1.ffn_up.weight").view.values();
  change(name, [&](const Values&, int r, int c) { return up[r * 48 + c]; });
  expect_first("layers.1.mlp.gate.weight", "swapped", "layers.1.mlp.up.weight");
  change(name, [](const Values& w, int r, int c) { return 0.5 * w[r * 48 + c]; });
  expect_first(name, "scale", "0.5");
  change(name, [](const Values& w, int r, int c) { return r == 71 && c == 47 ? NAN : w[r * 48 + c]; });
  expect_first(name, "non_finite", "NaN");
  change(name,
         [](const Values& w, int r, int c) { return w[r * 48 + c] * (r == 71 && c == 47 ? 1.00001 : 1); });
  expect_first(name, "unexplained", "most in row 71, column 47");
}

TEST_F(WrongConversion, ChangesSettings) {
  const auto set = [&](const std::string& key, float value) {
    content.replace(content.find(key) + key.size() + 4, 4, reinterpret_cast<const char*>(&value), 4);
  };
  set("layer_norm_rms_epsilon", 0.25f);
  expect_first("layers.0.mixer_norm.eps", "setting", "0.25");
  set("rope.freq_base", 777);
  expect_first("layers.0.attention.rope.frequencies", "setting", "base");
}

TEST_F(WrongConversion, ThatIsNoCheckpointIsBadInput) {
  write_file(dir.path() / "cut.gguf", content.substr(0, 1000));
  EXPECT_THROW(weights(folder, dir.path() / "cut.gguf"), InputError);
}

}  // namespace
}  // namespace firstdiff::test
