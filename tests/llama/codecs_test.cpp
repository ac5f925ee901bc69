// Our decoders of GGUF's quantised types, against those of the ggml that the engine runs.
#include "tests/core/gguf_blocks.h"
#include "tests/llama/fixture.h"
#include "tests/llama/ggml_library.h"

namespace firstdiff::test {
namespace {

void expect_ggmls_bits(DType dtype, std::span<const std::byte> blocks) {
  const std::vector<double> ours = decoded(dtype, blocks),
                            theirs = GgmlLibrary::of_engine().decode(dtype, blocks);
  const auto [our, their] = std::ranges::mismatch(ours, theirs, {}, bits_of, bits_of);
  EXPECT_TRUE(our == ours.end()) << info(dtype).name << ": value " << our - ours.begin() << " is " << *our
                                 << ", and ggml has " << *their;
}

TEST_F(Llama, DecodesRandomBlocksAsWeDo) {
  const GgmlLibrary& ggml = GgmlLibrary::of_engine();
  std::vector<DType> lacking;
  for (const auto& [dtype, number, hash] : kGgufTypes) {
    if (!ggml.has(dtype)) {
      lacking.push_back(dtype);
      continue;
    }
    const std::vector<std::byte> blocks = seeded_blocks(dtype);
    expect_ggmls_bits(dtype, blocks);
    const uint64_t theirs = hash_of(ggml.decode(dtype, blocks));
    EXPECT_EQ(theirs, hash) << fmt::format("{{DType::{}, {}, {:#018x}}},", info(dtype).name, number, theirs);
  }
  const bool is_b9222 = ggml.version() == "0.12.0";
  EXPECT_EQ(lacking, (is_b9222 ? std::vector{DType::q2_0, DType::f8_e4m3} : std::vector<DType>()));
}

// Only the down projections of SmolLM2 have rows that are whole blocks of every type.
TEST_F(Llama, DecodesTheQuantisedWeightsOfTheTrainedModelAsWeDo) {
  const char* folder = std::getenv("FIRSTDIFF_TRAINED_MODEL");
  if (!folder) GTEST_SKIP() << "FIRSTDIFF_TRAINED_MODEL does not name a folder with SmolLM2-135M-Instruct";
  const Model model = load_model_without_fingerprint(folder);
  for (const GgufType& type : kGgufTypes) {
    if (!GgmlLibrary::of_engine().has(type.dtype) || (!full() && is_slow_to_quantise(type.dtype))) continue;
    const std::vector<double>& levels = quantisation_of(type.dtype)->levels;
    for (const Layer& layer : model.layers) {
      const TensorView rows = layer.get<Mlp>().down.weight.slice_rows(0, full() ? 32 : 1);
      const Tensor quantised = GgmlLibrary::for_quantising(type.dtype).quantise(rows, type.dtype);
      expect_ggmls_bits(type.dtype, quantised.bytes);
      std::vector<QuantisedValue> factors(rows.row_elements());
      quantised.view().take_apart(0, 0, factors);
      const auto is_stated = [&](const QuantisedValue& each) {
        return std::ranges::binary_search(levels, each.level);
      };
      EXPECT_TRUE(std::ranges::all_of(factors, is_stated)) << info(type.dtype).name;
    }
  }
}

}  // namespace
}  // namespace firstdiff::test
