// As much of the zip format as .npz files use: stored and deflated members, with 64-bit sizes.
// Errors are InputError and name only the cause.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace firstdiff {

// A run of a file's bytes.
struct Extent {
  int64_t offset = 0;
  int64_t packed_size = 0;
  int64_t size = 0;  // once unpacked
  bool deflated = false;
  std::optional<uint32_t> crc;

  static Extent plain(int64_t offset, int64_t size) { return {offset, size, size}; }
};

struct ZipMember {
  std::string name;
  Extent extent;
};

std::vector<ZipMember> list_zip(std::string_view file);

// The first `count` unpacked bytes, or all if there are fewer. Unpacking all also verifies the checksum.
std::vector<std::byte> unpack(std::string_view file, const Extent& extent, int64_t count);

}  // namespace firstdiff
