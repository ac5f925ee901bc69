#include "core/formats/stored_array.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <numeric>

#include "core/error.h"
#include "core/platform/mapped_file.h"
#include "core/text.h"

namespace firstdiff {

namespace fs = std::filesystem;

StoredArray list_raw_f32(const fs::path& path) {
  const MappedFile file(path);
  const int64_t size = std::ssize(file.bytes());
  if (size % 4 != 0) throw InputError(path, fmt::format("{} bytes are not a whole number of float32", size));
  return {.name = path.stem(), .shape = {size / 4}, .extent = Extent::plain(0, size)};
}

Tensor read_array(const fs::path& path, const StoredArray& array) {
  const MappedFile file(path);
  Tensor tensor{array.dtype, array.shape};
  try {
    tensor.bytes = unpack(file.text(), array.extent, array.extent.size);
  } catch (const InputError& error) {
    throw InputError(path, fmt::format("tensor {}: {}", quote(array.name), error.what()));
  }
  tensor.bytes.erase(tensor.bytes.begin(), tensor.bytes.begin() + array.header_bytes);
  if (array.big_endian) {
    const int64_t size = byte_size(array.dtype, 1);
    for (auto at = tensor.bytes.begin(); at != tensor.bytes.end(); at += size) std::reverse(at, at + size);
  }
  if (!array.column_major) return tensor;
  std::ranges::reverse(tensor.shape);
  std::vector<int> reversed(tensor.shape.size());
  std::iota(reversed.rbegin(), reversed.rend(), 0);
  return transposed(std::move(tensor), reversed);
}

Tensor transposed(Tensor tensor, const std::vector<int>& order) {
  if (std::ranges::is_sorted(order)) return tensor;
  const int64_t size = byte_size(tensor.dtype, 1);
  Tensor result{tensor.dtype, {}, std::vector<std::byte>(tensor.bytes.size())};
  Shape strides;  // in bytes of `tensor`, by axis of the result
  for (const int axis : order) {
    result.shape.push_back(tensor.shape[axis]);
    strides.push_back(size * element_count({tensor.shape.begin() + axis + 1, tensor.shape.end()}));
  }
  Shape index(order.size());
  int64_t from = 0;
  for (size_t to = 0; to < result.bytes.size(); to += size) {
    std::memcpy(&result.bytes[to], &tensor.bytes[from], size);
    for (size_t axis = order.size(); axis-- > 0;) {
      from += strides[axis];
      if (++index[axis] < result.shape[axis]) break;
      from -= strides[axis] * index[axis];
      index[axis] = 0;
    }
  }
  return result;
}

}  // namespace firstdiff
