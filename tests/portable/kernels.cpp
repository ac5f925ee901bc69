// Prints a checksum of what each decoder makes of arbitrary bytes, which is the same on every CPU. Built for
// ARM, it also checks the products and exp. See the script beside it.
#include <bit>
#include <cinttypes>
#include <cmath>
#include <cstdio>
#include <random>

#include "core/quantised/scaled.h"
#ifdef __aarch64__
#include "tests/reference/gemm_faults.h"
#endif

namespace firstdiff {
namespace {

void print_checksum(const std::string& name, std::span<const double> values) {
  uint64_t sum = 0;
  for (const double value : values)
    sum = std::rotl(sum, 7) * 0x100000001b3 + (std::isnan(value) ? 1 : std::bit_cast<uint64_t>(value));
  std::printf("%s %016" PRIx64 "\n", name.c_str(), sum);
}

void print_checksums() {
  std::vector<double> values(4096);
  std::vector<std::byte> bytes(8 * values.size());
  std::mt19937 random;
  for (std::byte& byte : bytes) byte = static_cast<std::byte>(random());
  for (int i = 0; i < kDTypeCount; ++i) {
    decode(static_cast<DType>(i), bytes, values);
    print_checksum(std::string(info(static_cast<DType>(i)).name), values);
  }

  const auto scaled = [&](ScaledMatrix::Code code, int bits) {
    const ScaledMatrix matrix{.rows = 1,
                              .columns = std::ssize(values),
                              .code = code,
                              .bits = bits,
                              .lowest = code == ScaledMatrix::integer ? -1 : 0,
                              .codes = std::span(bytes).first(values.size() * bits / 8),
                              .group = 32,
                              .scales = {GroupNumbers::f16, std::span(bytes).last(values.size() / 16)}};
    scaled_view(matrix, false, std::make_shared<Quantisation>(describe(matrix, "")))
        .codec->decode(0, 0, values);
    print_checksum("scaled " + std::to_string(code) + " " + std::to_string(bits), values);
  };
  for (int bits = 1; bits <= 8; ++bits) scaled(ScaledMatrix::integer, bits);
  scaled(ScaledMatrix::e2m1, 4);
  for (const auto code : {ScaledMatrix::signed_byte, ScaledMatrix::e4m3, ScaledMatrix::e5m2}) scaled(code, 8);
}

}  // namespace
}  // namespace firstdiff

int main() {
  firstdiff::print_checksums();
#ifdef __aarch64__
  for (const std::string& fault : firstdiff::test::gemm_faults(firstdiff::reference::kBuiltInGemm))
    std::printf("wrong: %s\n", fault.c_str());
#endif
}
