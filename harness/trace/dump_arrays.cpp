#include "harness/trace/dump_arrays.h"

#include <fmt/format.h>
#include <zlib.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "core/interrupt.h"
#include "core/platform/mapped_file.h"
#include "core/text.h"

namespace firstdiff {
namespace {

constexpr size_t kInflatedBytesKept = 256 << 20;

// Values in row-major order, from an array that has its first index fastest.
void gather_columns(const StoredArray& array, const std::byte* stored, int64_t first,
                    std::span<std::byte> into) {
  const Shape& shape = array.shape;
  const int64_t size = byte_size(array.dtype, 1);
  Shape strides(shape.size()), index(shape.size());
  for (size_t axis = 0; axis < shape.size(); ++axis)
    strides[axis] = axis == 0 ? size : strides[axis - 1] * shape[axis - 1];
  int64_t from = 0;
  for (size_t axis = shape.size(); axis-- > 0; first /= shape[axis]) {
    index[axis] = first % shape[axis];
    from += index[axis] * strides[axis];
  }
  for (size_t to = 0; to < into.size(); to += size) {
    std::memcpy(&into[to], stored + from, size);
    for (size_t axis = shape.size(); axis-- > 0;) {
      from += strides[axis];
      if (++index[axis] < shape[axis]) break;
      from -= strides[axis] * std::exchange(index[axis], 0);
    }
  }
}

}  // namespace

class DumpArrays::Mapper : public SentTrace::Reader {
 public:
  explicit Mapper(const DumpArrays& arrays) : of_(arrays) {}

  TensorView values(size_t index, int64_t first, int64_t count) override {
    const StoredArray& array = of_.entries_[index].array;
    if (count == 0) return {array.dtype, {0}};
    const int64_t size = byte_size(array.dtype, 1);
    const std::span<const std::byte> stored = open(index, count == element_count(array.shape));
    const auto run = stored.subspan(first * size, count * size);
    if (array.extent.deflated || (!array.column_major && !array.big_endian))
      return {array.dtype, {count}, run};
    ordered_.resize(run.size());
    if (array.column_major) {
      gather_columns(array, stored.data(), first, ordered_);
    } else {
      std::ranges::copy(run, ordered_.begin());
    }
    for (auto at = ordered_.begin(); array.big_endian && at != ordered_.end(); at += size)
      std::reverse(at, at + size);
    return {array.dtype, {count}, ordered_};
  }

 private:
  struct Opened {
    size_t index = SIZE_MAX;
    std::shared_ptr<const void> owner;
    std::span<const std::byte> values;
  };

  // Two stay open, since a cache is compared with the step before.
  std::span<const std::byte> open(size_t index, bool whole) {
    if (opened_[0].index != index) std::swap(opened_[0], opened_[1]);
    if (opened_[0].index == index) return opened_[0].values;
    opened_[0] = {};
    const StoredArray& array = of_.entries_[index].array;
    if (array.extent.deflated) {
      const auto tensor = of_.inflated(index, !whole);
      opened_[0] = {index, tensor, tensor->bytes};
    } else {
      const auto file = std::make_shared<MappedFile>(of_.file(index));
      if (std::ssize(file->bytes()) - array.extent.offset < array.extent.size)
        throw InputError(of_.file(index),
                         fmt::format("tensor {}: the file ends too soon", quote(array.name)));
      const auto member = file->bytes().subspan(array.extent.offset, array.extent.size);
      if (array.extent.crc) of_.verify(index, member);
      opened_[0] = {index, file, member.subspan(array.header_bytes)};
    }
    return opened_[0].values;
  }

  const DumpArrays& of_;
  std::array<Opened, 2> opened_;
  std::vector<std::byte> ordered_;
};

std::unique_ptr<SentTrace::Reader> DumpArrays::reader() const { return std::make_unique<Mapper>(*this); }

void DumpArrays::verify(size_t array, std::span<const std::byte> member) const {
  constexpr size_t kBytesBetweenPolls = 16 << 20;
  if (const std::lock_guard lock(mutex_); verified_.contains(array)) return;
  uLong crc = 0;
  for (size_t at = 0; at < member.size(); at += kBytesBetweenPolls) {
    poll_interrupt();
    crc = crc32_z(crc, reinterpret_cast<const Bytef*>(&member[at]),
                  std::min(kBytesBetweenPolls, member.size() - at));
  }
  if (crc != entries_[array].array.extent.crc)
    throw InputError(file(array),
                     fmt::format("tensor {}: damaged: the checksum is wrong", quote(name(array))));
  const std::lock_guard lock(mutex_);
  verified_.insert(array);
}

std::shared_ptr<const Tensor> DumpArrays::inflated(size_t array, bool keep) const {
  std::unique_lock lock(mutex_);
  for (const auto& [index, tensor] : inflated_) {
    if (index == array) return tensor;
  }
  lock.unlock();
  auto tensor = std::make_shared<const Tensor>(read_array(file(array), entries_[array].array));
  if (!keep) return tensor;
  lock.lock();
  inflated_.emplace_front(array, tensor);
  size_t kept = 1, bytes = tensor->bytes.size();
  while (kept < inflated_.size() && (bytes += inflated_[kept].second->bytes.size()) <= kInflatedBytesKept)
    ++kept;
  inflated_.resize(kept);
  return tensor;
}

}  // namespace firstdiff
