#include "core/model/fingerprint.h"

#include <fmt/format.h>

#include <algorithm>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "core/interrupt.h"
#include "core/model/gguf_scales.h"
#include "core/quantised/scaled.h"

namespace firstdiff::loader {
namespace {

constexpr std::string_view kLegacyFamilies[] = {
    "qwen3_5", "qwen3_5_moe", "rwkv6qwen2", "rwkv7", "granitemoehybrid", "lfm2", "qwen3", "qwen2", "llama"};

void add_text(Fingerprint& hash, std::string_view text) { hash.add_bytes(std::as_bytes(std::span(text))); }

void add_setting(Fingerprint& hash, const Setting& setting) {
  add_text(hash, setting.name);
  hash.add_numbers(setting.value);
}

// All that a tensor's values are decoded from
std::vector<std::span<const std::byte>> stored_bytes(const TensorView& tensor) {
  if (const ScaledWeight* w = scaled_weight_of(tensor))
    return {w->stored.bytes, std::as_bytes(std::span(w->scales))};
  const ScaledMatrix* m = scaled_matrix_of(tensor);
  if (!m) return {tensor.bytes};
  return {m->codes,
          m->scales.bytes,
          m->offsets.bytes,
          m->zero_points.bytes,
          m->packed_zero_points,
          std::as_bytes(std::span(tensor.quantisation()->groups)),
          std::as_bytes(std::span(m->global_scales))};
}

// The same as XXH3_64bits_withSeed. One tensor may take seconds to come from a disk.
uint64_t hash_in_pieces(std::span<const std::byte> bytes, uint64_t seed) {
  constexpr size_t kBytesBetweenPolls = 4 << 20;
  XXH3_state_t state{};
  XXH3_64bits_reset_withSeed(&state, seed);
  for (size_t at = 0; at < bytes.size(); at += kBytesBetweenPolls) {
    poll_interrupt();
    XXH3_64bits_update(&state, &bytes[at], std::min(kBytesBetweenPolls, bytes.size() - at));
  }
  return XXH3_64bits_digest(&state);
}

// All of a small tensor, and evenly spaced pieces of a large one.
void add_sample(Fingerprint& hash, const TensorView& tensor) {
  constexpr size_t kPieces = 8, kPiece = 512;
  const ScaledMatrix* m = scaled_matrix_of(tensor);
  const size_t small = m ? kPieces * kPiece : 64 << 10;
  hash.add_numbers(static_cast<int>(tensor.dtype));
  for (const int64_t size : tensor.shape) hash.add_numbers(size);
  if (const ScaledWeight* w = scaled_weight_of(tensor)) {
    const Quantisation* quantisation = tensor.quantisation();
    hash.add_numbers(static_cast<int>(w->stored.dtype),
                     quantisation ? quantisation->input_scale.value_or(0) : 0);
  }
  if (m) {
    hash.add_numbers(m->code, m->bits, m->lowest, m->packing, m->group, m->group_rows, m->scales.type,
                     m->offsets.type, m->zero_points_less_one, m->global_divides,
                     tensor.quantisation()->input_scale.value_or(0));
  }
  for (const std::span<const std::byte> bytes : stored_bytes(tensor)) {
    if (bytes.size() <= small) hash.add_bytes(bytes);
    for (size_t i = 0; i < kPieces && bytes.size() > small; ++i)
      hash.add_bytes(bytes.subspan((bytes.size() - kPiece) * i / (kPieces - 1), kPiece));
  }
}

void add_record(Fingerprint& hash, const Inventory& record) {
  for (const Setting& setting : record.settings) add_setting(hash, setting);
  for (const Weight& weight : record.weights) {
    add_text(hash, weight.name);
    hash.add_numbers(weight.offset, weight.row_order.size(), weight.column_order.size());
    for (const double factor : weight.scale) hash.add_numbers(factor);
    if (weight.kind != WeightKind::computed) continue;
    // As floats, because the last bit of pow() differs between libraries.
    for (const double value : weight.small) hash.add_numbers(static_cast<float>(value));
  }
}

double residual_scale(const Model& model) { return model.layers[0].sublayers[0].branches[0].scale; }

// This is frozen.
void add_legacy_first_half(Fingerprint& hash, const Model& model, const LegacySettings& s) {
  hash.add_numbers(model.final_norm.eps, model.final_norm.offset, s.head_size, s.delta_key_size, s.tiled,
                   s.first_rotary_width.value_or(s.rotary_width), s.theta, s.interleaved);
  if (!s.llama3.empty())
    hash.add_numbers(s.llama3[0], s.llama3[1], s.llama3[2], s.first_original_context.value_or(s.llama3[3]));
  if (const auto* experts = model.layers[0].find<Experts>()) hash.add_numbers(experts->used);
  if (s.mamba_groups > 0) {
    hash.add_numbers(s.mamba_groups, s.first_attention_scale.value_or(s.attention_scale),
                     model.embedding_scale, residual_scale(model), model.logit_scale);
  }
}

// Whatever these families have gained since then is an optional setting.
void add_legacy_second_half(Fingerprint& hash, const Inventory& record, const LegacySettings& s) {
  const Model& model = record.model;
  hash.add_numbers(s.rotary_width, s.llama3.empty() ? 0 : s.llama3[3], s.attention_scale,
                   model.embedding_scale, residual_scale(model), model.logit_scale);
  for (const Setting& setting : record.settings) {
    if (setting.optional && !(s.ignores_window && setting.name.ends_with(".window")))
      add_setting(hash, setting);
  }
}

}  // namespace

std::string fingerprint_of(const Inventory& record, const LegacySettings& legacy) {
  const bool is_legacy = !legacy.is_newer && std::ranges::count(kLegacyFamilies, record.model.family) > 0;
  // The head is taken last.
  const size_t sampled = record.tensors.size() - (is_legacy && legacy.head_despite_tie ? 1 : 0);
  Fingerprint first;
  for (const NamedTensor& tensor : std::span(record.tensors).first(sampled)) add_sample(first, tensor.view);
  add_text(first, record.model.family);
  if (is_legacy) {
    add_legacy_first_half(first, record.model, legacy);
  } else {
    add_record(first, record);
  }

  Fingerprint seed = first;
  if (is_legacy) add_legacy_second_half(seed, record, legacy);
  for (const auto& [cache, scales] : record.model.cache_scales) {
    add_text(seed, name_of(cache));
    seed.add_bytes(std::as_bytes(std::span(scales)));
  }
  uint64_t second = seed.value();
  for (const NamedTensor& tensor : record.tensors) {
    for (const std::span<const std::byte> bytes : stored_bytes(tensor.view))
      second = hash_in_pieces(bytes, second);
  }
  return fmt::format("{:016x}{:016x}", first.value(), second);
}

}  // namespace firstdiff::loader
