#include "harness/judge/selection.h"

#include <algorithm>

#include "harness/judge/ring.h"
#include "harness/judge/sliding.h"

namespace firstdiff {
namespace {

constexpr int kLeastGrain = 64, kWholeSteps = 1 << 28;

void widen(std::optional<RowRange>& rows, RowRange more) {
  rows = rows ? RowRange{std::min(rows->first, more.first), std::max(rows->end, more.end)} : more;
}

// Goes back through a layer's nodes until the trace has the states that each starts from.
void add_lead_ins(const Evidence& evidence, int layer, RowsByNode& rows) {
  const History& history = evidence.history();
  for (int n = history.size() - 1; n >= 0; --n) {
    std::optional<RowRange>& own = rows[n];
    if (!own) continue;
    const auto any_state = [&](auto test) {
      return std::ranges::any_of(evidence.schema.layer(layer),
                                 [&](const StageInfo& stage) { return stage.is_state() && test(stage); });
    };
    if (any_state([&](const StageInfo& state) { return !is_whole_cache(evidence, n, state); }))
      own->first = 0;
    const int parent = history[n].parent;
    if (own->first == 0 && parent != kEmpty &&
        any_state([&](const StageInfo& state) { return !can_start_from(evidence, parent, state); }))
      widen(rows[parent], {0, history[parent].rows()});
  }
}

}  // namespace

Selection Selection::all(const Evidence& evidence) {
  Selection selection{{}, std::vector<bool>(evidence.schema.layers() + 2, true)};
  for (const Node& node : evidence.history().nodes()) selection.rows.emplace_back(RowRange{0, node.rows()});
  return selection;
}

int row_grain(const Evidence& evidence) {
  if (evidence.model.is_lazy()) return kWholeSteps;
  int chunk = 1;
  for (const StageInfo& stage : evidence.schema.all()) {
    if (stage.role == Role::scan)
      chunk = std::max(chunk, evidence.arithmetics(Phase::prefill, stage.id.layer).of(stage.id.stage).chunk);
  }
  chunk = std::min(chunk, kWholeSteps);
  return (kLeastGrain + chunk - 1) / chunk * chunk;
}

int block_of(const Schema& schema, TensorId id) {
  if (id.layer != kNoLayer) return 1 + id.layer;
  return schema.at(id).in_head ? 1 + schema.layers() : 0;
}

std::vector<TensorId> inputs_of_block(const Schema& schema, int block) {
  if (block == 0) return {};
  std::vector<TensorId> inputs{block == 1 ? TensorId{kNoLayer, Stage::embed}
                                          : TensorId{block - 2, Stage::output}};
  for (const StageInfo& stage : block > schema.layers() ? schema.head() : schema.layer(block - 1)) {
    for (const TensorId id : stage.inputs) {
      if (schema.at(id).read_later && block_of(schema, id) < block && std::ranges::count(inputs, id) == 0)
        inputs.push_back(id);
    }
  }
  return inputs;
}

bool is_whole_cache(const Evidence& evidence, int node, const StageInfo& stage) {
  if (stage.kind != StageKind::cache || !evidence.has(node, stage.id)) return false;
  const auto& quantiser = evidence.arithmetics(evidence.phase(node), stage.id.layer).of(stage.id.stage).cache;
  return evidence.rows(node, stage.id) >= evidence.history().length(node) &&
         first_judged_row(evidence, node, stage) == 0 && !(quantiser && quantiser->fresh_exact);
}

bool can_start_from(const Evidence& evidence, int node, const StageInfo& state) {
  return evidence.has(node, state.id) &&
         (state.reach == 0 || evidence.rows(node, state.id) >= evidence.history().length(node) ||
          shows_turn(evidence, node, state));
}

std::vector<RowsByNode> rows_to_replay(const Evidence& evidence, const Selection& selection) {
  const Schema& schema = evidence.schema;
  std::vector<RowsByNode> all;
  all.reserve(selection.blocks.size());
  for (const bool chosen : selection.blocks)
    all.push_back(chosen ? selection.rows : RowsByNode(selection.rows.size()));
  for (int block = schema.layers() + 1; block > 0; --block) {
    if (block <= schema.layers()) add_lead_ins(evidence, block - 1, all[block]);
    for (const TensorId input : inputs_of_block(schema, block)) {
      for (int n = 0; n < evidence.history().size(); ++n) {
        const std::optional<RowRange>& rows = all[block][n];
        if (rows && !evidence.is_given(n, input)) widen(all[block_of(schema, input)][n], *rows);
      }
    }
  }
  return all;
}

}  // namespace firstdiff
