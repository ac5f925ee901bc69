// The settings and layouts of Granite 4, LFM2, RWKV-7 and Qwen3.5's experts that no oracle has.
#include <gmock/gmock.h>

#include "fixtures/models/presets.h"
#include "tests/core/edit.h"

namespace firstdiff::test {
namespace {

using testing::Each;
using testing::HasSubstr;

// The mapping outlives the folder.
Checkpoint tiny(const std::string& name) {
  const TempDir dir;
  models::write_preset("tiny:" + name, dir.path());
  return std::filesystem::exists(dir.path() / "config.json") ? read_hf_folder(dir.path())
                                                             : read_gguf(dir.path());
}

void expect_errors(const std::string& name, const std::vector<std::pair<std::string, std::string>>& cases) {
  const Checkpoint checkpoint = tiny(name);
  for (const auto& [members, message] : cases)
    EXPECT_THAT(Edit(checkpoint).set("{" + members + "}").error(), HasSubstr(message));
}

TEST(Loader, RefusesWhatItDoesNotImplement) {
  expect_errors(
      "granitemoehybrid",
      {{R"("num_local_experts": 64)", "num_local_experts = 64 is not supported (mixture of experts)"},
       {R"("num_local_experts": null)", "num_local_experts must be 0"},
       {R"("time_step_limit": [0, 100])", "(a clamped time step)"},
       {R"("time_step_limit": [0.0, {"__float__": "Infinity"}])", "no error"},
       {R"("position_embedding_type": "alibi")", "position_embedding_type = \"alibi\" is not supported"},
       {R"("mamba_n_groups": 3)", "mamba_n_heads (4) must be a multiple of mamba_n_groups (3)"},
       {R"("mamba_expand": 16777216)", "mamba_expand must be a whole number"},
       {R"("mamba_conv_bias": false)", "conv1d.bias' is not used"},
       {R"("logits_scaling": 0)", "logits_scaling must be a positive number"},
       {R"("layer_types": ["mamba", "conv", "mamba", "mamba"])", "has 'conv', which is not supported"}});
  expect_errors(
      "granitemoehybrid:gguf",
      {{R"("granitehybrid.expert_count": 64)", "(mixture of experts)"},
       {R"("granitehybrid.attention.head_count_kv": [0, 0, 2])", "has 3 entries, but there are 4 layers"},
       {R"("granitehybrid.attention.head_count_kv": [0, 4, 2, 0])", "(sizes that differ between layers)"},
       {R"("granitehybrid.ssm.dt_b_c_rms": true)", "(an unknown setting)"}});
  expect_errors(
      "lfm2",
      {{R"("residual_multiplier": 0.5)", "(a scaled residual)"},
       {R"("layer_types": null, "full_attn_idxs": [4])", "full_attn_idxs must be a whole number from 0 to 3"},
       {R"("block_auto_adjust_ff_dim": true, "block_ffn_dim_multiplier": 1e30)", "gives the MLP a width of"},
       {R"("model_type": "rwkv7")", "read from GGUF only"}});
  expect_errors("rwkv7", {{R"("rwkv7.token_shift_count": 1)", "(a channel mix without its token shift)"},
                          {R"("rwkv7.rescale_every_n_layers": 6)", "(a scaled residual)"}});
  expect_errors("qwen3_5_moe", {{R"("norm_topk_prob": false)", "(expert weights that do not sum to 1)"},
                                {R"("mlp_only_layers": [1])", "(layers without experts)"},
                                {R"("num_experts_per_tok": 9)", "(9) is more than num_experts (8)"}});
}

TEST(Loader, ASettingThatNoShapeShowsChangesTheFingerprint) {
  for (const auto& [name, patch] : {std::pair("granitemoehybrid", R"({"embedding_multiplier": 2})"),
                                    {"granitemoehybrid", R"({"residual_multiplier": 2})"},
                                    {"granitemoehybrid", R"({"attention_multiplier": 2})"},
                                    {"granitemoehybrid", R"({"logits_scaling": 2})"},
                                    {"granitemoehybrid", R"({"position_embedding_type": "rope"})"},
                                    {"lfm2", R"({"norm_eps": 1e-3})"},
                                    {"qwen3_5_moe", R"({"num_experts_per_tok": 3})"}}) {
    const Checkpoint checkpoint = tiny(name);
    EXPECT_NE(Edit(checkpoint).set(patch).load().fingerprint, Edit(checkpoint).load().fingerprint) << patch;
  }
}

TEST(Loader, ReadsTheOlderSpellingsOfLfm2) {
  const Checkpoint checkpoint = tiny("lfm2");
  const Model older = Edit(checkpoint)
                          .set(R"({"layer_types": null, "full_attn_idxs": [2], "tie_word_embeddings": false,
      "tie_embedding": true, "block_auto_adjust_ff_dim": null, "block_ff_dim": 100, "block_multiple_of": 32})")
                          .load();
  EXPECT_EQ(older.fingerprint, Edit(checkpoint).load().fingerprint);  // 66 rounds up to 96
}

TEST(Loader, ReadsExpertsThatAreStoredOneByOne) {
  Edit edit(tiny("qwen3_5_moe"));
  const std::string prefix = "model.layers.1.mlp.experts.";
  edit.remove(prefix + "gate_up_proj").remove(prefix + "down_proj");
  for (int e = 0; e < 8; ++e) {
    const std::string one = prefix + std::to_string(e);
    edit.put(one + ".gate_proj.weight", {24, 64}, e)
        .put(one + ".up_proj.weight", {24, 64}, 10 + e)
        .put(one + ".down_proj.weight", {64, 24}, 20 + e);
  }
  const Model model = edit.load();
  const Mlp& expert = model.layers[1].get<Experts>().routed.at(5);
  EXPECT_THAT(expert.gate->weight.values(), Each(5));
  EXPECT_THAT(expert.up.weight.values(), Each(15));
  EXPECT_THAT(expert.down.weight.values(), Each(25));
}

}  // namespace
}  // namespace firstdiff::test
