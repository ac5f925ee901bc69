// The settings of the building blocks that no preset has: each is right at every stage, or refused by name.
#include <gmock/gmock.h>

#include <cmath>
#include <functional>
#include <list>
#include <random>

#include "core/error.h"
#include "optimized/memory/state_store.h"
#include "reference/engine.h"
#include "reference/schema.h"
#include "tests/engine/changed_preset.h"
#include "tests/engine/rig.h"

namespace firstdiff::test {
namespace {

using ModelEdit = std::function<void(Model&)>;

// Changes every operation of one type.
template <class Op>
ModelEdit in_each(const std::function<void(Op&)>& change) {
  return [change](Model& model) {
    for (Layer& layer : model.layers) {
      if (Op* op = layer.find<Op>()) change(*op);
    }
  };
}

ModelEdit in_each_sublayer(const std::function<void(Sublayer&)>& change) {
  return [change](Model& model) {
    for (Layer& layer : model.layers) std::ranges::for_each(layer.sublayers, change);
  };
}

Parameters uneven(int count, double middle) {
  Parameters values(count);
  for (int i = 0; i < count; ++i) values[i] = middle + 0.3 * std::sin(1.7 * i);
  return values;
}

// A matrix that is a formula, and that no narrow type holds.
struct Waves : Codec {
  void decode(int64_t row, int64_t first, std::span<double> out) const override {
    for (int64_t i = 0; i < std::ssize(out); ++i) out[i] = std::sin(0.37 * (row + 1) * (first + i + 1)) / 8;
  }
};

// Replaces the matrix by Q8_0 blocks of arbitrary codes, with a factor near 2^-9.
void quantise(Linear& linear) {
  static std::list<std::vector<std::byte>> storage;  // a model only borrows its bytes
  const Shape& shape = linear.weight.shape;
  std::vector<std::byte>& bytes = storage.emplace_back(byte_size(DType::q8_0, element_count(shape)));
  std::minstd_rand random(storage.size());
  for (size_t i = 0; i < bytes.size(); ++i)
    bytes[i] = static_cast<std::byte>(i % info(DType::q8_0).block_bytes == 1 ? 0x18 : random() >> 8);
  linear = {.weight = {DType::q8_0, shape, bytes}};
}

struct Setting {
  std::string name, preset, config = "{}";
  ModelEdit edit;
};

// A ring's rows in the order of their positions, of which the sequence has `length`.
std::vector<double> in_order(const Tensor& ring, int length) {
  std::vector<double> values = ring.view().values();
  std::rotate(values.begin(), values.begin() + length % ring.shape[0] * ring.view().row_elements(),
              values.end());
  return values;
}

class Settings : public testing::TestWithParam<Setting> {};

TEST_P(Settings, MatchTheReferenceAtEveryStage) {
  const TempDir folder;
  write_changed_preset(GetParam().preset, GetParam().config, folder.path());
  const EngineConfig config = settings(folder.path(), DType::f32);
  Model model = gpu::open_model(config);
  model.layers.resize(std::min<size_t>(model.layers.size(), 3));
  if (GetParam().edit) GetParam().edit(model);
  const Schema table = reference::schema_of(model);
  const Rig rig{gpu::create_engine(model, config)}, exact{reference::make_engine(model, true)};

  int done = 0;
  for (const int length : {1, 19, 2, 1}) {
    const Tokens tokens = some_tokens(length, length);
    const Tensors wanted = exact.step(0, tokens), got = rig.step(2, tokens);
    done += length;
    for (const StageInfo& stage : table.all()) {
      SCOPED_TRACE(name_of(stage.id) + " after " + std::to_string(done));
      ASSERT_EQ(got.contains(stage.id), is_formed(table, stage.id));
      if (!got.contains(stage.id)) continue;
      const Tensor& tensor = got.at(stage.id);
      const std::vector<double> values = stage.reach > 0 ? in_order(tensor, done) : tensor.view().values(),
                                all = wanted.at(stage.id).view().values();
      ASSERT_LE(values.size(), all.size());
      EXPECT_LT(largest_gap(values, std::span(all).last(values.size())), 5e-4);
    }
  }
}

const std::vector<Setting> kSettings{
    {"window_of_one_with_odd_heads", "tiny:gemma3",
     R"({"sliding_window": 1, "head_dim": 18, "hidden_size": 37})"},
    {"window_longer_than_the_context", "tiny:gemma2", R"({"sliding_window": 4096})"},
    {"odd_biased_experts", "tiny:gpt_oss",
     R"({"hidden_size": 37, "intermediate_size": 11, "num_local_experts": 5})"},
    {"odd_mamba1", "tiny:jamba", R"({"hidden_size": 36, "mamba_d_state": 5, "mamba_dt_rank": 3})"},
    {"odd_latent_attention", "tiny:deepseek_v3",
     R"({"kv_lora_rank": 21, "q_lora_rank": 13, "qk_nope_head_dim": 7, "qk_rope_head_dim": 6, "v_head_dim": 5})"},
    {"latent_attention_in_halves", "tiny:deepseek_v3", R"({"q_lora_rank": null})",
     in_each<LatentAttention>([](LatentAttention& m) {
       m.rope.interleaved = false;
       m.rope.amplitude = 1.3;
     })},
    {"quantised_latent_attention", "tiny:deepseek_v3", R"({"kv_lora_rank": 64})",
     in_each<LatentAttention>([](LatentAttention& m) {
       quantise(m.k);
       quantise(m.v);
     })},
    {"mamba2_gate_alone", "tiny:falcon_h1", R"({"mamba_rms_norm": false})"},
    {"mamba2_norm_then_gate", "tiny:falcon_h1", R"({"mamba_norm_before_gate": true})"},
    {"mamba2_ceiling", "tiny:mamba2", "{}", in_each<Mamba2>([](Mamba2& m) { m.greatest_step = 0.2; })},
    {"scaled_branches", "tiny:falcon_h1", "{}", in_each_sublayer([](Sublayer& sublayer) {
       sublayer.branches.front().scale = 0.7;
       sublayer.branches.back().scale = 1.4;
     })},
    {"norm_after_branches", "tiny:falcon_h1", "{}",
     in_each_sublayer([](Sublayer& sublayer) { sublayer.after = sublayer.before; })},
    {"scaled_term_and_no_norm_before", "tiny:granitemoehybrid:experts", "{}",
     in_each_sublayer([](Sublayer& sublayer) {
       sublayer.after = std::exchange(sublayer.before, std::nullopt);
       sublayer.after->eps = 0.01;  // or the norm would undo the scale
     })},
    {"norms_without_weights", "tiny:gemma3", "{}",
     in_each_sublayer([](Sublayer& sublayer) { sublayer.after = Norm{.eps = 1e-6, .group = 32}; })},
    {"shared_input", "tiny:cohere2"},
    {"centred_head_norms", "tiny:gemma3", "{}", in_each<Attention>([](Attention& m) {
       m.q_norm =
           Norm{.weight = uneven(m.q.outputs(), 1), .eps = 1e-6, .centred = true, .group = m.head_size};
       m.k_norm->bias = uneven(m.head_size, 0);
     })},
    {"exact_gelu", "tiny:gemma3", "{}", in_each<Mlp>([](Mlp& m) { m.activation = Activation::gelu; })},
    {"clamped_mlp", "tiny:gemma3", "{}", in_each<Mlp>([](Mlp& m) {
       m.clamped = ClampedGate{1, 1.702};
     })},
    {"codec_without_an_exact_type", "tiny:gemma3", "{}", in_each<Mlp>([](Mlp& m) {
       m.up = {.weight = {DType::f64, m.up.weight.shape, {}, std::make_shared<Waves>()}};
     })},
    {"grouped_softmax_with_a_bias", "tiny:nemotron_h:latent", "{}", in_each<Experts>([](Experts& m) {
       m.rule.scores = RoutingRule::softmax;
       m.rule.sum_offset = 0.25;
     })},
    {"groups_without_a_bias", "tiny:nemotron_h:latent", "{}", in_each<Experts>([](Experts& m) {
       m.rule.bias.clear();
       m.rule.normalise = false;
       m.shared.reset();
     })},
    {"scaled_and_biased_experts_without_a_gate", "tiny:nemotron_h:latent", "{}",
     in_each<Experts>([](Experts& m) {
       for (int e = 0; e < std::ssize(m.routed); ++e) {
         m.routed[e].up.bias = uneven(m.routed[e].up.outputs(), 0.02 * e);
         m.routed[e].down.scale = uneven(m.routed[e].down.outputs(), 0.5 + 0.05 * e);
       }
     })},
};

INSTANTIATE_TEST_SUITE_P(Engine, Settings, testing::ValuesIn(kSettings),
                         [](const auto& each) { return each.param.name; });

TEST(EngineRefusals, NameEachSettingThatHasNoPlan) {
  const auto attention = in_each<Attention>;
  const auto latent = in_each<LatentAttention>;
  const auto experts = in_each<Experts>;
  const auto mlp = in_each<Mlp>;
  const std::vector<std::pair<std::string, ModelEdit>> of_qwen{
      {"another layer's cache", attention([](Attention& m) { m.lender = 0; })},
      {"taken from the keys", attention([](Attention& m) { m.values_from_keys = true; })},
      {"a norm of the values", attention([](Attention& m) { m.v_norm = m.k_norm; })},
      {"another size than the keys", attention([](Attention& m) { m.out.weight.shape[1] /= 2; })},
      {"chunked attention", attention([](Attention& m) { m.chunked = true; })},
      {"that follow RoPE", attention([](Attention& m) { m.norms_follow_rope = true; })},
      {"a projection of its own", attention([](Attention& m) { m.gate = m.k; })},
      {"other than a sigmoid", attention([](Attention& m) { m.gate_activation = Activation::softplus; })},
      {"gated queries", attention([](Attention& m) { m.q_norm->centred = true; })},
      {"change with the length", attention([](Attention& m) { m.rope.context = 16; })},
      {"grow with the position", attention([](Attention& m) { m.growth.rate = 0.1; })},
      {"a gate on the delta net",
       in_each<GatedDeltaNet>([](GatedDeltaNet& m) { m.gate = Activation::gelu; })},
      {"a gated norm", in_each<GatedDeltaNet>([](GatedDeltaNet& m) { m.norm.centred = true; })},
      {"xIELU", mlp([](Mlp& m) { m.xielu = Xielu{}; })},
      {"an activation other than", mlp([](Mlp& m) { m.activation = Activation::softplus; })},
      {"an activation other than", mlp([](Mlp& m) { m.squared = true; })},
      {"more than two branches", in_each_sublayer([](Sublayer& s) { s.branches.resize(3); })},
      {"norms of its own", in_each_sublayer([](Sublayer& s) { s.branches[0].after = s.before; })},
      {"per-layer embeddings", in_each_sublayer([](Sublayer& s) { s.kind = Sublayer::ple; })},
      {"per-layer embeddings", [](Model& model) { model.layer_embeddings.emplace(); }},
      {"layer 2 has: a multiplier of the residual stream", [](Model& model) { model.layers[2].scale = 0.5; }},
  };
  const std::map<std::string, std::vector<std::pair<std::string, ModelEdit>>> cases{
      {"tiny:qwen3_5", of_qwen},
      {"tiny:rwkv7", {{"a token shift", in_each_sublayer([](Sublayer& s) { s.before.reset(); })}}},
      {"tiny:jamba", {{"more than 256", in_each<Mamba1>([](Mamba1& m) { m.state_size = 257; })}}},
      {"tiny:deepseek_v3",
       {{"a bias or a multiplier", latent([](LatentAttention& m) { m.v.scale = {2}; })},
        {"a norm of the latent vector", latent([](LatentAttention& m) { m.kv_norm.centred = true; })},
        {"grow with the position", latent([](LatentAttention& m) { m.growth.rate = 0.1; })}}},
      {"tiny:qwen3_5_moe",
       {{"whose input is weighted", experts([](Experts& m) { m.weighs_input = true; })},
        {"norms of their own", experts([](Experts& m) { m.router_norm.emplace(); })},
        {"norms of their own", experts([](Experts& m) { m.input_norm.emplace(); })},
        {"a factor for each expert", experts([](Experts& m) { m.rule.factors = {2}; })},
        {"a softcap on the router", experts([](Experts& m) { m.rule.softcap = 3; })},
        {"latent experts beside a gated", experts([](Experts& m) { m.latent_out = m.router; })},
        {"differ in their form", experts([](Experts& m) { m.routed[1].up.bias = {1}; })},
        {"xIELU", experts([](Experts& m) { m.shared->xielu = Xielu{}; })}}},
  };
  for (const auto& [preset, edits] : cases) {
    const EngineConfig config = settings(preset);
    const Model original = gpu::open_model(config);
    for (const auto& [words, edit] : edits) {
      Model model = original;
      edit(model);
      EXPECT_THAT([&] { gpu::create_engine(model, config); },
                  testing::ThrowsMessage<InputError>(testing::HasSubstr(words)));
    }
  }
}

// tiny:gemma3 has a window of 8.
class Rings : public testing::Test {
 protected:
  static constexpr int kLongestFreeRollback = gpu::StateStore::kSpareRows + 1;

  // Returns the positions that the engine recomputed from. The next step must be that of the tokens left.
  std::vector<int> roll_back(int seq, int count, int left) const {
    const Recorder sent = rig.apply({.kind = OpKind::rollback, .seq = seq, .count = count});
    rig.apply({.kind = OpKind::reset, .seq = 2});
    rig.eval(2, Tokens(tokens.begin(), tokens.begin() + left));
    const auto next = [&](int of) { return rig.eval(of, {tokens[left]}).at(kLogits).view().values(); };
    EXPECT_LT(largest_gap(next(seq), next(2)), 5e-4) << left;
    return sent.recomputed_from;
  }

  const Rig rig = start(settings("tiny:gemma3", DType::f32));
  const Tokens tokens = some_tokens(30);
};

TEST_F(Rings, KeepOnlyTheWindowAndTheSpareRows) {
  rig.eval(0, tokens);
  const Tensors states = rig.states(0);
  EXPECT_EQ(states.at({0, Stage::k_cache}).shape[0], 8 + gpu::StateStore::kSpareRows);
  EXPECT_EQ(states.at({2, Stage::k_cache}).shape[0], 30);
}

TEST_F(Rings, RecomputeOnlyWhatTheyHaveOverwritten) {
  rig.eval(0, tokens);
  EXPECT_THAT(roll_back(0, kLongestFreeRollback, 21), testing::IsEmpty());
  EXPECT_THAT(roll_back(0, 2, 20), testing::ElementsAre(0));  // two short rollbacks add up
  EXPECT_THAT(roll_back(0, 3, 18), testing::IsEmpty());
}

TEST_F(Rings, HandOnWhatTheyHaveOverwrittenToACopy) {
  rig.eval(0, tokens);
  rig.apply({.kind = OpKind::rollback, .count = kLongestFreeRollback});
  rig.apply({.kind = OpKind::save});
  for (const OpKind copy : {OpKind::fork, OpKind::restore}) {
    rig.apply({.kind = copy, .seq = 1, .source = 0});
    EXPECT_THAT(roll_back(1, 1, 20), testing::ElementsAre(0));
  }
}

TEST(EngineRings, SplitAcrossBlocksAgreeWithPrefill) {
  const TempDir folder;
  write_changed_preset(
      "tiny:gpt_oss",
      R"({"num_hidden_layers": 1, "layer_types": ["sliding_attention"], "sliding_window": 150})",
      folder.path());
  EngineConfig config = settings(folder.path(), DType::f32);
  config.context = 200;
  const Rig rig = start(config);
  const Tokens tokens = some_tokens(190);
  const std::vector<double> all = rig.eval(0, tokens).at({0, Stage::attn}).view().values();
  EXPECT_THAT(rig.apply({.kind = OpKind::rollback, .count = 1}).recomputed_from, testing::IsEmpty());
  const std::vector<double> last = rig.eval(0, {tokens.back()}).at({0, Stage::attn}).view().values();
  EXPECT_LT(largest_gap(last, std::span(all).last(last.size())), 1e-5);
}

TEST(EngineRings, BesideARecurrenceUseAnAnchorOnlyWhileTheyHoldItsWindow) {
  const EngineConfig config = settings("tiny:bamba", DType::f32);
  Model model = gpu::open_model(config);
  in_each<Attention>([](Attention& m) { m.window = 4; })(model);
  for (const auto& [second_piece, position] : {std::pair{9, 14}, {10, 0}}) {
    const Rig rig{gpu::create_engine(model, config)};
    const Tokens first = some_tokens(14), second = some_tokens(second_piece, 1);
    for (const int seq : {0, 1}) rig.eval(seq, first);
    rig.eval(0, second);
    rig.eval(1, Tokens(second.begin(), second.end() - 1));
    EXPECT_THAT(rig.apply({.kind = OpKind::rollback, .count = 1}).recomputed_from,
                testing::ElementsAre(position));
    const auto next = [&](int seq) { return rig.eval(seq, {9}).at(kLogits).view().values(); };
    EXPECT_LT(largest_gap(next(0), next(1)), 5e-4);
  }
}

}  // namespace
}  // namespace firstdiff::test
