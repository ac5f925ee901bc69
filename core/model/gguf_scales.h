// The scales that a GGUF file keeps in tensors of their own, as llama.cpp's converter writes them for NVFP4
// and FP8 checkpoints:
//   X.scale            multiplies X.weight: one value, or one for each expert of a stack
//   X.input_scale      with which the checkpoint wants the input of X quantised
//   attn_k.k_scale,
//   attn_v.v_scale     those of an FP8 cache
#pragma once

#include "core/formats/checkpoint.h"

namespace firstdiff::loader {

// Takes those tensors out of the file's list. Each weight that has any becomes one view of the scaled values.
// Throws InputError.
void join_gguf_scales(Checkpoint& file);

struct ScaledWeight {
  TensorView stored;
  std::vector<double> scales;  // one for each matrix
};

// What a view that join_gguf_scales made reads; null for any other.
const ScaledWeight* scaled_weight_of(const TensorView& view);

}  // namespace firstdiff::loader
