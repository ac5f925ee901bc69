// tests/python/test_makers.py holds the codecs against their makers' libraries. These tests need none.
#include "core/model/quantised_folder.h"

#include <gmock/gmock.h>

#include <cmath>

#include "core/model/fingerprint.h"
#include "core/model/rearranged.h"
#include "tests/core/edit.h"
#include "tests/core/made_folder.h"
#include "tests/support/support.h"

namespace firstdiff::test {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

// A sample, with changes to its settings and to its tensors. A null removes its key.
Checkpoint joined(const std::string& name, const std::string& settings = "{}",
                  const std::string& changes = "{}") {
  const std::vector<SampleFolder> all = sample_folders();
  const SampleFolder& sample = *std::ranges::find(all, name, &SampleFolder::name);
  auto config = nlohmann::json::parse(sample.config), tensors = nlohmann::json::parse(sample.tensors);
  config.front().merge_patch(nlohmann::json::parse(settings));
  tensors.merge_patch(nlohmann::json::parse(changes));
  Checkpoint folder = made_folder(config.dump(), tensors);
  loader::join_quantised_tensors(folder);
  return folder;
}

const TensorView& matrix_in(const Checkpoint& folder) { return folder.tensors.at("m.weight").view; }

std::vector<double> run_of(const Checkpoint& folder, int64_t line, int64_t first, size_t count) {
  std::vector<double> values(count);
  matrix_in(folder).decode(line, first, values);
  return values;
}

TEST(QuantisedFolder, Fp8BlocksMayBeCutShortAtTheEdges) {
  const Checkpoint folder = joined("fp8", "{}", R"({"m.weight": ["F8_E4M3", [6, 40], [56, 1, 254, 184]]})");
  EXPECT_THAT(run_of(folder, 3, 14, 4), ElementsAre(-448, -1, 2, 2 * 0x1p-9));
  EXPECT_THAT(run_of(folder, 5, 31, 2), ElementsAre(-5, 6));
  const Quantisation& about = *matrix_in(folder).quantisation();
  EXPECT_EQ(std::tuple(about.name, about.group, about.group_rows), std::tuple("FP8 e4m3", 16, 4));
  EXPECT_EQ(about.input_scale, 0.25);
}

TEST(QuantisedFolder, EveryFp8CodeHasTheValueOfItsType) {
  for (const auto& [type, dtype] : {std::pair("F8_E4M3", DType::f8_e4m3), {"F8_E5M2", DType::f8_e5m2}}) {
    for (int code = 0; code < 256; ++code) {
      const nlohmann::json tensors{{"m.weight", {type, {1, 40}, {code}}}, {"m.weight_scale", {"F32", {1}}}};
      Checkpoint folder = made_folder(R"({"quantization_config": {"quant_method": "fp8"}})", tensors);
      loader::join_quantised_tensors(folder);
      const auto byte = static_cast<std::byte>(code);
      const double expected = TensorView{dtype, {1}, {&byte, 1}}.values()[0];
      EXPECT_THAT(matrix_in(folder).values(), ::testing::Each(::testing::NanSensitiveDoubleEq(expected)))
          << code;
    }
  }
}

TEST(QuantisedFolder, Fp4HasItsLowNibbleFirst) {
  const std::string codes = "[16, 50, 84, 118, 233]";  // 0x10, 0x32, 0x54, 0x76, 0xe9
  EXPECT_THAT(
      run_of(joined("gpt-oss", "{}", R"({"m_blocks": ["U8", [2, 3, 2, 16], )" + codes + "]}"), 0, 0, 10),
      ElementsAre(0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.5, -4));
  // The scales of the second group are 2. ModelOpt multiplies by 1/4, and compressed-tensors divides by 4.
  EXPECT_THAT(run_of(joined("modelopt", "{}", R"({"m.weight": ["U8", [3, 24], [118]]})"), 0, 15, 2),
              ElementsAre(1.5, 2));
  EXPECT_THAT(run_of(joined("nvfp4", "{}", R"({"m.weight_packed": ["U8", [3, 16], [118]]})"), 0, 15, 2),
              ElementsAre(1.5, 2));
  const Checkpoint stack = joined("mlx-nvfp4", "{}", R"({"m.weight": ["U32", [2, 3, 4], [7]]})");
  EXPECT_EQ(run_of(stack, 0, 0, 1)[0], 6);
  EXPECT_EQ(run_of(stack, 3, 0, 1)[0], 3);
}

TEST(QuantisedFolder, AwqInterleavesItsRows) {
  const Checkpoint folder = joined("awq", "{}", R"({"m.qweight": ["I32", [1088, 18], [1966171168]],
      "m.qzeros": ["I32", [34, 18], [65536]], "m.scales": ["F16", [34, 144], [2]]})");  // 0x75316420, 0x10000
  for (int row = 0; row < 144; ++row)
    EXPECT_EQ(run_of(folder, row, 1050, 1)[0], row % 8 == 1 ? 0 : row % 8 * 2);
}

TEST(QuantisedFolder, GptqsFirstFormatStoresZeroPointsLessOne) {
  // 0x7777776f is 0x88888880 less 0x11111111, so the first row's zero point is 0.
  const std::string tensors =
      R"({"m.qweight": ["I32", [136, 32], [9]], "m.qzeros": ["I32", [9, 4], [2004318063]],
      "m.scales": ["F16", [9, 32]], "m.g_idx": ["I32", [1088], [8, 0, 1, 2, 3, 4, 5, 6, 7]]})";
  const Checkpoint first = joined("gptq", "{}", tensors);
  EXPECT_THAT(run_of(first, 0, 0, 2), ElementsAre(9, 0));
  EXPECT_THAT(run_of(first, 1, 0, 2), ElementsAre(1, -8));
  EXPECT_THAT(run_of(joined("gptq", R"({"checkpoint_format": "gptq_v2"})", tensors), 2, 0, 2),
              ElementsAre(2, -7));
  EXPECT_TRUE(first.tensors.at("m.bias").may_be_unused);
}

TEST(QuantisedFolder, ActOrderGivesEachColumnItsOwnGroup) {
  // Fields of 5 bits, all ones. Row 6's zero point straddles two words: it is 0b00111, which stands for -9.
  const Checkpoint folder = joined("packed", "{}", R"({"m.weight_packed": ["I32", [9, 7], [-1]],
      "m.weight_scale": ["BF16", [9, 3], [1, 2, 4]],
      "m.weight_zero_point": ["I32", [2, 3], [3221225472, 0, 0, 1, 0, 0]]})");
  EXPECT_THAT(run_of(folder, 6, 0, 3), ElementsAre(4 * 31, 24, 2 * 31));
  EXPECT_EQ(matrix_in(folder).quantisation()->groups.at(3), 2);
}

TEST(QuantisedFolder, MlxFieldsRunOnIntoTheNextWord) {
  const Checkpoint folder = joined("mlx", "{}", R"({"m.weight": ["U32", [2, 3, 204], [2147483649, 3, 0]]})");
  EXPECT_THAT(run_of(folder, 0, 0, 7), ElementsAre(1.5, 0.5, 0.5, 0.5, 0.5, 14.5, 0.5));
  EXPECT_EQ(run_of(folder, 0, 37, 1)[0], -2 * 14 - 7);
}

TEST(QuantisedFolder, AnyPartOfARowAndItsFactorsAgreeWithTheWhole) {
  for (const SampleFolder& sample : sample_folders()) {
    SCOPED_TRACE(sample.name);
    const Checkpoint folder = joined(sample.name);
    const TensorView& view = matrix_in(folder);
    const Quantisation& about = *view.quantisation();
    const std::vector<double> all = view.values();
    const int64_t width = view.shape.back();
    for (int64_t line = std::ssize(all) / width - 1; line >= 0; line -= 2) {
      const int64_t first = (7 * line + 3) % width;
      const std::vector<double> part = run_of(folder, line, first, width - first);
      std::vector<QuantisedValue> factors(part.size());
      view.take_apart(line, first, factors);
      for (size_t i = 0; i < part.size(); ++i) {
        if (!std::isfinite(part[i])) continue;
        ASSERT_TRUE(part[i] == all[line * width + first + i] && part[i] == factors[i].value())
            << line << " " << i;
        ASSERT_TRUE(std::ranges::binary_search(about.levels, factors[i].level));
        ASSERT_TRUE(factors[i].offset == 0 || about.has_offsets || about.has_zero_points);
      }
      std::vector<double> narrow = part;
      round_to(view.dtype, narrow);
      for (size_t i = 0; i < part.size(); ++i) ASSERT_TRUE(narrow[i] == part[i] || std::isnan(part[i]));
    }
    EXPECT_THROW(run_of(folder, 0, 1, width), std::out_of_range);
  }
}

TEST(QuantisedFolder, RearrangedViewsReadThroughTheCodec) {
  const Checkpoint folder = joined("awq");
  const std::vector<double> all = matrix_in(folder).values();
  const TensorView odd = loader::spaced_rows(matrix_in(folder), 1, 72, 2).weight;
  const std::vector<double> rows = odd.values();
  const std::vector<double> columns = loader::joined_columns({matrix_in(folder)}, 0, 1088).weight.values();
  EXPECT_EQ(odd.quantisation(), matrix_in(folder).quantisation());
  for (size_t i = 0; i < all.size(); i += 7) {
    const size_t row = i / 1088, column = i % 1088;
    ASSERT_EQ(columns[column * 144 + row], all[i]);
    ASSERT_TRUE(row % 2 == 0 || rows[row / 2 * 1088 + column] == all[i]);
  }
}

std::string fingerprint_in(const Checkpoint& folder) {
  Inventory record;
  record.tensors = {{"m.weight", matrix_in(folder)}};
  return loader::fingerprint_of(record, {});
}

TEST(QuantisedFolder, TheFingerprintHasAllThatDecidesAWeight) {
  constexpr std::array<const char*, 3> kChanges[] = {
      {"fp8", "{}", R"({"m.weight": ["F8_E4M3", [6, 40], [1]]})"},
      {"fp8", "{}", R"({"m.weight_scale_inv": ["F32", [2, 3]]})"},
      {"fp8", "{}", R"({"m.input_scale": ["F32", []]})"},
      {"fp8", R"({"weight_block_size": [3, 16]})", "{}"},
      {"fp8", R"({"weight_block_size": [4, 15]})", "{}"},
      {"modelopt", "{}", R"({"m.weight_scale_2": ["F32", []]})"},
      {"awq", "{}", R"({"m.qzeros": ["I32", [34, 18], [0]]})"},
      {"packed", "{}", R"({"m.weight_g_idx": ["I32", [40], [2, 1, 0]]})"},
      {"gptq", R"({"checkpoint_format": "gptq_v2"})", "{}"},
      {"int8", "{}", R"({"m.weight_zero_point": ["I8", [3, 1], [1]]})"},
      {"mlx", "{}", R"({"m.biases": ["BF16", [2, 3, 34]]})"}};
  for (const auto& [name, settings, tensors] : kChanges) {
    EXPECT_EQ(fingerprint_in(joined(name)), fingerprint_in(joined(name)));
    EXPECT_NE(fingerprint_in(joined(name)), fingerprint_in(joined(name, settings, tensors)))
        << settings << tensors;
  }
}

TEST(QuantisedFolder, AnInconsistentTensorIsNamed) {
  // The sample, the changes to its settings and to its tensors, and the message.
  constexpr std::array<const char*, 4> kCases[] = {
      {"fp8", "{}", R"({"m.weight_scale_inv": null})",
       "missing tensor 'm.weight_scale_inv', which 'm.weight' needs"},
      {"fp8", R"({"weight_block_size": [4, 8]})", "{}",
       "'m.weight_scale_inv' has shape [2, 3], but 6 by 40 weights need [2, 5] for blocks of 4 by 8"},
      {"fp8", "{}", R"({"m.weight_scale_inv": ["F32", [3, 2]]})", "'m.weight_scale_inv' has shape [3, 2]"},
      {"fp8", "{}", R"({"m.weight": ["BF16", [6, 40]]})",
       "'m.weight_scale_inv' belongs to quantised weights"},
      {"fp8", "{}", R"({"m.weight": ["F8_E4M3FNUZ", [6, 40]]})", "'m.weight' has type F8_E4M3FNUZ"},
      {"fp8", "{}", R"({"m.weight": ["F8_E4M3", [6, 0]]})", "'m.weight' has shape [6, 0]"},
      {"fp8", "{}", R"({"m.input_scale": ["F32", [], [0]]})", "'m.input_scale' must hold positive scales"},
      {"fp8", "{}", R"({"n.qweight": ["I32", [1, 1]]})",
       "'n.qweight' has type I32, which is not supported by"},
      {"modelopt", "{}", R"({"m.weight_scale_2": null})", "missing tensor 'm.weight_scale_2'"},
      {"modelopt", "{}", R"({"m.pre_quant_scale": ["F32", [48]]})",
       "'m.pre_quant_scale' is no part of a matrix"},
      {"gpt-oss", "{}", R"({"m_blocks": ["U8", [2, 3, 4, 8]]})", "'m_blocks' has shape [2, 3, 4, 8]"},
      {"gpt-oss", "{}", R"({"m_scales": null})", "missing tensor 'm_scales'"},
      {"awq", R"({"group_size": 64})", "{}",
       "'m.scales' has shape [34, 144], but 144 by 1088 weights need [17, 144]"},
      {"awq", "{}", R"({"m.qzeros": ["I32", [34, 17]]})", "'m.qzeros' has shape [34, 17]"},
      {"awq", "{}", R"({"m.weight": ["F16", [144, 1088, 0]]})", "'m.weight' is no part"},
      {"gptq", "{}", R"({"m.g_idx": ["I32", [1088], [0, 34]]})",
       "'m.g_idx' puts column 1 in group 34, but there are 34"},
      {"gptq", "{}", R"({"m.g_idx": ["I32", [1088], [-1]]})", "'m.g_idx' puts column 0 in group -1"},
      {"gptq", "{}", R"({"m.g_idx": ["I32", [1088], [0]]})",
       "'m.g_idx' puts more than 32 columns in group 0"},
      {"awq", R"({"group_size": 33})", R"({"m.qzeros": ["I32", [33, 18]], "m.scales": ["F16", [33, 144]]})",
       "'m.qweight' has rows of 1088 weights, which are not whole groups of 33"},
      {"fp8", "{}", R"({"m.weight_scale_inv": ["F32", [2, 3], [1, 1e99]]})",
       "'m.weight_scale_inv' holds a NaN"},
      {"fp8", R"({"activation_scheme": "static"})", R"({"m.input_scale": null})",
       "missing tensor 'm.input_scale'"},
      {"gptq", "{}", R"({"m.g_idx": null})", "missing tensor 'm.g_idx'"},
      {"gptq", R"({"desc_act": false})", "{}", "'m.g_idx' is not in order, but desc_act is false"},
      {"gptq", R"({"dynamic": null})", "{}", "'m.scales' has shape [34, 32]"},
      {"packed", "{}", R"({"m.weight_zero_point": null})", "missing tensor 'm.weight_zero_point'"},
      {"packed", "{}", R"({"m.weight_shape": ["I64", [2], [8, 40]]})", "'m.weight_shape' is [8, 40]"},
      {"packed", "{}", R"({"m.weight_shape": ["I64", [2], [9, 64]]})", "'m.weight_packed' has shape [9, 7]"},
      {"int8", R"({"config_groups": {"b": {"weights": {"symmetric": true}}}})", "{}",
       "'m.weight_zero_point' is not all zeros"},
      {"nvfp4", R"({"config_groups": {"b": null}})", "{}", "'m.weight_packed' has type U8, which fits none"},
      {"mlx", R"({"m": {"group_size": 64}})", "{}", "'m.scales' has shape [2, 3, 34]"},
      {"mlx", R"({"m": false})", "{}", "'m.weight' is quantised, but the settings say it is not"},
      {"mlx", "{}", R"({"m.biases": null})", "missing tensor 'm.biases'"},
      {"mlx-nvfp4", R"({"quantization": null})", "{}",
       "'m.weight' has type U32, which is not supported without"}};
  for (const auto& each : kCases) {
    EXPECT_THAT(input_error([&] { joined(each[0], each[1], each[2]); }),
                AllOf(HasSubstr("made/model.safetensors: "), HasSubstr(each[3])));
  }
}

TEST(QuantisedFolder, ATensorWithTooFewBytesIsNamed) {
  const SampleFolder sample = sample_folders()[0];
  Checkpoint folder = made_folder(sample.config, nlohmann::json::parse(sample.tensors));
  std::span<const std::byte>& bytes = folder.tensors.at("m.weight").view.bytes;
  bytes = bytes.first(239);
  EXPECT_THAT(input_error([&] { loader::join_quantised_tensors(folder); }),
              HasSubstr("'m.weight' has 239 bytes, but F8_E4M3 [6, 40] needs 240"));
}

TEST(QuantisedFolder, WhatIsNotImplementedIsRefusedByName) {
  constexpr std::array<const char*, 3> kCases[] = {
      {"fp8", R"({"quant_method": "bitsandbytes"})", R"(quant_method = "bitsandbytes")"},
      {"modelopt", R"({"quant_algo": "W4A16_AWQ"})", R"(quant_algo = "W4A16_AWQ")"},
      {"awq", R"({"version": "gemv"})", R"(version = "gemv")"},
      {"gptq", R"({"checkpoint_format": "marlin"})", R"(checkpoint_format = "marlin")"},
      {"gptq", R"({"rotation": "hadamard"})", R"(rotation = "hadamard")"},
      {"gptq", R"({"bits": 5})", "bits = 5"},
      {"packed", R"({"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}})",
       "transform_config"},
      {"packed", R"({"sparsity_config": {"format": "sparse-24-bitmask"}})", "sparse-24-bitmask"},
      {"packed", R"({"format": "marlin-24"})", "marlin-24"},
      {"mlx", R"({"mode": "mxfp6"})", R"(mode = "mxfp6")"}};
  for (const auto& each : kCases) {
    EXPECT_THROW(joined(each[0], each[1]), UnsupportedModel);
    EXPECT_THAT(input_error([&] { joined(each[0], each[1]); }),
                AllOf(HasSubstr("config.json: "), HasSubstr(each[2])));
  }
}

TEST(QuantisedFolder, GptqsTwoKeysForItsFormatMustAgree) {
  EXPECT_THAT(input_error([] { joined("gptq", R"({"format": "gptq", "checkpoint_format": "gptq_v2"})"); }),
              HasSubstr("format differs from checkpoint_format"));
}

TEST(QuantisedFolder, ACachesScalesGoToTheirLayer) {
  const auto with_scales = [](double of_values) {
    return Edit("qwen2")
        .set(R"({"quantization_config": {"quant_method": "fp8"}})")
        .put("model.layers.0.self_attn.kv_scale", {}, 0.5)
        .put("model.layers.1.self_attn.k_proj.k_scale", {2}, 2)
        .put("model.layers.1.self_attn.v_scale", {1}, of_values)
        .load();
  };
  EXPECT_EQ(with_scales(4).cache_scales, (CacheScales{{{0, Stage::k_cache}, {0.5}},
                                                      {{0, Stage::v_cache}, {0.5}},
                                                      {{1, Stage::k_cache}, {2, 2}},
                                                      {{1, Stage::v_cache}, {4}}}));
  EXPECT_NE(with_scales(4).fingerprint, with_scales(3).fingerprint);
  EXPECT_THAT(Edit("qwen2")
                  .set(R"({"quantization_config": {"quant_method": "fp8"}})")
                  .put("model.layers.70.self_attn.k_scale", {}, 1)
                  .error(),
              HasSubstr("'model.layers.70.self_attn.k_scale' is not used"));
}

TEST(MlxFolder, ConvolutionsInBothLayoutsAreRefused) {
  const std::string name = "model.language_model.layers.0.linear_attn.conv1d.weight";
  Shape shape = read_hf_folder(fixtures_dir() / "oracles" / "qwen3_5_sharded").tensors.at(name).view.shape;
  std::swap(shape[1], shape[2]);
  EXPECT_THAT(Edit("qwen3_5_sharded").put(name, shape).error(),
              HasSubstr("other convolutions have MLX's layout"));
}

}  // namespace
}  // namespace firstdiff::test
