// A graph names its operations, and only their kernels say how they compute. These ask the CPU back end, or
// run its kernel on an input that tells the known ways apart. llama.cpp's back ends must be loaded.
#pragma once

#include <ggml.h>

namespace firstdiff::llama {

// The type to which a product converts its input, by that of its weights or its cache. The kernels for
// repacked weights take the same.
ggml_type input_type_for(ggml_type weights);

// ggml_l2_norm divides by max(‖x‖, ε), not by √(‖x‖² + ε).
bool l2_norm_has_floor();

// Flash attention keeps its running sum of f16 values in f16, not in f32.
bool flash_attention_sums_in_f16();

// GELU is looked up in a table, whose index and entries are in f16.
bool gelu_is_tabulated();

}  // namespace firstdiff::llama
