#include <algorithm>
#include <cstring>

#include "core/formats/checkpoint.h"
#include "core/formats/zip.h"
#include "fuzz/targets.h"
#include "tests/core/made_folder.h"
#include "tests/support/support.h"

namespace firstdiff::fuzz {
namespace {

using Seeds = std::vector<std::string>;
using test::fixtures_dir;
using test::read_file;

template <class Number>
std::string little(Number number) {
  return {reinterpret_cast<const char*>(&number), sizeof number};
}

std::string gguf_header(const std::string& oracle) {
  const std::filesystem::path path = fixtures_dir() / "oracles" / oracle / "model.gguf";
  const std::string file = read_file(path);
  size_t data = 0;
  for (const auto& [name, tensor] : read_gguf(path).tensors) data += tensor.view.bytes.size();
  return file.substr(0, file.size() - data);
}

constexpr const char* kSteps = R"([{"op": "eval", "tokens": [5, 9, 2]}, {"op": "save", "snapshot": 1},
  {"op": "fork", "seq": 1, "from": 0}, {"op": "rollback", "count": 2, "recomputed_from": 0},
  {"op": "eval", "batch": [{"seq": 0, "tokens": [7]}, {"seq": 1, "tokens": [3, 4]}]}, {"op": "restore", "snapshot": 1},
  {"op": "reset", "seq": 1}, {"op": "generate", "prompt": [1], "max_tokens": 2, "stop": [9], "generated": [4, 9]},])";

constexpr const char* kPrecision =
    R"({"activations": "torch.bfloat16", "kv_cache": "F16", "chunk": 32, // note
  "prefill": {"weights": "bf16", "matmul_input": "tf32"}, "decode": {"matmul_input": "int8:64", "rope": "stepped"},
  "stages": {"logits": {"accumulate": "f32", "weights": "stored"}, /* short */ "attn": "f32"}})";

constexpr const char* kMapping =
    R"({"names": {"k{layer}": "k_cache", "a": "layers.0.a_proj"}, "ignore": ["t{layer}*"])";

constexpr const char* kTensors = R"({"__metadata__": {"format": "pt"},
  "k3": {"dtype": "BF16", "shape": [2, 3, 32], "data_offsets": [0, 384]},
  "seq.0.a": {"dtype": "F32", "shape": [1, 3, 4], "data_offsets": [384, 432]},
  "layers.0.conv_state": {"dtype": "F16", "shape": [256, 4], "data_offsets": [432, 2480]},
  "t1.ids": {"dtype": "I64", "shape": [], "data_offsets": [2480, 2488]}})";

}  // namespace

std::vector<std::filesystem::path> oracles_with(const std::string& file) {
  std::vector<std::filesystem::path> folders;
  for (const auto& entry : std::filesystem::directory_iterator(fixtures_dir() / "oracles")) {
    if (exists(entry.path() / file)) folders.push_back(entry);
  }
  std::ranges::sort(folders);
  return folders;
}

// Some weights must be positive and some negative, which is what the bytes 0x3c and 0xbc make of any float.
Seeds gguf_seeds() {
  std::string split = gguf_header("qwen3_gguf");
  ++split[16];  // the number of keys
  split.insert(24, little(uint64_t{11}) + "split.count" + little(uint32_t{2}) + little(uint16_t{2}));
  split += std::string(kNextFile) + "GGUF" + little(uint32_t{3}) + std::string(16, 0);
  return {'\x3c' + gguf_header("llama3_rope_gguf"), '\xbc' + gguf_header("qwen3_5_mtp_gguf"),
          '\x3c' + gguf_header("rwkv6qwen2_fast_decay_gguf"), '\x3c' + split};
}

// The length of a second file says which oracle the first belongs to.
Seeds safetensors_seeds() {
  const std::string header = kTensors;
  Seeds seeds{'h' + header, 'f' + little(uint64_t{header.size()}) + header + std::string(2488, 0)};
  for (const std::string name : {"config.json", "model.safetensors.index.json"}) {
    std::string which(kNextFile);
    for (const std::filesystem::path& folder : oracles_with(name)) {
      seeds.push_back((name == "config.json" ? 'c' : 'i') + read_file(folder / name).append(which));
      which += '.';
    }
  }
  return seeds;
}

Seeds quantised_seeds() {
  Seeds seeds{"g{}" + std::string(kNextFile) +
              R"({"blk.0.m.weight": ["nvfp4", [2, 3, 128]], "blk.0.m.scale": ["F32", [2]],
      "blk.0.m.input_scale": ["F32", [2]], "blk.0.attn_k.weight": ["f8_e4m3", [4, 8]], "blk.0.attn_k.scale": ["F32", [1]],
      "blk.0.attn_k.k_scale": ["F32", [1]]})"};
  for (const test::SampleFolder& sample : test::sample_folders())
    seeds.push_back('f' + sample.config + std::string(kNextFile) + sample.tensors);
  for (int type = 0; type < kDTypeCount; ++type) {
    std::string blocks{'b', static_cast<char>(type)};
    for (int i = 0; i < 2 * info(static_cast<DType>(type)).block_bytes; ++i)
      blocks += static_cast<char>(37 * i);
    seeds.push_back(blocks);
  }
  return seeds;
}

Seeds numpy_seeds() {
  const std::filesystem::path folder = fixtures_dir().parent_path() / "tests" / "dump" / "numpy";
  const std::string stored = read_file(folder / "stored.npz");
  Seeds seeds{'z' + stored, 'z' + read_file(folder / "deflated.npz")};
  for (const ZipMember& member : list_zip(stored))
    seeds.push_back('y' + stored.substr(member.extent.offset, member.extent.size));
  return seeds;
}

Seeds text_seeds() {
  const std::string next(kNextFile), scenario = read_file(fixtures_dir() / "formats" / "scenario-1.json");
  const std::string manifest =
      std::string(
          R"({"format": "firstdiff-dump/1", "conventions": ["l2-norm-floor"], "unfinished": true, "precision": )") +
      kPrecision + R"(, "steps": )" + kSteps + "}";
  std::string utf16 = "\xff\xfe";
  for (const char c : scenario) utf16 += {c, 0};
  return {
      's' + scenario,
      's' + utf16,
      'd' + read_file(fixtures_dir() / "dumps" / "clean_fp32" / "manifest.json"),
      'd' + manifest + next + kMapping + R"(, "axes": {"k_cache": ["batch", "head", "position", "size"]}})" +
          next + kTensors,
      'e' + manifest + next + kMapping + "}" + next + kTensors,
      std::string("p\xef\xbb\xbf") + kPrecision,
      R"(w{"waivers": [{"layer": 1, "stage": "attn", "cause": "mask", "reason": "known"}]} # note)",
      R"(r{"steps": 3, "conventions": [], "failure": {"step": 2, "seq": 0, "cause": "crash", "message": "m"}, "events": [
            {"step": 0, "inner": true, "did": {"op": "eval", "tokens": [1, 2], "name": "prefill"}},
            {"step": 0, "did": {"op": "generate", "prompt": [1, 2], "max_tokens": 1, "generated": [4]}},
            {"step": 1, "inner": false, "did": {"op": "rollback", "count": 1, "recomputed_from": 0}}]})"};
}

}  // namespace firstdiff::fuzz
