#include "optimized/memory/weights.h"

#include <algorithm>

#include "core/error.h"
#include "optimized/memory/repack.h"

namespace firstdiff::gpu {
namespace {

// The weight's type and shape on the way to the device. One that has a codec has no bytes.
TensorView form_of(const Linear& linear) {
  if (!linear.weight.codec) return linear.weight;
  return {linear.weight.dtype == DType::f64 ? DType::f32 : linear.weight.dtype, linear.weight.shape};
}

void decode_rows(const TensorView& weight, int64_t first, const Matrix& layout, std::span<std::byte> out) {
  std::vector<double> values(layout.columns);
  for (int64_t row = 0; row * layout.row_bytes < std::ssize(out); ++row) {
    weight.decode(first + row, 0, values);
    encode(layout.type, values, out.subspan(row * layout.row_bytes, layout.row_bytes));
  }
}

void upload_rows(const Linear& linear, const Matrix& layout, std::byte* to, const Device& device) {
  const TensorView& weight = linear.weight;
  if (!weight.codec && !is_quantised(weight.dtype))
    return device.upload(to, weight.bytes.data(), std::ssize(weight.bytes));
  constexpr int64_t kSlabBytes = 4 << 20;  // the host holds no more than this of the device's form
  const int64_t slab_rows = std::min(kSlabBytes / layout.row_bytes + 1, weight.rows());
  std::vector<std::byte> slab(slab_rows * layout.row_bytes);
  for (int64_t first = 0; first < weight.rows(); first += slab_rows) {
    const int64_t rows = std::min(slab_rows, weight.rows() - first);
    if (weight.codec) {
      decode_rows(weight, first, layout, std::span(slab).first(rows * layout.row_bytes));
    } else {
      repack(weight.slice_rows(first, rows), layout, slab);
    }
    device.upload(to + first * layout.row_bytes, slab.data(), rows * layout.row_bytes);
  }
}

}  // namespace

Matrix Weights::matrix(const TensorView& weight) {
  const Linear linear{weight};
  return stack({&linear});
}

Matrix Weights::stack(const std::vector<const Linear*>& linears) {
  const Codec* codec = linears.front()->weight.codec.get();
  const TensorView first = form_of(*linears.front());
  if (first.dtype == DType::f64) throw InputError("the CUDA engine does not take f64 weights");
  Matrix layout = device_layout(first);
  const int64_t each = layout.rows * layout.row_bytes;
  const void* address = codec ? static_cast<const void*>(codec) : first.bytes.data();
  Buffer& copy = copies_[{address, each * linears.size(), linears.front()->weight.first_line}];
  if (!copy.data()) {
    copy = Buffer(each * std::ssize(linears));
    for (int i = 0; i < std::ssize(linears); ++i) {
      if (form_of(*linears[i]).dtype != first.dtype) {
        throw InputError("the CUDA engine needs a layer's experts to be stored in one type");
      }
      upload_rows(*linears[i], layout, copy.data() + i * each, device_);
    }
  }
  layout.data = copy.data();
  return layout;
}

const float* Weights::vectors(const std::vector<const Parameters*>& all) {
  const Parameters& first = *all.front();
  if (first.empty()) return nullptr;
  Buffer& copy = copies_[{first.data(), first.size() * all.size(), 0}];
  if (!copy.data()) {
    std::vector<float> narrow;
    for (const Parameters* each : all) narrow.insert(narrow.end(), each->begin(), each->end());
    copy = Buffer(static_cast<int64_t>(narrow.size() * sizeof(float)));
    device_.upload(copy.data(), narrow.data(), copy.size());
  }
  return copy.as<float>();
}

const float* Weights::ones(int count) { return vector(ones_.try_emplace(count, count, 1.0).first->second); }

}  // namespace firstdiff::gpu
