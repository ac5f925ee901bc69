// Our types and ggml's. They are matched by name, since an older ggml.h lacks some enumerators.
#pragma once

#include <ggml.h>

#include <optional>

#include "core/dtype.h"

namespace firstdiff::llama {

// Nothing if this ggml does not have the type.
std::optional<ggml_type> to_ggml(DType dtype);
// Nothing for a number that is no type, or is none of ours.
std::optional<DType> from_ggml(uint32_t number);

}  // namespace firstdiff::llama
