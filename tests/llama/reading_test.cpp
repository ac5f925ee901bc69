// The plugin reads what llama.cpp really does, and says so when it cannot. alterations.cpp stands in for the
// releases that do not exist yet.
#include "core/model/model.h"
#include "tests/llama/fixture.h"
#include "tests/llama/gguf_file.h"

namespace firstdiff::test {
namespace {

// Its matrices are 64 × 64, as alterations.cpp takes them to be.
constexpr const char* kSquareStates = "tiny:rwkv7:head-64";

// The stored Qwen3.5, with layer 0's conv kernel scaled so that its q and k are near 1e-3.
std::string small_qk_model() {
  const Model model = load_model(stored("qwen3_5_mtp_gguf"));
  const auto& net = model.layers[0].get<GatedDeltaNet>();
  const int count = 2 * net.map.sources * net.key_size * net.conv.taps;
  return changed(model, std::span(net.conv.kernel).first(count), [](double tap) { return tap * 1e-3; });
}

TEST_F(Llama, DeclaresTheL2NormFloorOnlyWhereItIs) {
  const fs::path model = write("small-qk.gguf", small_qk_model());
  if (expect_pass(model, "").is_b9222()) {
    const Outcome unaided = run(model, "--no-conventions");
    ASSERT_EQ(unaided.first(), R"(step 0, sequence 0, layer 0, "scan")");
    EXPECT_EQ(unaided.report["first"]["cause"], "norm_eps");
    EXPECT_GT(unaided.report["impact"]["max_kl"], 1e-3);
    alter("l2-kernel-mended");
  }
  EXPECT_THAT(expect_pass(model, "").conventions(), testing::IsEmpty());
  EXPECT_EQ(run(model, "--convention l2-norm-floor").first(), R"(step 0, sequence 0, layer 0, "scan")");
}

TEST_F(Llama, DeclaresTheShortenedConstantOfRwkv7sDecayOnlyWhereItIs) {
  // Where the sigmoid saturates, the constant is all that is left of the log decay.
  const Model preset = load_model(made("tiny:rwkv7:head-64"));
  const Parameters& w0 = preset.layers[0].get<Rwkv7>().decay.up.bias;
  const fs::path model = write("fast.gguf", changed(preset, w0, [](double) { return 8.0; }));
  const Outcome unaided = run(model, "--no-conventions");
  ASSERT_EQ(unaided.first(), R"(step 0, sequence 0, layer 0, "log_decay")");
  EXPECT_EQ(unaided.report["first"]["cause"], "scale");
  EXPECT_THAT(expect_pass(model, "").conventions(), testing::ElementsAre("rwkv7-decay-six-digits"));
  alter("exact-decay");
  EXPECT_THAT(expect_pass(model, "").conventions(), testing::IsEmpty());
}

TEST_F(Llama, NormalisesEachMambaGroupAloneAndNeedsNoConventionForIt) {
  const std::string model = "tiny:granitemoehybrid:gguf";
  const Outcome other = run(model, "--convention mamba-norm-whole");
  ASSERT_EQ(other.first(), R"(step 0, sequence 0, layer 0, "scan_gated")");
  EXPECT_EQ(other.report["first"]["cause"], "norm_axis");
  EXPECT_THAT(other.report["first"]["message"].get<std::string>(), HasSubstr("mamba-norm-per-group"));
  EXPECT_THAT(expect_pass(model, "").conventions(), testing::IsEmpty());
}

TEST_F(Llama, DeclaresSumsInF16OnlyWhereFlashAttentionHasThem) {
  const Outcome outcome = expect_pass(stored("qwen3_gguf"), "");
  EXPECT_EQ(outcome.report["engine"]["precision"]["stages"]["attn"]["accumulate"],
            outcome.is_b9222() ? "f16" : "f32");
}

TEST_F(Llama, TapsEachPartOfAStackedWeight) {
  for (const char* name : {"llama3_rope_gguf", "qwen3_gguf"}) {
    GgufFile file = GgufFile::read(stored(name));
    file.stack("attn_qkv", {"attn_q", "attn_k", "attn_v"});
    ASSERT_TRUE(file.tensors.contains("blk.0.attn_qkv.weight"));
    expect_pass(write("stacked.gguf", file.bytes()), "--scenario ragged-batch");
  }
}

TEST_F(Llama, TapsQwen35sStackedWeightsOrSaysThatItCannotLoadThem) {
  GgufFile file = GgufFile::read(stored("qwen3_5_mtp_gguf"));
  const bool too_old = expect_pass(write("separate.gguf", file.bytes()), "").is_b9222();
  file.stack("attn_qkv_gate", {"attn_qkv", "attn_gate"});
  file.stack("ssm_beta_alpha", {"ssm_beta", "ssm_alpha"});
  file.stack("attn_qkv", {"attn_q", "attn_k", "attn_v"});
  const fs::path model = write("stacked.gguf", file.bytes());
  if (too_old) {
    expect_refusal(run(model), "llama.cpp cannot load it", "use a newer llama.cpp");
  } else {
    expect_pass(model, "--scenario ragged-batch");
  }
}

TEST_F(Llama, RefusesASavedFormThatItWouldMisread) {
  const std::vector<std::tuple<std::string, fs::path, std::string>> cases{
      {"new-field", stored("qwen3_gguf"), "cannot read this llama.cpp's saved sequences"},
      {"new-field", kSquareStates, "cannot read this llama.cpp's saved sequences"},
      {"values-reordered", stored("qwen3_gguf"), "v_cache has the graph's values in another order"},
      {"matrix-transposed", kSquareStates, "recurrent_state has the graph's values in another order"},
      {"heads-reordered", kSquareStates, "recurrent_state has the graph's values in another order"},
  };
  for (const auto& [alteration, model, reason] : cases) {
    SCOPED_TRACE(alteration);
    alter(alteration);
    expect_refusal(run(model), reason, "read-state=off");
    EXPECT_EQ(run(model, "--engine-option read-state=off").status, 0);
  }
}

TEST_F(Llama, StillBlamesAStateWithWrongValues) {
  alter("end-lost");
  EXPECT_THAT(run(stored("qwen3_gguf")).first(), HasSubstr("v_cache"));
  EXPECT_THAT(run(kSquareStates).first(), HasSubstr("recurrent_state"));
}

TEST_F(Llama, RefusesAGraphThatHidesItsTokens) {
  alter("embedding-renamed");
  expect_refusal(run(stored("qwen3_gguf")), "cannot read this llama.cpp's graph", "read-graph=off");
  EXPECT_EQ(run(stored("qwen3_gguf"), "--engine-option read-graph=off --scenario ragged-batch").status, 0);
}

TEST_F(Llama, LeavesOutANodeWhoseAxesAreInAnotherOrder) {
  alter("node-transposed");
  const Outcome outcome = run(stored("qwen3_gguf"));
  EXPECT_EQ(outcome.status, 0) << outcome.report.dump(1);
  EXPECT_LT(outcome.report["coverage"]["tensors_tapped"], outcome.report["coverage"]["tensors"]);
}

TEST_F(Llama, NamesADroppedResidualThoughItsMemoryIsReused) {
  alter("residual-dropped");
  const Outcome outcome = run(stored("qwen3_gguf"));
  ASSERT_EQ(outcome.first(), R"(step 0, sequence 0, layer 1, "output")");
  EXPECT_EQ(outcome.report["first"]["cause"], "term_dropped");
}

TEST_F(Llama, PassesTheTrainedModelAndNamesAPlantedBug) {
  const char* folder = std::getenv("FIRSTDIFF_TRAINED_MODEL");
  if (!folder) GTEST_SKIP() << "FIRSTDIFF_TRAINED_MODEL does not name a folder with SmolLM2-135M-Instruct";
  const fs::path model = write("trained.gguf", GgufFile::from_llama(folder).bytes());
  // "<|im_start|>user\nWhat is the capital of France?"
  expect_pass(model, "--tokens 1,4093,198,1780,314,260,3575,282,4649,47 --decode 2");
  alter("residual-dropped");
  const Outcome outcome = run(model, "--tokens 1,4093,198 --decode 0");
  ASSERT_EQ(outcome.first(), R"(step 0, sequence 0, layer 1, "output")");
  EXPECT_EQ(outcome.report["first"]["cause"], "term_dropped");
}

}  // namespace
}  // namespace firstdiff::test
