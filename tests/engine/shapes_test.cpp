// Sizes that no oracle has, with every stage held against the float64 reference.
#include <gtest/gtest.h>

#include <list>
#include <random>

#include "core/temp_dir.h"
#include "fixtures/models/plan.h"
#include "reference/engine.h"
#include "tests/engine/rig.h"

namespace firstdiff::test {
namespace {

using models::Family;

struct Sizes {
  std::string name;
  models::Recipe recipe;
  int value_size = 0;  // of the first layer's delta net, if less than its key size
  bool quantised_experts = false;
};

// A recipe has one size for keys and values, so this keeps only a part of each weight.
void narrow_values(GatedDeltaNet& m, int value_size) {
  const int values = m.map.heads * value_size, channels = 2 * m.map.sources * m.key_size + values;
  m.value_size = value_size;
  m.qkv.weight = m.qkv.weight.slice_rows(0, channels);
  m.z.weight = m.z.weight.slice_rows(0, values);
  m.conv.kernel.resize(channels * m.conv.taps);
  m.norm.weight.resize(value_size);
  TensorView& out = m.out.weight;
  out.shape[1] = values;
  out.bytes = out.bytes.first(out.rows() * out.row_bytes());
}

// No recipe quantises experts, so this gives them random blocks, of another type for the gate.
void quantise(Experts& experts, std::list<std::vector<std::byte>>& storage) {
  std::minstd_rand random(storage.size() + 1);
  for (Mlp& expert : experts.routed) {
    for (Linear* linear : {&*expert.gate, &expert.up, &expert.down}) {
      const DType type = linear == &*expert.gate ? DType::q8_0 : DType::q4_0;
      auto& bytes = storage.emplace_back(byte_size(type, element_count(linear->weight.shape)));
      for (std::byte& byte : bytes) byte = static_cast<std::byte>(random() >> 8);
      for (size_t at = 1; at < bytes.size(); at += info(type).block_bytes) {  // d is near 2^-9 or 2^-5
        bytes[at] = static_cast<std::byte>(type == DType::q8_0 ? 0x18 : 0x28);
      }
      linear->weight = {type, linear->weight.shape, bytes};
    }
  }
}

class Shapes : public testing::TestWithParam<Sizes> {};

TEST_P(Shapes, MatchTheReferenceAtEveryStage) {
  const TempDir folder;
  models::write_model(GetParam().recipe, 0, folder.path() / "model");
  const EngineConfig config = settings(folder.path() / "model", DType::f32);
  Model model = gpu::open_model(config);
  if (GetParam().value_size) narrow_values(model.layers[0].get<GatedDeltaNet>(), GetParam().value_size);
  std::list<std::vector<std::byte>> storage;
  for (Layer& layer : model.layers) {
    if (GetParam().quantised_experts) quantise(layer.get<Experts>(), storage);
  }
  const Rig rig{gpu::create_engine(model, config)}, exact{reference::make_engine(model, true)};

  for (const int length : {1, 34, 2, 1, 1}) {
    const Tokens tokens = some_tokens(length, length);
    const Tensors wanted = exact.step(0, tokens), got = rig.step(2, tokens);
    ASSERT_EQ(got.size(), wanted.size());
    for (const auto& [id, tensor] : got) {
      const std::vector<double> values = tensor.view().values(), all = wanted.at(id).view().values();
      ASSERT_LE(values.size(), all.size());
      EXPECT_LT(largest_gap(values, std::span(all).last(values.size())), 5e-4)
          << name_of(id) << " " << length;
    }
  }
}

const std::vector<Sizes> kSizes{
    {"real_head_sizes",
     {.family = Family::qwen3_5, .dtype = DType::bf16, .layers = "DA", .head_size = 256, .scan_size = 128}},
    {"real_rwkv6_head",
     {.family = Family::rwkv6qwen2,
      .layers = "R",
      .hidden = 256,
      .heads = 2,
      .kv_heads = 1,
      .head_size = 128}},
    {"real_feed_forward", {.dtype = DType::f16, .layers = "A", .hidden = 8, .feed_forward = 27648}},
    {"odd_with_narrower_values",
     {.family = Family::qwen3_5,
      .dtype = DType::f16,
      .layers = "DA",
      .hidden = 37,
      .feed_forward = 51,
      .vocab = 101,
      .heads = 3,
      .kv_heads = 1,
      .head_size = 42,
      .key_heads = 1,
      .value_heads = 3,
      .scan_size = 65,
      .conv_taps = 2},
     33},
    {"odd_rwkv6",
     {.family = Family::rwkv6qwen2,
      .dtype = DType::bf16,
      .layers = "RR",
      .hidden = 99,
      .heads = 3,
      .kv_heads = 3,
      .head_size = 33,
      .shift_rank = 3,
      .decay_rank = 5}},
    {"real_mamba2_state",
     {.family = Family::granite, .layers = "M", .key_heads = 1, .value_heads = 2, .scan_size = 128}},
    {"odd_mamba2",
     {.family = Family::granite,
      .layers = "MA",
      .hidden = 51,
      .heads = 3,
      .kv_heads = 1,
      .head_size = 17,
      .key_heads = 3,
      .value_heads = 3,
      .scan_size = 35,
      .conv_taps = 6}},
    {"odd_short_conv",
     {.family = Family::lfm2,
      .layers = "CC",
      .hidden = 42,
      .heads = 3,
      .kv_heads = 1,
      .head_size = 14,
      .conv_taps = 2}},
    {"real_rwkv7_head_quantised",
     {.family = Family::rwkv7,
      .gguf = DType::q4_0,
      .layers = "77",
      .hidden = 128,
      .head_size = 64,
      .shift_rank = 32,
      .decay_rank = 32}},
    {"odd_rwkv7",
     {.family = Family::rwkv7,
      .gguf = DType::f32,
      .layers = "777",
      .hidden = 99,
      .head_size = 33,
      .shift_rank = 3,
      .decay_rank = 5}},
    {"many_quantised_experts",
     {.family = Family::qwen3_5_moe, .layers = "DA", .experts = 300, .used_experts = 9, .expert_width = 32},
     0,
     true},
    {"odd_experts",
     {.family = Family::qwen3_5_moe,
      .dtype = DType::bf16,
      .layers = "A",
      .hidden = 37,
      .experts = 5,
      .used_experts = 5,
      .expert_width = 11}},
};

INSTANTIATE_TEST_SUITE_P(Engine, Shapes, testing::ValuesIn(kSizes),
                         [](const auto& each) { return each.param.name; });

}  // namespace
}  // namespace firstdiff::test
