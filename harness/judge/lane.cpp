#include "harness/judge/lane.h"

#include <numbers>
#include <utility>

#include "harness/judge/attention_noise.h"
#include "harness/judge/product_noise.h"
#include "harness/judge/quantiser.h"
#include "harness/judge/sliding.h"
#include "reference/linalg/rough_product.h"

namespace firstdiff {
namespace {

using reference::elements;
using reference::Rounding;
using reference::Segment;

// A stage whose inputs are traced, or are copies of what is.
bool has_given_inputs(const Case& c, const StageInfo& stage) {
  const auto is_given = [&](const Span& span, TensorId id) {
    const StageInfo& input = c.evidence->schema.at(id);
    if (!input.is_state()) return c.evidence->is_given(span.node, id);
    return c.evidence->has(span.node, id) ||
           (input.source && c.evidence->is_given(span.node, *input.source) &&
            !c.arithmetics.of(id.stage).cache);
  };
  return std::ranges::all_of(c.window.spans, [&](const Span& span) {
    return span.rows == 0 || std::ranges::all_of(stage.inputs, std::bind_front(is_given, span));
  });
}

// The noise of one lane of a case.
class LaneNoise : public Noise {
 public:
  LaneNoise(const Case& c, const ReplayOptions& options, const Exact& exact, int lane,
            const Recurring& recurring)
      : Noise(c.arithmetics, exact.products, seed_of(c.window) + lane, recurring),
        case_(c),
        exact_(exact),
        is_closed_(options.closed_attention),
        recurring_(recurring) {}

  bool skips_attention() const override { return is_closed_ || exact_.skips_attention(); }

  // A token's rows may be equal in every step. They are then rounded alike, and attention does not average
  // their errors.
  void stored_in_cache(Stage state, const Segment& segment, Eigen::Ref<Matrix> rows) override {
    if (recurring_.tokens.empty()) return stored(state, elements(rows));
    const History& history = case_.evidence->history();
    int node = segment.id;
    for (Index t = rows.rows() - 1, position = segment.position + segment.rows - 1; t >= 0; --t, --position) {
      while (history[node].position > position) node = history[node].parent;
      const auto token = static_cast<uint64_t>(history[node].tokens[position - history[node].position]);
      const uint64_t seed =
          recurring_.seed + (token << 8) + static_cast<uint64_t>(state) * 0x9e3779b97f4a7c15;
      Noise(case_.arithmetics, exact_.products, seed, {}).stored(state, elements(rows.row(t)));
    }
  }

 private:
  const Case& case_;
  const Exact& exact_;
  bool is_closed_;
  Recurring recurring_;
};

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

  bool needs(Stage stage, const Segment* segment) const override {
    const StageInfo* info = case_.evidence->schema.find(TensorId{case_.window.index, stage});
    if (!info || case_.evidence->model.is_lazy()) return true;
    // An edit may learn from any operation. But a scan takes long, and no edit carries anything out of one.
    if (options_.edit && info->role != Role::scan && info->kind != StageKind::accumulated) return true;
    const auto is_wanted = [&](int node) {
      if (options_.only ? options_.only != stage : options_.unchecked) return false;
      return !options_.finished || !options_.finished->contains({node, stage});
    };
    if (!info->is_state()) return !case_.has_every_row(stage) || is_wanted(kEmpty);
    return std::ranges::any_of(case_.window.spans, [&](const Span& span) {
      return (!segment || segment->id == span.node) &&
             (!case_.states.contains({span.node, stage}) || is_wanted(span.node));
    });
  }

  bool wants(Stage stage) const override {
    if (stage == options_.only) return true;
    if (options_.only ? case_.has_every_row(stage) : case_.tapped.contains(stage)) return true;
    return !options_.only && (stage == Stage::logits || stage == before_last_ ||
                              case_.evidence->schema.at({case_.window.index, stage}).read_later);
  }
  std::optional<Stage> only() const override { return options_.only; }

  Matrix load(Stage state, const Segment& segment) override {
    if (segment.position > span_of(segment).length(history()) - span_of(segment).rows)
      return between_pieces_.at(state);
    const StateKey parent{history()[segment.id].parent, state};
    if (const auto cache = case_.caches.find(parent); cache != case_.caches.end())
      return cache->second->topRows(segment.position);
    if (const auto known = case_.states.find(parent); known != case_.states.end())
      return known->second->in(lane_);
    return parent.first == kEmpty ? Matrix() : result_.untraced.at(parent);
  }

  reference::Block append(Stage state, const Segment& segment, Matrix rows) override {
    const StateKey own{segment.id, state}, parent{history()[segment.id].parent, state};
    const Index length = segment.position + segment.rows;
    if (const auto engine = case_.caches.find(own); engine != case_.caches.end()) {
      hand_over(own, std::move(rows));
      const bool is_plain = lane_ == 0 || segment.rows == 0 || rounding_.skips_attention();
      return (is_plain ? *engine->second : as_read(state, *engine->second)).topRows(length);
    }
    const bool is_spent = result_.untraced.contains(parent) && case_.window.span_of(parent.first).appends &&
                          case_.evidence->last_use(parent.first) == segment.id;
    Matrix& cache = result_.untraced[own] =
        is_spent ? std::move(result_.untraced.extract(parent).mapped()) : load(state, segment);
    cache.conservativeResize(length, rows.cols());
    cache.bottomRows(rows.rows()) = rows;
    return cache;
  }

  bool store(Stage state, const Segment& segment, Matrix& value) override {
    const Span& span = span_of(segment);
    if (segment.position + segment.rows < span.length(history())) {
      between_pieces_[state] = value;
      return false;
    }
    const auto engine = case_.states.find({segment.id, state});
    const std::optional<Quantiser>& quantiser = case_.arithmetics.of(state).cache;
    const Index fresh = quantiser ? span.end() : 0;
    const Index first_quantised =
        value.rows() - (fresh > 0 ? newly_quantised_rows(case_, segment.id, state) : 0);
    const Matrix unquantised = value.bottomRows(quantiser && quantiser->fresh_exact ? fresh : 0);
    if (engine == case_.states.end()) {
      const bool ends_step = span.ends_step(history());
      if (ends_step) quantise(state, value, first_quantised);
      result_.untraced[{segment.id, state}] = value;
      if (!ends_step) quantise(state, value, first_quantised);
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
  const History& history() const { return case_.evidence->history(); }
  const Span& span_of(const Segment& segment) const { return case_.window.span_of(segment.id); }

  // The rows of a traced cache that the window uses, with the noise of reading them.
  const Matrix& as_read(Stage state, const Matrix& engine) {
    const auto [cache, is_new] = as_read_.try_emplace(&engine);
    if (!is_new) return cache->second;
    int last = kEmpty;
    for (const auto& [key, each] : case_.caches) {
      if (each.get() == &engine) last = key.first;
    }
    const Index rows = case_.window.span_of(last).length(history());
    cache->second = engine.topRows(rows);
    if (case_.arithmetics.of(state).cache) dequantise(state, cache->second);
    rounding_.stored_in_cache(state, {.id = last, .rows = rows}, cache->second);
    return cache->second;
  }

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
      block = value.in(lane_).middleRows(span.first - value.first, span.rows);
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
  std::map<const Matrix*, Matrix> as_read_;
};

}  // namespace

std::optional<Stage> stage_before_last(const Schema& schema, int layer) {
  const auto sum = layer == kNoLayer ? std::nullopt : schema.sum_at({layer, Stage::output});
  return sum && sum->stream->id.layer == layer ? std::optional(sum->stream->id.stage) : std::nullopt;
}

bool quantises_old_rows(const Evidence& evidence, int node, TensorId cache) {
  const History& history = evidence.history();
  const auto is_quantised = [&](int n) {
    return evidence.arithmetics(evidence.phase(n), cache.layer).of(cache.stage).cache.has_value();
  };
  if (history[node].rows() == 0 || !is_quantised(node)) return false;
  int before = history[node].parent;
  while (before != kEmpty && history[before].rows() == 0) before = history[before].parent;
  return before != kEmpty && !is_quantised(before);
}

Index newly_quantised_rows(const Case& c, int node, Stage cache) {
  const Evidence& evidence = *c.evidence;
  const Span& span = c.window.span_of(node);
  const StageInfo& stage = evidence.schema.at({c.window.index, cache});
  if (span.rows == 0 || !c.arithmetics.of(cache).cache) return 0;
  if (span.first > 0 && is_whole_cache(evidence, node, stage)) return span.rows;
  return quantises_old_rows(evidence, node, stage.id) ? span.length(evidence.history()) : span.end();
}

LaneResult run_lane(const Case& c, const ReplayOptions& options, int lane, Rounding& rounding,
                    const Chooser& chooser, const Computed& computed) {
  return Lane(c, options, lane, rounding, chooser, computed).run();
}

uint64_t seed_of(const Window& window) {
  return (static_cast<uint64_t>(window.index + 2) << 44) + (static_cast<uint64_t>(window.part) << 42) +
         (static_cast<uint64_t>(window.spans[0].node) << 12) +
         (window.part <= Window::layer ? window.spans[0].first * 0x9e3779b97f4a7c15 : 0);
}

LaneResult run_noisy_lane(const Case& c, const ReplayOptions& options, int lane, const Exact& exact,
                          const Chooser& chooser, const Computed& computed) {
  const Tokens tokens = lane % 2 == 0 ? c.window.tokens(c.evidence->history()) : Tokens();
  LaneNoise noise(c, options, exact, lane,
                  {(static_cast<uint64_t>(c.window.index + 2) << 52) + lane, tokens});
  return run_lane(c, options, lane, noise, chooser, computed);
}

Matrix Exact::product(Site site, const Linear& linear, const Matrix& x) {
  if (site.branch == Site::kUnshared) return Rounding::product(site, linear, x);
  const bool traced = site.part.empty() && case_.has_every_row(site.stage);
  ProductNoise& noise = products[site];
  noise.skip = traced && (options_.only ? options_.only != site.stage : options_.unchecked);
  if (noise.skip) return Matrix::Zero(x.rows(), linear.outputs());
  const Arithmetic& arithmetic = case_.arithmetics.of(site.stage);
  const bool is_named = arithmetic.matmul_input && arithmetic.matmul_input->rule != NumberFormat::any;
  const std::optional<DType> shown =
      traced && (is_named || options_.lanes > 0) ? traced_type(x) : std::nullopt;
  const auto replayed = [&](Matrix* variance) {
    return replay_quantised_product(arithmetic, linear, x, shown.value(), case_.tapped.at(site.stage),
                                    variance);
  };
  if (options_.lanes == 0) {
    if (is_named && shown) return replayed(nullptr);
    const reference::Weights weights{linear.weight, weight_type(site)};
    return options_.multiply ? options_.multiply(site, weights, x) : weights.apply(x);
  }

  const std::optional<DType> input = options_.edited != site.stage ? shown : std::nullopt;
  // Here the result is only compared, to the noise of a 16-bit input. A fit to one stage needs more digits.
  const bool is_rough = input && !options_.only && reference::may_be_rough(arithmetic.type, linear.weight);
  Matrix variance;
  Matrix y = is_named && input ? replayed(&variance)
                               : measure_product(arithmetic, linear, x, input, variance, is_rough);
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

bool Exact::skips_attention() const {
  const Schema& schema = case_.evidence->schema;
  if (!options_.only && !options_.unchecked) return false;
  if (!case_.window.is_long(case_.evidence->history()) || options_.only == Stage::attn) return false;
  const int layer = case_.window.index;
  return case_.has_every_row(Stage::attn) ||
         (options_.only && schema.order({layer, *options_.only}) < schema.order({layer, Stage::attn}));
}

void Exact::attended(const reference::Attended& tile) {
  if (!options_.closed_attention) return;
  Matrix& variance = closed_form[Stage::attn];
  if (variance.size() == 0) variance.setZero(case_.window.rows(), case_.tapped.at(Stage::attn).cols());
  variance.block(tile.row, tile.column, tile.y.rows(), tile.y.cols()) =
      attention_variance(case_.arithmetics, tile);
}

bool has_closed_attention(const Case& c) {
  return c.window.part == Window::layer && !c.evidence->model.is_lazy() && c.is_given(Stage::attn) &&
         c.window.is_long(c.evidence->history()) &&
         has_given_inputs(c, c.evidence->schema.at({c.window.index, Stage::attn}));
}

std::optional<DType> Exact::traced_type(const Matrix& x) const {
  for (const auto& [stage, value] : case_.tapped) {
    if (case_.is_given(stage) && value.cols() == x.cols() && value == x)
      return case_.arithmetics.of(stage).type;
  }
  return std::nullopt;
}

}  // namespace firstdiff
