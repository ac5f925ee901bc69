#include "optimized/sim/device/exponential.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

namespace firstdiff::sim {
namespace {

constexpr int kFractionBits = 23, kOffsetBits = 17;

// The special function unit cuts [0, 1) into 64 pieces, and takes 2^x on each for a quadratic in the offset
// into the piece. With that offset in units of 2^-23, the three terms add up in units of 2^-38.
struct Quadratic {
  int64_t constant;   // in units of 2^-25
  int64_t linear;     // 2^-15
  int64_t quadratic;  // 2^-11
};

// The figures in the unit's ROM, and the constant that it adds before it cuts the sum to 24 bits, as the
// envytools project read them from GPUs of the Tesla generation.
constexpr Quadratic kPieces[]{
    {33554432, 22713, 494}, {33919815, 22960, 501}, {34289179, 23210, 506}, {34662562, 23463, 511},
    {35040015, 23718, 518}, {35421574, 23977, 521}, {35807289, 24238, 527}, {36197206, 24502, 532},
    {36591369, 24768, 541}, {36989822, 25038, 546}, {37392613, 25311, 551}, {37799794, 25586, 559},
    {38211406, 25865, 564}, {38627501, 26147, 568}, {39048128, 26431, 577}, {39473334, 26719, 583},
    {39903170, 27010, 589}, {40337687, 27304, 596}, {40776934, 27602, 600}, {41220967, 27902, 609},
    {41669833, 28206, 615}, {42123589, 28513, 622}, {42582283, 28824, 627}, {43045974, 29138, 633},
    {43514714, 29455, 641}, {43988558, 29776, 647}, {44467562, 30100, 655}, {44951783, 30428, 661},
    {45441275, 30759, 670}, {45936098, 31094, 677}, {46436311, 31432, 686}, {46941968, 31775, 691},
    {47453132, 32121, 699}, {47969864, 32471, 705}, {48492222, 32824, 715}, {49020266, 33182, 721},
    {49554062, 33543, 730}, {50093671, 33908, 739}, {50639156, 34277, 748}, {51190579, 34651, 753},
    {51748008, 35028, 763}, {52311507, 35409, 773}, {52881143, 35795, 779}, {53456980, 36185, 787},
    {54039088, 36579, 796}, {54627535, 36977, 806}, {55222390, 37380, 813}, {55823722, 37787, 822},
    {56431604, 38198, 833}, {57046103, 38614, 842}, {57667294, 39035, 849}, {58295251, 39460, 858},
    {58930045, 39889, 870}, {59571751, 40324, 877}, {60220444, 40763, 887}, {60876202, 41207, 896},
    {61539101, 41655, 909}, {62209217, 42109, 917}, {62886631, 42568, 925}, {63571421, 43031, 938},
    {64263669, 43500, 946}, {64963455, 43973, 959}, {65670860, 44452, 969}, {66385969, 44936, 980}};
constexpr int64_t kRounding = 30690;

// offset² / 2^19, from a multiplier that drops the lowest 18 bits of each partial product.
int64_t short_square(uint32_t offset) {
  uint32_t sum = 0;
  for (uint32_t bits = offset; bits != 0; bits &= bits - 1) sum += offset >> (18 - std::countr_zero(bits));
  return sum / 2;
}

// ex2.approx.ftz.f32, which gives zero in place of a subnormal.
float flushed_exp2(float x) {
  if (std::isnan(x)) return x;
  if (x < -126) return 0;
  if (x >= 128) return INFINITY;
  // The input is cut to fixed point. A negative one's fraction is complemented, which is one unit too low.
  constexpr int32_t kOne = 1 << kFractionBits;
  auto fixed = static_cast<int32_t>(x * kOne);
  if (fixed % kOne < 0) --fixed;
  const uint32_t fraction = fixed & (kOne - 1), offset = fraction % (1 << kOffsetBits);
  const Quadratic& piece = kPieces[fraction >> kOffsetBits];
  const int64_t sum = (piece.constant << 13) + piece.linear * offset + piece.quadratic * short_square(offset);
  const auto significand = static_cast<int32_t>((sum + kRounding) >> 15);
  // The significand's leading one adds the last 1 to the exponent's bias of 127.
  return std::bit_cast<float>(((fixed >> kFractionBits) + 126) * kOne + significand);
}

constexpr float kLog2E = 0x1.715476p0F, kLog2ERest = 0x1.4ae0cp-26F;

}  // namespace

float gpu_exp2(float x) {
  if (!(x < -126)) return flushed_exp2(x);
  const float root = flushed_exp2(x / 2);
  return root * root;
}

// The PTX that nvcc 13 emits: e^x = 2^n · 2^(x log₂e - n), where n is near ⌊x log₂e⌋ and within ±126.
float gpu_exp(float x) {
  if (std::isnan(x)) return x;
  constexpr float kLog2EOver252 = 0x1.77313ap-8F;
  const float share = std::clamp(std::fma(x, kLog2EOver252, 0.5F), 0.0F, 1.0F);
  const int n = static_cast<int>(252.0 * share) - 126;
  const float rest = std::fma(x, kLog2ERest, std::fma(x, kLog2E, static_cast<float>(-n)));
  return flushed_exp2(rest) * std::bit_cast<float>((n + 127) << kFractionBits);
}

float gpu_fast_exp(float x) { return gpu_exp2(x * kLog2E); }

}  // namespace firstdiff::sim
