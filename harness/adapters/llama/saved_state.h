// Reads a sequence's states out of the bytes that llama.cpp saves for it.
//
// The cache tensors themselves do not say which cell is whose, and a fork shares cells until they are
// written. The saved form is llama.cpp's own account of what a sequence holds, on any device.
#pragma once

#include <map>
#include <span>

#include "core/model/model.h"
#include "core/schema.h"

namespace firstdiff::llama {

using States = std::map<TensorId, Tensor>;

// What differs in the saved form between releases and between models. The bytes carry no version.
struct SavedLayout {
  int cell_fields = 0;  // after a cell's position: an x and a y under multi-axis RoPE, then perhaps its token
  bool rotations = false;   // the cache says by what size of Hadamard matrix it rotates keys and values
  bool two_caches = false;  // the layers with a window have a cache of their own, after the others'
  bool latent = false;      // latent attention keeps the latent vector and the rotary key, and no values
  bool transposed = false;  // recurrent matrices lie the other way round. b7880 has the delta net's so
};

// The layout that accounts for every byte. With three tokens in the sequence, no two layouts have the same
// length. Throws AdapterError if there is none.
SavedLayout find_layout(std::span<const std::byte> saved, const Model& model, const Schema& table);

// With the table's shapes. A quantised cache is decoded to f32. A sequence with no tokens has caches of no
// rows, and no other state. A cache with a window has only its last positions. Throws AdapterError if the
// bytes have another layout, and std::runtime_error if the cells contradict each other.
States read_saved_state(std::span<const std::byte> saved, const Model& model, const Schema& table,
                        SavedLayout layout);

}  // namespace firstdiff::llama
