#include "harness/judge/appends.h"

#include <algorithm>
#include <cstring>

#include "harness/judge/lane.h"

namespace firstdiff {
namespace {

constexpr int kShortestAppended = 64;

bool keeps_old_rows(const Evidence& evidence, Trace::Reader& reader, int n, const StageInfo& cache) {
  const Node& node = evidence.history()[n];
  if (node.position < kShortestAppended || node.kind == Node::replay || node.parent != node.before ||
      evidence.history()[node.parent].seq != node.seq || !is_whole_cache(evidence, node.parent, cache) ||
      quantises_old_rows(evidence, n, cache.id))
    return false;
  // The changes are those since the sequence's latest event that has the cache, which is the parent's.
  const auto is_new = [&](const StoredRows& rows) { return rows.first >= node.position; };
  if (std::ranges::all_of(reader.read_changes(evidence.key(n, cache.id)), is_new)) return true;

  // A dump has the whole cache at each step.
  const Tensor before = reader.read(evidence.key(node.parent, cache.id)),
               after = reader.read(evidence.key(n, cache.id));
  return before.dtype == after.dtype &&
         std::memcmp(before.bytes.data(), after.bytes.data(),
                     byte_size(after.dtype, node.position * cache.width())) == 0;
}

}  // namespace

Appends::Appends(const Evidence& evidence, int layer, const RowsByNode& replayed)
    : evidence_(evidence), replayed_(replayed) {
  const History& history = evidence.history();
  const auto reader = evidence.trace.reader();
  for (const StageInfo& cache : evidence.schema.layer(layer)) {
    if (cache.kind != StageKind::cache) continue;
    caches_.push_back(&cache);
    for (int n = 0; n < history.size(); ++n) {
      const std::optional<RowRange>& rows = replayed[n];
      if (rows && is_whole_cache(evidence, n, cache))
        links_[{n, cache.id.stage}] = {rows->first == 0 && keeps_old_rows(evidence, *reader, n, cache), n};
    }
  }
  for (auto link = links_.rbegin(); link != links_.rend(); ++link) {
    const auto parent = links_.find({history[link->first.first].parent, link->first.second});
    if (link->second.keeps_old_rows && parent != links_.end()) parent->second.last = link->second.last;
  }
}

bool Appends::allows(const Span& span) const {
  const History& history = evidence_.history();
  if (caches_.empty() || history[span.node].position + span.first < kShortestAppended) return false;
  return std::ranges::all_of(caches_, [&](const StageInfo* cache) {
    if (const auto link = links_.find({span.node, cache->id.stage}); link != links_.end())
      return span.first > 0 || link->second.keeps_old_rows;
    const Arithmetics& arithmetics = evidence_.arithmetics(evidence_.phase(span.node), cache->id.layer);
    return !(evidence_.has(span.node, cache->id) && span.ends_step(history)) &&
           !arithmetics.of(cache->id.stage).cache;
  });
}

void Appends::provide(Scene& scene) {
  std::erase_if(held_, [&](const auto& each) { return each.first.first < scene.window.spans[0].node; });
  for (const Span& span : scene.window.spans) {
    for (const StageInfo* cache : caches_) {
      const auto link = links_.find({span.node, cache->id.stage});
      if (!span.appends || link == links_.end()) continue;
      const int last = link->second.last;
      std::shared_ptr<const Matrix>& held = held_[{last, cache->id.stage}];
      const Index rows = evidence_.history()[last].position + replayed_[last].value().end;
      if (!held) held = std::make_shared<Matrix>(read_rows(evidence_, last, *cache, 0, rows));
      scene.caches[link->first] = held;
    }
  }
}

}  // namespace firstdiff
