// Checkpoints that load, and what they become.
#include <gmock/gmock.h>

#include <cmath>

#include "core/model/inventory.h"
#include "tests/core/edit.h"
#include "tests/support/oracle.h"
#include "tests/support/support.h"

namespace firstdiff::test {
namespace {

using testing::DoubleNear;
using testing::Each;
using testing::HasSubstr;
using testing::Pointwise;

const Attention& attention(const Model& model, int layer = 0) { return model.layers[layer].get<Attention>(); }

Model load(const std::string& name) { return load_model(oracle(name).model); }

// The name and size of the main state of a mixer, as an oracle stores it.
std::pair<std::string, int64_t> state_of(const Operation& mixer, int64_t tokens) {
  if (const auto* m = std::get_if<Attention>(&mixer)) return {"k", tokens * m->map.sources * m->head_size};
  if (const auto* m = std::get_if<Rwkv6>(&mixer))
    return {"recurrent", m->map.heads * m->head_size * m->head_size};
  if (const auto* m = std::get_if<Rwkv7>(&mixer))
    return {"recurrent", m->heads * m->head_size * m->head_size};
  if (const auto* m = std::get_if<Mamba2>(&mixer))
    return {"recurrent", m->map.heads * m->state_size * m->head_size};
  if (const auto* m = std::get_if<ShortConv>(&mixer)) return {"conv", (m->conv.taps - 1) * m->out.inputs()};
  const auto& m = std::get<GatedDeltaNet>(mixer);
  return {"recurrent", m.map.heads * m.key_size * m.value_size};
}

TEST(Load, EveryOracleHasTheSizesOfItsExpectedOutputs) {
  ASSERT_GE(oracles().size(), 9U);
  for (const Oracle& each : oracles()) {
    SCOPED_TRACE(each.name);
    const Model model = load_model(each.model);
    const auto size = [&](const std::string& name) { return std::ssize(read_dataset(each.expected, name)); };
    const int64_t tokens = size("tokens");
    EXPECT_THAT(each.name, testing::StartsWith(model.family));
    EXPECT_THAT(model.fingerprint, testing::MatchesRegex("[0-9a-f]{32}"));
    EXPECT_EQ(size("logits"), tokens * model.vocab);
    EXPECT_EQ(model.head.weight.shape, (Shape{model.vocab, model.hidden}));
    for (size_t i = 0; i < model.layers.size(); ++i) {
      EXPECT_EQ(size("layer_out/" + std::to_string(i)), tokens * model.hidden);
      const auto [state, elements] = state_of(model.layers[i].sublayers[0].branches[0].operation, tokens);
      EXPECT_EQ(size("state/" + std::to_string(i) + "/" + state), elements);
    }
  }
}

TEST(Load, TheReleasedQwen35ConfigGivesThePublishedSizes) {
  const Inventory inventory =
      invent_inventory(read_file(fixtures_dir() / "oracles/Qwen3.5-4B.config.json"), "config");
  const Model& model = inventory.model;
  ASSERT_EQ(model.layers.size(), 32U);
  for (int i = 0; i < 32; ++i) EXPECT_EQ(model.layers[i].find<Attention>() != nullptr, i % 4 == 3) << i;
  EXPECT_EQ(std::tuple(model.hidden, model.layers[0].get<Mlp>().up.outputs(), model.vocab),
            std::tuple(2560, 9216, 248320));
  const Attention& a = attention(model, 3);
  EXPECT_EQ(std::tuple(a.map.heads, a.map.sources, a.head_size), std::tuple(16, 4, 256));
  EXPECT_EQ(std::tuple(a.rope.frequencies.size(), a.rope.theta, model.final_norm.eps),
            std::tuple(32U, 1e7, 1e-6));
  const auto& net = model.layers[0].get<GatedDeltaNet>();
  EXPECT_EQ(std::tuple(net.map.sources, net.map.heads, net.key_size, net.value_size, net.conv.taps),
            std::tuple(16, 32, 128, 128, 4));
  int64_t parameters = 0;
  for (const NamedTensor& tensor : inventory.tensors) parameters += element_count(tensor.view.shape);
  EXPECT_EQ(parameters, 4'205'751'296);  // with a tied head
}

TEST(Load, Qwen35ConventionsFollowTheFormat) {
  for (const auto& [name, gguf] : {std::pair("qwen3_5_sharded", false), {"qwen3_5_mtp_gguf", true}}) {
    const Model model = load(name);
    ASSERT_EQ(model.layers.size(), 4U);
    const auto& net = model.layers[0].get<GatedDeltaNet>();
    EXPECT_EQ(net.map.tiled, gguf);
    EXPECT_EQ(net.norm.offset, 0);
    EXPECT_EQ(model.final_norm.offset, gguf ? 0 : 1);
    EXPECT_TRUE(attention(model, 3).gated);
    EXPECT_FALSE(attention(model, 3).map.tiled);
    EXPECT_EQ(attention(model, 3).rope.frequencies.size(), 4U);
    EXPECT_EQ(model.head.weight.bytes.data(), model.embedding.bytes.data());
  }
  const Model model = Edit("qwen3_5_mtp_gguf").put("blk.0.ssm_a", {6}, -2).load();
  EXPECT_THAT(model.layers[0].get<GatedDeltaNet>().a_log, Each(std::log(2.0)));
}

TEST(Load, AFlatQwen35ConfigTakesAnyLayerPattern) {
  const Model model = load_model(fixtures_dir() / "dumps/model");
  std::string pattern;
  for (const Layer& layer : model.layers) pattern += (layer.find<Attention>() != nullptr) ? 'A' : 'D';
  EXPECT_EQ(pattern, "DDDAD");
  EXPECT_NE(model.head.weight.bytes.data(), model.embedding.bytes.data());
}

TEST(Load, BothFormatsGiveTheSameRwkvWeights) {
  const Model hf = load("rwkv6qwen2_fast_decay"), gguf = load("rwkv6qwen2_fast_decay_gguf");
  const auto &a = hf.layers[1].get<Rwkv6>(), &b = gguf.layers[1].get<Rwkv6>();
  const auto content = [](const Linear& map) {
    return std::tuple(map.weight.shape, map.weight.values(), map.bias);
  };
  for (int input = 0; input < Rwkv6::kInputs; ++input) {
    EXPECT_EQ(a.mix[input].base, b.mix[input].base);
    EXPECT_TRUE(content(a.mix[input].down) == content(b.mix[input].down)) << input;
    EXPECT_TRUE(content(a.mix[input].up) == content(b.mix[input].up)) << input;
  }
  for (const auto map : {&Rwkv6::decay_down, &Rwkv6::decay_up, &Rwkv6::r, &Rwkv6::k, &Rwkv6::gate}) {
    EXPECT_TRUE(content(a.*map) == content(b.*map));
  }
}

TEST(Load, Llama3ScalingMatchesTheStoredDivisors) {
  const Rope hf = attention(load("llama3_rope")).rope, gguf = attention(load("llama3_rope_gguf")).rope;
  EXPECT_FALSE(hf.interleaved);
  EXPECT_TRUE(gguf.interleaved);
  EXPECT_THAT(hf.frequencies, Pointwise(DoubleNear(1e-8), gguf.frequencies));
  EXPECT_DOUBLE_EQ(hf.frequencies.back(), std::pow(500000, -7.0 / 8) / 8);
}

TEST(Load, HarmlessDifferencesKeepTheFingerprint) {
  const auto expect_same = [](const std::string& name, Edit& edit) {
    EXPECT_EQ(edit.load().fingerprint, load(name).fingerprint) << name;
  };
  expect_same("qwen2", Edit("qwen2").set(R"({"rope_theta": null, "sliding_window": 4, "hidden_act": "swish",
      "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}, "partial_rotary_factor": 1.0,
      "layer_types": ["full_attention", "full_attention", "full_attention"]})"));
  expect_same("llama3_rope", Edit("llama3_rope").put("model.layers.0.self_attn.rotary_emb.inv_freq", {8}));
  expect_same("qwen3_5_sharded", Edit("qwen3_5_sharded").set(R"({"text_config": {"layer_types": null}})"));
  expect_same("qwen3_5_mtp_gguf",
              Edit("qwen3_5_mtp_gguf").put("blk.4.nextn.enorm.weight", {64}, 1, DType::f64));
  expect_same("qwen3_gguf", Edit("qwen3_gguf").set(R"({"qwen3.attention.head_count_kv": [2, 2, 2],
      "qwen3.rope.scaling.type": "none", "qwen3.expert_count": 0, "split.count": 1})"));
  expect_same("rwkv6qwen2_fast_decay",
              Edit("rwkv6qwen2_fast_decay").set(R"({"use_rope": false, "gate_rank_type": 1})"));
}

TEST(Load, AVocabularyOfAnyLengthIsSteppedOver) {
  std::string words = R"("a")", scores = "0.5";
  for (int i = 0; i < 5000; ++i) words += R"(, "word")", scores += ", 0.5";
  Edit edit("qwen3_gguf");
  edit.set(R"({"tokenizer.ggml.tokens": [)" + words + R"(], "tokenizer.ggml.scores": [)" + scores + "]}");
  EXPECT_EQ(edit.load().fingerprint, load("qwen3_gguf").fingerprint);
}

TEST(Load, OtherSettingsOrWeightsChangeTheFingerprint) {
  const std::string original = load("qwen2").fingerprint;
  EXPECT_NE(Edit("qwen2").set(R"({"rope_theta": 999999})").load().fingerprint, original);
  EXPECT_NE(Edit("qwen2").set(R"({"rms_norm_eps": 1e-5})").load().fingerprint, original);
  EXPECT_NE(Edit("qwen2").put("model.layers.2.self_attn.v_proj.bias", {24}).load().fingerprint, original);
  EXPECT_NE(Edit("qwen2").put("lm_head.weight", {263, 72}).load().fingerprint, original);
}

TEST(Load, GgufBiasesAndHalfTypesAreTakenAsStored) {
  const Model model = Edit("llama3_rope_gguf")
                          .put("blk.0.attn_q.bias", {48}, 0.5, DType::bf16)
                          .put("blk.0.ffn_up.weight", {72, 48}, 0.25, DType::f16)
                          .load();
  EXPECT_EQ(attention(model).q.bias, Parameters(48, 0.5));
  EXPECT_TRUE(attention(model).k.bias.empty());
  EXPECT_EQ(model.layers[0].get<Mlp>().up.weight.dtype, DType::f16);
  EXPECT_THAT(model.layers[0].get<Mlp>().up.weight.values(), Each(0.25));
}

TEST(Outline, NeedsNeitherAKnownFamilyNorWeights) {
  const auto outline_of = [](const std::string& config) {
    const TempDir dir;
    write_file(dir.path() / "config.json", config);
    const Outline outline = read_outline(dir.path());
    return outline.family + " " + std::to_string(outline.vocab);
  };
  EXPECT_EQ(outline_of(R"({"model_type": "gpt2", "vocab_size": 50257})"), "gpt2 50257");
  EXPECT_EQ(outline_of(R"({"model_type": "llava", "vocab_size": 5, "text_config": {"vocab_size": 7}})"),
            "llava 7");
  EXPECT_EQ(outline_of(R"({"model_type": "llava", "vocab_size": 5, "text_config": {}})"), "llava 5");
  EXPECT_EQ(outline_of(R"({"model_type": "gemma3", "text_config": {"hidden_size": 2560}})"), "gemma3 262208");
  EXPECT_THAT(input_error([&] { outline_of(R"({"vocab_size": 5})"); }),
              HasSubstr("config.json: model_type is missing"));
  EXPECT_THAT(input_error([&] { outline_of(R"({"model_type": "gpt2", "vocab_size": 0})"); }),
              HasSubstr("vocab_size must be a whole number"));
}

TEST(Outline, TakesTheVocabularyFromTheEmbeddingIfNoKeyHasIt) {
  EXPECT_EQ(read_outline(Edit("qwen2").set(R"({"model_type": "new", "vocab_size": null})").write()).vocab,
            263);
  Edit gguf("qwen3_gguf");  // GGUF's F64 is a type that is not read
  gguf.set(R"({"general.architecture": "new"})").put("token_embd.weight", {11, 64}, 1, DType::f64);
  const Outline outline = read_outline(gguf.write());
  EXPECT_EQ(std::pair(outline.family, outline.vocab), std::pair(std::string("new"), 11));
  EXPECT_EQ(read_outline(gguf.set(R"({"new.vocab_size": 9})").write()).vocab, 9);
}

}  // namespace
}  // namespace firstdiff::test
