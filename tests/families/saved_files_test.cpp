// Checkpoints as transformers and llama.cpp's converter write them. Each loads as the model that they would
// run, or is refused by the name of a setting.
#include <gmock/gmock.h>

#include <cmath>
#include <nlohmann/json.hpp>

#include "core/fingerprint.h"
#include "core/model/inventory.h"
#include "fixtures/models/presets.h"
#include "tests/core/edit.h"
#include "tests/families/rig.h"
#include "tests/support/support.h"

namespace firstdiff::test {
namespace {

using testing::Each;
using testing::HasSubstr;

// An oracle or a preset. The mapping outlives the folder.
Edit copy_of(const std::string& name, const std::string& members = "") {
  const auto preset = [&] {
    const TempDir dir;
    models::write_preset(name, dir.path());
    return std::filesystem::exists(dir.path() / "config.json") ? read_hf_folder(dir.path())
                                                               : read_gguf(dir.path());
  };
  const std::filesystem::path folder = fixtures_dir() / "oracles" / name;
  Checkpoint checkpoint = name.starts_with("tiny:") ? preset()
                          : name.ends_with("gguf")  ? read_gguf(folder)
                                                    : read_hf_folder(folder);
  nlohmann::json settings = *checkpoint.settings;
  settings.merge_patch(nlohmann::json::parse("{" + members + "}"));
  checkpoint.settings = std::make_shared<nlohmann::json>(std::move(settings));
  return Edit(std::move(checkpoint));
}

std::string fingerprint(const std::string& name, const std::string& members = "") {
  return copy_of(name, members).load().fingerprint;
}

// Every weight and setting, however the file groups them.
std::map<std::string, std::vector<double>> content_of(const Model& model) {
  std::map<std::string, std::vector<double>> content;
  const Inventory inventory = inventory_of(model);
  for (const Weight& weight : inventory.weights) content[weight.name] = weight.values(0, weight.rows());
  for (const Setting& setting : inventory.settings) content[setting.name] = {setting.value};
  return content;
}

const Attention& attention_in(const Model& model, int layer) { return model.layers[layer].get<Attention>(); }

struct Patched {
  std::string model, members, words;
};

TEST(SavedFiles, ASettingThatChangesNothingIsAccepted) {
  const std::string llama3 =
      R"({"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4,
      "original_max_position_embeddings": 64})";
  const Patched cases[] = {
      {"llama3_rope", R"("rope_parameters": )" + llama3},
      {"llama3_rope", R"("sliding_window": 4096)"},  // the whole context
      {"llama3_rope", R"("sliding_window": 4, "layer_types": ["full_attention", "full_attention"])"},
      {"llama3_rope",
       R"("max_position_embeddings": 64, "rope_scaling": {"original_max_position_embeddings": null})"},
      {"qwen2", R"("rope_scaling": {}, "rope_theta": 5, "rope_parameters": {"rope_theta": 1e6})"},
      {"qwen2", R"("rope_scaling": {"type": "linear", "factor": 1.0})"},
      {"qwen2",
       R"("rope_scaling": {"rope_type": "yarn", "factor": 1, "beta_fast": 32, "attention_factor": 1})"},
      {"qwen2", R"("rope_scaling": {"rope_type": "default", "factor": 4})"},
      {"qwen2", R"("use_sliding_window": true, "sliding_window": 4, "max_window_layers": 3)"},
      {"qwen2", R"("use_sliding_window": true, "max_window_layers": 0)"},  // the window is the whole context
      {"tiny:lfm2", R"("use_sliding_window": true, "sliding_window": 4)"},
      {"tiny:granitemoehybrid",
       R"("layer_types": null, "layers_block_type": ["mamba", "mamba", "attention", "mamba"])"},
      {"qwen3_gguf",
       R"("qwen3.rope.scaling.factor": 0.0, "qwen3.expert_group_count": 0, "qwen3.expert_gating_func": 1,
          "qwen3.tensor_data_layout": "reference", "qwen3.logit_scale": 0.0, "qwen3.attention.layer_norm_epsilon": 0.5)"},
      {"qwen3_gguf", R"("qwen3.rope.scaling.type": "linear", "qwen3.rope.scaling.factor": 1.0)"},
      {"qwen3_gguf", R"("qwen3.rope.scaling.type": "none", "qwen3.rope.scaling.factor": 4.0)"},
      {"qwen3_gguf",
       R"("qwen3.attention.recurrent_layers": false, "qwen3.attention.rope_pattern": [1, 1, 1])"},
      {"qwen3_gguf", R"("qwen3.context_length": 512, "qwen3.attention.sliding_window": 512)"},
      {"qwen3_gguf",
       R"("general.sampling.top_k": 20, "quantize.imatrix.chunks_count": 9, "somebody.build": 7)"},
      {"tiny:qwen3_5_moe:gguf",
       R"("qwen35moe.expert_gating_func": 1, "qwen35moe.expert_weights_norm": true)"}};
  for (const Patched& each : cases)
    EXPECT_EQ(fingerprint(each.model, each.members), fingerprint(each.model)) << each.members;
}

TEST(SavedFiles, ASettingThatChangesTheMathsIsRefusedByName) {
  const Patched cases[] = {
      {"qwen2", R"("use_sliding_window": true, "sliding_window": 4, "max_window_layers": 2)",
       "use_sliding_window = true is not"},
      {"qwen2", R"("rope_scaling": {"type": "linear", "factor": 2})", "rope_scaling.type"},
      {"qwen2", R"("per_layer_config": {"1": {"rms_norm_eps": 0.1}})", "per_layer_config"},
      {"tiny:qwen3_5", R"("output_gate_type": "sigmoid")", "output_gate_type"},
      {"qwen3_gguf", R"("prism.hadamard.version": 1)", "prism.hadamard.version = 1 is not"},
      {"qwen3_gguf", R"("adapter.type": "lora")", "adapter.type"},
      {"qwen3_gguf", R"("qwen3.attention.rope_pattern": [true, false, true])", "rope_pattern"},
      {"qwen3_gguf", R"("qwen3.attention.recurrent_layers": [true, false, false])", "recurrent_layers"},
      {"tiny:qwen3_5_moe:gguf", R"("qwen35moe.expert_gating_func": 2)", "expert_gating_func"},
      {"tiny:qwen3_5_moe:gguf", R"("qwen35moe.expert_group_count": 4)", "expert_group_count"}};
  for (const Patched& each : cases)
    EXPECT_THAT(copy_of(each.model, each.members).error(), HasSubstr(each.words));
  EXPECT_THAT(copy_of("qwen2").set_null("/is_causal").error(), HasSubstr("is_causal = null"));
}

TEST(SavedFiles, LlamaHeedsASlidingWindow) {
  Edit edit = copy_of("llama3_rope", R"("sliding_window": 25)");
  EXPECT_EQ(attention_in(load_model(edit.write()), 1).window, 25);
}

TEST(SavedFiles, PythonsWordsForNumbersAreRead) {
  const auto with = [](const std::string& members) {
    Edit edit = copy_of("tiny:granitemoehybrid");
    const std::filesystem::path folder = edit.write();
    write_file(folder / "config.json", "{" + members + "," + read_file(folder / "config.json").substr(1));
    return load_model(folder).fingerprint;
  };
  EXPECT_EQ(with(R"("time_step_limit": [0.0, Infinity], "loss": NaN, "least":-Infinity, "note": ": NaN")"),
            fingerprint("tiny:granitemoehybrid"));
  EXPECT_THAT(input_error([&] { with(R"("mamba_proj_bias": NaN)"); }), HasSubstr("mamba_proj_bias must be"));
}

// The reading changes the model, but a trace that holds the first half of its fingerprint still fits it.
void expect_same_first_half(const Model& model, const std::string& other) {
  EXPECT_FALSE(same_model(model.fingerprint, other));
  EXPECT_TRUE(same_model(model.fingerprint, other.substr(0, 16)));
}

TEST(SavedFiles, SettingsAreReadAsTransformersReadsThem) {
  const Model longer = copy_of("llama3_rope", R"("original_max_position_embeddings": 512)").load();
  EXPECT_EQ(
      attention_in(longer, 0).rope.frequencies,
      attention_in(
          copy_of("llama3_rope", R"("rope_scaling": {"original_max_position_embeddings": 512})").load(), 0)
          .rope.frequencies);
  expect_same_first_half(longer, fingerprint("llama3_rope"));

  const Model whole = copy_of("tiny:qwen3_5", R"("rope_parameters": {"partial_rotary_factor": null})")
                          .set_null("/partial_rotary_factor")
                          .load();
  EXPECT_EQ(attention_in(whole, 1).rope.frequencies.size(), 16U);
  expect_same_first_half(whole, fingerprint("tiny:qwen3_5"));

  const Model usual = copy_of("tiny:granitemoehybrid").set_null("/attention_multiplier").load();
  EXPECT_EQ(attention_in(usual, 2).scale, 1 / std::sqrt(16.0));
  expect_same_first_half(usual, fingerprint("tiny:granitemoehybrid", R"("attention_multiplier": 1)"));

  Edit unbiased = copy_of("tiny:granitemoehybrid");
  for (const std::string layer : {"0", "1", "3"})
    unbiased.remove("model.layers." + layer + ".mamba.conv1d.bias");
  EXPECT_TRUE(unbiased.set_null("/mamba_conv_bias").load().layers[0].get<Mamba2>().conv.bias.empty());
}

TEST(SavedFiles, AStoredHeadIsUsedThoughTheConfigTiesIt) {
  const Model tied = copy_of("llama3_rope").load();
  const Model merged = copy_of("llama3_rope").put("lm_head.weight", {263, 48}, 0.5).load();
  EXPECT_THAT(merged.head.weight.values(), Each(0.5));
  expect_same_first_half(merged, tied.fingerprint);

  EXPECT_EQ(copy_of("llama3_rope").put("lm_head.weight", Tensor::copy_of(tied.embedding)).load().fingerprint,
            tied.fingerprint);
  EXPECT_EQ(copy_of("llama3_rope").rename("model.embed_tokens", "lm_head").load().fingerprint,
            tied.fingerprint);
}

TEST(SavedFiles, NamesMayComeFromAnyClassThatSavedTheModel) {
  for (const auto& [model, prefix, with] : {std::tuple("tiny:qwen3_5", "model.", "model.language_model."),
                                            {"qwen3_5_sharded", "model.language_model.", "model."},
                                            {"qwen3_5_sharded", "model.", ""},
                                            {"qwen3_5_sharded", "mtp.", "model.mtp."},
                                            {"llama3_rope", "model.", ""}}) {
    EXPECT_EQ(copy_of(model).rename(prefix, with).load().fingerprint, fingerprint(model))
        << model << " " << with;
  }
}

TEST(SavedFiles, FusedProjectionsAreTakenApart) {
  Edit qwen = copy_of("qwen3_5_mtp_gguf", R"("qwen35.full_attention_interval": 2,
      "qwen35.attention.recurrent_layers": [true, true, true, false, false])");
  qwen.fuse("blk.0.attn_qkv_gate.weight", {"blk.0.attn_qkv.weight", "blk.0.attn_gate.weight"})
      .fuse("blk.1.ssm_beta_alpha.weight", {"blk.1.ssm_beta.weight", "blk.1.ssm_alpha.weight"})
      .fuse("blk.3.attn_qkv.weight", {"blk.3.attn_q.weight", "blk.3.attn_k.weight", "blk.3.attn_v.weight"});
  EXPECT_TRUE(content_of(qwen.load()) == content_of(copy_of("qwen3_5_mtp_gguf").load()));

  Edit llama = copy_of("llama3_rope_gguf");
  llama.put("blk.0.attn_q.bias", {48}, 1).put("blk.0.attn_k.bias", {16}, 2).put("blk.0.attn_v.bias", {16}, 3);
  const auto apart = content_of(llama.load());
  for (const std::string kind : {"weight", "bias"}) {
    llama.fuse("blk.0.attn_qkv." + kind,
               {"blk.0.attn_q." + kind, "blk.0.attn_k." + kind, "blk.0.attn_v." + kind});
    EXPECT_TRUE(content_of(llama.load()) == apart) << kind;
  }
}

// Layer 2 of the preset, alone, under either architecture's name.
TEST(SavedFiles, AGraniteWithoutMambaHasAnArchitectureOfItsOwn) {
  const auto load = [](const std::string& architecture) {
    const TempDir dir;
    models::write_preset("tiny:granitemoehybrid:gguf", dir.path());
    Checkpoint file = read_gguf(dir.path());
    std::erase_if(file.tensors, [](const auto& t) {
      return t.first.starts_with("blk.") && !t.first.starts_with("blk.2.");
    });
    nlohmann::json keys{{"general.architecture", architecture}};
    for (const auto& item : file.settings->items()) {
      if (item.key().starts_with("granitehybrid."))
        keys[architecture + item.key().substr(item.key().find('.'))] = item.value();
    }
    keys[architecture + ".block_count"] = 1;
    keys[architecture + ".attention.head_count_kv"] = std::vector{2};
    file.settings = std::make_shared<nlohmann::json>(keys);
    return Edit(file).rename("blk.2.", "blk.0.").load();
  };
  const Model granite = load("granite");
  EXPECT_EQ(granite.family, "granitemoehybrid");
  EXPECT_TRUE(content_of(granite) == content_of(load("granitehybrid")));
}

TEST(SavedFiles, OneChangedWeightChangesTheFingerprint) {
  const Model model = copy_of("qwen2").load();
  Tensor embedding = Tensor::copy_of(model.embedding);
  embedding.bytes[2000] ^= std::byte{1};  // between two of the pieces that the first half samples
  expect_same_first_half(copy_of("qwen2").put("model.embed_tokens.weight", embedding).load(),
                         model.fingerprint);
}

}  // namespace
}  // namespace firstdiff::test
