#pragma once

#include <memory>

#include "core/model/model.h"

namespace firstdiff {

// A Hugging Face folder, a GGUF file or a preset. A preset is written to a temporary folder, where an engine
// can load it, for as long as the Model lives.
Model open_model(const std::string& name);

}  // namespace firstdiff
