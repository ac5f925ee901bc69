// What ggml's GPU kernels round, as their source shows it. docs/llama.cpp-gpu.md names the file for each
// rule.
//
// A back end chooses among its kernels by the GPU's model, its driver and the build's flags, and tells nobody
// which it took. So each rule gives the coarsest arithmetic of all the kernels that it may take. Nothing here
// needs ggml or a GPU.
#pragma once

#include <string_view>

#include "core/dtype.h"

namespace firstdiff::llama {

enum class Backend { cuda, rocm, metal, vulkan, other };

// By the name under which ggml registers it.
Backend backend_named(std::string_view name);

// A node of the graph.
struct GpuNode {
  enum Operation { product, flash_attention, delta_rule, mamba2_scan, rope, tanh };  // a GELU has a tanh

  Operation operation = product;
  int tokens = 1;             // the rule covers every batch from 1 to so many
  DType matrix = DType::f32;  // of a product's weights, or of the keys
  DType values = DType::f32;  // of flash attention's
  bool experts = false;       // each token chooses its matrices
  bool stacked = false;       // a product for each of several heads or sequences
  bool wide_sums = false;     // the graph forbids a product to sum in f16
  int head = 0;               // the channels of a scan's head
};

struct Rounding {
  enum Input { f32, f16, tf32, bf16, int8_32, int8_64, int8_256, fp8 };  // from fine to coarse

  Input input = f32;  // of a product
  bool f16_sums = false;
  DType result = DType::f32;
  int chunk = 1;  // the tokens that a scan takes at once
  bool fast_sincos = false;
  bool fast_tanh = false;

  // Makes this cover `other` too.
  void widen(const Rounding& other);
  bool operator==(const Rounding&) const = default;
};

Rounding gpu_rounding(Backend backend, const GpuNode& node);

// Whether CUDA quantises this product's input to four bits, on a GPU that can multiply those.
bool may_take_fp4_input(const GpuNode& node);

}  // namespace firstdiff::llama
