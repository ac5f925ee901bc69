#pragma once

#include <string>

#include "core/model/model.h"
#include "harness/adapters/llama/caches.h"

namespace firstdiff::llama {

// The `precision` object for what ggml's CPU kernels do with this model under these settings.
std::string declare_arithmetic(const Model& model, const Settings& settings, const CacheForms& caches);

}  // namespace firstdiff::llama
