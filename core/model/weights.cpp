#include "core/model/weights.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>
#include <new>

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

void restore_taps(Checkpoint& folder) {
  const std::pair<const std::string, StoredTensor>* unmoved = nullptr;
  for (auto& entry : folder.tensors) {
    const std::string& name = entry.first;
    Shape& shape = entry.second.view.shape;
    if (shape.size() != 3 || !(name.ends_with("conv1d.weight") || name.ends_with(".conv.weight"))) continue;
    if (shape[1] == 1 && shape[2] > 1) unmoved = &entry;
    if (shape[1] <= 1 || shape[2] != 1 || entry.second.view.codec) continue;
    std::swap(shape[1], shape[2]);
    folder.is_from_mlx = folder.had_moved_taps = true;
  }
  if (unmoved && folder.had_moved_taps) {
    throw InputError(folder.files[unmoved->second.file],
                     "tensor " + quote(unmoved->first) +
                         " has its taps last, as PyTorch does, but other convolutions have MLX's layout");
  }
}

bool Weights::has_prefix(const std::string& prefix) const {
  const auto next = checkpoint_.tensors.lower_bound(prefix);
  return next != checkpoint_.tensors.end() && next->first.starts_with(prefix);
}

TensorView Weights::take(const std::string& name, const Shape& shape) {
  if (invents_ && !has(name)) invent(name, shape);
  const TensorView& stored = find(name).view;
  const bool matches =
      format() == Format::gguf ? squeezed(stored.shape) == squeezed(shape) : stored.shape == shape;
  const int64_t line = shape.empty() ? 1 : shape.back();
  if (!matches || line % info(stored.dtype).block_elements != 0 ||
      (stored.codec && line != stored.shape.back())) {
    fail(name,
         fmt::format("has shape {}, but the settings need {}", to_string(stored.shape), to_string(shape)));
  }
  if (std::ranges::any_of(shape, [](int64_t size) { return size > limits::kSize; })) {
    fail(name,
         fmt::format("has shape {}, with an axis over the limit of {}", to_string(shape), limits::kSize));
  }
  used_.insert(name);
  return {stored.dtype, shape, stored.bytes, stored.codec};
}

// calloc maps a large block without touching it, so even a released model's shapes take no memory.
void Weights::invent(const std::string& name, const Shape& shape) {
  if (!limits::is_countable(shape))
    throw InputError(checkpoint_.listing_file, "tensor " + quote(name) + " has too many elements");
  const size_t size = byte_size(DType::bf16, element_count(shape));
  if (size > zeros_.size()) {
    const std::shared_ptr<void> block(std::calloc(size, 1), std::free);
    if (!block) throw std::bad_alloc();
    checkpoint_.storage.push_back(block);
    zeros_ = {static_cast<const std::byte*>(block.get()), size};
  }
  checkpoint_.tensors[name].view = {DType::bf16, shape, zeros_.first(size)};
}

TensorView Weights::keep(Tensor tensor) {
  const auto kept = std::make_shared<const Tensor>(std::move(tensor));
  checkpoint_.storage.push_back(kept);
  return kept->view();
}

void Weights::read_cache_scales(const std::string& prefix, int layer, CacheScales& scales) {
  for (const Stage stage : {Stage::k_cache, Stage::v_cache}) {
    const auto& stored = stage == Stage::k_cache ? checkpoint_.key_scales : checkpoint_.value_scales;
    for (auto next = stored.lower_bound(prefix); next != stored.end() && next->first.starts_with(prefix);
         ++next) {
      used_.insert(next->first);
      if (scales.emplace(TensorId{layer, stage}, next->second).first->second == next->second) continue;
      throw InputError(checkpoint_.listing_file,
                       "tensor " + quote(next->first) + " differs from another scale of the same cache");
    }
  }
}

void Weights::refuse_unused(const std::vector<std::string>& skipped) const {
  const auto is_unused = [&](const std::string& name) {
    return !used_.contains(name) &&
           std::ranges::none_of(skipped, [&](const std::string& prefix) { return name.starts_with(prefix); });
  };
  const std::string cause = "is not used by a model with these settings";
  for (const auto& [name, tensor] : checkpoint_.tensors) {
    // Old exports saved the rotary frequencies, which transformers recomputes from the settings too.
    if (is_unused(name) && !tensor.may_be_unused && !name.ends_with("rotary_emb.inv_freq")) fail(name, cause);
  }
  for (const auto* scales : {&checkpoint_.key_scales, &checkpoint_.value_scales}) {
    for (const auto& [name, values] : *scales) {
      if (is_unused(name)) throw InputError(checkpoint_.listing_file, "tensor " + quote(name) + " " + cause);
    }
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
  if (!tensor.unreadable_type.empty()) {
    throw UnsupportedModel(
        checkpoint_.files[tensor.file],
        fmt::format("tensor {} has type {}, which is not supported", quote(name), tensor.unreadable_type));
  }
  return tensor;
}

}  // namespace firstdiff::loader
