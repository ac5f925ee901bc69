#include "harness/judge/appends.h"

#include <algorithm>
#include <cstring>

#include "harness/judge/window.h"

namespace firstdiff {
namespace {

constexpr int kShortestJoined = 64;

bool keeps_old_rows(const Evidence& evidence, Trace::Reader& reader, int n, const StageInfo& cache) {
  if (!evidence.has(n, cache.id) || !evidence.has(n - 1, cache.id))
    return evidence.has(n, cache.id) == evidence.has(n - 1, cache.id);
  const Node& node = evidence.history()[n];
  if (evidence.rows(n - 1, cache.id) < node.position || evidence.rows(n, cache.id) < node.length())
    return false;
  const auto is_new = [&](const StoredRows& rows) { return rows.first >= node.position; };
  if (std::ranges::all_of(reader.read_changes(evidence.key(n, cache.id)), is_new)) return true;

  // A dump has the whole cache at each step.
  const Tensor before = reader.read(evidence.key(n - 1, cache.id)),
               after = reader.read(evidence.key(n, cache.id));
  return before.dtype == after.dtype &&
         std::memcmp(before.bytes.data(), after.bytes.data(),
                     byte_size(after.dtype, node.position * cache.width())) == 0;
}

}  // namespace

std::vector<bool> only_appends(const Evidence& evidence, int layer) {
  const History& history = evidence.history();
  const std::vector<int> last_use = last_uses(history);
  const auto reader = evidence.trace.reader();
  std::vector<bool> appends(history.size());
  // A step that attends to its own rows unquantised sees those of the step before in another form.
  const auto changes_form = [](const Arithmetic& each) { return each.cache && each.cache->fresh_exact; };
  if (std::ranges::any_of(evidence.arithmetics(Phase::unknown, layer), changes_form)) return appends;
  for (int n = 1; n < history.size(); ++n) {
    const Node &before = history[n - 1], &node = history[n];
    appends[n] = node.position >= kShortestJoined && before.kind == Node::eval && node.kind == Node::eval &&
                 node.seq == before.seq && node.parent == n - 1 && last_use[n - 1] == n &&
                 std::ranges::all_of(evidence.schema.layer(layer), [&](const StageInfo& stage) {
                   return !stage.is_state() || (stage.kind == StageKind::cache && stage.reach == 0 &&
                                                keeps_old_rows(evidence, *reader, n, stage));
                 });
  }
  return appends;
}

}  // namespace firstdiff
