#include "optimized/generate/prefix_cache.h"

#include <algorithm>

namespace firstdiff::gpu {

std::optional<Checkpoint> PrefixCache::find(const Tokens& prompt, size_t longest) {
  std::optional<Checkpoint> best;
  for (int i = 0; i < std::ssize(entries_); ++i) {
    const Tokens& tokens = entries_[i].tokens;
    const bool usable = tokens.size() <= std::min(longest, prompt.size()) &&
                        std::equal(tokens.begin(), tokens.end(), prompt.begin());
    if (usable && (!best || tokens.size() > best->length)) best = {i, tokens.size()};
  }
  if (best) entries_[best->snapshot].last_use = ++uses_;
  return best;
}

int PrefixCache::admit(const Tokens& tokens) {
  if (entries_.size() < capacity_) entries_.emplace_back();
  const auto oldest = std::ranges::min_element(entries_, {}, &Entry::last_use);
  *oldest = {tokens, ++uses_};
  return static_cast<int>(oldest - entries_.begin());
}

}  // namespace firstdiff::gpu
