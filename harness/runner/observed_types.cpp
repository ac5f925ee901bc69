#include "harness/runner/observed_types.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

namespace firstdiff {
namespace {

constexpr int64_t kValuesTried = 1024;  // of each tensor

// bf16 has the fewest bits, then f16. The others all count as f32.
int coarseness(DType type) { return type == DType::bf16 ? 2 : type == DType::f16 ? 1 : 0; }

DType coarser_of(DType a, DType b) { return coarseness(b) > coarseness(a) ? b : a; }
DType finer_of(DType a, DType b) { return coarseness(b) < coarseness(a) ? b : a; }

// The key of a declaration that a tensor speaks for, if any.
const char* key_for(const StageInfo& stage) {
  // An embedding is a copy of weights, whatever the engine computes in.
  if (stage.id.stage == Stage::embed || stage.id == TensorId{0, Stage::input}) return nullptr;
  // An accumulated state that is narrower than f32 drifts, so that has to be declared.
  if (stage.kind == StageKind::accumulated || stage.kind == StageKind::opaque) return nullptr;
  return stage.is_state() ? precision_key(stage) : "activations";
}

// Nothing for zeros and for values that are not finite, which every type holds.
std::optional<DType> coarsest_that_holds(const TensorView& tensor) {
  std::vector<double> values(std::min(element_count(tensor.shape), kValuesTried));
  decode(tensor.dtype, tensor.bytes.first(byte_size(tensor.dtype, std::ssize(values))), values);
  std::erase_if(values, [](double value) { return value == 0 || !std::isfinite(value); });
  if (values.empty()) return std::nullopt;
  for (const DType type : {DType::bf16, DType::f16}) {
    std::vector<double> rounded = values;
    round_to(type, rounded);
    if (rounded == values) return type;
  }
  return DType::f32;
}

}  // namespace

void ObservedTypes::add(const StageInfo& stage, const TensorView& value) {
  const char* key = key_for(stage);
  if (!key) return;
  Group& group = groups_[key];
  group.coarsest = coarser_of(group.coarsest, value.dtype);
  if (const auto type = coarsest_that_holds(value)) ++group.fitting[*type];
}

// NumPy has no bf16, so many engines widen their tensors to f32 on the way out. Their values still show the
// type. A few tensors may fit a narrow type by chance or by a bug, so it takes most of them.
DType ObservedTypes::Group::type() const {
  int all = 0;
  for (const auto& [type, count] : fitting) all += count;
  for (const auto& [type, count] : fitting) {
    if (2 * count > all) return coarser_of(coarsest, type);
  }
  return coarsest;
}

Precision ObservedTypes::precision(DType asked) const {
  const auto computed = groups_.find("activations");
  const DType activations = computed == groups_.end() ? asked : finer_of(asked, computed->second.type());
  nlohmann::json declared{{"activations", info(activations).name}};
  for (const auto& [key, group] : groups_) {
    const DType type = finer_of(asked, group.type());
    if (coarseness(type) > coarseness(activations)) declared[key] = info(type).name;
  }
  return Precision::parse(declared, "the observed precision");
}

}  // namespace firstdiff
