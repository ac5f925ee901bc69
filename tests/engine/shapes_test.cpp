// Sizes that no oracle has, with every stage held against the float64 reference.
#include <gtest/gtest.h>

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

class Shapes : public testing::TestWithParam<Sizes> {};

TEST_P(Shapes, MatchTheReferenceAtEveryStage) {
  const TempDir folder;
  models::write_model(GetParam().recipe, 0, folder.path() / "model");
  const EngineConfig config = settings(folder.path() / "model", DType::f32);
  Model model = gpu::open_model(config);
  if (GetParam().value_size)
    narrow_values(std::get<GatedDeltaNet>(model.layers[0].mixer), GetParam().value_size);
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
};

INSTANTIATE_TEST_SUITE_P(Engine, Shapes, testing::ValuesIn(kSizes),
                         [](const auto& each) { return each.param.name; });

}  // namespace
}  // namespace firstdiff::test
