#include "harness/adapters/llama/caches.h"

#include <fmt/format.h>

#include <cmath>

#include "core/error.h"
#include "core/formats/checkpoint.h"

namespace firstdiff::llama {
namespace {

// Latent attention keeps either its latent vector and rotary key, or in an old file the keys and values that
// they expand to.
bool is_kept(TensorId cache, const Schema& table, const Checkpoint& file) {
  if (!table.find({cache.layer, Stage::latent_cache})) return true;
  const bool is_latent = cache.stage == Stage::latent_cache || cache.stage == Stage::rope_cache;
  return is_latent == file.tensors.contains(fmt::format("blk.{}.attn_k_b.weight", cache.layer));
}

// The orthonormal transform of each run is its own inverse.
void walsh_hadamard(std::span<double> values, size_t run) {
  for (size_t half = 1; half < run; half *= 2) {
    for (size_t i = 0; i + half < values.size(); ++i) {
      if ((i & half) != 0) continue;
      const double a = values[i], b = values[i + half];
      values[i] = a + b;
      values[i + half] = a - b;
    }
  }
  for (double& value : values) value /= std::sqrt(run);
}

}  // namespace

CacheForms cache_forms(const Model& model, const Schema& table, const Settings& settings) {
  const Checkpoint file = read_gguf(model.path);
  CacheForms forms;
  for (const StageInfo& stage : table.all()) {
    if (stage.kind != StageKind::cache) continue;
    CacheForm& form = forms[stage.id];
    if (!is_kept(stage.id, table, file)) continue;
    form.type = stage.id.stage == Stage::v_cache ? settings.value_cache : settings.key_cache;
    if (form.type == DType::f8_e4m3 && model.cache_scales.contains(stage.id))
      form.scale = model.cache_scales.at(stage.id).at(0);
    // llama.cpp checks this only for flash attention, and otherwise aborts.
    if (const DTypeInfo& type = info(form.type); stage.row.back() % type.block_elements != 0) {
      throw InputError(
          fmt::format("llama.cpp's cache type {} has blocks of {}, but a head of {} has {} channels",
                      type.name, type.block_elements, name_of(stage.id), stage.row.back()));
    }
  }
  return forms;
}

void restore_caches(States& states, const CacheForms& forms) {
  for (const auto& [id, form] : forms) {
    const auto cache = states.find(id);
    if (cache == states.end() || (form.rotation == 0 && form.scale == 1)) continue;
    std::vector<double> values = cache->second.view().values();
    if (form.rotation > 0) walsh_hadamard(values, form.rotation);
    for (double& value : values) value *= form.scale;
    cache->second = Tensor::from_values(DType::f32, cache->second.shape, values);
  }
}

}  // namespace firstdiff::llama
