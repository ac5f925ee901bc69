#include "harness/adapters/llama/types.h"

#include <algorithm>
#include <cctype>

namespace firstdiff::llama {

std::optional<ggml_type> to_ggml(DType dtype) {
  for (uint32_t number = 0; number < GGML_TYPE_COUNT; ++number) {
    if (from_ggml(number) == dtype) return static_cast<ggml_type>(number);
  }
  return std::nullopt;
}

std::optional<DType> from_ggml(uint32_t number) {
  const char* name = number < GGML_TYPE_COUNT ? ggml_type_name(static_cast<ggml_type>(number)) : nullptr;
  const auto lower = [](unsigned char c) { return std::tolower(c); };
  for (int i = 0; name && i < kDTypeCount; ++i) {
    const auto dtype = static_cast<DType>(i);
    if (std::ranges::equal(std::string_view(name), info(dtype).name, {}, lower, lower)) return dtype;
  }
  return std::nullopt;
}

}  // namespace firstdiff::llama
