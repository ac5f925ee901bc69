#include "core/model/weights.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/error.h"
#include "core/formats/limits.h"
#include "core/text.h"

namespace firstdiff::loader {
namespace {

Shape squeezed(Shape shape) {
  std::erase(shape, 1);
  return shape;
}

}  // namespace

bool Weights::has_prefix(const std::string& prefix) const {
  const auto next = checkpoint_.tensors.lower_bound(prefix);
  return next != checkpoint_.tensors.end() && next->first.starts_with(prefix);
}

TensorView Weights::take(const std::string& name, const Shape& shape) {
  const TensorView& stored = find(name).view;
  const bool matches =
      format() == Format::gguf ? squeezed(stored.shape) == squeezed(shape) : stored.shape == shape;
  if (!matches || shape.back() % info(stored.dtype).block_elements != 0) {
    fail(name,
         fmt::format("has shape {}, but the settings need {}", to_string(stored.shape), to_string(shape)));
  }
  if (std::ranges::max(shape) > limits::kSize) {
    fail(name,
         fmt::format("has shape {}, with an axis over the limit of {}", to_string(shape), limits::kSize));
  }
  used_.insert(name);
  taken_.push_back({stored.dtype, shape, stored.bytes});
  return taken_.back();
}

TensorView Weights::keep(Tensor tensor) {
  const auto kept = std::make_shared<const Tensor>(std::move(tensor));
  checkpoint_.storage.push_back(kept);
  return kept->view();
}

void Weights::refuse_unused(const std::vector<std::string>& skipped) const {
  for (const auto& entry : checkpoint_.tensors) {
    const std::string& name = entry.first;
    // Old exports saved the rotary frequencies, which transformers recomputes from the settings too.
    if (used_.contains(name) || name.ends_with("rotary_emb.inv_freq")) continue;
    if (std::ranges::any_of(skipped, [&](const std::string& prefix) { return name.starts_with(prefix); }))
      continue;
    fail(name, "is not used by a model with these settings");
  }
}

void Weights::fail(const std::string& name, const std::string& cause) const {
  throw InputError(checkpoint_.files[checkpoint_.tensors.at(name).file],
                   "tensor " + quote(name) + " " + cause);
}

std::shared_ptr<const void> Weights::storage() const {
  return std::make_shared<std::vector<std::shared_ptr<const void>>>(checkpoint_.storage);
}

const StoredTensor& Weights::find(const std::string& name) const {
  const auto found = checkpoint_.tensors.find(name);
  if (found == checkpoint_.tensors.end())
    throw InputError(checkpoint_.listing_file, "missing tensor " + quote(name));
  const StoredTensor& tensor = found->second;
  if (!tensor.unreadable_type.empty())
    fail(name, "has type " + tensor.unreadable_type + ", which is not supported");
  return tensor;
}

Parameters Scope::bias_of(const Name& name, int64_t size, Presence bias) const {
  const std::string bias_name = full(name) + ".bias";
  if (bias == Presence::absent || (bias == Presence::as_stored && !weights.has(bias_name))) return {};
  return weights.take(bias_name, {size}).values();
}

Linear Scope::linear(const Name& name, int64_t outputs, int64_t inputs, Presence bias) const {
  return {weights.take(full(name) + ".weight", {outputs, inputs}), bias_of(name, outputs, bias)};
}

std::pair<Linear, Linear> Scope::linears(const Name& fused, const Name& first, int64_t first_outputs,
                                         const Name& second, int64_t second_outputs, int64_t inputs) const {
  if (!has_weight(fused))
    return {linear(first, first_outputs, inputs), linear(second, second_outputs, inputs)};
  const Linear both = linear(fused, first_outputs + second_outputs, inputs);
  return {rows_of(both, 0, first_outputs), rows_of(both, first_outputs, second_outputs)};
}

Norm Scope::norm(const Name& name, int64_t size, double offset, double eps) const {
  return {weights.take(full(name) + ".weight", {size}).values(), offset, eps};
}

Norm Scope::layer_norm(const Name& name, int64_t size, double eps) const {
  Norm result = norm(name, size, 0, eps);
  result.bias = bias_of(name, size, Presence::present);
  result.centred = true;
  return result;
}

Convolution Scope::convolution(const Name& name, int64_t channels, int taps, Presence bias) const {
  return {taps, weights.take(full(name) + ".weight", {channels, 1, taps}).values(),
          bias_of(name, channels, bias)};
}

TensorView entry(const TensorView& stack, int index) {
  TensorView view = stack.slice_rows(index, 1);
  view.shape.erase(view.shape.begin());
  return view;
}

Linear rows_of(const Linear& linear, int64_t first, int64_t count) {
  Linear part{linear.weight.slice_rows(first, count)};
  if (!linear.bias.empty())
    part.bias.assign(linear.bias.begin() + first, linear.bias.begin() + first + count);
  return part;
}

}  // namespace firstdiff::loader
