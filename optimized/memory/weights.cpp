#include "optimized/memory/weights.h"

#include <algorithm>

#include "core/error.h"
#include "optimized/memory/repack.h"

namespace firstdiff::gpu {
namespace {

// The narrowest floating-point type that holds all the weights, or if there is none, f32.
Matrix float_layout(const std::vector<const Linear*>& linears) {
  const TensorView& first = linears.front()->weight;
  DType type = first.dtype == DType::f16 || first.dtype == DType::bf16 ? first.dtype : DType::f32;
  for (const Linear* each : linears) {
    if (each->weight.dtype == DType::f64 && !each->weight.codec)
      throw InputError("the CUDA engine does not take f64 weights");
    if (!holds(type, each->weight.dtype)) type = DType::f32;
  }
  return {.row_bytes = byte_size(type, first.row_elements()),
          .rows = static_cast<int>(first.rows()),
          .columns = static_cast<int>(first.row_elements()),
          .type = type};
}

void decode_rows(const TensorView& weight, const Matrix& layout, std::span<std::byte> out) {
  std::vector<double> values(layout.columns);
  for (int64_t row = 0; row < weight.rows(); ++row) {
    weight.decode(row, 0, values);
    encode(layout.type, values, out.subspan(row * layout.row_bytes, layout.row_bytes));
  }
}

// Returns false if the layout is a quantised one that cannot hold the weight.
bool upload_rows(const TensorView& weight, const Matrix& layout, std::byte* to, const Device& device) {
  const bool quantised = layout.coding.bits > 0;
  if (!quantised && !weight.codec && weight.dtype == layout.type) {
    device.upload(to, weight.bytes.data(), std::ssize(weight.bytes));
    return true;
  }
  constexpr int64_t kSlabBytes = 4 << 20;  // the host holds no more than this of the device's form
  const int64_t slab_rows = std::min(kSlabBytes / layout.row_bytes + 1, weight.rows());
  std::vector<std::byte> slab(slab_rows * layout.row_bytes);
  for (int64_t first = 0; first < weight.rows(); first += slab_rows) {
    const TensorView rows = weight.slice_rows(first, std::min(slab_rows, weight.rows() - first));
    if (!quantised) {
      decode_rows(rows, layout, slab);
    } else if (!repack(rows, layout, slab)) {
      return false;
    }
    device.upload(to + first * layout.row_bytes, slab.data(), rows.rows() * layout.row_bytes);
  }
  return true;
}

}  // namespace

Matrix Weights::matrix(const TensorView& weight) {
  const Linear linear{weight};
  return stack({&linear});
}

Matrix Weights::stack(const std::vector<const Linear*>& linears) {
  const TensorView& first = linears.front()->weight;
  const void* address = first.codec ? static_cast<const void*>(first.codec.get()) : first.bytes.data();
  const Source source{address, first.first_line, first.dtype, first.shape, linears.size()};
  if (const auto found = stacks_.find(source); found != stacks_.end()) return found->second.first;

  const auto upload = [&](Matrix layout) -> std::optional<Matrix> {
    const int64_t each = layout.rows * layout.row_bytes;
    Buffer memory(each * std::ssize(linears) + Matrix::kSpareRows * layout.row_bytes);
    for (int i = 0; i < std::ssize(linears); ++i) {
      if (!upload_rows(linears[i]->weight, layout, memory.data() + i * each, device_)) return std::nullopt;
    }
    layout.data = memory.data();
    stacks_.try_emplace(source, layout, std::move(memory));
    return layout;
  };
  std::optional<Matrix> matrix = quantised_layout(first);
  if (matrix) matrix = upload(*matrix);
  return matrix ? *matrix : upload(float_layout(linears)).value();
}

const float* Weights::vectors(const std::vector<const Parameters*>& all) {
  const Parameters& first = *all.front();
  if (first.empty()) return nullptr;
  Buffer& copy = vectors_[{first.data(), first.size() * all.size()}];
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
