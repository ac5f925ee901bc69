// Quantised weights and 8-bit caches, against the loader's decoders and the formats' definitions.
#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <random>
#include <set>
#include <utility>

#include "core/error.h"
#include "optimized/kernels/cache.h"
#include "optimized/kernels/few_rows.h"
#include "optimized/kernels/gather.h"
#include "optimized/kernels/rope.h"
#include "optimized/kernels/tiled_products.h"
#include "optimized/memory/weights.h"
#include "tests/engine/device_values.h"
#include "tests/engine/rig.h"

namespace firstdiff::test {
namespace {

using testing::HasSubstr;
using testing::IsEmpty;
using testing::ThrowsMessage;

// Any bytes whose values are finite, and small enough to add up.
Tensor random_blocks(DType type, int rows, int columns, std::mt19937& random) {
  Tensor tensor{type, {rows, columns}, std::vector<std::byte>(byte_size(type, rows * columns))};
  std::vector<double> values(info(type).block_elements);
  for (size_t at = 0; at < tensor.bytes.size();) {
    const auto block = std::span(tensor.bytes).subspan(at, info(type).block_bytes);
    for (std::byte& byte : block) byte = static_cast<std::byte>(random());
    decode(type, block, values);
    if (std::ranges::all_of(values, [](double x) { return std::abs(x) < 1e30; })) at += block.size();
  }
  return tensor;
}

// The products of `w`, which has the values of `matrix`, with three rows, by each kernel that decodes
// weights.
void expect_products(const gpu::Device& device, const gpu::Matrix& matrix, const std::vector<double>& w) {
  constexpr int kRows = 3;
  std::mt19937 random(2);
  std::vector<double> input(kRows * matrix.columns), narrow_w = w;
  for (double& x : input) x = std::normal_distribution<float>()(random);
  round_to(DType::bf16, narrow_w);

  // `run` fills the first `rows` results. A term may err by a share of its own size, or with `by_peak`, of
  // what it would be with its chunk's largest weight.
  const auto expect_sums = [&](const char* kernel, DType type, const std::vector<double>& weights, int rows,
                               bool by_peak, const std::function<void(gpu::Projection)>& run) {
    const Tensor stored = Tensor::from_values(type, {kRows, matrix.columns}, input);
    const std::vector<double> x = stored.view().values();
    const gpu::Buffer from(std::ssize(stored.bytes)), to(rows * matrix.rows * sizeof(float));
    device.upload(from.data(), stored.bytes.data(), from.size());
    run({.weight = matrix,
         .input = {from.data(), matrix.columns, type},
         .out = {.buffer = {to.data(), matrix.rows}}});
    const std::vector<double> got = to_host(device, to);
    for (int at = 0; at < rows * matrix.rows; ++at) {
      const double* own = &weights[at % matrix.rows * matrix.columns];
      double sum = 0, squares = 0;
      for (int i = 0; i < matrix.columns; ++i) {
        double size = std::abs(own[i]);
        for (int j = i / 32 * 32; by_peak && j < std::min(i / 32 * 32 + 32, matrix.columns); ++j)
          size = std::max(size, std::abs(own[j]));
        sum += own[i] * x[at / matrix.rows * matrix.columns + i];
        squares += std::pow(size * x[at / matrix.rows * matrix.columns + i], 2);
      }
      // The tensor cores cut each of their sums toward zero.
      const double share = type == DType::f32 ? 1e-5 : 1e-4;
      EXPECT_THAT(got[at],
                  testing::NanSensitiveDoubleNear(sum, std::isnan(sum) ? 0 : share * std::sqrt(squares)))
          << kernel << ", result " << at;
    }
  };
  expect_sums("one row", DType::f32, w, 1, false, [&](const auto& p) {
    enqueue(gpu::MatVec{{}, 1, {p}}, device);
  });
  expect_sums("one row, by codes", DType::f32, w, 1, true, [&](gpu::Projection p) {
    p.linear = std::exchange(p.out, {DType::bf16});  // which shows the sum before it is rounded
    p.activation = gpu::Activation::relu;
    enqueue(gpu::MatVec{{}, 1, {p}}, device);
  });
  expect_sums("few rows", DType::f32, w, kRows, false, [&](const auto& p) {
    enqueue(gpu::MatVec{{}, 1, {p}, kRows}, device);
  });
  expect_sums("few rows of prefill", DType::bf16, narrow_w, kRows, false, [&](const auto& p) {
    enqueue(gpu::FewRows{kRows, 1, {p}, DType::bf16}, device);
  });
  expect_sums("tiles", DType::bf16, narrow_w, kRows, false, [&](const auto& p) {
    enqueue(gpu::TiledProducts{kRows, {}, 1, {{.up = p}}}, device);
  });
}

// The conversion gives every value in f32, and the products sum them. Returns the weight's form on the
// device.
gpu::Matrix expect_read_exactly(const gpu::Device& device, const TensorView& weight) {
  gpu::Weights weights(device);
  const gpu::Matrix matrix = weights.matrix(weight);
  std::vector<double> wanted = weight.values();
  round_to(DType::f32, wanted);
  const gpu::Buffer decoded(wanted.size() * sizeof(float));
  enqueue(gpu::Gather{{.rows = matrix.rows}, matrix, {.buffer = {decoded.data(), matrix.columns}}}, device);
  EXPECT_THAT(to_host(device, decoded), testing::Pointwise(testing::NanSensitiveDoubleEq(), wanted));
  expect_products(device, matrix, wanted);
  return matrix;
}

// Goes through all the levels of a type, with a scale for each `group` columns of a row.
struct ScaledLevels : Codec {
  Quantisation how;
  bool has_binary_scales;
  std::function<void(QuantisedValue&)> spoil;  // changes column 5 of row 2

  ScaledLevels(DType type, int group) : how(*quantisation_of(type)), has_binary_scales(type == DType::mxfp4) {
    how.group = group;
  }

  const Quantisation* quantisation() const override { return &how; }
  void take_apart(int64_t line, int64_t first, std::span<QuantisedValue> out) const override {
    for (int64_t column = first; QuantisedValue & value : out) {
      const auto place = static_cast<int>(3 * line + (how.group > 0 ? column / how.group : 0));
      value = {how.levels[(31 * line + column) % how.levels.size()],
               has_binary_scales ? std::ldexp(1, place - 9) : 0.013f * static_cast<float>(place + 1)};
      if (spoil && line == 2 && column == 5) spoil(value);
      ++column;
    }
  }
  void decode(int64_t line, int64_t first, std::span<double> out) const override {
    std::vector<QuantisedValue> factors(out.size());
    take_apart(line, first, factors);
    std::ranges::transform(factors, out.begin(), &QuantisedValue::value);
  }

  TensorView view(int columns) const {
    return {DType::f64, {6, columns}, {}, std::make_shared<ScaledLevels>(*this)};
  }
};

// The parameter says whether the tuned kernels are on.
class QuantisedWeights : public testing::TestWithParam<bool> {
 protected:
  const gpu::Device device{{.tuned = GetParam()}};
};

TEST_P(QuantisedWeights, OfEveryTypeAreReadExactly) {
  using enum DType;
  const std::set<DType> kept{q4_0, q4_1, q5_0,   q5_1,   q8_0,  q2_k,    q3_k,   q4_k,
                             q5_k, q6_k, iq4_nl, iq4_xs, mxfp4, f8_e4m3, f8_e5m2};
  std::mt19937 random(1);
  for (int number = static_cast<int>(q4_0); number < kDTypeCount; ++number) {
    const auto type = static_cast<DType>(number);
    const int unit = std::max(info(type).block_elements, 32);
    for (const auto& [rows, columns] : {std::pair(1, unit), {7, 3 * unit}, {9, 2560}}) {
      SCOPED_TRACE(testing::Message() << info(type).name << " " << rows << " x " << columns);
      const gpu::Matrix matrix =
          expect_read_exactly(device, random_blocks(type, rows, columns, random).view());
      EXPECT_EQ(matrix.type, kept.contains(type) ? type : f32);
      if (kept.contains(type)) {
        EXPECT_LE(matrix.row_bytes, 1.04 * byte_size(type, columns) + 32);
      }
    }
  }
}

TEST_P(QuantisedWeights, TakeTheLeastAndGreatestExponentsOfMxfp4) {
  std::mt19937 random(1);
  Tensor tensor = random_blocks(DType::mxfp4, 5, 32, random);
  for (int row = 0; const int exponent : {0, 1, 2, 254, 255})
    tensor.bytes[17 * row++] = static_cast<std::byte>(exponent);
  gpu::Weights weights(device);
  const gpu::Buffer decoded(5 * 32 * sizeof(float));
  enqueue(gpu::Gather{{.rows = 5}, weights.matrix(tensor.view()), {.buffer = {decoded.data(), 32}}}, device);
  EXPECT_EQ(to_host(device, decoded), tensor.view().values());
}

TEST_P(QuantisedWeights, InSmallFloatsStayQuantisedWithAnyScalesOfWholeChunks) {
  for (const DType type : {DType::f8_e4m3, DType::f8_e5m2, DType::mxfp4}) {
    for (const int group : {0, 32, 96, 128}) {
      SCOPED_TRACE(testing::Message() << info(type).name << " " << group);
      EXPECT_EQ(expect_read_exactly(device, ScaledLevels(type, group).view(352)).type, type);
    }
  }
}

TEST_P(QuantisedWeights, AreDecodedIfThePlanesCannotHoldThem) {
  EXPECT_EQ(expect_read_exactly(device, ScaledLevels(DType::f8_e4m3, 16).view(64)).type, DType::f32);
  EXPECT_EQ(expect_read_exactly(device, ScaledLevels(DType::f8_e4m3, 0).view(40)).type, DType::f32);
  const std::vector<std::function<void(QuantisedValue&)>> spoils{
      [](QuantisedValue& value) { value.level = NAN; }, [](QuantisedValue& value) { value.level = 1.0625; },
      [](QuantisedValue& value) { value.scale *= 2; }, [](QuantisedValue& value) { value.offset = 1; }};
  for (const DType type : {DType::f8_e4m3, DType::mxfp4}) {
    for (const auto& spoil : spoils) {
      ScaledLevels codec(type, 32);
      codec.spoil = spoil;
      EXPECT_EQ(expect_read_exactly(device, codec.view(64)).type, DType::f32);
    }
  }
  ScaledLevels fp4(DType::mxfp4, 32);
  fp4.has_binary_scales = false;
  EXPECT_EQ(expect_read_exactly(device, fp4.view(64)).type, DType::f32);
}

TEST_P(QuantisedWeights, OfExpertsInDifferentTypesAreDecoded) {
  std::mt19937 random(1);
  const Tensor a = random_blocks(DType::q4_0, 2, 32, random), b = random_blocks(DType::iq4_nl, 2, 32, random);
  const Linear first{a.view()}, second{b.view()};
  gpu::Weights weights(device);
  const gpu::Buffer decoded(4 * 32 * sizeof(float));
  enqueue(gpu::Gather{{.rows = 4}, weights.stack({&first, &second}), {.buffer = {decoded.data(), 32}}},
          device);
  std::vector<double> wanted = a.view().values();
  std::ranges::copy(b.view().values(), std::back_inserter(wanted));
  EXPECT_EQ(to_host(device, decoded), wanted);
}

INSTANTIATE_TEST_SUITE_P(Engine, QuantisedWeights, testing::Bool(),
                         [](const auto& each) { return each.param ? "tuned" : "general"; });

TEST(EngineQuantisedWeights, OfFoldersStayQuantised) {
  const std::tuple<const char*, const char*, DType> cases[]{
      {"tiny:qwen3:fp8", "mlp_act", DType::f8_e4m3},
      {"tiny:qwen3:fp8-channel", "mlp_act", DType::f8_e4m3},
      {"tiny:qwen3:fp8-block", "mlp_act", DType::f8_e4m3},
      {"tiny:gpt_oss:mxfp4", "experts_act", DType::mxfp4}};
  for (const auto& [preset, operation, type] : cases) {
    gpu::Plan decode_plan;
    const Rig rig = start(settings(preset), {[&](gpu::Plan& plan) { decode_plan = plan; }});
    const auto& product = decode_plan.get<gpu::GatedMatVec>(1, operation);
    EXPECT_EQ(product.gate.weight.type, type) << preset;
    EXPECT_EQ(product.up.weight.type, type) << preset;
  }
}

EngineConfig with_cache(const std::string& preset, const std::string& type, DType precision = DType::f32) {
  EngineConfig config = settings(preset, precision);
  config.options["kv_cache"] = type;
  return config;
}

// As ggml's reference quantiser, and then its decoder.
std::vector<double> through_q8_0(std::vector<double> values) {
  for (size_t first = 0; first < values.size(); first += 32) {
    const std::span<double> block = std::span(values).subspan(first, 32);
    float largest = 0;
    for (const double x : block) largest = std::max(largest, static_cast<float>(std::abs(x)));
    const float scale = largest / 127, inverse = scale == 0 ? 0 : 1 / scale;
    double stored = scale;
    round_to(DType::f16, {&stored, 1});
    for (double& x : block) x = stored * std::round(static_cast<float>(x) * inverse);
  }
  return values;
}

std::vector<double> through_e4m3(std::vector<double> values, const std::vector<double>& scales,
                                 int head_size) {
  const auto scale = [&](size_t i) { return static_cast<float>(scales[i / head_size % scales.size()]); };
  for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>(values[i]) / scale(i);
  round_to(DType::f8_e4m3, values);
  for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>(values[i]) * scale(i);
  return values;
}

TEST(EngineCache, HoldsWhatItsQuantiserMakesOfEachRow) {
  for (const DType precision : {DType::f32, DType::bf16, DType::f16}) {
    for (const std::string type : {"q8_0", "fp8_e4m3"}) {
      const EngineConfig config = with_cache("tiny:qwen3:fp8", type, precision);
      Model model = gpu::open_model(config);
      ASSERT_EQ(model.cache_scales.size(), 8U);
      model.cache_scales[{1, Stage::k_cache}] = {0.001,
                                                 30};  // one head saturates, and the other is subnormal
      model.cache_scales.erase({2, Stage::v_cache});
      const Rig rig{gpu::create_engine(model, config)};
      EXPECT_THAT(rig.engine->info().precision, HasSubstr(R"("kv_cache":")" + type));
      const std::vector<Tensors> steps{rig.eval(1, some_tokens(5)), rig.eval(1, {5})};
      for (const auto& [id, cache] : rig.states(1)) {
        std::vector<double> rows;
        for (const Tensors& step : steps) {
          const Tensor& source =
              step.at({id.layer, id.stage == Stage::k_cache ? Stage::k_rope : Stage::v_proj});
          std::ranges::copy(source.view().values(), std::back_inserter(rows));
        }
        const std::vector<double> scales =
            model.cache_scales.contains(id) ? model.cache_scales.at(id) : std::vector{1.0};
        rows = type == "q8_0" ? through_q8_0(rows) : through_e4m3(rows, scales, 32);
        round_to(precision, rows);
        EXPECT_EQ(cache.view().values(), rows) << name_of(id) << " " << type << " " << info(precision).name;
      }
    }
  }
}

// One head of one token goes into a cache, and comes out again.
std::vector<double> cached_and_read(gpu::CacheCoding::Kind kind, const std::vector<float>& values) {
  const gpu::Device device;
  const auto width = static_cast<int>(values.size());
  const gpu::Buffer x = to_device(device, values), one = to_device(device, {1}),
                    zeros = to_device(device, {0, 0, 0, 0});
  const gpu::Buffer memory(x.size()), out(x.size());
  const gpu::SlotRows cache{.rows = {memory.data(), width},
                            .count = 1,
                            .coding = {kind, DType::f32, width, width, one.as<float>()}};
  enqueue(gpu::RopeAndCache{.batch = {.row = zeros.as<gpu::BatchRow>(), .rows = 1},
                            .head_size = width,
                            .k = {.count = 1, .x = {x.data()}},
                            .k_cache = cache},
          device);
  enqueue(gpu::DecodeCache{cache, 0, 1, width, {out.data()}}, device);
  return to_host(device, out);
}

TEST(EngineCache, RoundsEveryTieOfE4m3ToEvenAndSaturates) {
  std::vector<float> values{464, -1e9, INFINITY, NAN, 1e-30f};
  const std::vector<double> levels = float8_levels(DType::f8_e4m3);
  for (size_t i = 1; i < levels.size(); ++i) {
    const auto tie = static_cast<float>(levels[i - 1] + levels[i]) / 2;
    values.insert(values.end(), {std::nextafter(tie, -INFINITY), tie, std::nextafter(tie, INFINITY)});
  }
  std::vector<double> wanted(values.begin(), values.end());
  round_to(DType::f8_e4m3, wanted);
  EXPECT_THAT(cached_and_read(gpu::CacheCoding::e4m3, values),
              testing::Pointwise(testing::NanSensitiveDoubleEq(), wanted));
}

TEST(EngineCache, KeepsABlockOfZerosAndHidesNoNaN) {
  std::vector<float> values(64);
  values[40] = NAN;
  const std::vector<double> got = cached_and_read(gpu::CacheCoding::q8_0, values);
  EXPECT_THAT(std::vector(got.begin(), got.begin() + 32), testing::Each(0));
  EXPECT_THAT(got[40], testing::IsNan());
}

// This model has rings, which the prompt goes round, and whole caches.
TEST(EngineCache, IsCopiedExactlyByForkRestoreAndRollback) {
  for (const char* type : {"q8_0", "fp8_e4m3"}) {
    const Rig rig = start(with_cache("tiny:gpt_oss", type, DType::bf16));
    rig.eval(0, some_tokens(18));
    rig.apply({.kind = OpKind::fork, .seq = 1, .source = 0});
    rig.apply({.kind = OpKind::save, .seq = 0, .source = 4});
    const Tensors wanted = rig.step(0, some_tokens(2, 1));
    rig.apply({.kind = OpKind::restore, .seq = 2, .source = 4});
    rig.apply({.kind = OpKind::rollback, .seq = 0, .count = 2});
    for (const int seq : {0, 1, 2})
      EXPECT_THAT(differing(wanted, rig.step(seq, some_tokens(2, 1))), IsEmpty()) << type << " " << seq;
  }
}

TEST(EngineCache, IsRefusedByNameWhereItCannotBeKept) {
  const auto refusal = [](const char* text) { return ThrowsMessage<InputError>(HasSubstr(text)); };
  EXPECT_THAT([] { start(with_cache("tiny:lfm2", "q8_0")); },
              refusal("layers.2.k_cache in q8_0, as its heads of 16"));
  EXPECT_THAT([] { start(with_cache("tiny:lfm2", "q4_0")); }, refusal("q8_0 or fp8_e4m3, not 'q4_0'"));
  const EngineConfig config = with_cache("tiny:qwen3", "fp8_e4m3");
  Model model = gpu::open_model(config);
  model.cache_scales[{1, Stage::v_cache}] = {1, 2, 3};
  EXPECT_THAT([&] { gpu::create_engine(model, config); }, refusal("3 scales for its 2 heads"));
}

}  // namespace
}  // namespace firstdiff::test
