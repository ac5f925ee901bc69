// The scales that a GGUF file keeps beside its weights. These tests need no llama.cpp.
#include <set>

#include "core/error.h"
#include "tests/core/gguf_blocks.h"
#include "tests/llama/fixture.h"
#include "tests/llama/gguf_file.h"

namespace firstdiff::test {
namespace {

class GgufScales : public testing::Test {
 protected:
  static constexpr int64_t kChannels = 64;

  // One layer with two experts. The queries' weights are NVFP4, and the experts' down projections FP8.
  GgufScales() {
    const Shape vector{kChannels}, matrix{kChannels, kChannels}, stack{2, kChannels, kChannels};
    std::map<std::string, Shape> shapes{
        {"attn_norm", vector}, {"ffn_norm", vector}, {"ffn_gate_inp", {2, kChannels}}};
    for (const char* name : {"attn_q", "attn_k", "attn_v", "attn_output"}) shapes[name] = matrix;
    for (const char* name : {"ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"}) shapes[name] = stack;
    file_ = GgufFile::random("llama", 1, kChannels, {{"expert_count", 2}, {"expert_used_count", 1}}, shapes);
    for (const auto& [name, dtype] :
         {std::pair{"blk.0.attn_q.weight", DType::nvfp4}, {"blk.0.ffn_down_exps.weight", DType::f8_e4m3}}) {
      Tensor& weight = file_.tensors.at(name);
      weight = {dtype, weight.shape, seeded_blocks(dtype)};
      weight.bytes.resize(byte_size(dtype, element_count(weight.shape)));
    }
  }

  void put(const std::string& name, const std::vector<double>& values) {
    file_.tensors[name] = Tensor::from_values(DType::f32, {std::ssize(values)}, values);
  }
  Model load() {
    const fs::path path = dir_.path() / fmt::format("{}.gguf", ++files_);
    write_file(path, file_.bytes());
    return load_model(path);
  }
  static void expect_scaled(const TensorView& scaled, const TensorView& stored, double scale) {
    std::vector<double> expected = stored.values();
    for (double& value : expected) value *= scale;
    EXPECT_EQ(hash_of(scaled.values()), hash_of(expected));
    std::vector<QuantisedValue> factors(kChannels), unscaled(kChannels);
    scaled.take_apart(5, 0, factors);
    stored.take_apart(5, 0, unscaled);
    for (size_t i = 0; i < factors.size(); ++i) {
      EXPECT_EQ(bits_of(factors[i].level), bits_of(unscaled[i].level));
      EXPECT_EQ(factors[i].scale, unscaled[i].scale * scale);
    }
    std::vector<double> part(3);
    scaled.decode(1, 17, part);
    EXPECT_EQ(hash_of(part), hash_of(std::span(expected).subspan(kChannels + 17, 3)));
  }

  GgufFile file_;

 private:
  TempDir dir_;
  int files_ = 0;
};

TEST_F(GgufScales, MultiplyAMatrixOrEachExpert) {
  const Model stored = load();
  put("blk.0.attn_q.scale", {0.3F});
  put("blk.0.attn_q.input_scale", {7});
  put("blk.0.ffn_down_exps.scale", {0.7F, 3});
  put("blk.0.ffn_down_exps.input_scale", {2, 5});
  const Model scaled = load();
  const TensorView& q = scaled.layers[0].get<Attention>().q.weight;
  expect_scaled(q, stored.layers[0].get<Attention>().q.weight, 0.3F);
  EXPECT_EQ(q.quantisation()->name, "nvfp4");
  EXPECT_EQ(q.quantisation()->input_scale, std::nullopt);
  const auto down = [](const Model& model, int expert) {
    return model.layers[0].get<Experts>().routed[expert].down.weight;
  };
  expect_scaled(down(scaled, 0), down(stored, 0), 0.7F);
  expect_scaled(down(scaled, 1), down(stored, 1), 3);
  EXPECT_EQ(down(scaled, 0).quantisation()->input_scale, 5);
}

TEST_F(GgufScales, OfTheCachesReachTheModel) {
  put("blk.0.attn_k.k_scale", {0.25});
  put("blk.0.attn_v.v_scale", {3});
  EXPECT_EQ(load().cache_scales, (CacheScales{{{0, Stage::k_cache}, {0.25}}, {{0, Stage::v_cache}, {3}}}));
}

TEST_F(GgufScales, AndTheirWeightsAreInTheFingerprint) {
  std::set<std::string> fingerprints{load().fingerprint};
  for (const char* name : {"blk.0.attn_q.scale", "blk.0.attn_k.k_scale"}) {
    for (const double scale : {2, 3}) {
      put(name, {scale});
      EXPECT_TRUE(fingerprints.insert(load().fingerprint).second) << name << " = " << scale;
    }
  }
  file_.tensors.at("blk.0.attn_q.weight").bytes.back() ^= std::byte{1};
  EXPECT_FALSE(fingerprints.contains(load().fingerprint));
}

TEST_F(GgufScales, ThatDoNotFitAreRefusedByName) {
  const std::vector<std::tuple<std::string, std::vector<double>, std::string>> cases{
      {"blk.0.attn_q.scale", {1, 2}, "has shape [2], but must hold one scale"},
      {"blk.0.ffn_down_exps.scale", {1}, "one scale for each of 2 matrices"},
      {"blk.0.attn_q.scale", {NAN}, "which is no scale"},
      {"blk.0.attn_q.input_scale", {-1}, "which is no scale"},
      {"blk.0.attn_k.k_scale", {0}, "which is no scale"},
      {"blk.1.attn_k.k_scale", {1}, "is not used"},
      {"output.scale", {2}, "is not used"},
  };
  for (const auto& [name, values, cause] : cases) {
    put(name, values);
    try {
      load();
      ADD_FAILURE() << name << " was accepted";
    } catch (const InputError& error) {
      EXPECT_THAT(error.what(), testing::AllOf(HasSubstr(".gguf"), HasSubstr(name), HasSubstr(cause)));
    }
    file_.tensors.erase(name);
  }
}

}  // namespace
}  // namespace firstdiff::test
