#include "harness/judge/declared.h"

#include <cmath>

namespace firstdiff {
namespace {

constexpr double kDecayFloor = -5;
constexpr double kRootOfOneOverE = 0.606531F;

template <class T>
T* as(reference::Edits::Subject subject) {
  T** found = std::get_if<T*>(&subject);
  return found ? *found : nullptr;
}

}  // namespace

const Mamba2* first_mamba(const Model& model) {
  for (const Layer& layer : model.layers) {
    if (const auto* mamba = std::get_if<Mamba2>(&layer.mixer)) return mamba;
  }
  return nullptr;
}

void apply_convention(Convention::Kind kind, const Model& model, reference::Site site,
                      reference::Edits::Subject subject) {
  using namespace reference;
  switch (kind) {
    case Convention::l2_norm_floor:
      if (auto* norm = as<Normalisation>(subject);
          norm && !norm->mean && norm->rule == Normalisation::EpsRule::under_root) {
        norm->rule = Normalisation::EpsRule::floor;
        norm->eps = model.final_norm.eps;
      }
      break;
    case Convention::rwkv6_decay_floor:
      if (auto* result = as<Result>(subject); result && site == Site(Stage::log_decay)) {
        result->value = result->value.cwiseMax(kDecayFloor);
      }
      break;
    case Convention::rwkv7_decay_six_digits:
      if (auto* result = as<Result>(subject);
          result && site == Site(Stage::log_decay) && std::holds_alternative<Rwkv7>(model.layers[0].mixer)) {
        result->value *= kRootOfOneOverE / std::exp(-0.5);
      }
      break;
    case Convention::mamba_norm_whole:
    case Convention::mamba_norm_per_group:
      if (auto* norm = as<Normalisation>(subject); norm && site.stage == Stage::scan_gated) {
        if (const Mamba2* mamba = first_mamba(model))
          norm->group = mamba->z.outputs() / (kind == Convention::mamba_norm_whole ? 1 : mamba->map.sources);
      }
      break;
    case Convention::rope_frequencies_bf16:
    case Convention::rope_frequencies_f16:
      if (auto* rotation = as<Rotation>(subject)) {
        round_to(DType::f32, rotation->frequencies);
        round_to(kind == Convention::rope_frequencies_bf16 ? DType::bf16 : DType::f16, rotation->frequencies);
      }
      break;
  }
}

void apply_conventions(const Evidence& evidence, reference::Site site, reference::Edits::Subject subject) {
  for (const Convention::Kind kind : evidence.conventions)
    apply_convention(kind, evidence.model, site, subject);
}

}  // namespace firstdiff
