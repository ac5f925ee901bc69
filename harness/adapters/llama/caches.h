// How llama.cpp stores each cache: its type, and what it does to keys and values before it quantises them.
#pragma once

#include <map>

#include "harness/adapters/llama/saved_state.h"
#include "harness/adapters/llama/settings.h"

namespace firstdiff::llama {

struct CacheForm {
  DType type = DType::f32;
  int rotation = 0;  // the size of its Walsh-Hadamard matrix, if it has one
  double scale = 1;  // by which the values are divided
};
using CacheForms = std::map<TensorId, CacheForm>;

// Of each cache in the table, without the rotations, which only the graph shows. Throws InputError if a block
// of a quantised cache would span two heads.
CacheForms cache_forms(const Model& model, const Schema& table, const Settings& settings);

// Turns the stored values of the caches into the model's, by undoing their rotations and scales.
void restore_caches(States& states, const CacheForms& forms);

}  // namespace firstdiff::llama
