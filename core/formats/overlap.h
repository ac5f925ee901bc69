#pragma once

#include <algorithm>
#include <filesystem>
#include <span>
#include <string_view>
#include <vector>

#include "core/error.h"
#include "core/text.h"

namespace firstdiff {

struct NamedBytes {
  std::string_view name;
  std::span<const std::byte> bytes;
};

// Two tensors of one file that share bytes mean a damaged offset, which would otherwise load quietly.
inline void refuse_overlap(const std::filesystem::path& file, std::vector<NamedBytes> tensors) {
  std::erase_if(tensors, [](const NamedBytes& tensor) { return tensor.bytes.empty(); });
  std::ranges::sort(tensors, {}, [](const NamedBytes& tensor) { return tensor.bytes.data(); });
  for (size_t i = 1; i < tensors.size(); ++i) {
    const NamedBytes &before = tensors[i - 1], &after = tensors[i];
    if (before.bytes.data() + before.bytes.size() > after.bytes.data()) {
      throw InputError(file, "tensors " + quote(before.name) + " and " + quote(after.name) + " overlap");
    }
  }
}

}  // namespace firstdiff
