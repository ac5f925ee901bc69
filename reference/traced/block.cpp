#include "reference/traced/block.h"

#include <algorithm>
#include <set>
#include <utility>

#include "core/error.h"
#include "core/interrupt.h"
#include "reference/traced/operations.h"

namespace firstdiff::reference::traced {
namespace {

bool has_stage(const Node& node, Stage stage) { return std::ranges::count(node.stages, stage) > 0; }

// The import that a node of an earlier block is, if any.
const StageInfo* import_of(const Node& node, const BlockFacts& block) {
  for (const StageInfo* stage : block.imports) {
    const bool in_its_block = stage->id.layer == kNoLayer || stage->id.layer == node.block - 1;
    if (node.is_activation() && in_its_block && has_stage(node, stage->id.stage)) return stage;
  }
  return nullptr;
}

// What depends only on weights and tokens is computed again in each block that needs it. So is a cast,
// and a cache of a graph that has every position, since that is just its new rows.
bool can_be_repeated(const Graph& graph, const Node& node, const BlockFacts& block) {
  if (block.layer == kNoLayer) return node.is_static && node.op != Op::positions;
  return node.is_static || node.block == 0 || (node.op == Op::round && node.stages.empty()) ||
         (node.op == Op::extend && graph.position == 0);
}

// Whether the operation's own call on the Pass has a row for each token, and so can make the stage.
bool can_tap(const Node& node) {
  if (node.op == Op::linear) return node.columns == node.data[0].rows();
  return node.op == Op::lookup ? node.operands[0].columns == 1 : node.held != Held::exact;
}

bool is_as_in_schema(const Node& node, Stage name, const BlockFacts& block) {
  return std::ranges::any_of(node.is_state() ? block.states : block.activations, [&](const StageInfo* stage) {
    const bool has_rows = !node.is_state() || node.op == Op::extend || node.rows == stage->rows;
    return stage->id.stage == name && has_rows && node.columns == stage->width() &&
           node.stages.front() == (stage->is_copy() ? stage->source->stage : name);
  });
}

class Evaluation {
 public:
  Evaluation(Pass& pass, const BlockFacts* block, std::vector<Piece> pieces) : pass_(pass), block_(block) {
    for (Piece& piece : pieces) {
      const Index past = piece.graph->tokens - piece.segment->rows;
      runs_.push_back({std::move(piece), past});
      Run& run = runs_.back();
      if (block && run.graph->with_choices) run.first_fork = fork_of(run, 0);
      if (past > 0) find_needed_rows(run);
      rows_ += run.segment->rows;
    }
  }

  Matrix run() {
    const auto stage_of = [](const StageInfo* stage) { return stage->id.stage; };
    std::optional<Stage> only = pass_.taps().only();
    const bool states = !only || std::ranges::count(block_->states, *only, stage_of) > 0;
    // The head is two blocks, and the one that is asked for may be the other.
    if (!states && std::ranges::count(block_->activations, *only, stage_of) == 0)
      only = block_->result->id.stage;
    const auto is_sought = [&](Stage stage) {
      return only ? stage == only : stage == block_->result->id.stage || pass_.taps().wants(stage);
    };
    follow_choices();
    for (size_t r = 0; r < runs_.size(); ++r) {
      for (const int n : runs_[r].graph->block(block_->index)) {
        const Node& node = (*runs_[r].graph)[n];
        if (node.is_state() ? states && node.op != Op::load : std::ranges::any_of(node.stages, is_sought))
          demand({r, n});
      }
    }
    for (const StageInfo* state : block_->states) {
      if (states) pass_idle_segments(*state, pass_.segments().data() + pass_.segments().size());
    }
    return result_ ? *std::move(result_) : Matrix::Zero(rows_, block_->result->width());
  }

  Matrix value_of(const Operand& operand) {
    for (const int source : operand.sources) demand({0, source});
    return gather(runs_[0], operand);
  }

 private:
  struct Slot {
    Matrix value;
    bool done = false, open = false;
    int reads = 0;
  };

  struct Run : Piece {
    Index past;
    std::unordered_map<int, Slot> slots;
    std::map<int, Index> needed;  // by node: the first of its values that leads to the segment's own tokens
    Index padding = 0;
    int first_fork = INT_MAX;
    GraphPtr chosen;  // keeps `graph`, if that is not the one that the piece came with
    std::vector<std::vector<double>> choices;
  };

  using Item = std::pair<size_t, int>;  // a run and a node

  const Node& node_of(Item item) const { return (*runs_[item.first].graph)[item.second]; }
  Slot& slot_of(Item item) { return runs_[item.first].slots[item.second]; }
  bool is_own(const Node& node) const { return block_ && node.block == block_->index; }
  const StageInfo& state_of(const Node& node) const {
    return **std::ranges::find(block_->states, node.stages.front(), [](auto* s) { return s->id.stage; });
  }

  // INT_MAX if the block has no more.
  int fork_of(const Run& run, size_t ordinal) const {
    for (const int n : run.graph->block(block_->index)) {
      if ((*run.graph)[n].is_fork() && ordinal-- == 0) return n;
    }
    return INT_MAX;
  }

  // Gives each run the graph for the choices that it makes. All runs take one choice before any takes the
  // next.
  void follow_choices() {
    for (bool any = true; std::exchange(any, false);) {
      for (size_t r = 0; r < runs_.size(); ++r) {
        Run& run = runs_[r];
        const int fork = run.first_fork == INT_MAX ? INT_MAX : fork_of(run, run.choices.size());
        if (fork == INT_MAX) continue;
        any = true;
        demand({r, fork});
        const auto made = elements(run.slots.at(fork).value);
        run.choices.emplace_back(made.begin(), made.end());
        if (run.choices.back() == (*run.graph)[fork].data[0].values()) continue;
        run.chosen = run.graph->with_choices(block_->index, run.choices);
        run.graph = run.chosen.get();
        if (const std::string flaw = flaw_of(*run.graph, *block_); !flaw.empty()) throw InputError(flaw);
      }
    }
  }

  // Earlier tokens need only what a later one reads of them, which leaves out most of a layer.
  void find_needed_rows(Run& run) const {
    const auto nodes = run.graph->block(block_->index);
    for (auto each = nodes.rbegin(); each != nodes.rend(); ++each) {
      const Node& node = (*run.graph)[*each];
      const Index first_row = !node.is_by_token()     ? 0
                              : node.op == Op::extend ? run.past
                                                      : first_needed_row(run, *each);
      for (const Operand& operand : node.operands) {
        Index skipped = first_row * operand.columns;
        for (const Operand::Run& part : operand.runs) {
          const Index from = std::min<Index>(skipped, part.count);
          skipped -= from;
          if (from == part.count) continue;
          const Index least = part.first + part.step * (part.step < 0 ? part.count - 1 : from);
          Index& known = run.needed.try_emplace(operand.sources[part.source], least).first->second;
          known = std::min(known, least);
        }
      }
    }
  }

  static Index first_needed_row(const Run& run, int node) {
    if (run.first_fork != INT_MAX) return 0;  // the graph may yet change
    const auto found = run.needed.find(node);
    return found == run.needed.end() ? run.past
                                     : std::min(run.past, found->second / (*run.graph)[node].columns);
  }

  // The same operation in every run, if it can be done for all at once; else nothing.
  std::vector<Item> joined_with(const Node& node) const {
    std::vector<Item> all;
    for (size_t r = 0; r < runs_.size() && node.is_by_token() && is_own(node); ++r) {
      // A stage may come from other code in decode than in prefill.
      const int n = node.stages.empty() ? runs_[r].graph->find(node.key) : find_stage(r, node.stages.front());
      if (n < 0) return {};
      const Node& other = (*runs_[r].graph)[n];
      if (other.stages.empty() && (other.in_loop || n > runs_[r].first_fork || !is_alike(node, other)))
        return {};
      if (other.stages.empty() != node.stages.empty()) return {};
      all.emplace_back(r, n);
    }
    return all;
  }

  static bool is_alike(const Node& a, const Node& b) {
    const auto place_of = [](const TensorView& tensor) {
      return std::tuple(tensor.bytes.data(), tensor.codec.get(), tensor.first_line);
    };
    return a.op == b.op && a.columns == b.columns && a.numbers == b.numbers && a.block == b.block &&
           std::ranges::equal(a.data, b.data, {}, place_of, place_of) &&
           std::ranges::equal(a.operands, b.operands, {}, &Operand::columns, &Operand::columns);
  }

  int find_stage(size_t run, Stage stage, bool store = false) const {
    for (const int n : runs_[run].graph->block(block_->index)) {
      const Node& node = (*runs_[run].graph)[n];
      if (has_stage(node, stage) && (!store || node.op == Op::store)) return n;
    }
    return -1;
  }

  // Of a value's names, the one under which it is computed: the first that the taps want.
  Stage lead_of(const Node& node) const {
    const auto wanted =
        std::ranges::find_if(node.stages, [&](Stage stage) { return pass_.taps().wants(stage); });
    return wanted == node.stages.end() ? node.stages.front() : *wanted;
  }

  // Whether the taps have the value, and ask nothing of it.
  bool is_given(const Node& node) const {
    const std::optional<Stage> only = pass_.taps().only();
    return only && is_own(node) && node.is_activation() && lead_of(node) != only &&
           pass_.taps().wants(lead_of(node));
  }

  std::vector<Item> inputs_of(Item item, const std::vector<Item>& joined) const {
    const Node& node = node_of(item);
    std::vector<Item> inputs;
    if (block_ && !is_own(node) && import_of(node, *block_)) return inputs;
    for (const Item& each : joined.empty() ? std::vector{item} : joined) {
      if (is_given(node) && first_needed_row(runs_[each.first], each.second) == runs_[each.first].past)
        continue;
      for (const Operand& operand : node_of(each).operands) {
        for (const int source : operand.sources) inputs.emplace_back(each.first, source);
      }
    }
    if ((node.op == Op::load || node.op == Op::store) && item.first > 0)
      inputs.emplace_back(item.first - 1, find_stage(item.first - 1, node.stages.front(), true));
    return inputs;
  }

  // A recurrence makes chains that are too long for the call stack.
  void demand(Item wanted) {
    for (std::vector<Item> stack{wanted}; !stack.empty();) {
      const Item item = stack.back();
      Slot& slot = slot_of(item);
      if (slot.done) {
        stack.pop_back();
        continue;
      }
      const std::vector<Item> joined = joined_with(node_of(item));
      if (std::exchange(slot.open, true)) {
        compute(item, joined);
        continue;
      }
      const std::vector<Item> inputs = inputs_of(item, joined);
      for (auto input = inputs.rbegin(); input != inputs.rend(); ++input) {
        if (slot_of(*input).done) continue;
        if (slot_of(*input).open)
          throw InputError(node_of(item).place->source + ": the steps cannot be replayed together here");
        stack.push_back(*input);
      }
    }
  }

  static Matrix gather(Run& run, const Operand& operand) {
    std::vector<const double*> sources;
    sources.reserve(operand.sources.size());
    for (const int source : operand.sources) sources.push_back(run.slots.at(source).value.data());
    Matrix x(operand.size / operand.columns, operand.columns);
    double* out = x.data();
    for (const Operand::Run& part : operand.runs) {
      const double* first = sources[part.source] + part.first;
      if (part.step == 1) {
        std::copy_n(first, part.count, out);
      } else if (part.step == 0) {
        std::fill_n(out, part.count, *first);
      } else {
        for (Index i = 0; i < part.count; ++i) out[i] = first[i * part.step];
      }
      out += part.count;
    }
    return x;
  }

  std::vector<Matrix> operands_of(Item item) {
    poll_interrupt();
    Run& run = runs_[item.first];
    const Node& node = node_of(item);
    std::vector<Matrix> all;
    for (const Operand& operand : node.operands) {
      all.push_back(gather(run, operand));
      for (const int source : operand.sources) {
        const Node& read = (*run.graph)[source];
        Slot& slot = run.slots.at(source);
        // What another block made may be read again, by more that is repeated from there.
        if (!is_own(node) || !is_own(read) || read.is_static || run.first_fork != INT_MAX) continue;
        if (++slot.reads == read.uses) slot.value = {};
      }
    }
    return all;
  }

  // Each product and ReLU needs a site of its own, which is the same in every lane.
  Site part_site(Item item, bool of_past = false) const {
    const Node& node = node_of(item);
    const int64_t branch =
        item.second > runs_[item.first].first_fork
            ? Site::kUnshared
            : (static_cast<int64_t>(item.first) << 33) + 2 * int64_t{item.second} + (of_past ? 1 : 0);
    const Stage stage = is_own(node) ? node.owner
                        : block_     ? block_->activations.front()->id.stage
                                     : Stage::embed;
    return {stage, node.place->part, branch};
  }

  Rows rows_of(Item item) {
    Run& run = runs_[item.first];
    return {run.segment, run.past, &run.padding};
  }

  void compute(Item item, const std::vector<Item>& joined) {
    const Node& node = node_of(item);
    for (const Item& each : joined) slot_of(each).done = true;
    if (!joined.empty()) return node.op == Op::extend ? extend(joined) : compute_together(joined);
    Slot& slot = slot_of(item);
    slot.done = true;
    Run& run = runs_[item.first];
    if (const StageInfo* imported = block_ && !is_own(node) ? import_of(node, *block_) : nullptr) {
      slot.value = run.imports.at(imported->id);
    } else if (node.op == Op::load) {
      const StageInfo& state = state_of(node);
      pass_idle_segments(state, run.segment);
      slot.value = pass_.load(state.id.stage, *run.segment, state.rows, state.width());
    } else if (node.op == Op::store) {
      pass_idle_segments(state_of(node), run.segment);
      pass_.store(node.stages.front(), *run.segment, std::move(operands_of(item)[0]));
    } else if (node.op == Op::extend) {
      slot.value = std::move(operands_of(item)[0]);
    } else {
      slot.value = apply(pass_, part_site(item), node, rows_of(item), operands_of(item));
    }
  }

  // Segments without rows have no graph, but hand their states on.
  void pass_idle_segments(const StageInfo& state, const Segment* end) {
    const Segment*& next = next_segments_.try_emplace(state.id.stage, pass_.segments().data()).first->second;
    for (; next < end; ++next) {
      if (next->rows > 0) continue;
      if (state.kind == StageKind::cache) {
        pass_.extend_cache(state.id.stage, *next, Matrix(rows_, state.width()));
      } else {
        pass_.store(state.id.stage, *next, pass_.load(state.id.stage, *next, state.rows, state.width()));
      }
    }
  }

  void extend(const std::vector<Item>& joined) {
    const StageInfo& state = state_of(node_of(joined[0]));
    Matrix x(rows_, state.width());
    for (const Item& item : joined) {
      const Segment& segment = *runs_[item.first].segment;
      x.middleRows(segment.first, segment.rows) = operands_of(item)[0].bottomRows(segment.rows);
    }
    for (const Item& item : joined) {
      pass_idle_segments(state, runs_[item.first].segment);
      slot_of(item).value = pass_.extend_cache(state.id.stage, *runs_[item.first].segment, x);
    }
  }

  // The tokens before a segment's own are as the model has them: no tap changes those, and a rival can only
  // lose them.
  void compute_past(Item item, const std::vector<Matrix>& operands) {
    const Run& run = runs_[item.first];
    const Index first = first_needed_row(run, item.second);
    const Node& node = node_of(item);
    if (first == run.past || pass_.departs({node.owner, node.place->without[2]}, Departure::state)) return;
    std::vector<Matrix> rows;
    rows.reserve(operands.size());
    for (const Matrix& operand : operands) rows.emplace_back(operand.middleRows(first, run.past - first));
    Pass unedited(pass_.segments(), pass_.taps(), pass_.rounding());
    slot_of(item).value.middleRows(first, run.past - first) =
        apply(unedited, part_site(item, true), node, rows_of(item), std::move(rows));
  }

  // A token shift or a convolution reads rows of earlier steps, which an engine must have kept.
  void offer_no_shift(Item item, std::vector<Matrix>& operands) {
    const Run& run = runs_[item.first];
    const Node& node = node_of(item);
    std::vector<double*> earlier;
    for (size_t i = 0; i < operands.size() && run.past > 0; ++i) {
      const Operand& operand = node.operands[i];
      Index first = 0;
      for (const Operand::Run& part : operand.runs) {
        const Node& source = (*run.graph)[operand.sources[part.source]];
        for (Index k = std::max<Index>(0, run.past * operand.columns - first);
             k < part.count && source.is_by_token(); ++k) {
          if (part.first + k * part.step < run.past * source.columns)
            earlier.push_back(&operands[i](first + k));
        }
        first += part.count;
      }
    }
    if (earlier.empty() || !pass_.departs({node.owner, node.place->without[3]}, Departure::state)) return;
    for (double* value : earlier) *value = 0;
  }

  void compute_together(const std::vector<Item>& joined) {
    const Node& node = node_of(joined[0]);
    const bool given = is_given(node);
    const bool alike = (node.stages.empty() || can_tap(node)) &&
                       std::ranges::all_of(joined, [&](Item item) { return is_alike(node, node_of(item)); });
    std::vector<Matrix> all;
    for (const Item& item : joined) {
      const Run& run = runs_[item.first];
      if (run.past > 0) slot_of(item).value.setZero(node_of(item).rows, node.columns);
      if (given && first_needed_row(run, item.second) == run.past) continue;
      std::vector<Matrix> operands = operands_of(item);
      compute_past(item, operands);
      if (given) continue;
      offer_no_shift(item, operands);
      if (!alike)
        operands = {apply(pass_, part_site(item), node_of(item), rows_of(item), std::move(operands))};
      all.resize(operands.size());
      for (size_t i = 0; i < all.size(); ++i) {
        all[i].resize(rows_, operands[i].cols());
        all[i].middleRows(run.segment->first, run.segment->rows) = operands[i].bottomRows(run.segment->rows);
      }
    }

    Matrix y;
    const Site site = node.stages.empty() ? part_site(joined[0]) : Site(lead_of(node));
    if (given) {
      pass_.taps().tap(site.stage, y);
      pass_.rounding().stored(site, {elements(y), y.rows()});
    } else {
      y = alike ? apply(pass_, site, node, {}, std::move(all)) : pass_.value(site, all[0]);
    }
    for (const Stage other : node.stages) {
      if (other != site.stage && pass_.taps().wants(other) && pass_.taps().tap(other, y))
        pass_.rounding().stored(other, {elements(y), y.rows()});
    }
    for (size_t i = 0; i < joined.size() && y.size() > 0; ++i) {
      const Segment& segment = *runs_[i].segment;
      Matrix& value = slot_of(joined[i]).value;
      if (node_of(joined[i]).uses == 0 && runs_[i].first_fork == INT_MAX) continue;
      value.resize(node_of(joined[i]).rows, node.columns);
      value.bottomRows(segment.rows) = y.middleRows(segment.first, segment.rows);
    }
    if (has_stage(node, block_->result->id.stage)) result_ = std::move(y);
  }

  Pass& pass_;
  const BlockFacts* block_;  // null where only constants are evaluated
  std::vector<Run> runs_;
  Index rows_ = 0;
  std::map<Stage, const Segment*> next_segments_;
  std::optional<Matrix> result_;
};

}  // namespace

BlockFacts::BlockFacts(const Schema& schema, int block) : index(block) {
  const auto outside = [&](Stage stage) { return &schema.at({kNoLayer, stage}); };
  const auto stream_after = [&](int layers) {
    return layers == 0 ? outside(Stage::embed) : &schema.at({layers - 1, Stage::output});
  };
  const StageInfo* norm = outside(Stage::final_norm);
  std::span<const StageInfo> stages = schema.embedding();
  if (block > schema.layers() + 1) {
    stages = {norm + 1, outside(Stage::logits) + 1};
    imports = {norm};
  } else if (block > schema.layers()) {
    stages = {stream_after(schema.layers()) + 1, norm + 1};
    imports = {stream_after(schema.layers())};
  } else if (block > 0) {
    stages = schema.layer(layer = block - 1);
    imports = {stream_after(layer)};
  }
  result = &stages.back();
  for (const StageInfo& stage : stages) {
    if (!stage.is_internal) (stage.is_state() ? states : activations).push_back(&stage);
    for (const TensorId id : stage.inputs) {
      const StageInfo* input = &schema.at(id);
      if (id.layer < layer && input->read_later && std::ranges::count(imports, input) == 0)
        imports.push_back(input);
    }
  }
}

std::string flaw_of(const Graph& graph, const BlockFacts& block) {
  std::multiset<Stage> made;
  std::set<int> seen;
  std::vector<int> open(graph.block(block.index).begin(), graph.block(block.index).end());
  while (!open.empty()) {
    const Node& node = graph[open.back()];
    open.pop_back();
    if (node.block != block.index) {
      if (import_of(node, block)) continue;
      if (!can_be_repeated(graph, node, block))
        return node.place->source + ": another layer reads this value, which has no row for each token";
    } else if (node.is_activation() && node.in_loop) {
      return node.place->source + ": this tensor is inside a recurrence";
    } else {
      for (const Stage stage : node.stages) {
        if (!is_as_in_schema(node, stage, block))
          return name_of(TensorId{block.layer, stage}) + " is not the same tensor in every step";
        if (node.op != Op::load) made.insert(stage);
      }
    }
    for (const Operand& operand : node.operands) {
      for (const int source : operand.sources) {
        if (graph[source].block != block.index && seen.insert(source).second) open.push_back(source);
      }
    }
  }
  for (const auto* stages : {&block.activations, &block.states}) {
    for (const StageInfo* stage : *stages) {
      if (made.count(stage->id.stage) != 1) return name_of(stage->id) + " is not made once in every step";
    }
  }
  return {};
}

Matrix evaluate_block(Pass& pass, const BlockFacts& block, std::vector<Piece> pieces) {
  // A pass of idle segments has no graph to make its tensors, which have no rows.
  for (const StageInfo* stage : block.activations) {
    if (pieces.empty()) pass.value(stage->id.stage, Matrix(0, stage->width()));
  }
  return Evaluation(pass, &block, std::move(pieces)).run();
}

Matrix evaluate_static(const Graph& graph, const Operand& operand) {
  struct : Taps {
    bool tap(Stage, Matrix&) override { return false; }
    Matrix load(Stage, const Segment&) override { return {}; }
    bool store(Stage, const Segment&, Matrix&) override { return false; }
    Matrix earlier(TensorId) override { return {}; }
  } none;
  Rounding exact;
  const Segment segment{0, 0, graph.tokens, graph.position};
  Pass pass({&segment, 1}, none, exact);
  return Evaluation(pass, nullptr, {{&segment, &graph, {}}}).value_of(operand);
}

}  // namespace firstdiff::reference::traced
