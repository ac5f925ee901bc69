#include "harness/judge/declared.h"

namespace firstdiff {
namespace {

constexpr double kDecayFloor = -5;

template <class T>
T* as(reference::Edits::Subject subject) {
  T** found = std::get_if<T*>(&subject);
  return found ? *found : nullptr;
}

}  // namespace

void apply_conventions(const Evidence& evidence, reference::Site site, reference::Edits::Subject subject) {
  using namespace reference;
  for (const Convention::Kind kind : evidence.conventions) {
    switch (kind) {
      case Convention::l2_norm_floor:
        if (auto* norm = as<Normalisation>(subject); norm && !norm->mean) {
          norm->rule = Normalisation::EpsRule::floor;
          norm->eps = evidence.model.final_norm.eps;
        }
        break;
      case Convention::rwkv6_decay_floor:
        if (auto* result = as<Result>(subject); result && site == Site(Stage::log_decay)) {
          result->value = result->value.cwiseMax(kDecayFloor);
        }
        break;
      case Convention::rope_frequencies_bf16:
      case Convention::rope_frequencies_f16:
        if (auto* rotation = as<Rotation>(subject)) {
          round_to(DType::f32, rotation->frequencies);
          round_to(kind == Convention::rope_frequencies_bf16 ? DType::bf16 : DType::f16,
                   rotation->frequencies);
        }
        break;
    }
  }
}

}  // namespace firstdiff
