// The members, each after a local header; then a directory of them; then a record that locates the directory.
#include "core/formats/zip.h"

#include <fmt/format.h>

#define ZLIB_CONST
#include <zlib.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <new>

#include "core/error.h"
#include "core/formats/limits.h"
#include "core/interrupt.h"
#include "core/text.h"

namespace firstdiff {
namespace {

constexpr std::string_view kLocal = "PK\3\4", kEntry = "PK\1\2", kEnd = "PK\5\6";
constexpr std::string_view kLocator64 = "PK\6\7", kEnd64 = "PK\6\6";
constexpr size_t kLocalBytes = 30, kEntryBytes = 46, kEndBytes = 22, kLocator64Bytes = 20, kEnd64Bytes = 56;
constexpr size_t kLongestComment = 0xffff;
constexpr uint64_t kSeeExtraField = 0xffffffff;
constexpr uint64_t kBestRatio = 1032;  // deflate spends at least 2 bits on 258 bytes

std::string_view slice(std::string_view bytes, uint64_t offset, uint64_t size) {
  if (offset > bytes.size() || size > bytes.size() - offset) {
    throw InputError(fmt::format("truncated or damaged: {} bytes are wanted at byte {} of {}", size, offset,
                                 bytes.size()));
  }
  return bytes.substr(offset, size);
}

uint64_t number(std::string_view bytes, uint64_t offset, size_t size) {
  uint64_t value = 0;
  std::memcpy(&value, slice(bytes, offset, size).data(), size);
  return value;
}

std::string_view record(std::string_view file, uint64_t offset, std::string_view signature, size_t size) {
  const std::string_view bytes = slice(file, offset, size);
  if (!bytes.starts_with(signature))
    throw InputError(fmt::format("damaged: no zip record at byte {}", offset));
  return bytes;
}

struct Directory {
  uint64_t members, offset, size;
};

Directory find_directory(std::string_view file) {
  const size_t tail = file.size() - std::min(file.size(), kEndBytes + kLongestComment);
  const size_t found = file.substr(tail).rfind(kEnd);
  if (found == std::string_view::npos) {
    throw InputError(file.starts_with(kLocal) ? "truncated: the zip directory is missing" : "not a zip file");
  }
  const size_t end = tail + found;
  if (end >= kLocator64Bytes && file.substr(end - kLocator64Bytes).starts_with(kLocator64)) {
    const std::string_view wide =
        record(file, number(file, end - kLocator64Bytes + 8, 8), kEnd64, kEnd64Bytes);
    return {number(wide, 32, 8), number(wide, 48, 8), number(wide, 40, 8)};
  }
  return {number(file, end + 10, 2), number(file, end + 16, 4), number(file, end + 12, 4)};
}

// The extra field that holds, in order, those of a member's numbers that 32 bits cannot.
std::string_view wide_numbers(std::string_view extra) {
  while (extra.size() >= 4) {
    const std::string_view field = slice(extra, 4, number(extra, 2, 2));
    if (number(extra, 0, 2) == 1) return field;
    extra.remove_prefix(4 + field.size());
  }
  return {};
}

Extent extent_of(std::string_view file, std::string_view entry, std::string_view extra) {
  const uint64_t flags = number(entry, 8, 2), method = number(entry, 10, 2);
  if ((flags & 1) != 0) throw InputError("it is encrypted");
  if (method != 0 && method != Z_DEFLATED) {
    throw InputError(fmt::format("compression method {} is neither stored nor deflate", method));
  }
  uint64_t size = number(entry, 24, 4), packed = number(entry, 20, 4), offset = number(entry, 42, 4);
  std::string_view wide = wide_numbers(extra);
  for (uint64_t* value : {&size, &packed, &offset}) {
    if (*value != kSeeExtraField) continue;
    *value = number(wide, 0, 8);
    wide.remove_prefix(8);
  }
  const std::string_view local = record(file, offset, kLocal, kLocalBytes);
  offset += kLocalBytes + number(local, 26, 2) + number(local, 28, 2);
  slice(file, offset, packed);
  if (method == 0 ? size != packed : size / kBestRatio > packed) {
    throw InputError(fmt::format("damaged: {} bytes cannot unpack to {}", packed, size));
  }
  return {static_cast<int64_t>(offset), static_cast<int64_t>(packed), static_cast<int64_t>(size), method != 0,
          static_cast<uint32_t>(number(entry, 16, 4))};
}

// The result grows as the data comes, so a size that is only claimed costs no memory.
std::vector<std::byte> inflated(std::string_view packed, size_t count) {
  constexpr size_t kChunk = 1 << 20;
  z_stream stream{};
  if (inflateInit2(&stream, -MAX_WBITS) != Z_OK) throw std::bad_alloc();
  const std::unique_ptr<z_stream, int (*)(z_stream*)> end(&stream, inflateEnd);
  std::vector<std::byte> out;
  while (stream.total_out < count) {
    poll_interrupt();
    out.resize(std::min(count, stream.total_out + kChunk));
    stream.next_out = reinterpret_cast<Bytef*>(out.data()) + stream.total_out;
    stream.avail_out = out.size() - stream.total_out;
    stream.next_in = reinterpret_cast<const Bytef*>(packed.data()) + stream.total_in;
    stream.avail_in = std::min(kChunk, packed.size() - stream.total_in);
    if (inflate(&stream, Z_NO_FLUSH) != Z_OK && stream.total_out < count) {
      throw InputError(fmt::format("damaged: {}", stream.msg ? stream.msg : "the deflated data ends early"));
    }
  }
  return out;
}

}  // namespace

std::vector<ZipMember> list_zip(std::string_view file) {
  const Directory directory = find_directory(file);
  if (directory.members > limits::kTensors) {
    throw InputError(fmt::format("{} members are over the limit of {}", directory.members, limits::kTensors));
  }
  std::vector<ZipMember> members;
  uint64_t at = directory.offset;
  while (members.size() < directory.members) {
    const std::string_view entry = record(file, at, kEntry, kEntryBytes);
    const std::string_view name = slice(file, at + kEntryBytes, number(entry, 28, 2));
    const std::string_view extra = slice(file, at + kEntryBytes + name.size(), number(entry, 30, 2));
    at += kEntryBytes + name.size() + extra.size() + number(entry, 32, 2);
    try {
      if (name.size() > limits::kNameBytes) {
        throw InputError(fmt::format("its name is over the limit of {} bytes", limits::kNameBytes));
      }
      members.push_back({std::string(name), extent_of(file, entry, extra)});
    } catch (const InputError& error) {
      throw InputError(fmt::format("member {}: {}", quote(name), error.what()));
    }
  }
  if (at - directory.offset != directory.size) {
    throw InputError(fmt::format("damaged: the zip directory does not hold {} members", members.size()));
  }
  return members;
}

std::vector<std::byte> unpack(std::string_view file, const Extent& extent, int64_t count) {
  const std::string_view packed = slice(file, extent.offset, extent.packed_size);
  count = std::min(count, extent.size);
  const auto* first = reinterpret_cast<const std::byte*>(packed.data());
  std::vector<std::byte> bytes =
      extent.deflated ? inflated(packed, count) : std::vector(first, first + count);
  if (count == extent.size && extent.crc &&
      *extent.crc != crc32_z(0, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size())) {
    throw InputError("damaged: the checksum is wrong");
  }
  return bytes;
}

}  // namespace firstdiff
