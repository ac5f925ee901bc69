#include "harness/judge/lane.h"

#include <numbers>
#include <utility>

#include "harness/judge/product_noise.h"
#include "harness/judge/quantiser.h"
#include "harness/judge/sliding.h"

namespace firstdiff {
namespace {

using reference::elements;
using reference::Rounding;
using reference::Segment;

Index rows_of(std::span<const Span> spans) {
  Index rows = 0;
  for (const Span& span : spans) rows += span.rows;
  return rows;
}

class Lane : public reference::Taps, public reference::Edits {
 public:
  Lane(const Case& c, const ReplayOptions& options, int lane, Rounding& rounding, const Chooser& chooser,
       const Computed& computed)
      : case_(c),
        options_(options),
        lane_(lane),
        rounding_(rounding),
        chooser_(chooser),
        computed_(computed),
        before_last_(stage_before_last(c.evidence->schema, c.window.index)) {}

  LaneResult run() && {
    const Window& window = case_.window;
    const auto segments = in_pieces(window.segments(case_.evidence->history()));
    reference::Pass pass(segments, *this, rounding_, this);
    result_.h = window.run(*case_.evidence, pass, window.part == Window::embed ? Matrix() : input());
    return std::move(result_);
  }

  bool tap(Stage stage, Matrix& value) override {
    const auto engine = case_.tapped.find(stage);
    const bool traced = case_.has_every_row(stage);
    if (case_.window.has_last_only(stage)) {
      take_last_rows(stage, engine->second, value);
    } else if (traced || stage == Stage::logits) {
      hand_over({kEmpty, stage}, std::exchange(value, {}));
    }
    if (stage == Stage::logits) return true;  // nothing follows, and a copy would be large
    if (traced) value = engine->second;
    if (const auto sizes = case_.size_of_terms.find(stage); sizes != case_.size_of_terms.end())
      add_rounding_of(stage, sizes->second.topRows(value.rows()), value);
    if (traced && options_.edit) hypothesise({stage, kAsRead}, reference::Result{value, engine->second});
    if (stage == before_last_) result_.before_last = value;
    const TensorId id{case_.window.index, stage};
    if (case_.evidence->schema.at(id).read_later) result_.read_later[id] = value;
    return traced;
  }

  Matrix earlier(TensorId id) override {
    return gather([id](const Residual& r) { return r.earlier.at(id); }, id.stage,
                  case_.evidence->schema.at(id).width());
  }

  void route(Stage, const Matrix& scores, reference::Routing& routing) override {
    chooser_.route(lane_, scores, routing);
  }

  void branch(int column, const Matrix& result) override {
    if (chooser_.branch) chooser_.branch(column, result);
  }

  void choose(reference::Contest& contest) override {
    if (chooser_.choose) chooser_.choose(lane_, contest);
  }

  bool wants(Stage stage) const override {
    if (stage == options_.only) return true;
    if (options_.only ? case_.has_every_row(stage) : case_.tapped.contains(stage)) return true;
    return !options_.only && (stage == Stage::logits || stage == before_last_ ||
                              case_.evidence->schema.at({case_.window.index, stage}).read_later);
  }
  std::optional<Stage> only() const override { return options_.only; }

  Matrix load(Stage state, const Segment& segment) override {
    if (options_.piece > 0 && segment.position > case_.evidence->history()[segment.id].position)
      return between_pieces_.at(state);
    const StateKey parent{case_.evidence->history()[segment.id].parent, state};
    if (parent.first == kEmpty) return {};
    const auto known = case_.states.find(parent);
    return known != case_.states.end() ? known->second->in(lane_) : result_.untraced.at(parent);
  }

  bool store(Stage state, const Segment& segment, Matrix& value) override {
    if (options_.piece > 0 &&
        segment.position + segment.rows < case_.evidence->history().length(segment.id)) {
      between_pieces_[state] = value;
      return false;
    }
    const auto engine = case_.states.find({segment.id, state});
    const std::optional<Quantiser>& quantiser = case_.arithmetics.of(state).cache;
    const Index fresh = quantiser ? rows_of(case_.window.run_ending_in(segment.id)) : 0;
    const Index first_quantised =
        value.rows() - (fresh > 0 ? newly_quantised_rows(case_, segment.id, state) : 0);
    const Matrix unquantised = value.bottomRows(quantiser && quantiser->fresh_exact ? fresh : 0);
    if (engine == case_.states.end()) {
      quantise(state, value, first_quantised);
      result_.untraced[{segment.id, state}] = value;
      if (fresh > 0) dequantise(state, value);
      value.bottomRows(unquantised.rows()) = unquantised;
      return false;
    }
    const StageInfo& stage = case_.evidence->schema.at({case_.window.index, state});
    // The step's first tokens may see rows that a sliding cache has dropped by its end.
    Matrix unjudged = value.topRows(first_judged_row(*case_.evidence, segment.id, stage));
    quantise(state, unjudged, first_quantised);
    hand_over({segment.id, state}, std::move(value));
    // Only a cache is used again in the step that writes it.
    if (stage.kind == StageKind::cache) {
      value = engine->second->in(0);
      value.topRows(unjudged.rows()) = unjudged;
      if (fresh > 0) dequantise(state, value);
      value.bottomRows(unquantised.rows()) = unquantised;
    }
    return true;
  }

  void edit(Site site, Subject subject) override {
    for (const size_t convention : case_.evidence->conventions)
      case_.evidence->model.follow(convention, site, subject);
    if (options_.edit) hypothesise(site, subject);
  }

 private:
  void hypothesise(Site site, reference::Result result) { hypothesise(site, &result); }
  void hypothesise(Site site, Subject subject) {
    options_.edit(site, subject,
                  {site, [this] { return input(); },
                   [this] {
                     const Schema& schema = case_.evidence->schema;
                     const Stage source =
                         stage_before_last(schema, case_.window.layer_before(schema)).value_or(Stage::embed);
                     return gather(&Residual::before_last, source, schema.hidden());
                   },
                   rounding_, notes_});
  }

  std::vector<Segment> in_pieces(std::vector<Segment> steps) const {
    if (options_.piece == 0) return steps;
    std::vector<Segment> pieces;
    for (const Segment& s : steps) {
      for (Index t = 0; t == 0 || t < s.rows; t += options_.piece)
        pieces.push_back({s.id, s.first + t, std::min(options_.piece, s.rows - t), s.position + t});
    }
    return pieces;
  }

  // The earlier rows stay the lane's own, with its noise.
  void take_last_rows(Stage stage, const Matrix& engine, Matrix& value) {
    Matrix compared = Matrix::Zero(value.rows(), value.cols());
    for (const Index row : case_.window.last_rows()) {
      compared.row(row) = value.row(row);
      value.row(row) = engine.row(row);
      rounding_.stored(stage, elements(value.row(row)));  // as Pass does to a whole tensor that it is given
    }
    hand_over({kEmpty, stage}, std::move(compared));
  }

  // Gives `value` the error of rounding other values, of these sizes.
  void add_rounding_of(Stage stage, const Matrix& sizes, Matrix& value) const {
    Matrix rounded = sizes;
    rounding_.stored(stage, elements(rounded));
    value += rounded - sizes;
  }

  // Gives the rows from `first` on the quantiser's noise.
  void quantise(Stage state, Matrix& cache, Index first) const {
    if (first >= cache.rows()) return;
    Matrix rows = cache.bottomRows(cache.rows() - first);
    rounding_.cached(state, rows);
    cache.bottomRows(rows.rows()) = rows;
  }

  // The kernel and the tap each dequantise a cache, and may round a value that is larger than the result.
  void dequantise(Stage state, Matrix& cache) const {
    if (lane_ == 0) return;
    const Matrix sizes =
        std::numbers::sqrt2 * sizes_on_the_way(case_.arithmetics.of(state).cache.value(), cache);
    add_rounding_of(state, sizes, cache);
  }

  void hand_over(StateKey key, Matrix value) {
    if (computed_) {
      computed_(key, std::move(value));
    } else {
      result_.computed[key] = std::move(value);
    }
  }

  Matrix input() {
    return gather(&Residual::h, case_.window.index == 0 ? Stage::embed : Stage::output,
                  case_.evidence->schema.hidden());
  }

  Matrix gather(const std::function<CarriedPtr(const Residual&)>& pick, Stage source, Index width) {
    Matrix rows(case_.window.rows(), width);
    Index next = 0;
    for (size_t i = 0; i < case_.inputs.size(); ++i) {
      const Span& span = case_.window.spans[i];
      const Carried& value = *pick(case_.inputs[i]);
      auto block = rows.middleRows(next, span.rows);
      block = value.in(lane_).middleRows(span.first, span.rows);
      if (value.traced()) rounding_.stored(source, elements(block));
      next += span.rows;
    }
    return rows;
  }

  const Case& case_;
  const ReplayOptions& options_;
  int lane_;
  Rounding& rounding_;
  const Chooser& chooser_;
  const Computed& computed_;
  std::optional<Stage> before_last_;
  LaneResult result_;
  std::map<Site, Matrix> notes_;
  std::map<Stage, Matrix> between_pieces_;
};

}  // namespace

std::optional<Stage> stage_before_last(const Schema& schema, int layer) {
  const auto sum = layer == kNoLayer ? std::nullopt : schema.sum_at({layer, Stage::output});
  return sum && sum->stream->id.layer == layer ? std::optional(sum->stream->id.stage) : std::nullopt;
}

Index newly_quantised_rows(const Case& c, int node, Stage cache) {
  const History& history = c.evidence->history();
  const auto run = c.window.run_ending_in(node);
  const Index rows = rows_of(run);
  if (rows == 0 || !c.arithmetics.of(cache).cache) return 0;
  int before = history[run.front().node].parent;
  while (before != kEmpty && history[before].rows() == 0) before = history[before].parent;
  const bool was_plain =
      before != kEmpty && !c.evidence->arithmetics(c.evidence->phase(before), c.window.index).of(cache).cache;
  return was_plain ? history[node].length() : rows;
}

LaneResult run_lane(const Case& c, const ReplayOptions& options, int lane, Rounding& rounding,
                    const Chooser& chooser, const Computed& computed) {
  return Lane(c, options, lane, rounding, chooser, computed).run();
}

uint64_t seed_of(const Window& window) {
  return (static_cast<uint64_t>(window.index + 2) << 44) + (static_cast<uint64_t>(window.part) << 42) +
         (static_cast<uint64_t>(window.spans[0].node) << 12);
}

LaneResult run_noisy_lane(const Case& c, const ReplayOptions& options, int lane, const Exact& exact,
                          const Chooser& chooser, const Computed& computed) {
  const Tokens tokens = lane % 2 == 0 ? c.window.tokens(c.evidence->history()) : Tokens();
  Noise noise(c.arithmetics, exact.products, seed_of(c.window) + lane,
              {(static_cast<uint64_t>(c.window.index + 2) << 52) + lane, tokens});
  return run_lane(c, options, lane, noise, chooser, computed);
}

Matrix Exact::product(Site site, const Linear& linear, const Matrix& x) {
  if (site.branch == Site::kUnshared) return Rounding::product(site, linear, x);
  const bool traced = site.part.empty() && case_.has_every_row(site.stage);
  ProductNoise& noise = products[site];
  noise.skip = traced && options_.only && options_.only != site.stage;
  if (noise.skip) return Matrix::Zero(x.rows(), linear.outputs());
  const Arithmetic& arithmetic = case_.arithmetics.of(site.stage);
  const bool is_named = arithmetic.matmul_input && arithmetic.matmul_input->rule != NumberFormat::any;
  const std::optional<DType> shown =
      traced && (is_named || options_.lanes > 0) ? traced_type(x) : std::nullopt;
  const auto replayed = [&](Matrix* variance) {
    return replay_quantised_product(arithmetic, linear, x, shown.value(), case_.tapped.at(site.stage),
                                    variance);
  };
  if (options_.lanes == 0) return is_named && shown ? replayed(nullptr) : Rounding::product(site, linear, x);

  const std::optional<DType> input = options_.edited != site.stage ? shown : std::nullopt;
  Matrix variance;
  Matrix y =
      is_named && input ? replayed(&variance) : measure_product(arithmetic, linear, x, input, variance);
  if (is_named && shown && !input) y = replayed(nullptr);
  noise.skip = input.has_value();
  if (input) {
    add_bias_variance(arithmetic, linear, y, variance);
    factor_variance[site.stage] = variance_of_common_factor(arithmetic, linear, x, *input, y, variance);
    closed_form[site.stage] = std::move(variance);
  } else {
    variance = (3 * variance).cwiseSqrt();
    noise.amplitude = std::move(variance);
  }
  return y;
}

std::optional<DType> Exact::traced_type(const Matrix& x) const {
  for (const auto& [stage, value] : case_.tapped) {
    if (case_.is_given(stage) && value.cols() == x.cols() && value == x)
      return case_.arithmetics.of(stage).type;
  }
  return std::nullopt;
}

}  // namespace firstdiff
