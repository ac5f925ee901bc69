// Stored values to float64. The type is chosen once per call, so that the loops vectorise.
#include <stdexcept>

#include "core/dtype.h"
#include "core/load_value.h"
#include "core/quantised/quantisation.h"
#include "core/simd.h"

namespace firstdiff {
namespace {

template <auto kLoad, size_t kBytes>
FIRSTDIFF_ALSO_AVX2 void load_each(const uint8_t* in, double* out, size_t count) {
  for (size_t i = 0; i < count; ++i) out[i] = kLoad(in + i * kBytes);
}

}  // namespace

void decode(DType dtype, std::span<const std::byte> bytes, std::span<double> out) {
  if (is_quantised(dtype)) return decode_blocks(dtype, bytes, out);
  if (std::ssize(bytes) < byte_size(dtype, std::ssize(out)))
    throw std::invalid_argument("decode: there are too few bytes for the values");
  const auto* in = reinterpret_cast<const uint8_t*>(bytes.data());
  if (dtype == DType::f32) return load_each<load_value<float>, 4>(in, out.data(), out.size());
  if (dtype == DType::f16) return load_each<load_f16, 2>(in, out.data(), out.size());
  if (dtype == DType::bf16) return load_each<load_bf16, 2>(in, out.data(), out.size());
  load_each<load_value<double>, 8>(in, out.data(), out.size());
}

}  // namespace firstdiff
