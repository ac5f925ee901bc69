#include "optimized/memory/weights.h"

#include "core/error.h"

namespace firstdiff::gpu {

Matrix Weights::matrix(const TensorView& weight) {
  if (weight.dtype == DType::f64) throw InputError("the CUDA engine does not take f64 weights");
  Buffer& copy = copies_[{weight.bytes.data(), weight.bytes.size()}];
  if (!copy.data()) {
    copy = Buffer(static_cast<int64_t>(weight.bytes.size()));
    device_.upload(copy.data(), weight.bytes.data(), copy.size());
  }
  return {copy.data(), weight.row_bytes(), static_cast<int>(weight.rows()),
          static_cast<int>(weight.row_elements()), weight.dtype};
}

const float* Weights::vector(const Parameters& values) {
  if (values.empty()) return nullptr;
  Buffer& copy = copies_[{values.data(), values.size()}];
  if (!copy.data()) {
    const std::vector<float> narrow(values.begin(), values.end());
    copy = Buffer(static_cast<int64_t>(narrow.size() * sizeof(float)));
    device_.upload(copy.data(), narrow.data(), copy.size());
  }
  return copy.as<float>();
}

}  // namespace firstdiff::gpu
