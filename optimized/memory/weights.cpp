#include "optimized/memory/weights.h"

#include <algorithm>

#include "core/error.h"
#include "optimized/memory/repack.h"

namespace firstdiff::gpu {
namespace {

void upload_rows(const TensorView& weight, const Matrix& layout, std::byte* to, const Device& device) {
  if (!is_quantised(weight.dtype)) return device.upload(to, weight.bytes.data(), std::ssize(weight.bytes));
  constexpr int64_t kSlabBytes = 4 << 20;  // the host holds no more than this of the repacked form
  const int64_t slab_rows = std::min(kSlabBytes / layout.row_bytes + 1, weight.rows());
  std::vector<std::byte> slab(slab_rows * layout.row_bytes);
  for (int64_t first = 0; first < weight.rows(); first += slab_rows) {
    const int64_t rows = std::min(slab_rows, weight.rows() - first);
    repack(weight.slice_rows(first, rows), layout, slab);
    device.upload(to + first * layout.row_bytes, slab.data(), rows * layout.row_bytes);
  }
}

}  // namespace

Matrix Weights::stack(const std::vector<const TensorView*>& weights) {
  const TensorView& first = *weights.front();
  if (first.dtype == DType::f64) throw InputError("the CUDA engine does not take f64 weights");
  Matrix layout = device_layout(first);
  Buffer& copy = copies_[{first.bytes.data(), first.bytes.size() * weights.size()}];
  if (!copy.data()) {
    const int64_t each = layout.rows * layout.row_bytes;
    copy = Buffer(each * std::ssize(weights));
    for (int i = 0; i < std::ssize(weights); ++i) {
      if (weights[i]->dtype != first.dtype) {
        throw InputError("the CUDA engine needs a layer's experts to be stored in one type");
      }
      upload_rows(*weights[i], layout, copy.data() + i * each, device_);
    }
  }
  layout.data = copy.data();
  return layout;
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
