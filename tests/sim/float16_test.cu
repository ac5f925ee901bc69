// Conversions, against the definition of each format at every value and every tie.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "tests/sim/support.h"

namespace firstdiff::sim_test {
namespace {

static_assert(sizeof(__half) == 2 && sizeof(__nv_bfloat16) == 2);
static_assert(alignof(__half2) == 4 && alignof(__nv_bfloat162) == 4);

struct Half {
  static constexpr int kMantissaBits = 10, kBias = 15;
  static float widen(unsigned bits) { return __half2float(__ushort_as_half(bits)); }
  static unsigned narrow(float value) { return __half_as_ushort(__float2half_rn(value)); }
  static unsigned narrow(double value) { return __half_as_ushort(__double2half(value)); }
};

struct Bfloat {
  static constexpr int kMantissaBits = 7, kBias = 127;
  static float widen(unsigned bits) { return __bfloat162float(__ushort_as_bfloat16(bits)); }
  static unsigned narrow(float value) { return __bfloat16_as_ushort(__float2bfloat16_rn(value)); }
  static unsigned narrow(double value) { return __bfloat16_as_ushort(__double2bfloat16(value)); }
};

template <class Format>
class SimFloat16 : public DeviceTest {
 protected:
  static constexpr unsigned kOne = 1U << Format::kMantissaBits;
  static constexpr unsigned kInfinity = 0x8000 - kOne;

  // For infinity this gives the power of two that would come next, which decides where overflow starts.
  static double value_of(unsigned bits) {
    const int exponent = static_cast<int>(bits / kOne);
    const unsigned significand = bits % kOne + (exponent > 0 ? kOne : 0);
    return std::ldexp(significand, std::max(exponent, 1) - Format::kBias - Format::kMantissaBits);
  }
};

using Formats = testing::Types<Half, Bfloat>;
TYPED_TEST_SUITE(SimFloat16, Formats, );

TYPED_TEST(SimFloat16, EveryFiniteValueWidensExactlyAndComesBack) {
  for (unsigned bits = 0; bits < this->kInfinity; ++bits) {
    ASSERT_EQ(TypeParam::widen(bits), this->value_of(bits));
    ASSERT_EQ(TypeParam::widen(bits | 0x8000), -this->value_of(bits));
    ASSERT_EQ(TypeParam::narrow(TypeParam::widen(bits)), bits);
    ASSERT_EQ(TypeParam::narrow(-TypeParam::widen(bits)), bits | 0x8000);
  }
}

TYPED_TEST(SimFloat16, RoundsToNearestWithTiesToEven) {
  for (unsigned bits = 0; bits < this->kInfinity; ++bits) {
    const double exact = (this->value_of(bits) + this->value_of(bits + 1)) / 2;
    const auto tie = static_cast<float>(exact);
    ASSERT_EQ(TypeParam::narrow(tie), bits + bits % 2);
    ASSERT_EQ(TypeParam::narrow(std::nextafter(tie, 0.0F)), bits);
    ASSERT_EQ(TypeParam::narrow(std::nextafter(tie, INFINITY)), bits + 1);
    ASSERT_EQ(TypeParam::narrow(std::nextafter(exact, 0.0)), bits);
    ASSERT_EQ(TypeParam::narrow(std::nextafter(exact, 2 * exact)), bits + 1);
  }
}

TYPED_TEST(SimFloat16, KeepsInfinityAndNan) {
  EXPECT_EQ(TypeParam::widen(this->kInfinity), INFINITY);
  EXPECT_EQ(TypeParam::narrow(-INFINITY), this->kInfinity | 0x8000);
  EXPECT_EQ(TypeParam::narrow(NAN), 0x7fffU);
  for (unsigned bits = this->kInfinity + 1; bits < 0x8000; ++bits) {
    ASSERT_THAT(TypeParam::widen(bits), IsNan());
  }
}

TYPED_TEST(SimFloat16, PoisonIsNan) {
  for (const unsigned bits : download(allocate<unsigned short>(3), 3)) {
    EXPECT_THAT(TypeParam::widen(bits), IsNan());
  }
}

__global__ void through_pairs(float2* values) {
  values[0] = __half22float2(__floats2half2_rn(values[0].x, values[0].y));
  values[1] = __bfloat1622float2(__floats2bfloat162_rn(values[1].x, values[1].y));
  values[2].x = __half2float(__float2half(values[2].x) + __float2half(1));
  values[2].y = __bfloat162float(__float2bfloat16(values[2].y) + __float2bfloat16(1));
}

using SimFloat16Kernel = DeviceTest;

TEST_F(SimFloat16Kernel, PairsAndSumsRound) {
  float2* values = upload<float2>({{2049, 2051}, {257, 259}, {2048, 256}});
  launch(through_pairs, 1, 1, 0, nullptr, values);
  EXPECT_THAT(download(reinterpret_cast<float*>(values), 6), ElementsAre(2048, 2052, 256, 260, 2048, 256));
}

}  // namespace
}  // namespace firstdiff::sim_test
