#include "harness/compare/stored_name.h"

#include <algorithm>
#include <cmath>

#include "core/formats/checkpoint.h"

namespace firstdiff {
namespace {

// A weight may be some rows of a stored tensor.
bool has_matrix(const TensorView& stored, const TensorView& matrix) {
  if (stored.dtype != matrix.dtype || stored.shape.empty() || stored.shape.back() != matrix.shape.back())
    return false;
  for (size_t at = 0; at + matrix.bytes.size() <= stored.bytes.size(); at += matrix.row_bytes()) {
    if (std::ranges::equal(stored.bytes.subspan(at, matrix.bytes.size()), matrix.bytes)) return true;
  }
  return false;
}

// The loader may have added 1, or taken the log of its negative.
bool has_values(const TensorView& stored, const Parameters& small) {
  if (element_count(stored.shape) != std::ssize(small)) return false;
  const std::vector<double> values = stored.values();
  const auto gives = [&](auto load) { return std::ranges::equal(values, small, {}, load); };
  return values == small || gives([](double w) { return w + 1; }) ||
         gives([](double a) { return std::log(-a); });
}

}  // namespace

bool is_hugging_face(const Model& model) {
  std::error_code ignored;
  return std::filesystem::exists(model.path / "config.json", ignored);
}

std::string stored_name(const Model& model, const Weight& weight) {
  const std::string layer = "." + std::to_string(weight.layer) + ".";
  const Checkpoint checkpoint = is_hugging_face(model) ? read_hf_folder(model.path) : read_gguf(model.path);
  std::vector<std::string> names;
  for (const auto& [name, tensor] : checkpoint.tensors) {
    const bool in_a_layer = name.starts_with("blk.") || name.find("layers.") != std::string::npos;
    if (weight.layer == kNoLayer ? in_a_layer : name.find(layer) == std::string::npos) continue;
    if (!tensor.unreadable_type.empty()) continue;
    if (weight.matrix ? has_matrix(tensor.view, *weight.matrix) : has_values(tensor.view, weight.small))
      names.push_back(name);
  }
  return names.size() == 1 ? names[0] : "";
}

}  // namespace firstdiff
