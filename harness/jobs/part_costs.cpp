#include "harness/jobs/part_costs.h"

#include <fmt/format.h>

#include <numeric>

#include "core/error.h"

namespace firstdiff {
namespace {

class CostModel {
 public:
  explicit CostModel(const Evidence& evidence) : evidence_(evidence), layers_(evidence.schema.layers()) {
    const auto hidden = static_cast<double>(evidence.schema.hidden());
    for (int layer = 0; layer < std::ssize(layers_); ++layer) {
      Layer& own = layers_[layer];
      for (const StageInfo& stage : evidence.schema.layer(layer)) {
        // About a third of a layer's values are results of matrix products.
        if (!stage.is_state()) own.by_row += static_cast<double>(stage.width()) * hidden / 3;
        if (stage.role == Role::attention) own.by_key += 2 * static_cast<double>(stage.width());
        if (stage.reach > 0) own.reach = stage.reach;
      }
    }
  }

  double of(int block, int node, RowRange range) const {
    const Node& at = evidence_.history()[node];
    const double rows = range.end - range.first, hidden = static_cast<double>(evidence_.schema.hidden());
    if (block == 0) return rows * hidden;
    if (block > std::ssize(layers_)) {
      const int first_with_logits = at.rows() - evidence_.rows(node, {kNoLayer, Stage::logits});
      return std::max(0, range.end - std::max(range.first, first_with_logits)) * hidden *
             evidence_.model.vocab;
    }
    const Layer& layer = layers_[block - 1];
    return rows * (layer.by_row + layer.by_key * std::min(layer.reach, at.position + range.first + rows / 2));
  }

  double of(int block, const RowsByNode& rows) const {
    double sum = 0;
    for (int n = 0; n < std::ssize(rows); ++n) sum += rows[n] ? of(block, n, *rows[n]) : 0;
    return sum;
  }

 private:
  struct Layer {
    double by_row = 0, by_key = 0, reach = HUGE_VAL;
  };

  const Evidence& evidence_;
  std::vector<Layer> layers_;
};

// Where each of `count` runs of at least one item starts, and where the last ends, so that their costs are
// near each other.
std::vector<int> even_cuts(const std::vector<double>& costs, int count) {
  const int items = static_cast<int>(costs.size());
  std::vector<int> cuts{0};
  double left = std::accumulate(costs.begin(), costs.end(), 0.0);
  for (int runs = count; runs > 1; --runs) {
    int end = cuts.back();
    double taken = costs[end++];
    while (end <= items - runs && taken + costs[end] / 2 < left / runs) taken += costs[end++];
    left -= taken;
    cuts.push_back(end);
  }
  cuts.push_back(items);
  return cuts;
}

// Shares are runs of whole blocks as far as those go, since tests that pool a layer's steps then see them
// all. If more are asked for, each block's rows are cut too.
class Sharer {
 public:
  Sharer(const Evidence& evidence, const Selection& all)
      : evidence_(evidence), all_(all), costs_(evidence), head_(evidence.schema.layers() + 1) {
    for (int block = 0; block <= head_; ++block) {
      if (!all.blocks[block]) continue;
      if (units_.empty() || can_start_at(block)) units_.emplace_back();
      units_.back().blocks.push_back(block);
      units_.back().cost += costs_.of(block, all.rows);
    }
  }

  Selection share(int index, int count) {
    Selection own{RowsByNode(all_.rows.size()), std::vector<bool>(all_.blocks.size())};
    if (count <= std::ssize(units_)) {
      const std::vector<int> cuts = even_cuts(costs_of(units_), count);
      own.rows = all_.rows;
      for (int unit = cuts[index]; unit < cuts[index + 1]; ++unit) take_blocks(units_[unit], own);
      return own;
    }
    int most = cut_rows(true);
    if (most < count) most = cut_rows(false);
    if (most < count && !evidence_.trace.header().is_partial()) {
      throw InputError("--part", fmt::format("{} can be cut into {} part{} at most",
                                             evidence_.trace.file().string(), most, most > 1 ? "s" : ""));
    }
    for (auto given = std::ssize(units_); given < std::min(most, count); ++given) {
      ++std::ranges::max_element(units_, {}, [](const Unit& unit) {
          return unit.shares < std::ssize(unit.slices) ? unit.cost / unit.shares : -1;
        })->shares;
    }
    for (const Unit& unit : units_) {
      if (index >= 0 && index < unit.shares) take_rows(unit, index, own);
      index -= unit.shares;
    }
    return own;
  }

 private:
  struct Slice {  // rows that stay together
    std::vector<std::pair<int, RowRange>> rows;
    double cost = 0;
  };
  struct Unit {  // blocks that stay together
    std::vector<int> blocks;
    double cost = 0;
    std::vector<Slice> slices;
    int shares = 1;
  };

  template <class Item>
  static std::vector<double> costs_of(const std::vector<Item>& items) {
    std::vector<double> costs(items.size());
    std::ranges::transform(items, costs.begin(), &Item::cost);
    return costs;
  }

  static void take_blocks(const Unit& unit, Selection& own) {
    for (const int block : unit.blocks) own.blocks[block] = true;
  }

  static void take_rows(const Unit& unit, int index, Selection& own) {
    take_blocks(unit, own);
    const std::vector<int> cuts = even_cuts(costs_of(unit.slices), unit.shares);
    for (int slice = cuts[index]; slice < cuts[index + 1]; ++slice) {
      for (const auto& [node, rows] : unit.slices[slice].rows)
        own.rows[node] = {own.rows[node].value_or(rows).first, rows.end};
    }
  }

  bool is_chosen_eval(int node) const {
    return all_.rows[node] && evidence_.history()[node].kind == Node::eval;
  }

  TensorId result_of(int block) const {
    return block == head_ ? TensorId{kNoLayer, Stage::logits} : TensorId{block - 1, Stage::output};
  }

  bool has_every_row(int node, int block) const { return evidence_.is_given(node, result_of(block)); }

  // The trace must have all that enters the block, and the block must have something to show.
  bool can_start_at(int block) const {
    if (block <= 1) return false;
    bool shows = false;
    for (int n = 0; n < std::ssize(all_.rows); ++n) {
      if (!is_chosen_eval(n)) continue;
      if (!has_every_row(n, block - 1)) return false;
      shows = shows || evidence_.has(n, result_of(block)) ||
              (block < head_ && evidence_.has(n, {kNoLayer, Stage::logits}) && all_.blocks[head_]);
    }
    return shows;
  }

  // Whether the trace has states after the node. Only a cache that keeps every row serves `inside` it too.
  bool has_states(const Unit& unit, int node, bool inside) const {
    return node == kEmpty || std::ranges::all_of(unit.blocks, [&](int block) {
             if (block == 0 || block == head_) return true;
             bool any = false, traced = false;
             for (const StageInfo& stage : evidence_.schema.layer(block - 1)) {
               if (!stage.is_state()) continue;
               if (inside && (stage.kind != StageKind::cache || stage.reach > 0)) return false;
               any = true;
               traced = traced || evidence_.has(node, stage.id);
             }
             return traced || !any;
           });
  }

  // Returns how many slices there are. If they must be `cheap`, each starts from states that the trace has.
  int cut_rows(bool cheap) {
    int count = 0;
    for (Unit& unit : units_) {
      unit.slices = slices_of(unit, cheap);
      count += static_cast<int>(unit.slices.size());
    }
    return count;
  }

  // Each has a tensor to judge, if any has.
  std::vector<Slice> slices_of(const Unit& unit, bool cheap) const {
    const int grain = row_grain(evidence_), end = unit.blocks.back();
    const int last_layer = end == head_ && unit.blocks.size() > 1 ? end - 1 : end;
    std::vector<Slice> slices(1);
    bool shown = false;
    for (int n = 0; n < std::ssize(all_.rows); ++n) {
      if (!all_.rows[n]) continue;
      const bool shows = evidence_.has(n, result_of(end)) || evidence_.has(n, result_of(last_layer));
      if (shown && shows && (!cheap || has_states(unit, evidence_.history()[n].parent, false)))
        slices.emplace_back();
      shown = shown || shows;
      const bool divides = shows && has_every_row(n, last_layer) && (!cheap || has_states(unit, n, true));
      for (RowRange rest = *all_.rows[n];; slices.emplace_back()) {
        const RowRange rows{rest.first,
                            divides && rest.end - rest.first > grain ? rest.first + grain : rest.end};
        slices.back().rows.emplace_back(n, rows);
        for (const int block : unit.blocks) slices.back().cost += costs_.of(block, n, rows);
        rest.first = rows.end;
        if (rest.first == rest.end) break;
      }
    }
    return slices;
  }

  const Evidence& evidence_;
  const Selection& all_;
  CostModel costs_;
  int head_;
  std::vector<Unit> units_;
};

// What would have spared the replay of these rows, in a block that is judged or not.
std::string cure_for(const Evidence& evidence, const Selection& selection, int block, int node) {
  if (!selection.blocks[block] && selection.rows[node]) {
    const auto next = std::find(selection.blocks.begin() + block, selection.blocks.end(), true);
    return fmt::format("trace every row of layers.{}.output", next - selection.blocks.begin() - 2);
  }
  const Node& at = evidence.history()[node];
  if (!selection.rows[node]) {
    for (const StageInfo& cache : evidence.schema.layer(block - 1)) {
      if (evidence.has(node, cache.id) && cache.source && !can_start_from(evidence, node, cache))
        return fmt::format("trace the last row of {} in step {}", name_of(*cache.source), at.step);
    }
    return fmt::format("trace the states after step {}", at.step);
  }
  return fmt::format("end a step before position {}, and trace the states there",
                     at.position + selection.rows[node]->first);
}

}  // namespace

Selection share_of(const Evidence& evidence, const Selection& all, int index, int count) {
  return Sharer(evidence, all).share(index, count);
}

std::string costly_replay(const Evidence& evidence, const Selection& selection) {
  const CostModel costs(evidence);
  const std::vector<RowsByNode> replayed = rows_to_replay(evidence, selection);
  double own = 0, all = 0;
  std::optional<std::pair<int, int>> nearest;  // the last node, and its last layer, that is replayed unjudged
  for (int block = 0; block < std::ssize(replayed); ++block) {
    own += selection.blocks[block] ? costs.of(block, selection.rows) : 0;
    all += costs.of(block, replayed[block]);
    for (int n = 0; n < std::ssize(replayed[block]) && block > 0; ++n) {
      if (replayed[block][n] && (!selection.blocks[block] || replayed[block][n] != selection.rows[n]))
        nearest = std::max(nearest.value_or(std::pair(0, 0)), {n, block});
    }
  }
  if (!nearest || own == 0 || all <= 2 * own) return {};
  return fmt::format(
      "the trace lacks values that this part starts from, and replaying them makes it about {:.0f} times as "
      "much work; to avoid that, {}",
      all / own, cure_for(evidence, selection, nearest->second, nearest->first));
}

}  // namespace firstdiff
