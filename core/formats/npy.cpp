// NumPy's files. A .npy is a magic string, a version, a length, a Python dict of that length, and the values.
// A .npz is a zip of them.
#include <fmt/format.h>

#include <charconv>
#include <cstring>
#include <set>
#include <utility>

#include "core/error.h"
#include "core/formats/limits.h"
#include "core/formats/stored_array.h"
#include "core/platform/mapped_file.h"
#include "core/text.h"

namespace firstdiff {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kMagic = "\x93NUMPY", kSuffix = ".npy";
constexpr size_t kHeaderLimit = 65'535;

// {'descr': '<f4', 'fortran_order': False, 'shape': (3, 128), }
class HeaderParser {
 public:
  explicit HeaderParser(std::string_view text) : whole_(text), rest_(text) {}

  StoredArray parse() {
    StoredArray array;
    std::set<std::string_view> keys;
    expect("{");
    while (!take("}")) {
      const std::string_view key = string();
      if (!keys.insert(key).second) fail();
      expect(":");
      if (key == "descr") {
        set_type(take("[") ? "record" : string(), array);
        if (!array.unreadable_type.empty()) return array;
      } else if (key == "fortran_order") {
        array.column_major = take("True");
        if (!array.column_major) expect("False");
      } else if (key == "shape") {
        array.shape = shape();
      } else {
        fail();
      }
      take(",");
    }
    if (keys.size() != 3) fail();
    return array;
  }

 private:
  static void set_type(std::string_view type, StoredArray& array) {
    constexpr std::pair<std::string_view, DType> kTypes[] = {
        {"f2", DType::f16}, {"f4", DType::f32}, {"f8", DType::f64}};
    for (const auto& [code, dtype] : kTypes) {
      if (type.size() != 3 || !type.ends_with(code) || type.find_first_of("<>=|") != 0) continue;
      array.dtype = dtype;
      array.big_endian = type[0] == '>';
      return;
    }
    array.unreadable_type = type == "|O" ? "object (pickled)" : quote(type);
  }

  [[noreturn]] void fail() const {
    const std::string_view unpadded = whole_.substr(0, whole_.find_last_not_of(" \n") + 1);
    throw InputError("cannot read the .npy header " + quote(unpadded));
  }

  void skip_spaces() { rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size())); }

  bool take(std::string_view word) {
    skip_spaces();
    if (!rest_.starts_with(word)) return false;
    rest_.remove_prefix(word.size());
    return true;
  }

  void expect(std::string_view word) {
    if (!take(word)) fail();
  }

  std::string_view string() {
    const char mark = take("\"") ? '"' : '\'';
    if (mark == '\'') expect("'");
    const size_t end = rest_.find(mark);
    if (end == std::string_view::npos) fail();
    const std::string_view text = rest_.substr(0, end);
    rest_.remove_prefix(end + 1);
    return text;
  }

  Shape shape() {
    Shape sizes;
    expect("(");
    while (!take(")")) {
      if (sizes.size() == limits::kRank) {
        throw InputError(fmt::format("the rank is over the limit of {}", limits::kRank));
      }
      int64_t size = 0;
      const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), size);
      if (error != std::errc() || size < 0) fail();
      rest_.remove_prefix(end - rest_.data());
      sizes.push_back(size);
      take(",");
    }
    if (!limits::is_countable(sizes)) throw InputError("too many elements: " + to_string(sizes));
    return sizes;
  }

  std::string_view whole_, rest_;
};

// Errors name only the cause.
StoredArray describe(std::string_view file, const Extent& extent, std::string_view name) {
  const auto first = [&](size_t count) {
    const std::vector<std::byte> bytes = unpack(file, extent, static_cast<int64_t>(count));
    if (bytes.size() < count) {
      throw InputError(fmt::format("truncated: {} bytes cannot hold the .npy header", bytes.size()));
    }
    return std::string(reinterpret_cast<const char*>(bytes.data()), count);
  };
  const std::string lead = first(12);
  if (!lead.starts_with(kMagic)) throw InputError("not a .npy file: it does not start with \\x93NUMPY");
  const int version = static_cast<unsigned char>(lead[6]);
  if (version < 1 || version > 3) {
    throw InputError(fmt::format(".npy version {} is not known; this release reads 1 to 3", version));
  }
  const size_t start = version == 1 ? 10 : 12;
  uint32_t length = 0;
  std::memcpy(&length, &lead[8], start - 8);
  if (length > kHeaderLimit) {
    throw InputError(fmt::format("a header of {} bytes is over the limit of {}", length, kHeaderLimit));
  }

  StoredArray array = HeaderParser(first(start + length).substr(start)).parse();
  array.name = name;
  if (!array.unreadable_type.empty()) return array;
  array.header_bytes = static_cast<int64_t>(start + length);
  const int64_t needed = byte_size(array.dtype, element_count(array.shape));
  if (const int64_t held = extent.size - array.header_bytes; held != needed) {
    throw InputError(fmt::format("{}it has {} bytes of values, but {} {} needs {}",
                                 held < needed ? "truncated: " : "", held, info(array.dtype).name,
                                 to_string(array.shape), needed));
  }
  // A member of a zip is read whole, for its checksum.
  array.extent = extent.crc ? extent : Extent::plain(std::exchange(array.header_bytes, 0), needed);
  return array;
}

StoredArray describe_member(std::string_view file, const ZipMember& member) {
  std::string_view name = member.name;
  if (name.ends_with(kSuffix)) name.remove_suffix(kSuffix.size());
  try {
    return describe(file, member.extent, name);
  } catch (const InputError& error) {
    throw InputError(fmt::format("member {}: {}", quote(member.name), error.what()));
  }
}

}  // namespace

StoredArray list_npy(const fs::path& path) {
  const MappedFile file(path);
  try {
    return describe(file.text(), Extent::plain(0, std::ssize(file.text())), path.stem().string());
  } catch (const InputError& error) {
    throw InputError(path, error.what());
  }
}

std::vector<StoredArray> list_npz(const fs::path& path) {
  const MappedFile file(path);
  try {
    std::vector<StoredArray> arrays;
    for (const ZipMember& member : list_zip(file.text()))
      arrays.push_back(describe_member(file.text(), member));
    return arrays;
  } catch (const InputError& error) {
    throw InputError(path, error.what());
  }
}

}  // namespace firstdiff
