// The arithmetic that the plugin declares for GPUs. The rules need neither a GPU nor llama.cpp.
#include "harness/adapters/llama/gpu.h"

#include "tests/llama/fixture.h"

namespace firstdiff::test {
namespace {

using llama::Backend;
using llama::GpuNode;
using llama::Rounding;

constexpr std::array kKnownBackends{Backend::cuda, Backend::rocm, Backend::metal, Backend::vulkan};

Rounding product_on(Backend backend, DType matrix, int tokens) {
  return gpu_rounding(backend, {.tokens = tokens, .matrix = matrix});
}

bool covers(const Rounding& wide, const Rounding& narrow) {
  Rounding both = wide;
  both.widen(narrow);
  return both == wide;
}

TEST(GpuArithmetic, KnowsEachBackEndByItsName) {
  EXPECT_EQ(llama::backend_named("CUDA"), Backend::cuda);
  EXPECT_EQ(llama::backend_named("ROCm"), Backend::rocm);
  EXPECT_EQ(llama::backend_named("MTL"), Backend::metal);
  EXPECT_EQ(llama::backend_named("Vulkan"), Backend::vulkan);
  EXPECT_EQ(llama::backend_named("SYCL"), Backend::other);
}

TEST(GpuArithmetic, CudaQuantisesInputsInBlocksOf32AndMayUseCublasForLargeBatches) {
  EXPECT_EQ(product_on(Backend::cuda, DType::q4_k, 8), Rounding{Rounding::int8_32});  // the CPU's are of 256
  EXPECT_EQ(product_on(Backend::cuda, DType::q4_k, 9), (Rounding{Rounding::int8_32, true}));
  EXPECT_EQ(product_on(Backend::cuda, DType::q2_k, 1).input, Rounding::int8_32);
  EXPECT_EQ(product_on(Backend::cuda, DType::q2_k, 5).input, Rounding::int8_64);
  EXPECT_EQ(product_on(Backend::cuda, DType::f8_e4m3, 8), Rounding());
  EXPECT_EQ(product_on(Backend::cuda, DType::f8_e4m3, 9).input, Rounding::fp8);
  EXPECT_TRUE(llama::may_take_fp4_input({.tokens = 9, .matrix = DType::mxfp4}));
  EXPECT_FALSE(llama::may_take_fp4_input({.tokens = 1, .matrix = DType::mxfp4}));
  EXPECT_FALSE(llama::may_take_fp4_input({.tokens = 9, .matrix = DType::q4_0}));
}

TEST(GpuArithmetic, CudaRoundsFloatsOnTensorCores) {
  EXPECT_EQ(product_on(Backend::cuda, DType::f32, 3), Rounding());
  EXPECT_EQ(product_on(Backend::cuda, DType::f32, 4), Rounding{Rounding::tf32});
  EXPECT_EQ(gpu_rounding(Backend::cuda, {.experts = true}), Rounding{Rounding::tf32});
  EXPECT_EQ(product_on(Backend::cuda, DType::f16, 1), (Rounding{Rounding::f16, true}));
  EXPECT_EQ(gpu_rounding(Backend::cuda, {.matrix = DType::f16, .wide_sums = true}), Rounding{Rounding::bf16});
  EXPECT_EQ(product_on(Backend::cuda, DType::bf16, 20).result, DType::f32);
  EXPECT_EQ(product_on(Backend::rocm, DType::bf16, 20).result, DType::bf16);
}

TEST(GpuArithmetic, MetalNeverQuantisesAnInput) {
  EXPECT_EQ(product_on(Backend::metal, DType::q4_0, 1), Rounding());
  EXPECT_EQ(product_on(Backend::metal, DType::q4_0, 512), Rounding{Rounding::f16});
  EXPECT_EQ(product_on(Backend::metal, DType::f32, 8), Rounding());
  EXPECT_EQ(product_on(Backend::metal, DType::f32, 9), Rounding{Rounding::f16});
  EXPECT_EQ(product_on(Backend::metal, DType::bf16, 9), Rounding{Rounding::bf16});
}

TEST(GpuArithmetic, VulkanSumsLargeBatchesInF16UnlessTheGraphForbidsIt) {
  EXPECT_EQ(product_on(Backend::vulkan, DType::f16, 4), Rounding());
  EXPECT_EQ(product_on(Backend::vulkan, DType::f16, 5), (Rounding{Rounding::f16, true}));
  EXPECT_EQ(product_on(Backend::vulkan, DType::f32, 5), Rounding{Rounding::f16});
  EXPECT_EQ(product_on(Backend::vulkan, DType::q8_0, 1), Rounding{Rounding::int8_32});
  GpuNode scores{.tokens = 2, .matrix = DType::f16, .stacked = true};
  EXPECT_TRUE(gpu_rounding(Backend::vulkan, scores).f16_sums);
  scores.wide_sums = true;
  EXPECT_EQ(gpu_rounding(Backend::vulkan, scores), Rounding{Rounding::f16});
}

TEST(GpuArithmetic, FlashAttentionGoesByTheCachesTypes) {
  const auto flash = [](Backend backend, DType cache) {
    return gpu_rounding(backend, {GpuNode::flash_attention, 1, cache, cache});
  };
  EXPECT_EQ(flash(Backend::cuda, DType::f16), (Rounding{Rounding::f16, true, DType::f16}));
  EXPECT_EQ(flash(Backend::cuda, DType::bf16), flash(Backend::cuda, DType::f16));
  EXPECT_EQ(flash(Backend::cuda, DType::q8_0).input, Rounding::int8_32);
  EXPECT_EQ(flash(Backend::vulkan, DType::q4_0).input, Rounding::int8_32);
  EXPECT_EQ(flash(Backend::metal, DType::q8_0), (Rounding{Rounding::f16, false, DType::f16}));
  EXPECT_EQ(flash(Backend::metal, DType::bf16), (Rounding{Rounding::bf16, true, DType::bf16}));
}

TEST(GpuArithmetic, ScansAreChunkedOnlyInLongBatches) {
  const auto scan = [](Backend backend, GpuNode::Operation operation, int tokens, int head) {
    return gpu_rounding(backend, {.operation = operation, .tokens = tokens, .head = head});
  };
  EXPECT_EQ(scan(Backend::cuda, GpuNode::delta_rule, 64, 128),
            (Rounding{.input = Rounding::tf32, .chunk = 16}));
  EXPECT_EQ(scan(Backend::cuda, GpuNode::delta_rule, 63, 128), Rounding());
  EXPECT_EQ(scan(Backend::vulkan, GpuNode::delta_rule, 64, 64), Rounding());
  EXPECT_EQ(scan(Backend::cuda, GpuNode::mamba2_scan, 129, 64).chunk, 256);
  EXPECT_EQ(scan(Backend::rocm, GpuNode::mamba2_scan, 129, 64), Rounding());
  EXPECT_EQ(scan(Backend::metal, GpuNode::mamba2_scan, 64, 64), Rounding{.chunk = 64});
}

TEST(GpuArithmetic, FunctionsAreApproximateOnlyUnderFastMath) {
  EXPECT_TRUE(gpu_rounding(Backend::cuda, {GpuNode::rope}).fast_sincos);
  EXPECT_TRUE(gpu_rounding(Backend::cuda, {GpuNode::tanh}).fast_tanh);
  EXPECT_EQ(gpu_rounding(Backend::rocm, {GpuNode::rope}), Rounding());
  EXPECT_EQ(gpu_rounding(Backend::metal, {GpuNode::tanh}), Rounding());
}

// The plugin runs only the largest batch, and relies on this.
TEST(GpuArithmetic, ALargerBatchCoversASmallerOneAndAnUnknownBackEndCoversAll) {
  for (const Backend backend : kKnownBackends) {
    for (int type = 0; type < kDTypeCount; ++type) {
      for (const int tokens : {1, 3, 4, 8, 63, 128}) {
        const auto matrix = static_cast<DType>(type);
        const Rounding small = product_on(backend, matrix, tokens);
        EXPECT_TRUE(covers(product_on(backend, matrix, tokens + 1), small)) << info(matrix).name << tokens;
        EXPECT_TRUE(covers(product_on(Backend::other, matrix, tokens), small)) << info(matrix).name << tokens;
      }
    }
  }
}

// docs/llama.cpp-gpu.md says how to run this without a GPU.
TEST_F(Llama, PassesOnAGpuWithAllOrSomeLayers) {
  const fs::path model = stored("qwen3_gguf");
  const std::string scenario =
      fmt::format("--scenario '{}'", write("short.json", R"({"repeat": "taps-off", "steps": [
      {"op": "eval", "tokens": [1, 2, 3, 4, 5, 6, 7, 8]}, {"op": "eval", "tokens": [9]}]})")
                                         .string());
  const Outcome all = run(model, scenario + " --engine-option gpu-layers=99");
  if (all.errors.find("finds no GPU") != std::string::npos) GTEST_SKIP() << "this llama.cpp finds no GPU";
  ASSERT_EQ(all.status, 0) << all.errors << all.report.dump(1);
  EXPECT_NE(all.report["engine"]["kernels"], "cpu");
  EXPECT_EQ(all.report["engine"]["precision"]["decode"]["stages"]["attn"]["activations"], "f16");

  // The head counts as a layer, so the GPU gets only the last of the three.
  const json some =
      expect_pass(model, scenario + " --engine-option gpu-layers=2").report["engine"]["precision"];
  EXPECT_EQ(some["decode"]["stages"]["attn"]["activations"], "f32");
  EXPECT_EQ(some["layers"]["2"]["decode"]["stages"]["attn"]["activations"], "f16");
}

}  // namespace
}  // namespace firstdiff::test
