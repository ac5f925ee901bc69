#include "core/model/fingerprint.h"

#include <fmt/core.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "core/interrupt.h"
#include "core/model/weights.h"

namespace firstdiff::loader {
namespace {

// All of a small tensor, and evenly spaced pieces of a large one.
void add_sample(Fingerprint& hash, const TensorView& tensor) {
  constexpr size_t kSmall = 64 << 10, kPieces = 8, kPiece = 512;
  hash.add_numbers(static_cast<int>(tensor.dtype));
  for (const int64_t size : tensor.shape) hash.add_numbers(size);
  if (tensor.bytes.size() <= kSmall) return hash.add_bytes(tensor.bytes);
  for (size_t i = 0; i < kPieces; ++i)
    hash.add_bytes(tensor.bytes.subspan((tensor.bytes.size() - kPiece) * i / (kPieces - 1), kPiece));
}

// This half is frozen. A new setting goes into the second.
Fingerprint first_half(const Spec& spec, std::span<const TensorView> tensors) {
  Fingerprint hash;
  for (const TensorView& tensor : tensors) add_sample(hash, tensor);
  hash.add_bytes(std::as_bytes(std::span(spec.family->name)));
  hash.add_numbers(spec.eps, spec.norm_offset, spec.head_size, spec.delta_net.key_size,
                   spec.delta_net.map.tiled, spec.first_half.rotary_width.value_or(spec.rope.width),
                   spec.rope.theta, spec.rope.interleaved);
  if (const auto& scaling = spec.rope.llama3) {
    hash.add_numbers(scaling->factor, scaling->low_frequency_factor, scaling->high_frequency_factor,
                     spec.first_half.original_context.value_or(scaling->original_context));
  }
  if (spec.experts.used > 0) hash.add_numbers(spec.experts.used);
  if (spec.mamba2.map.heads > 0) {
    hash.add_numbers(spec.mamba2.map.sources,
                     spec.first_half.attention_scale.value_or(spec.attention_scale.value_or(0)),
                     spec.scales.embedding, spec.scales.residual, spec.scales.logits);
  }
  return hash;
}

}  // namespace

std::string fingerprint_of(const Model& model, const Spec& spec, const Weights& weights) {
  const std::span<const TensorView> tensors = weights.taken();
  // The first half leaves out a head that is stored although config.json ties it. The head is taken last.
  const bool untied =
      spec.own_head == Presence::absent && model.head.weight.bytes.data() != model.embedding.bytes.data();
  const Fingerprint first = first_half(spec, tensors.first(tensors.size() - (untied ? 1 : 0)));

  Fingerprint settings = first;
  settings.add_numbers(spec.rope.width, spec.rope.llama3 ? spec.rope.llama3->original_context : 0,
                       spec.attention_scale.value_or(0), spec.scales.embedding, spec.scales.residual,
                       spec.scales.logits);
  uint64_t second = settings.value();
  for (const TensorView& tensor : tensors) {
    poll_interrupt();
    second = XXH3_64bits_withSeed(tensor.bytes.data(), tensor.bytes.size(), second);
  }
  return fmt::format("{:016x}{:016x}", first.value(), second);
}

}  // namespace firstdiff::loader
