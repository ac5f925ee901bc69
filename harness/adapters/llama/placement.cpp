#include "harness/adapters/llama/placement.h"

#include <ggml-backend.h>

#include <cstdlib>

#include "core/error.h"
#include "harness/adapters/llama/graph.h"
#include "harness/adapters/llama/types.h"

namespace firstdiff::llama {
namespace {

// A node's result lies in the memory of the back end that computes it. Null for the CPU, whose memory may be
// pinned by a GPU, and for BLAS.
ggml_backend_dev_t gpu_of(const ggml_tensor& node) {
  if (!node.buffer || ggml_backend_buffer_is_host(node.buffer)) return nullptr;
  return ggml_backend_buft_get_device(ggml_backend_buffer_get_type(node.buffer));
}

// Empty for a tensor that is no weight. The scheduler calls its copy "CUDA0#output.weight#0".
std::string weight_name(const ggml_tensor& tensor) {
  constexpr std::string_view kSuffix = ".weight";
  const std::string_view name = tensor.name;
  const size_t suffix = name.find(kSuffix);
  if (suffix == std::string_view::npos) return {};
  const size_t start = name.rfind('#', suffix) + 1;
  return std::string(name.substr(start, suffix + kSuffix.size() - start));
}

// By name, since an older ggml.h lacks some enumerators.
bool is_named(const ggml_tensor& node, std::string_view operation) {
  return ggml_op_desc(&node) == operation;
}

std::optional<GpuNode> describe(const ggml_tensor& node, int tokens, int sequences) {
  const auto type = [&](int source) { return from_ggml(node.src[source]->type).value_or(DType::f32); };
  const auto head = [&](int source) { return static_cast<int>(node.src[source]->ne[0]); };
  if (node.op == GGML_OP_MUL_MAT || node.op == GGML_OP_MUL_MAT_ID) {
    const bool experts = node.op == GGML_OP_MUL_MAT_ID;
    // ggml_prec is 0 where the graph asks for nothing, and 20 or more where it allows f16.
    const int asked = node.op_params[0];
    return GpuNode{.tokens = std::max(tokens, experts ? 1 : static_cast<int>(node.ne[1])),
                   .matrix = type(0),
                   .experts = experts,
                   .stacked = !experts && (sequences > 1 || node.ne[2] * node.ne[3] > 1),
                   .wide_sums = asked > 0 && asked < 20};
  }
  if (node.op == GGML_OP_FLASH_ATTN_EXT) return GpuNode{GpuNode::flash_attention, tokens, type(1), type(2)};
  if (is_named(node, "GATED_DELTA_NET"))
    return GpuNode{.operation = GpuNode::delta_rule, .tokens = tokens, .head = head(2)};
  if (node.op == GGML_OP_SSM_SCAN && head(3) == 1)  // one decay for each head
    return GpuNode{.operation = GpuNode::mamba2_scan, .tokens = tokens, .head = head(1)};
  if (node.op == GGML_OP_ROPE) return GpuNode{GpuNode::rope};
  if (is_named(node, "TANH") || is_named(node, "GELU") || is_named(node, "GEGLU"))
    return GpuNode{GpuNode::tanh};
  return std::nullopt;
}

// Attention's own products take a view of the cache. Any other without a weight belongs to a scan.
Placement::Part part_of(const ggml_tensor& node, GpuNode::Operation operation) {
  if (operation == GpuNode::rope) return Placement::rope;
  if (operation == GpuNode::tanh) return Placement::tanh;
  const std::string_view matrix = node.src[0]->name;
  const bool reads_cache = matrix.find("cache_k_") != std::string_view::npos ||
                           std::string_view(node.name).starts_with("kq");  // kq and kqv
  return operation == GpuNode::flash_attention || reads_cache ? Placement::attention : Placement::scan;
}

bool has_feature(ggml_backend_reg_t backend, std::string_view name) {
  const auto list = reinterpret_cast<ggml_backend_get_features_t>(
      ggml_backend_reg_get_proc_address(backend, "ggml_backend_get_features"));
  for (const ggml_backend_feature* each = list ? list(backend) : nullptr; each && each->name; ++each) {
    if (each->name == name) return true;
  }
  return false;
}

void refuse_fp4_input(const ggml_tensor& node, ggml_backend_reg_t backend) {
  constexpr int kInputPrecision = 3, kEightBits = 30;  // among the node's parameters; GGML_PREC_Q8
  const char* forced = std::getenv("GGML_CUDA_MMQ_PREC");
  const std::string_view asked = forced ? forced : "auto";
  if (asked == "q8" || (asked == "auto" && node.op_params[kInputPrecision] == kEightBits)) return;
  if (!has_feature(backend, "BLACKWELL_NATIVE_FP4")) return;
  throw InputError("on this GPU, llama.cpp quantises the input of " + weight_name(*node.src[0]) +
                   " to four bits, which firstdiff cannot judge. Set GGML_CUDA_MMQ_PREC=q8");
}

}  // namespace

void Ran::add(const Ran& other) {
  on_cpu = on_cpu || other.on_cpu;
  if (!other.on_gpu) return;
  if (!on_gpu) on_gpu.emplace();
  on_gpu->widen(*other.on_gpu);
}

void Placement::see(const ggml_tensor& node, int layer, int tokens, int sequences) {
  if (is_named(node, "SOLVE_TRI"))
    solved_chunk = std::max(solved_chunk, static_cast<int>(node.src[0]->ne[0]));
  const std::optional<GpuNode> described = describe(node, tokens, sequences);
  if (!described || rotation_in(node)) return;  // a rotation has a kernel of its own, in f32

  Ran ran{.on_cpu = true};
  if (ggml_backend_dev_t device = gpu_of(node)) {
    ggml_backend_reg_t backend = ggml_backend_dev_backend_reg(device);
    if (may_take_fp4_input(*described)) refuse_fp4_input(node, backend);
    ran = {.on_gpu = gpu_rounding(backend_named(ggml_backend_reg_name(backend)), *described)};
    gpu = ggml_backend_dev_description(device);
  }
  const std::string weight = described->operation == GpuNode::product ? weight_name(*node.src[0]) : "";
  if (weight.empty())
    return parts[{in_head ? kNoLayer : layer, part_of(node, described->operation)}].add(ran);
  products[weight].add(ran);
  in_head = !weight.starts_with("blk.");
}

}  // namespace firstdiff::llama
