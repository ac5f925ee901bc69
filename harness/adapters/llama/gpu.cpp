#include "harness/adapters/llama/gpu.h"

#include <algorithm>

namespace firstdiff::llama {
namespace {

constexpr int kCudaVectorTokens = 8;  // up to so many tokens, a product has kernels for vectors
constexpr int kCudaF32VectorTokens = 3, kMetalVectorTokens = 8, kVulkanVectorTokens = 4;

Rounding cuda_product(const GpuNode& node, bool amd) {
  const bool is_large = node.tokens > kCudaVectorTokens;
  // On some AMD GPUs, a product in bf16 also has its result in bf16.
  const Rounding in_bf16{.input = Rounding::bf16, .result = amd ? DType::bf16 : DType::f32};
  if (node.matrix == DType::f32)
    return {.input = node.tokens > kCudaF32VectorTokens || node.experts ? Rounding::tf32 : Rounding::f32};
  if (node.matrix == DType::bf16) return in_bf16;
  if (node.matrix == DType::f16) return node.wide_sums ? in_bf16 : Rounding{Rounding::f16, true};

  // Most GPUs quantise the input of a large batch too. The others dequantise the weights, for cuBLAS.
  Rounding rounding{.f16_sums = is_large && !node.wide_sums};
  if (is_large && node.wide_sums) rounding = in_bf16;
  if (node.matrix == DType::f8_e4m3) {
    if (is_large) rounding.input = Rounding::fp8;
  } else {
    rounding.input = node.matrix == DType::q2_k && node.tokens > 1 ? Rounding::int8_64 : Rounding::int8_32;
  }
  return rounding;
}

// Metal never quantises an input, and sums in f32. Its kernels for a few tokens dequantise through f16.
Rounding metal_product(const GpuNode& node) {
  if (node.tokens <= (is_quantised(node.matrix) ? 1 : kMetalVectorTokens)) return {};
  return {.input = node.matrix == DType::bf16 ? Rounding::bf16 : Rounding::f16};
}

Rounding vulkan_product(const GpuNode& node) {
  const bool is_large = node.tokens > (node.stacked ? 1 : kVulkanVectorTokens);
  Rounding rounding{.f16_sums = is_large && !node.wide_sums && node.matrix != DType::f32 &&
                                node.matrix != DType::bf16};
  if (is_quantised(node.matrix)) {
    rounding.input = Rounding::int8_32;
  } else if (is_large || node.stacked) {  // an input with gaps is first copied, which may narrow it
    rounding.input = node.matrix == DType::bf16 ? Rounding::bf16 : Rounding::f16;
  }
  return rounding;
}

// The result's type stands for what a kernel keeps in 16 bits on the way: keys and values that it has
// converted, and the softmax weights.
Rounding flash_attention(Backend backend, const GpuNode& node) {
  const bool has_bf16 = node.matrix == DType::bf16 || node.values == DType::bf16;
  const bool is_cuda = backend == Backend::cuda || backend == Backend::rocm;
  const bool in_bf16 = has_bf16 && !is_cuda;  // CUDA converts it to f16
  const bool has_blocks = is_quantised(node.matrix) && node.matrix != DType::f8_e4m3;
  return {.input = has_blocks && backend != Backend::metal ? Rounding::int8_32
                   : in_bf16                               ? Rounding::bf16
                                                           : Rounding::f16,
          .f16_sums = backend != Backend::metal || has_bf16,
          .result = in_bf16 ? DType::bf16 : DType::f16};
}

// The chunked kernels split each factor into two bf16 values. tf32 is the finest format that covers that.
Rounding delta_rule(Backend backend, const GpuNode& node) {
  if (backend == Backend::metal || node.head != 128 || node.tokens < 64) return {};
  return {.input = Rounding::tf32, .chunk = 16};
}

Rounding mamba2_scan(Backend backend, const GpuNode& node) {
  if (backend == Backend::cuda && node.tokens > 128) return {.input = Rounding::tf32, .chunk = 256};
  if (backend == Backend::metal && node.head == 64 && node.tokens >= 64) return {.chunk = 64};
  return {};
}

}  // namespace

Backend backend_named(std::string_view name) {
  if (name == "CUDA") return Backend::cuda;
  if (name == "ROCm") return Backend::rocm;
  if (name == "MTL" || name == "Metal") return Backend::metal;
  return name == "Vulkan" ? Backend::vulkan : Backend::other;
}

void Rounding::widen(const Rounding& other) {
  input = std::max(input, other.input);
  f16_sums = f16_sums || other.f16_sums;
  if (result == DType::f32 || other.result == DType::bf16) result = other.result;
  chunk = std::max(chunk, other.chunk);
  fast_sincos = fast_sincos || other.fast_sincos;
  fast_tanh = fast_tanh || other.fast_tanh;
}

Rounding gpu_rounding(Backend backend, const GpuNode& node) {
  if (backend == Backend::other) {
    Rounding widest;
    for (const Backend known : {Backend::cuda, Backend::rocm, Backend::metal, Backend::vulkan})
      widest.widen(gpu_rounding(known, node));
    return widest;
  }
  switch (node.operation) {
    case GpuNode::product:
      if (backend == Backend::metal) return metal_product(node);
      return backend == Backend::vulkan ? vulkan_product(node) : cuda_product(node, backend == Backend::rocm);
    case GpuNode::flash_attention:
      return flash_attention(backend, node);
    case GpuNode::delta_rule:
      return delta_rule(backend, node);
    case GpuNode::mamba2_scan:
      return mamba2_scan(backend, node);
    case GpuNode::rope:
      return {.fast_sincos = backend != Backend::rocm};
    case GpuNode::tanh:
      // Vulkan makes it from exp, so its error near zero is absolute and far above one rounding.
      return {.fast_tanh = backend == Backend::cuda || backend == Backend::vulkan};
  }
  return {};
}

bool may_take_fp4_input(const GpuNode& node) {
  return node.operation == GpuNode::product && node.tokens > 1 &&
         (node.matrix == DType::mxfp4 || node.matrix == DType::nvfp4);
}

}  // namespace firstdiff::llama
