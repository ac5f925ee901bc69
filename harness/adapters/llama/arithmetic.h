#pragma once

#include <string>

#include "core/model/model.h"
#include "harness/adapters/llama/caches.h"
#include "harness/adapters/llama/placement.h"

namespace firstdiff::llama {

// The `precision` object for what ggml's kernels do with this model under these settings.
std::string declare_arithmetic(const Model& model, const Schema& table, const Settings& settings,
                               const CacheForms& caches, const Placements& placements);

}  // namespace firstdiff::llama
