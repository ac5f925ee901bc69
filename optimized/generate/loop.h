// Greedy generation, apart from any device.
#pragma once

#include <functional>
#include <optional>

#include "optimized/generate/prefix_cache.h"

namespace firstdiff::gpu {

// The names of the loop's forward passes.
inline constexpr const char* kPrefillPass = "prefill";
inline constexpr const char* kLastPromptTokenPass = "last prompt token";
inline constexpr const char* kDecodePass = "decode";

// What the loop needs. Each part can be replaced or wrapped.
struct GenerationParts {
  // Does a reset, restore, save or eval. An eval hands back the greedy next token.
  std::function<std::optional<int32_t>(const Op& op, Sink& sink)> apply;
  // As in PrefixCache.
  std::function<std::optional<Checkpoint>(const Tokens& prompt, size_t longest)> find;
  std::function<int(const Tokens& tokens)> admit;
};

// Does a generate operation, whose prompt must not be empty. Throws NoProgress if a pass hands back no token.
void generate(const Op& request, const GenerationParts& parts, Sink& sink);

}  // namespace firstdiff::gpu
