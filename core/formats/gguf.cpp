// "GGUF", u32 version, u64 tensor count, u64 key count, the keys, the tensor records, then aligned data.
#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/formats/checkpoint.h"
#include "core/formats/limits.h"
#include "core/formats/overlap.h"
#include "core/platform/mapped_file.h"
#include "core/text.h"

namespace firstdiff {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

enum class ValueType : uint32_t { u8, i8, u16, i16, u32, i32, f32, boolean, string, array, u64, i64, f64 };

std::optional<DType> dtype_of(uint32_t ggml_type) {
  static const std::map<uint32_t, DType> kTypes{
      {0, DType::f32},      {1, DType::f16},     {2, DType::q4_0},     {3, DType::q4_1},
      {6, DType::q5_0},     {7, DType::q5_1},    {8, DType::q8_0},     {10, DType::q2_k},
      {11, DType::q3_k},    {12, DType::q4_k},   {13, DType::q5_k},    {14, DType::q6_k},
      {16, DType::iq2_xxs}, {17, DType::iq2_xs}, {18, DType::iq3_xxs}, {19, DType::iq1_s},
      {20, DType::iq4_nl},  {21, DType::iq3_s},  {22, DType::iq2_s},   {23, DType::iq4_xs},
      {28, DType::f64},     {29, DType::iq1_m},  {30, DType::bf16},    {34, DType::tq1_0},
      {35, DType::tq2_0},   {39, DType::mxfp4},  {40, DType::nvfp4},   {41, DType::q1_0},
      {42, DType::q2_0},    {43, DType::f8_e4m3}};
  const auto found = kTypes.find(ggml_type);
  return found == kTypes.end() ? std::nullopt : std::optional(found->second);
}

std::string unreadable_name(uint32_t ggml_type) {
  // llama.cpp keeps the first two for activations, and no weight is an integer.
  static const std::map<uint32_t, const char*> kNames{{9, "Q8_1"}, {15, "Q8_K"}, {24, "I8"},
                                                      {25, "I16"}, {26, "I32"},  {27, "I64"}};
  const auto found = kNames.find(ggml_type);
  return found == kNames.end() ? fmt::format("number {}", ggml_type) : found->second;
}

// Reads the header front to back, and never past the end of the file.
class Cursor {
 public:
  // `whole` keeps long arrays, and strings as they are. Otherwise a string is cut, and safe for a message.
  Cursor(const fs::path& path, std::string_view file, bool whole = false)
      : path_(path), file_(file), whole_(whole) {}

  [[noreturn]] void fail(const std::string& cause) const { throw InputError(path_, cause); }
  size_t position() const { return position_; }

  std::string_view take(uint64_t count) {
    if (count > file_.size() - position_) {
      fail(fmt::format("truncated: the header runs past the file's {} bytes", file_.size()));
    }
    if (count > limits::kGgufHeaderBytes - position_) {
      fail(fmt::format("the header is over the limit of {} bytes", limits::kGgufHeaderBytes));
    }
    position_ += count;
    return file_.substr(position_ - count, count);
  }

  template <class T>
  T read() {
    T value;
    std::memcpy(&value, take(sizeof(T)).data(), sizeof(T));
    return value;
  }

  template <class T>
  size_t count(const char* what, size_t limit) {
    const T count = read<T>();
    if (count > limit) fail(fmt::format("{} {} are over the limit of {}", count, what, limit));
    return count;
  }

  std::string name() { return std::string(take(count<uint64_t>("bytes in a name", limits::kNameBytes))); }

  json value(ValueType type, size_t depth = 0) {
    if (const size_t most = whole_ ? limits::kGgufTokenizerValues : limits::kGgufValues; ++values_ > most)
      fail(fmt::format("the keys have more than {} values", most));
    // clang-format off
    switch (type) {
      case ValueType::u8:      return read<uint8_t>();
      case ValueType::i8:      return read<int8_t>();
      case ValueType::u16:     return read<uint16_t>();
      case ValueType::i16:     return read<int16_t>();
      case ValueType::u32:     return read<uint32_t>();
      case ValueType::i32:     return read<int32_t>();
      case ValueType::u64:     return read<uint64_t>();
      case ValueType::i64:     return read<int64_t>();
      case ValueType::f32:     return read<float>();
      case ValueType::f64:     return read<double>();
      case ValueType::boolean: return read<uint8_t>() != 0;
      case ValueType::string:  return text(depth == 0 ? 200 : 64);
      case ValueType::array:   return array(depth + 1);
    }
    // clang-format on
    fail(fmt::format("unknown value type {} before byte {}", static_cast<uint32_t>(type), position_));
  }

 private:
  std::string text(size_t limit) {
    const std::string_view bytes = take(read<uint64_t>());
    return whole_ ? std::string(bytes) : printable(bytes, limit);
  }

  // No setting is longer than the list of layers. A longer array is a vocabulary, and is stepped over.
  json array(size_t depth) {
    if (depth > limits::kRank) fail(fmt::format("arrays are nested more than {} deep", limits::kRank));
    const auto type = read<ValueType>();
    const size_t length = count<uint64_t>("values in an array", limits::kGgufHeaderBytes);
    if (!whole_ && length > limits::kLayers && type != ValueType::array && type <= ValueType::f64) {
      constexpr size_t kSizes[] = {1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};
      take(length * kSizes[static_cast<size_t>(type)]);
      for (size_t i = 0; type == ValueType::string && i < length; ++i) take(read<uint64_t>());
      return fmt::format("an array of {} values", length);
    }
    json values = json::array();
    for (size_t i = 0; i < length; ++i) values.push_back(value(type, depth));
    return values;
  }

  const fs::path& path_;
  std::string_view file_;
  bool whole_;
  size_t position_ = 0, values_ = 0;
};

void read_signature(Cursor& in) {
  if (in.take(4) != "GGUF") in.fail("not a GGUF file: it does not start with 'GGUF'");
  const auto version = in.read<uint32_t>();
  if (version == 3U << 24) in.fail("big-endian GGUF is not supported");
  // Version 3 only added the big-endian form.
  if (version != 2 && version != 3) in.fail(fmt::format("GGUF version {} is not supported", version));
}

json read_keys(Cursor& in, size_t count) {
  json keys = json::object();
  for (size_t i = 0; i < count; ++i) {
    const std::string key = in.name();
    if (keys.contains(key)) in.fail("key " + quote(key) + " appears twice");
    keys[key] = in.value(in.read<ValueType>());
  }
  return keys;
}

uint64_t alignment_of(const Cursor& in, const json& keys) {
  const json value = keys.value("general.alignment", json(32));
  if (!value.is_number_integer() || value > limits::kSize || value < 1 ||
      !std::has_single_bit(value.get<uint64_t>())) {
    in.fail("general.alignment must be a power of two, at most 2^24");
  }
  return value.get<uint64_t>();
}

struct Record {
  std::string name;
  Shape shape;
  uint32_t type = 0;
  uint64_t offset = 0;  // from the start of the data
};

Record read_record(Cursor& in) {
  Record record{in.name()};
  record.shape.resize(in.count<uint32_t>("axes of a tensor", limits::kRank));
  for (int64_t& size : record.shape) size = in.read<int64_t>();
  std::ranges::reverse(record.shape);
  if (!limits::is_countable(record.shape)) in.fail("tensor " + quote(record.name) + " has too many elements");
  record.type = in.read<uint32_t>();
  record.offset = in.read<uint64_t>();
  return record;
}

StoredTensor locate(const Cursor& in, const Record& record, std::span<const std::byte> data,
                    uint64_t alignment) {
  const std::optional<DType> dtype = dtype_of(record.type);
  if (!dtype) return {.view = {.shape = record.shape}, .unreadable_type = unreadable_name(record.type)};
  const std::string tensor = "tensor " + quote(record.name);
  const int64_t row = record.shape.empty() ? 1 : record.shape.back();
  if (row % info(*dtype).block_elements != 0) {
    in.fail(fmt::format("{} has rows of {}, which are not whole {} blocks", tensor, row, info(*dtype).name));
  }
  if (record.offset % alignment != 0) {
    in.fail(fmt::format("{} has offset {}, which is not a multiple of {}", tensor, record.offset, alignment));
  }
  const uint64_t size = byte_size(*dtype, element_count(record.shape));
  if (record.offset > data.size() || size > data.size() - record.offset) {
    in.fail(fmt::format("truncated: {} needs {} bytes from byte {} of the data, which has {}", tensor, size,
                        record.offset, data.size()));
  }
  return {.view = {*dtype, record.shape, data.subspan(record.offset, size)}};
}

}  // namespace

json read_gguf_keys(const fs::path& path) {
  const MappedFile mapped(path);
  Cursor in(path, mapped.text(), true);
  read_signature(in);
  in.count<uint64_t>("tensors", limits::kTensors);
  return read_keys(in, in.count<uint64_t>("keys", limits::kGgufKeys));
}

Checkpoint read_gguf_part(const fs::path& path) {
  const auto mapped = std::make_shared<MappedFile>(path);
  Cursor in(path, mapped->text());
  read_signature(in);
  std::vector<Record> records(in.count<uint64_t>("tensors", limits::kTensors));
  const auto keys = std::make_shared<json>(read_keys(in, in.count<uint64_t>("keys", limits::kGgufKeys)));
  for (Record& record : records) record = read_record(in);

  const uint64_t alignment = alignment_of(in, *keys);
  const size_t start = (in.position() + alignment - 1) / alignment * alignment;
  const auto data = mapped->bytes().subspan(std::min(start, mapped->bytes().size()));

  Checkpoint checkpoint{Format::gguf, path, keys, path, {}, {path}, {mapped}};
  std::vector<NamedBytes> extents;
  for (const Record& record : records) {
    const auto [added, is_new] = checkpoint.tensors.emplace(record.name, locate(in, record, data, alignment));
    if (!is_new) in.fail("tensor " + quote(record.name) + " appears twice");
    extents.push_back({record.name, added->second.view.bytes});
  }
  refuse_overlap(path, std::move(extents));
  return checkpoint;
}

}  // namespace firstdiff
