#include "reference/traced/traced.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <deque>

#include "core/error.h"
#include "core/interrupt.h"
#include "reference/builtin.h"
#include "reference/linalg/parallel.h"
#include "reference/traced/block.h"

namespace firstdiff::reference::traced {
namespace {

using Tokens = std::vector<int32_t>;

// Two orders of summing in float64 differ by far less, and a difference that an f32 engine could show by far
// more.
constexpr double kSameValue = 1e-10;
// Tables of decays that a model computed in f32 make its chunks depend a little on the length of a sequence.
constexpr double kCausal = 1e-6;
constexpr size_t kStepsAtOnce = 32;

std::filesystem::path called(const ModelFacts& model) {
  return model.path.empty() ? std::filesystem::path(model.family) : model.path;
}

Stage history_stage() {
  static const Stage stage = own_stage("history");
  return stage;
}

// Keeps what a run without an engine needs: states by step, and the stages that later layers read.
class Unwatched : public Taps {
 public:
  Unwatched(const Schema& schema, std::span<const Step> steps) : schema_(schema), steps_(steps) {}

  int layer = kNoLayer;
  std::map<TensorId, Matrix> kept;
  std::map<std::pair<int, Stage>, Matrix> states;

  bool wants(Stage stage) const override { return schema_.at({layer, stage}).read_later; }
  bool tap(Stage stage, Matrix& value) override {
    if (wants(stage)) kept[{layer, stage}] = value;
    return false;
  }
  Matrix earlier(TensorId id) override { return kept.at(id); }
  Matrix load(Stage state, const Segment& segment) override {
    return steps_.empty() || steps_[segment.id].parent < 0 ? Matrix()
                                                           : states.at({steps_[segment.id].parent, state});
  }
  bool store(Stage state, const Segment& segment, Matrix& value) override {
    if (!steps_.empty()) states[{segment.id, state}] = value;
    return false;
  }

 private:
  const Schema& schema_;
  std::span<const Step> steps_;
};

// One whole sequence on its way through the model, exactly.
class WholeRun {
 public:
  WholeRun(const Schema& schema, GraphPtr graph) : graph_(std::move(graph)), taps_(schema, {}) {}

  const Matrix& operator[](TensorId id) const { return taps_.kept.at(id); }

  void advance(const BlockFacts& block) {
    if (const std::string flaw = flaw_of(*graph_, block); !flaw.empty()) throw InputError(flaw);
    const Segment segment{0, 0, graph_->tokens, 0};
    Piece piece{&segment, graph_.get(), {}};
    for (const StageInfo* stage : block.imports) piece.imports[stage->id] = taps_.kept.at(stage->id);
    Rounding exact;
    Pass pass({&segment, 1}, taps_, exact);
    taps_.layer = block.layer;
    taps_.kept[block.result->id] = evaluate_block(pass, block, {std::move(piece)});
  }
  void forget(TensorId id) { taps_.kept.erase(id); }

 private:
  GraphPtr graph_;
  Unwatched taps_;
};

// The head treats each token alone, so the graph of one token serves for any row.
Matrix evaluate_by_row(Pass& pass, const BlockFacts& block, const Graph& one_token, const Matrix& x) {
  std::vector<Segment> rows(x.rows());
  std::vector<Piece> pieces;
  for (Index t = 0; t < x.rows(); ++t) {
    rows[t] = {static_cast<int>(t), t, 1, 0};
    pieces.push_back({&rows[t], &one_token, {{block.imports[0]->id, x.row(t)}}});
  }
  return evaluate_block(pass, block, std::move(pieces));
}

// The graphs that replay a history.
struct Routes {
  GraphPtr one_token;
  std::vector<GraphPtr> stepwise, whole;  // by step
  std::vector<bool> from_history;         // by block: whether it takes the whole graphs
  std::string remark;
};

// Holds the model's way of going on from a cache against whole sequences, on the history's own tokens.
class Rehearsal {
 public:
  Rehearsal(const ModelFacts& model, const Tracer& tracer, std::span<const Step> steps, bool narrow)
      : model_(model),
        tracer_(tracer),
        steps_(steps),
        narrow_(narrow),
        positions_(steps.size()),
        leaves_(steps.size(), -1) {}

  Routes run(const Progress& progress) && {
    progress("tracing the model's source");
    routes_.one_token = tracer_.whole({0}, narrow_);
    routes_.stepwise = tracer_.stepwise(steps_, narrow_);
    routes_.whole.resize(steps_.size());
    for (size_t n = 0; n < steps_.size(); ++n) {
      if (steps_[n].parent >= 0) positions_[n] = positions_[steps_[n].parent] + rows(steps_[n].parent);
      if (positions_[n] == 0) routes_.whole[n] = routes_.stepwise[n];
    }
    find_leaves();
    for (int index = 0; index <= model_.schema.layers(); ++index) {
      poll_interrupt();
      progress(fmt::format("checking the source's cache, layer {} of {}", index, model_.schema.layers()));
      routes_.from_history.push_back(needs_history(BlockFacts(model_.schema, index)));
    }
    for (size_t n = 0; n < steps_.size() && std::ranges::count(routes_.from_history, true) > 0; ++n) {
      if (rows(n) > 0) whole(n);
    }
    if (!unsound_.empty()) {
      routes_.remark = fmt::format(
          "going on from its cache, the source is off from its own result for the whole sequence by up to "
          "{:.2g} "
          "in layer{} {}, so the whole sequence was taken as right",
          worst_, unsound_.size() > 1 ? "s" : "", fmt::join(unsound_, ", "));
    }
    return std::move(routes_);
  }

 private:
  Index rows(size_t step) const { return std::ssize(steps_[step].tokens); }

  const GraphPtr& whole(size_t step) {
    GraphPtr& graph = routes_.whole[step];
    if (graph) return graph;
    Tokens tokens;
    for (int n = static_cast<int>(step); n >= 0; n = steps_[n].parent)
      tokens.insert(tokens.begin(), steps_[n].tokens.begin(), steps_[n].tokens.end());
    return graph = tracer_.whole(tokens, narrow_);
  }

  // Gives each step a longest sequence that it is part of, unless it is a whole sequence that nothing
  // follows.
  void find_leaves() {
    for (int n = static_cast<int>(steps_.size()) - 1; n >= 0; --n) {
      if (leaves_[n] < 0 && rows(n) > 0 && positions_[n] > 0) {
        leaves_[n] = static_cast<int>(sequences_.size());
        sequences_.emplace_back(model_.schema, whole(n));
      }
      if (steps_[n].parent >= 0 && leaves_[steps_[n].parent] < 0) leaves_[steps_[n].parent] = leaves_[n];
    }
  }

  bool needs_history(const BlockFacts& block) {
    bool has_cache = true;
    for (size_t n = 0; n < steps_.size(); ++n) {
      if (rows(n) == 0) continue;
      has_cache = has_cache && routes_.stepwise[n] && flaw_of(*routes_.stepwise[n], block).empty();
      if (const std::string flaw = positions_[n] == 0 ? flaw_of(*whole(n), block) : ""; !flaw.empty())
        throw InputError(called(model_), flaw);
    }
    parallel_for(std::ssize(sequences_), [&](Index i) { sequences_[i].advance(block); });
    const auto [of_first, of_later] = differences(block, has_cache);
    for (WholeRun& sequence : sequences_) {
      if (!block.imports.empty()) sequence.forget(block.imports[0]->id);
    }
    // Where a token's result depends on how many follow it, as with dynamic RoPE, only the cache says what is
    // meant.
    if (of_first > kCausal && !has_cache) {
      throw InputError(
          called(model_),
          fmt::format("{} of a token changes with the tokens after it, so the model is not causal",
                      name_of(block.result->id)));
    }
    if (!has_cache || of_first > kCausal || of_later <= kSameValue) return !has_cache;
    if (block.layer != kNoLayer) unsound_.push_back(block.layer);
    worst_ = std::max(worst_, of_later);
    return true;
  }

  // The largest relative difference from a whole sequence: of the steps that begin one, and of the others.
  std::pair<double, double> differences(const BlockFacts& block, bool has_cache) {
    Unwatched taps(model_.schema, steps_);
    taps.layer = block.layer;
    std::array<double, 2> largest{};
    for (size_t next = 0; next < steps_.size();) {
      std::vector<Segment> segments;
      for (Index first = 0; next < steps_.size() && segments.size() < kStepsAtOnce; ++next) {
        if (leaves_[next] < 0 || (!has_cache && positions_[next] > 0)) continue;
        segments.push_back({static_cast<int>(next), first, rows(next), positions_[next]});
        first += rows(next);
      }
      const auto rows_in = [&](const Segment& s, TensorId id) {
        return sequences_[leaves_[s.id]][id].middleRows(s.position, s.rows);
      };
      std::vector<Piece> pieces;
      for (const Segment& s : segments) {
        if (s.rows == 0) continue;
        pieces.push_back({&s, (has_cache ? routes_.stepwise : routes_.whole)[s.id].get(), {}});
        for (const StageInfo* stage : block.imports) pieces.back().imports[stage->id] = rows_in(s, stage->id);
      }
      Rounding exact;
      Pass pass(segments, taps, exact);
      const Matrix result = evaluate_block(pass, block, std::move(pieces));
      for (const Segment& s : segments) {
        const auto expected = rows_in(s, block.result->id);
        double& worst = largest.at(s.position > 0 ? 1 : 0);
        for (Index t = 0; t < s.rows; ++t)
          worst =
              std::fmax(worst, (result.row(s.first + t) - expected.row(t)).norm() / expected.row(t).norm());
      }
      std::erase_if(taps.states, [&](const auto& state) {
        return std::ranges::count(steps_.subspan(next), state.first.first, &Step::parent) == 0;
      });
    }
    return {largest[0], largest[1]};
  }

  const ModelFacts& model_;
  const Tracer& tracer_;
  std::span<const Step> steps_;
  bool narrow_;
  std::vector<Index> positions_;
  std::vector<int> leaves_;  // by step: a place in `sequences_`, or -1
  std::deque<WholeRun> sequences_;
  Routes routes_;
  std::vector<int> unsound_;
  double worst_ = 0;
};

// A layer that is replayed from its earlier inputs keeps them in a cache of its own.
ModelFacts with_histories(ModelFacts facts, const Routes& routes) {
  std::vector<StageInfo> stages;
  for (const StageInfo& stage : facts.schema.all()) {
    if (stage.id.stage == Stage::output && routes.from_history.at(stage.id.layer + 1)) {
      int64_t width = 0;
      for (const StageInfo* input : BlockFacts(facts.schema, stage.id.layer + 1).imports)
        width += input->width();
      stages.push_back({.id = {stage.id.layer, history_stage()},
                        .kind = StageKind::cache,
                        .row = {width},
                        .axes = {"position", "channel"},
                        .is_internal = true});
    }
    stages.push_back(stage);
    // Its old rows are then computed again, so they are no exact copies.
    if (stage.kind == StageKind::window && routes.from_history.at(stage.id.layer + 1))
      stages.back().source.reset();
  }
  facts.schema = Schema(std::move(stages), facts.schema.layer_names());
  return facts;
}

class Traced : public Reference {
 public:
  Traced(ModelFacts facts, std::shared_ptr<const Tracer> tracer, Routes routes = {})
      : Reference(std::move(facts)), tracer_(std::move(tracer)), routes_(std::move(routes)) {
    for (int index = 0; index < schema.layers() + 3; ++index) blocks_.emplace_back(schema, index);
  }

  std::shared_ptr<const Reference> prepared_for(std::span<const Step> steps, bool narrow,
                                                const Progress& progress) const override {
    Routes routes;
    with_threads([&] { routes = Rehearsal(*this, *tracer_, steps, narrow).run(progress); });
    for (const BlockFacts& block : std::span(blocks_).last(2)) {
      if (const std::string flaw = flaw_of(*routes.one_token, block); !flaw.empty())
        throw InputError(called(*this), flaw);
    }
    for (const BlockFacts& block : std::span(blocks_).first(routes.from_history.size())) {
      for (const GraphPtr& graph : routes.whole) {
        if (const std::string flaw = graph ? flaw_of(*graph, block) : ""; !flaw.empty())
          throw InputError(called(*this), flaw);
      }
    }
    ModelFacts facts = with_histories(*this, routes);
    return std::make_shared<Traced>(std::move(facts), tracer_, std::move(routes));
  }

  Matrix embed(Pass& pass, std::span<const int32_t> /*tokens, which the graphs have*/) const override {
    return evaluate(pass, blocks_[0], {});
  }
  Matrix layer(Pass& pass, int index, const Matrix& h) const override {
    return evaluate(pass, blocks_[index + 1], h);
  }
  Matrix final_norm(Pass& pass, const Matrix& h) const override {
    const Matrix x = pass.inner({Stage::final_norm, "its input"}, h);
    return evaluate_by_row(pass, blocks_[schema.layers() + 1], *routes_.one_token, x);
  }
  Matrix head(Pass& pass, const Matrix& x) const override {
    return evaluate_by_row(pass, blocks_.back(), *routes_.one_token, x);
  }

  Tokens greedy(const Tokens& prompt, int count) const override {
    const GraphPtr one_token = tracer_->whole({0}, false);
    Tokens tokens = prompt;
    for (int made = 0; made < count; ++made) {
      WholeRun run(schema, tracer_->whole(tokens, false));
      for (const BlockFacts& block : std::span(blocks_).first(schema.layers() + 1)) run.advance(block);
      Matrix x = run[{schema.layers() - 1, Stage::output}].bottomRows(1);
      Unwatched taps(schema, {});
      Rounding exact;
      Pass pass({}, taps, exact);
      for (const BlockFacts& block : std::span(blocks_).last(2))
        x = evaluate_by_row(pass, block, *one_token, x);
      tokens.push_back(static_cast<int32_t>(ranking(x, 0).front()));
    }
    return {tokens.end() - count, tokens.end()};
  }

  void follow(size_t convention, Site site, Edits::Subject subject) const override {
    follow_anywhere(conventions.at(convention).name, site, subject);
  }

  bool is_lazy() const override { return true; }
  std::string remark() const override { return routes_.remark; }

  bool chooses(int index) const override {
    return std::ranges::any_of(graphs_of(blocks_[index + 1]), [&](const GraphPtr& graph) {
      return graph && std::ranges::any_of(graph->block(index + 1),
                                          [&](int n) { return (*graph)[n].op == Op::choose; });
    });
  }

  std::string source_of(int step, int index, Site site) const override {
    const auto block = std::ranges::find_if(blocks_, [&](const BlockFacts& each) {
      return each.layer == index &&
             (index != kNoLayer || std::ranges::count(each.activations, &schema.at({index, site.stage})) > 0);
    });
    const Graph* graph = (block->index > schema.layers() ? routes_.one_token : graphs_of(*block)[step]).get();
    const Node* found = nullptr;
    // A part may be a constant that an earlier block made.
    for (int n = 0; graph && n < static_cast<int>(graph->size()) && !(found && found->block == block->index);
         ++n) {
      const Node& node = (*graph)[n];
      const bool is_it = site.part.empty() ? node.block == block->index && node.op != Op::load &&
                                                 std::ranges::count(node.stages, site.stage) > 0
                                           : node.place->part == site.part ||
                                                 std::ranges::count(node.place->without, site.part) > 0;
      if (is_it) found = &node;
    }
    if (found && found->op == Op::store) found = &(*graph)[found->operands[0].sources.back()];
    return found ? found->place->source : "";
  }

 private:
  const std::vector<GraphPtr>& graphs_of(const BlockFacts& block) const {
    return routes_.from_history.at(block.index) ? routes_.whole : routes_.stepwise;
  }

  Matrix evaluate(Pass& pass, const BlockFacts& block, const Matrix& h) const {
    Matrix inputs = h;
    for (const StageInfo* stage : std::span(block.imports).subspan(block.imports.empty() ? 0 : 1)) {
      inputs.conservativeResize(Eigen::NoChange, inputs.cols() + stage->width());
      inputs.rightCols(stage->width()) =
          pass.earlier({Stage::input, "what it reads of an earlier layer"}, stage->id);
    }
    std::vector<Piece> pieces;
    for (const Segment& segment : pass.segments()) {
      const Matrix rows = block.imports.empty() ? Matrix()
                          : routes_.from_history[block.index]
                              ? Matrix(pass.extend_cache(history_stage(), segment, inputs))
                              : Matrix(inputs.middleRows(segment.first, segment.rows));
      if (segment.rows == 0) continue;
      pieces.push_back({&segment, graphs_of(block).at(segment.id).get(), {}});
      Index first = 0;
      for (const StageInfo* stage : block.imports) {
        pieces.back().imports[stage->id] = rows.middleCols(first, stage->width());
        first += stage->width();
      }
    }
    return evaluate_block(pass, block, std::move(pieces));
  }

  std::shared_ptr<const Tracer> tracer_;
  Routes routes_;
  std::vector<BlockFacts> blocks_;
};

}  // namespace

std::shared_ptr<const Reference> make_reference(ModelFacts facts, std::shared_ptr<const Tracer> tracer) {
  return std::make_shared<Traced>(std::move(facts), std::move(tracer));
}

}  // namespace firstdiff::reference::traced
