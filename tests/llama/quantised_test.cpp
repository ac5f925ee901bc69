// Quantised weights and caches on llama.cpp: a healthy run passes, and a product that is 2 % too large is
// placed.
#include <iostream>

#include "tests/core/gguf_blocks.h"
#include "tests/llama/fixture.h"
#include "tests/llama/ggml_library.h"
#include "tests/llama/gguf_file.h"

namespace firstdiff::test {
namespace {

// Each weight of a Llama layer, and the stage that its product makes.
constexpr std::array<std::pair<const char*, const char*>, 7> kProducts{{{"attn_q", "q_proj"},
                                                                        {"attn_k", "k_proj"},
                                                                        {"attn_v", "v_proj"},
                                                                        {"attn_output", "mixer_out"},
                                                                        {"ffn_gate", "mlp_gate"},
                                                                        {"ffn_up", "mlp_up"},
                                                                        {"ffn_down", "mlp_out"}}};

// Products are counted through the layers.
std::string weight_of(size_t product) {
  return fmt::format("blk.{}.{}.weight", product / kProducts.size(),
                     kProducts[product % kProducts.size()].first);
}

std::string caches(std::string_view keys, std::string_view values) {
  return fmt::format(" --engine-option cache-type-k={} --engine-option cache-type-v={} ", keys, values);
}

// With two heads of keys and values, or one if there is only one of queries. `more` adds to a layer's
// tensors, or removes those that it gives no shape.
GgufFile decoder(const std::string& architecture, int layers, int64_t size, int64_t head,
                 json keys = json::object(), std::map<std::string, Shape> more = {}) {
  const int64_t shared = std::min(2 * head, size);
  keys.update({{"attention.head_count", size / head}, {"attention.head_count_kv", shared / head}});
  more.insert(
      {{"attn_norm", {size}}, {"ffn_norm", {size}}, {"attn_k", {shared, size}}, {"attn_v", {shared, size}}});
  for (const auto& product : kProducts) more.insert({product.first, {size, size}});
  std::erase_if(more, [](const auto& each) { return each.second.empty(); });
  return GgufFile::random(architecture, layers, size, keys, more);
}

// Random codes are valid in any lattice. The f16 scales are set to give weights of the usual size.
Tensor random_points(const Shape& shape, DType dtype) {
  Tensor weight{dtype, shape, std::vector<std::byte>(byte_size(dtype, element_count(shape)))};
  std::mt19937 random(0);
  for (std::byte& byte : weight.bytes) byte = static_cast<std::byte>(random());
  for (size_t first = 0; first < weight.bytes.size(); first += info(dtype).block_bytes) {
    std::byte* block = &weight.bytes[first];
    if (dtype != DType::iq1_m)
      std::fill_n(block, 2, dtype == DType::iq1_s ? std::byte{0x22} : std::byte{0x11});
    for (int i = 49; i < 56 && dtype == DType::iq1_m; i += 2)
      block[i] = (block[i] & std::byte{0x0f}) | std::byte{0x20};
  }
  return weight;
}

void quantise(Tensor& weight, DType dtype) {
  weight = !is_quantised(dtype)         ? Tensor::from_values(dtype, weight.shape, weight.view().values())
           : is_slow_to_quantise(dtype) ? random_points(weight.shape, dtype)
                                        : GgmlLibrary::for_quantising(dtype).quantise(weight.view(), dtype);
}

// As the converter writes an NVFP4 or FP8 checkpoint: each matrix has a scale, and each of a stack its own.
void quantise_with_scales(GgufFile& file, const std::string& stem, DType dtype) {
  Tensor& weight = file.tensors.at(stem + ".weight");
  std::vector<double> values = weight.view().values(), scales(weight.shape.size() == 3 ? weight.shape[0] : 1);
  for (size_t i = 0; i < scales.size(); ++i) scales[i] = 0.003 * static_cast<double>(i + 1);
  for (size_t i = 0; i < values.size(); ++i) values[i] /= scales[i * scales.size() / values.size()];
  weight = Tensor::from_values(DType::f32, weight.shape, values);
  quantise(weight, dtype);
  for (const char* suffix : {".scale", ".input_scale"})
    file.tensors[stem + suffix] = Tensor::from_values(DType::f32, {std::ssize(scales)}, scales);
}

// In the second layer, the two matrices that attention absorbs are quantised.
GgufFile latent_model(int64_t heads) {
  const int64_t size = 64 * heads;
  const json keys{{"attention.q_lora_rank", 64},      {"attention.kv_lora_rank", 32},
                  {"rope.dimension_count", 32},       {"attention.key_length", 64},
                  {"attention.value_length", 32},     {"attention.key_length_mla", 64},
                  {"attention.value_length_mla", 64}, {"leading_dense_block_count", 2},
                  {"expert_feed_forward_length", 64}, {"expert_count", 2},
                  {"expert_used_count", 1},           {"expert_shared_count", 1}};
  std::map<std::string, Shape> shapes{{"attn_q", {}}, {"attn_k", {}}, {"attn_v", {}}};
  shapes.insert({{"attn_q_a", {64, size}}, {"attn_q_a_norm", {64}}, {"attn_q_b", {size, 64}}});
  shapes.insert({{"attn_kv_a_mqa", {64, size}}, {"attn_kv_a_norm", {32}}});
  shapes.insert({{"attn_k_b", {heads, 32, 32}}, {"attn_v_b", {heads, 64, 32}}});
  GgufFile file = decoder("deepseek2", 2, size, 64, keys, shapes);
  file.keys["deepseek2.attention.head_count_kv"] = 1;
  for (const char* name : {"blk.1.attn_k_b.weight", "blk.1.attn_v_b.weight"})
    quantise(file.tensors.at(name), DType::q4_0);
  return file;
}

std::vector<DType> of_engine(std::vector<DType> types) {
  std::erase_if(types,
                [](DType dtype) { return is_quantised(dtype) && !GgmlLibrary::of_engine().has(dtype); });
  return types;
}

class QuantisedLlama : public Llama {
 protected:
  // Returns the divergence's score.
  double expect_placed(const fs::path& model, size_t product, const std::string& arguments) {
    SCOPED_TRACE(weight_of(product) + " " + arguments);
    alter("too-large:" + weight_of(product));
    const Outcome outcome = run(model, arguments);
    alter("none");
    EXPECT_EQ(outcome.first(),
              fmt::format(R"(step 0, sequence 0, layer {}, "{}")", product / kProducts.size(),
                          kProducts[product % kProducts.size()].second));
    if (outcome.status != 1) return 0;
    EXPECT_EQ(outcome.report["first"]["cause"], "scale");
    return outcome.report["first"]["score"];
  }

  // FIRSTDIFF_FULL=1 runs every scenario that the engine supports.
  Outcome expect_all_pass(const fs::path& model, const std::string& options,
                          const std::string& sample) const {
    if (!full()) return expect_pass(model, options + " --scenario " + sample);
    Outcome outcome = run(model, options + " --scenario all");
    for (const json& scenario : outcome.report.at("scenarios"))
      EXPECT_THAT(scenario["verdict"].get<std::string>(), testing::MatchesRegex("pass|skipped"))
          << options << scenario.dump(1);
    std::cout << fmt::format("{} {}: worst score {:.2f}\n", model.filename().string(), options,
                             outcome.worst_score());
    return outcome;
  }
};

TEST_F(QuantisedLlama, PassesEveryTypeOfWeightAndPlacesAnErrorInItsProduct) {
  std::vector<DType> types{DType::f16, DType::bf16};
  for (const GgufType& type : kGgufTypes) types.push_back(type.dtype);
  types = of_engine(types);
  GgufFile file = decoder("llama", 4, 256, 64);
  for (size_t i = 0; i < types.size(); ++i) quantise(file.tensors.at(weight_of(i)), types[i]);
  quantise(file.tensors.at("token_embd.weight"), DType::q6_k);
  const fs::path model = write("every-type.gguf", file.bytes());
  // llama.cpp has other kernels for one token, for a few, and for many.
  expect_all_pass(model, "", "basic");
  expect_pass(model, "--scenario prompt-65");
  for (size_t i = full() ? 0 : 3; i < types.size(); i += full() ? 1 : 9)
    expect_placed(model, i, "--tokens 1,2,3 --decode 0");
}

TEST_F(QuantisedLlama, DeclaresEachLayersOwnQuantiser) {
  GgufFile file = decoder("llama", 4, 256, 64);
  const std::array types{DType::q4_k, DType::q5_1, DType::q3_k, DType::f32};
  for (size_t layer = 0; layer < types.size(); ++layer)
    quantise(file.tensors.at(fmt::format("blk.{}.attn_v.weight", layer)), types[layer]);
  const json declared =
      expect_pass(write("mixed.gguf", file.bytes()), "--tokens 1,2 --decode 0").report["engine"]["precision"];
  EXPECT_EQ(declared["stages"]["v_proj"]["matmul_input"], "q8_k");
  EXPECT_FALSE(declared["stages"].contains("k_proj"));
  EXPECT_EQ(declared["layers"], json::parse(R"({"1": {"stages": {"v_proj": {"matmul_input": "q8_1"}}},
                                                "3": {"stages": {"v_proj": {"matmul_input": "activations"}}}})"));
}

TEST_F(QuantisedLlama, PassesEveryTypeOfCache) {
  const fs::path model = write("heads-of-64.gguf", decoder("llama", 2, 128, 64).bytes());
  const std::array samples{"fork", "save-restore", "rollback", "ragged-batch"};
  size_t turn = 0;
  for (const DType type : of_engine(
           {DType::q8_0, DType::q5_1, DType::q5_0, DType::q4_1, DType::q4_0, DType::iq4_nl, DType::f8_e4m3}))
    expect_all_pass(model, caches(info(type).name, info(type).name), samples[turn++ % samples.size()]);
  expect_all_pass(model, caches("q8_0", "f16"), "basic");
  expect_all_pass(model, caches("f16", "q4_0"), "basic");
  expect_all_pass(model, caches("q4_1", "f32") + "--engine-option flash-attn=off", "basic");
  for (const char* option : {"read-state=off", "read-graph=off"})
    EXPECT_NE(run(model, caches("q8_0", "q8_0") + "--engine-option " + option).status, 1) << option;
}

TEST_F(QuantisedLlama, TurnsACacheBackByTheRotationThatItsGraphHas) {
  for (const auto& [head, keys, values] : {std::array{32, 0, 0}, {128, 128, 64}}) {
    const fs::path model = write("model.gguf", decoder("llama", 1, 128, head).bytes());
    const json stages = expect_pass(model, caches("q4_0", "q8_0")).report["engine"]["precision"]["stages"];
    EXPECT_EQ(stages["k_cache"], (json{{"kv_cache", "q4_0"}, {"kv_rotation", keys}}));
    EXPECT_EQ(stages["v_cache"], (json{{"kv_cache", "q8_0"}, {"kv_rotation", values}}));
    EXPECT_EQ(stages["attn"],
              (json{{"activations", "f32"}, {"accumulate", "f32"}, {"matmul_input", "q8_0"}}));
    alter("end-lost");
    EXPECT_THAT(run(model, caches("q4_0", "q8_0")).first(), HasSubstr("v_cache"));
    alter("none");
  }
}

TEST_F(QuantisedLlama, PassesQuantisedCachesThatSlideOrAreLatent) {
  const GgufFile sliding = decoder(
      "gemma3", 2, 64, 64, {{"attention.sliding_window", 4}, {"attention.sliding_window_pattern", 2}},
      {{"attn_q_norm", {64}}, {"attn_k_norm", {64}}, {"post_attention_norm", {64}}, {"post_ffw_norm", {64}}});
  expect_all_pass(write("sliding.gguf", sliding.bytes()), caches("q4_0", "q8_0"), "save-restore");

  const fs::path latent = write("latent.gguf", latent_model(2).bytes());
  for (const char* type : {"f16", "q8_0", "q4_0"}) {
    const Outcome outcome = run(latent, caches(type, type) + (full() ? "--scenario all" : ""));
    EXPECT_EQ(outcome.first(), "nothing") << type;
    EXPECT_EQ(outcome.status, 0) << type;
  }
}

TEST_F(QuantisedLlama, FindsThatRepackedKernelsIgnoreTheStrideOfTheirInput) {
#ifdef __x86_64__
  const fs::path model = write("one-head.gguf", latent_model(1).bytes());
  // They take four tokens at a time, and need AVX2, which conda-forge's build does not use.
  const Outcome in_threes = run(model, "--engine-option ubatch-size=3");
  EXPECT_EQ(in_threes.status, 0);
  const bool repacks = !in_threes.is_b9222() && __builtin_cpu_supports("avx2");
  EXPECT_EQ(run(model).first(), repacks ? R"(step 0, sequence 0, layer 1, "attn")" : "nothing");
#else
  GTEST_SKIP() << "which weights are repacked is known only for x86-64";
#endif
}

TEST_F(QuantisedLlama, RefusesACacheThatItCannotQuantise) {
  const fs::path model = write("heads-of-16.gguf", decoder("llama", 1, 64, 16).bytes());
  expect_refusal(run(model, caches("q8_0", "f16") + "--engine-option flash-attn=off"), "blocks of 32",
                 "layers.0.k_cache has 16 channels");
  expect_refusal(run(write("heads-of-32.gguf", decoder("llama", 1, 64, 32).bytes()),
                     caches("q8_0", "q8_0") + "--engine-option flash-attn=off"),
                 "llama.cpp refuses these settings", "flash_attn");
}

TEST_F(QuantisedLlama, PassesWeightsAndCachesThatHaveScalesBesideThem) {
  for (const DType type : of_engine({DType::nvfp4, DType::f8_e4m3})) {
    GgufFile file = decoder("llama", 2, 128, 64);
    for (size_t i = 0; i < 2 * kProducts.size(); ++i)
      quantise_with_scales(file, weight_of(i).substr(0, weight_of(i).rfind('.')), type);
    std::string options;
    if (type == DType::f8_e4m3) {
      // The first is so small that some keys saturate.
      file.tensors["blk.0.attn_k.k_scale"] = Tensor::from_values(DType::f32, {1}, std::vector{0.004});
      file.tensors["blk.1.attn_v.v_scale"] = Tensor::from_values(DType::f32, {1}, std::vector{0.3});
      options = caches("f8_e4m3", "f8_e4m3");
    }
    const fs::path model = write(fmt::format("{}.gguf", info(type).name), file.bytes());
    expect_all_pass(model, options, "basic");
    expect_pass(model, options + " --engine-option flash-attn=off");
    expect_placed(model, 12, options + " --tokens 1,2,3 --decode 0");
  }
}

TEST_F(QuantisedLlama, PassesExpertsInFp4) {
  const Shape stack{4, 64, 64};
  const json experts{{"expert_count", 4}, {"expert_used_count", 2}, {"expert_feed_forward_length", 64}};
  std::map<std::string, Shape> shapes{
      {"ffn_gate", {}}, {"ffn_up", {}}, {"ffn_down", {}}, {"ffn_gate_inp", {4, 64}}};
  const std::array<std::string, 3> stacks{"ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"};
  for (const std::string& name : stacks) shapes[name] = stack;

  shapes.insert({{"attn_q_norm", {64}}, {"attn_k_norm", {64}}});
  GgufFile qwen = decoder("qwen3moe", 1, 64, 64, experts, shapes);
  for (const std::string& name : stacks) quantise_with_scales(qwen, "blk.0." + name, DType::nvfp4);
  expect_all_pass(write("nvfp4-experts.gguf", qwen.bytes()), "", "basic");

  shapes["attn_q_norm"] = shapes["attn_k_norm"] = shapes["ffn_norm"] = {};
  shapes.insert({{"post_attention_norm", {64}}, {"attn_sinks", {1}}, {"ffn_gate_inp.bias", {4}}});
  for (const std::string name : {"attn_q", "attn_k", "attn_v", "attn_output"}) shapes[name + ".bias"] = {64};
  for (const std::string& name : stacks) shapes[name + ".bias"] = {4, 64};
  json keys = experts;
  keys["attention.sliding_window"] = 4;
  GgufFile gpt_oss = decoder("gpt-oss", 2, 64, 64, keys, shapes);
  gpt_oss.tensors["output.weight"] = gpt_oss.tensors.at("token_embd.weight");
  for (auto& [name, tensor] : gpt_oss.tensors) {
    if (name.ends_with("_exps.weight")) quantise(tensor, DType::mxfp4);
  }
  expect_all_pass(write("gpt-oss.gguf", gpt_oss.bytes()), caches("q8_0", "q8_0"), "basic");
}

// Prints the table of docs/llama.cpp.md. The error is in another layer and weight in each of the nine runs.
TEST_F(QuantisedLlama, PassesSmolLm2AndPlacesAnErrorInOneProduct) {
  const char* folder = std::getenv("FIRSTDIFF_TRAINED_MODEL");
  if (!folder) GTEST_SKIP() << "FIRSTDIFF_TRAINED_MODEL does not name a folder with SmolLM2-135M-Instruct";
  if (!can_quantise()) GTEST_SKIP() << "this llama.cpp has no llama-quantize";
  const fs::path source = write("trained.gguf", GgufFile::from_llama(folder).bytes());
  // "<|im_start|>user\nWhat is the capital of France?"
  const std::string prompt = "--tokens 1,4093,198,1780,314,260,3575,282,4649,47 --decode 2";
  constexpr std::array kPlanted{0,         6 * 7 + 3,  11 * 7 + 6, 9 * 7 + 1, 15 * 7 + 4,
                                2 * 7 + 6, 21 * 7 + 2, 25 * 7 + 5, 29 * 7 + 6};
  size_t turn = 0;
  for (const std::string type : {"Q3_K_M", "IQ4_XS", "Q4_K_M"}) {
    if (!full() && type != "Q3_K_M") break;
    const fs::path model = quantised(source, type);
    for (const std::string cache : {"f16", "q8_0", "q4_0"}) {
      const size_t product = kPlanted.at(turn++);
      if (!full() && cache != "q4_0") continue;
      const double passing = expect_pass(model, caches(cache, cache) + prompt).worst_score();
      const double planted =
          expect_placed(model, product, caches(cache, cache) + "--tokens 1,4093,198 --decode 0");
      std::cout << fmt::format("| {} | {} | {:.2f} | `{}` | {:.0f} |\n", type, cache, passing,
                               weight_of(product), planted);
    }
  }
}

}  // namespace
}  // namespace firstdiff::test
