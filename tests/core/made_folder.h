// Quantised folders that are made in memory from two lines of JSON, for the tests and the fuzzer.
#pragma once

#include <cstring>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "core/error.h"
#include "core/formats/checkpoint.h"
#include "core/formats/limits.h"
#include "core/json.h"

namespace firstdiff::test {

// `tensors` has "NAME": [TYPE, SHAPE] or [TYPE, SHAPE, VALUES]. The values repeat to fill the tensor, and are
// bit patterns unless its type is a DType. Without them it has ones, or pseudo-random bits. Each tensor has a
// block of the heap to itself, so that ASan sees a read past its end.
inline Checkpoint made_folder(const std::string& config, const nlohmann::json& tensors) {
  constexpr int64_t kMostElements = 1 << 16;
  Checkpoint folder{.settings_file = "made/config.json", .listing_file = "made/model.safetensors"};
  folder.settings = std::make_shared<nlohmann::json>(parse_json(config, "made/config.json"));
  folder.files = {folder.listing_file};
  uint64_t random = 1;
  for (const auto& [name, fields] : tensors.items()) {
    const auto type = fields.at(0).get<std::string>();
    const auto shape = fields.at(1).get<Shape>();
    if (!limits::is_countable(shape) || element_count(shape) > kMostElements) throw InputError("too large");
    const std::optional<DType> dtype = parse_float_type(type);
    const size_t size = dtype                  ? byte_size(*dtype, 1)
                        : type.ends_with("64") ? 8
                        : type.ends_with("32") ? 4
                                               : 1;
    const auto bytes = std::make_shared<std::vector<std::byte>>(size * element_count(shape));
    const size_t given = fields.size() > 2 ? fields.at(2).size() : 0;
    for (int64_t i = 0; i < element_count(shape); ++i) {
      const std::span<std::byte> out(&(*bytes)[i * size], size);
      random = random * 6364136223846793005 + 1442695040888963407;
      if (dtype) {
        const double value = given > 0 ? fields.at(2).at(i % given).get<double>() : 1;
        encode(*dtype, {&value, 1}, out);
      } else {
        const bool is_whole = given > 0 && fields.at(2).at(i % given).is_number_integer();
        const uint64_t bits = is_whole ? fields.at(2).at(i % given).get<int64_t>() : random >> 32;
        std::memcpy(out.data(), &bits, size);
      }
    }
    folder.storage.push_back(bytes);
    folder.tensors[name] = {{dtype.value_or(DType::f32), shape, *bytes},
                            dtype          ? ""
                            : type.empty() ? "''"
                                           : type};
  }
  return folder;
}

// Each has the one matrix m.weight.
struct SampleFolder {
  std::string name, config, tensors;
};

inline std::vector<SampleFolder> sample_folders() {
  const auto method = [](const std::string& members) {
    return R"({"quantization_config": {)" + members + "}}";
  };
  const auto compressed = [&](const std::string& weights) {
    return method(
        R"("quant_method": "compressed-tensors", "format": "mixed-precision", "transform_config": {},
        "sparsity_config": {"format": "dense"}, "kv_cache_scheme": {"type": "float"}, "config_groups": {
        "a": {"weights": {"num_bits": 2, "group_size": 8}}, "b": {"weights": )" +
        weights + "}}");
  };
  return {
      {"fp8", method(R"("quant_method": "fp8", "weight_block_size": [4, 16])"),
       R"({"m.weight": ["F8_E4M3", [6, 40]], "m.weight_scale_inv": ["F32", [2, 3], [1, 2, 3, 4, 5, 6]],
           "m.input_scale": ["F32", [], [0.25]], "layers.0.a.k_scale": ["F32", [1]]})"},
      {"e5m2", method(R"("quant_method": "fbgemm_fp8")"),
       R"({"m.weight": ["F8_E5M2", [2, 6, 40]], "m.weight_scale": ["BF16", [2, 6, 1], [1, 2, 3, 4, 5]]})"},
      {"modelopt",
       method(R"("quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": {
                             "m": {"quant_algo": "NVFP4", "group_size": 16}, "n": {"quant_algo": "FP8_PB_WO"}})"),
       R"({"m.weight": ["U8", [3, 24]], "m.weight_scale": ["F8_E4M3", [3, 3], [56, 64]],
           "m.weight_scale_2": ["F32", [], [0.25]], "m.input_scale": ["F32", []]})"},
      {"gpt-oss", method(R"("quant_method": "mxfp4")"),
       R"({"m_blocks": ["U8", [2, 3, 2, 16]], "m_scales": ["U8", [2, 3, 2], [127, 125, 130]]})"},
      {"awq", method(R"("quant_method": "awq", "version": "GEMM", "group_size": 32, "bits": 4)"),
       R"({"m.qweight": ["I32", [1088, 18]], "m.qzeros": ["I32", [34, 18]],
           "m.scales": ["F16", [34, 144], [1, 2, 3, 4, 5]]})"},
      {"gptq", method(R"("quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": true,
                         "dynamic": {"-:n": {}, "+:m": {"bits": 3, "group_size": 32}})"),
       R"({"m.qweight": ["I32", [102, 32]], "m.qzeros": ["I32", [34, 3]], "m.g_idx": ["I32", [1088], 
           [5, 33, 0, 1, 2, 3, 4, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19,
            20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31, 32]],
           "m.scales": ["F16", [34, 32], [1, 2, 3, 4, 5]], "m.bias": ["F16", [32], [0]]})"},
      {"packed", compressed(R"({"num_bits": 5, "group_size": 16, "symmetric": false, "actorder": "group"})"),
       R"({"m.weight_packed": ["I32", [9, 7]], "m.weight_shape": ["I64", [2], [9, 40]],
           "m.weight_scale": ["BF16", [9, 3], [1, 2]], "m.weight_zero_point": ["I32", [2, 3]],
           "m.weight_g_idx": ["I32", [40], [2, 0, 1]]})"},
      {"int8", compressed(R"({"strategy": "channel", "symmetric": false})"),
       R"({"m.weight": ["I8", [3, 20]], "m.weight_scale": ["F32", [3, 1], [1, 2, 3]],
           "m.weight_zero_point": ["I8", [3, 1]]})"},
      {"nvfp4",
       compressed(R"({"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16})"),
       R"({"m.weight_packed": ["U8", [3, 16]], "m.weight_scale": ["F8_E4M3", [3, 2], [56, 64]],
           "m.weight_global_scale": ["F32", [1], [4]]})"},
      {"mlx", R"({"quantization": {"bits": 4, "group_size": 64, "m": {"bits": 6, "group_size": 32}}})",
       R"({"m.weight": ["U32", [2, 3, 204]], "m.scales": ["BF16", [2, 3, 34], [1, -2, 3]],
           "m.biases": ["BF16", [2, 3, 34], [0.5, -7]]})"},
      {"mlx-nvfp4", R"({"text_config": {"quantization": {"mode": "nvfp4", "bits": 4, "group_size": 16}}})",
       R"({"m.weight": ["U32", [2, 3, 4]], "m.scales": ["U8", [2, 3, 2], [56, 64]],
           "m.global_scale": ["F32", [2], [2688, 1344]]})"},
      {"mlx-mxfp8", R"({"quantization": {"mode": "mxfp8", "bits": 8, "group_size": 32}})",
       R"({"m.weight": ["U32", [3, 16]], "m.scales": ["U8", [3, 2], [127, 120]]})"}};
}

}  // namespace firstdiff::test
