// The two containers, whole and damaged.
#include <gmock/gmock.h>
#include <sys/stat.h>

#include "core/formats/safetensors.h"
#include "tests/core/edit.h"
#include "tests/support/oracle.h"
#include "tests/support/support.h"

namespace firstdiff::test {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::HasSubstr;
using testing::StartsWith;

constexpr const char* kIndex = "model.safetensors.index.json";
constexpr const char* kShard = "model.safetensors-00002-of-00002.safetensors";

class Files : public testing::Test {
 protected:
  fs::path at(const std::string& name) const { return dir_.path() / name; }
  std::string load_error() const {
    return input_error([&] { load_model(dir_.path()); });
  }
  auto names(const std::string& file, const std::string& cause) const {
    return AllOf(StartsWith(at(file).string() + ": "), HasSubstr(cause));
  }

  void copy(const std::string& name) const {
    for (const auto& entry : fs::directory_iterator(oracle(name).expected.parent_path())) {
      write_file(at(entry.path().filename()), read_file(entry));
    }
  }
  void replace(const std::string& file, const std::string& from, const std::string& to) const {
    std::string content = read_file(at(file));
    write_file(at(file), content.replace(content.find(from), from.size(), to));
  }

  TempDir dir_;
};

TEST_F(Files, SafetensorsRoundTripsEveryFloatType) {
  for (const DType dtype : {DType::f32, DType::f16, DType::bf16, DType::f64}) {
    const std::vector<double> values{1, -2, 0.5};
    const Tensor row = Tensor::from_values(dtype, {1, 3}, values), empty{dtype, {0, 3}};
    write_safetensors(at("file"), {{"row", row.view()}, {"empty", empty.view()}});
    const SafetensorsFile file = read_safetensors(at("file"));
    EXPECT_EQ(file.tensors.at("row").dtype, dtype);
    EXPECT_EQ(file.tensors.at("row").values(), values);
    EXPECT_EQ(file.tensors.at("empty").shape, empty.shape);
  }
  EXPECT_THAT(input_error([&] { write_safetensors(at("no/file"), {}); }), names("no/file", "cannot write"));
}

TEST_F(Files, BadSafetensorsHeaders) {
  const auto entry = [](const std::string& shape, const std::string& offsets) {
    return R"({"dtype": "F32", "shape": )" + shape + R"(, "data_offsets": )" + offsets + "}";
  };
  const std::pair<std::string, const char*> cases[] = {
      {"7", "tensor 'a\\x0a' has no dtype"},
      {entry("2", "[0, 8]"), "has no list named shape"},
      {entry("[-2]", "[0, 8]"), "in shape that is not a whole number"},
      {entry("[2.5]", "[0, 8]"), "in shape that is not a whole number"},
      {entry("[4294967296, 4294967296, 0]", "[0, 0]"), "too many elements"},
      {entry("[1, 1, 1, 1, 1, 1, 1, 1, 2]", "[0, 8]"), "rank 9, over the limit of 8"},
      {entry("[3]", "[0, 8]"), "has 8 bytes, but F32 [3] needs 12"},
      {entry("[2]", "[8, 0]"), "[begin, end]"},
      {entry("[2]", "[0]"), "[begin, end]"},
      {entry("[2]", "[0, 18446744073709551615]"), "in data_offsets that is not"},
      {entry("[2]", "[12, 20]"), "truncated"},
      {entry("[2]", "[0, 8]") + ", \"b\": " + entry("[2]", "[4, 12]"), "overlap"},
      {"}", "not valid JSON"}};
  for (const auto& [fields, cause] : cases) {
    const std::string header = R"({"a\n": )" + fields + "}";
    write_file(at("file"), bytes_of(uint64_t{header.size()}) + header + std::string(16, 0));
    EXPECT_THAT(input_error([&] { read_safetensors(at("file")); }), names("file", cause));
  }
  const std::pair<std::string, const char*> files[] = {
      {bytes_of(~uint64_t{0}), "over the limit"},
      {bytes_of(uint64_t{2}) + "[]", "not a JSON object"},
      {"version https://git-lfs.github.com", "Git LFS pointer"}};
  for (const auto& [content, cause] : files) {
    write_file(at("file"), content);
    EXPECT_THAT(input_error([&] { read_safetensors(at("file")); }), names("file", cause));
  }
}

TEST_F(Files, AnIntegerTensorIsListedAndRefusedAsAWeight) {
  copy("qwen2");
  replace("model.safetensors", "F32", "I32");
  EXPECT_EQ(read_safetensors(at("model.safetensors")).unreadable.size(), 1U);
  EXPECT_THAT(load_error(), names("model.safetensors", "has type I32, which is not supported"));
}

TEST_F(Files, BadGgufHeaders) {
  const auto start = [](uint64_t tensors, uint64_t keys) { return "GGUF" + bytes_of(3U, tensors, keys); };
  const auto key = [&](const char* name, const std::string& rest) {
    return start(0, 1) + gguf_string(name) + rest;
  };
  const auto record = [](const char* name, uint64_t size, uint32_t type, uint64_t offset) {
    return gguf_string(name) + bytes_of(1U, size, type, offset);
  };
  constexpr uint64_t kHuge = uint64_t{1} << 63, kOne = 1;
  std::string nested = bytes_of(9U);
  for (int i = 0; i < 20; ++i) nested += bytes_of(9U, kOne);
  const std::pair<std::string, const char*> cases[] = {
      {"GGML", "not a GGUF file"},
      {"GGUF" + bytes_of(4U), "version 4 is not supported"},
      {"GGUF" + bytes_of(3U << 24), "big-endian"},
      {start(kHuge, 0), "tensors are over the limit"},
      {start(0, kHuge), "keys are over the limit"},
      {start(0, 1) + bytes_of(kHuge), "bytes in a name are over the limit"},
      {key("a", bytes_of(8U, kHuge)), "truncated"},
      {key("a", bytes_of(13U)), "unknown value type 13"},
      {key("a", bytes_of(9U, 10U, kHuge)), "values in an array are over the limit"},
      {key("a", bytes_of(9U, 8U, kOne << 20)), "truncated"},
      {key("a", nested), "nested more than 8 deep"},
      {key("general.alignment", bytes_of(4U, 0U)), "power of two"},
      {key("general.alignment", bytes_of(4U, 24U)), "power of two"},
      {key("general.alignment", bytes_of(10U, kHuge)), "power of two"},
      {start(0, 2) + gguf_string("a") + bytes_of(4U, 0U) + gguf_string("a"), "key 'a' appears twice"},
      {start(1, 0) + gguf_string("a") + bytes_of(9U), "9 axes of a tensor are over the limit"},
      {start(1, 0) + record("a", kHuge, 0, 0), "too many elements"},
      {start(1, 0) + record("a", 33, 8, 0), "not whole q8_0 blocks"},
      {start(1, 0) + record("a", 8, 0, 4), "not a multiple of 32"},
      {start(1, 0) + record("a", 8, 0, ~uint64_t{31}), "truncated"},
      {start(2, 0) + record("a", 8, 0, 0) + record("a", 8, 0, 32), "tensor 'a' appears twice"},
      {start(2, 0) + record("a", 9, 0, 0) + record("b", 8, 0, 32), "overlap"}};
  for (const auto& [header, cause] : cases) {
    write_file(at("model.gguf"), header + std::string(128, 0));
    EXPECT_THAT(load_error(), names("model.gguf", cause));
  }
}

TEST_F(Files, EveryTruncationIsRefused) {
  const std::pair<const char*, const char*> cases[] = {{"llama3_rope", "model.safetensors"},
                                                       {"llama3_rope", "config.json"},
                                                       {"qwen3_5_sharded", kShard},
                                                       {"qwen3_5_sharded", kIndex},
                                                       {"llama3_rope_gguf", "model.gguf"}};
  for (const auto& [name, file] : cases) {
    for (const auto& entry : fs::directory_iterator(dir_.path())) fs::remove(entry);
    copy(name);
    const bool text = fs::path(file).extension() == ".json";
    const int64_t end = text ? read_file(at(file)).rfind('}') : fs::file_size(at(file)) - 1;
    for (int64_t size = end; size >= 0; size -= 1 + size / 50) {
      fs::resize_file(at(file), size);
      ASSERT_THAT(load_error(), names(file, text ? "not valid JSON" : "truncated")) << size;
    }
  }
}

// Any exception other than InputError fails the test.
TEST_F(Files, ADamagedHeaderByteLoadsOrIsAnInputError) {
  for (const auto& [name, file] :
       {std::pair("llama3_rope_gguf", "model.gguf"), {"llama3_rope", "model.safetensors"}}) {
    copy(name);
    const std::string whole = read_file(at(file));
    const size_t header_end = whole.rfind("weight");
    int refused = 0;
    for (size_t i = 0; i < header_end; i += full() ? 1 : 17) {
      std::string damaged = whole;
      damaged[i] ^= static_cast<char>(1 << i % 8);
      write_file(at(file), damaged);
      refused += load_error() != "no error";
    }
    EXPECT_GT(refused, 50) << name;
  }
}

TEST_F(Files, AShardMustBeNamedInsideTheFolder) {
  for (const char* shard : {"../other.safetensors", "a/../../other", "/other.safetensors", "", "a\\u0000b"}) {
    copy("qwen3_5_sharded");
    replace(kIndex, kShard, shard);
    EXPECT_THAT(load_error(), names(kIndex, "is not the name of a file inside the folder"));
  }
}

TEST_F(Files, TheIndexMustAgreeWithItsShards) {
  copy("qwen3_5_sharded");
  replace(kIndex, "\"weight_map\": {", std::string(R"("weight_map": {"ghost": ")") + kShard + "\",");
  EXPECT_THAT(load_error(), names(kShard, "missing tensor 'ghost'"));
  copy("qwen3_5_sharded");
  replace(kIndex, "00001-of", "00002-of");
  EXPECT_THAT(load_error(), names(kIndex, "weight_map does not place tensor"));
  write_file(at(kIndex), R"({"weight_map": {"a": 1}})");
  EXPECT_THAT(load_error(), names(kIndex, "must be a string"));
  write_file(at(kIndex), "[]");
  EXPECT_THAT(load_error(), names(kIndex, "no weight_map"));
  copy("qwen3_5_sharded");
  fs::remove(at(kShard));
  EXPECT_THAT(load_error(), names(kShard, "No such file"));
}

TEST_F(Files, AFolderOfLinksLoads) {
  const fs::path original = oracle("qwen3_5_sharded").model, links = at("modèle 1");
  fs::create_directory(links);
  for (const auto& entry : fs::directory_iterator(original))
    fs::create_symlink(entry, links / entry.path().filename());
  EXPECT_EQ(load_model(links).fingerprint, load_model(original).fingerprint);
}

TEST_F(Files, AFolderNeedsOneModel) {
  EXPECT_THAT(input_error([&] { load_model(at("absent")); }), names("absent", "No such file"));
  EXPECT_THAT(load_error(), HasSubstr("no config.json and no .gguf file"));
  copy("qwen3_gguf");
  EXPECT_EQ(load_model(dir_.path()).family, "qwen3");
  write_file(at("second.gguf"), "");
  EXPECT_THAT(load_error(), HasSubstr("there are 2 .gguf files"));
  write_file(at("config.json"), "{}");
  EXPECT_THAT(load_error(), HasSubstr("there is no model.safetensors"));
  EXPECT_THAT(input_error([&] { load_model(at("config.json")); }),
              names("config.json", "path of its folder"));
  ASSERT_EQ(mkfifo(at("model.safetensors").c_str(), 0600), 0);
  EXPECT_THAT(load_error(), names("model.safetensors", "not a regular file"));
  copy("qwen2");
  write_file(at("config.json"), "[1]");
  EXPECT_THAT(load_error(), names("config.json", "expected a JSON object"));
}

}  // namespace
}  // namespace firstdiff::test
