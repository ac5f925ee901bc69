#include "harness/judge/replay.h"

#include <algorithm>
#include <exception>

#include "core/interrupt.h"
#include "harness/judge/declared.h"
#include "harness/judge/noise.h"

namespace firstdiff {
namespace {

using reference::elements;
using reference::Rounding;
using reference::Segment;

CarriedPtr carry(std::vector<Matrix> lanes) { return std::make_shared<Carried>(Carried{std::move(lanes)}); }

// What one lane saw and made. An activation's key has the node kEmpty.
struct LaneResult {
  std::map<StateKey, Matrix> computed;  // each checked tensor, before the engine's took its place
  std::map<StateKey, Matrix> untraced;  // states
  Matrix h, before_mlp;
};

class Lane : public reference::Taps, public reference::Edits {
 public:
  Lane(const Case& c, const ReplayOptions& options, int lane, Rounding& rounding)
      : case_(c), options_(options), lane_(lane), rounding_(rounding) {}

  LaneResult run() && {
    const Window& window = case_.window;
    const auto segments = window.segments(case_.evidence->history());
    reference::Pass pass(segments, *this, rounding_, this);
    result_.h = window.run(*case_.evidence, pass, window.part == Window::embed ? Matrix() : input());
    return std::move(result_);
  }

  bool tap(Stage stage, Matrix& value) override {
    const auto engine = case_.tapped.find(stage);
    const bool traced = engine != case_.tapped.end();
    if (traced || stage == Stage::logits) result_.computed[{kEmpty, stage}] = value;
    if (traced) value = engine->second;
    if (stage == Stage::mixer_residual) result_.before_mlp = value;
    return traced;
  }

  Matrix load(Stage state, const Segment& segment) override {
    const StateKey parent{case_.evidence->history()[segment.id].parent, state};
    if (parent.first == kEmpty) return {};
    const auto known = case_.states.find(parent);
    return known != case_.states.end() ? known->second->in(lane_) : result_.untraced.at(parent);
  }

  bool store(Stage state, const Segment& segment, Matrix& value) override {
    const auto engine = case_.states.find({segment.id, state});
    const bool traced = engine != case_.states.end();
    (traced ? result_.computed : result_.untraced)[{segment.id, state}] = value;
    if (traced) value = engine->second->in(0);
    return traced;
  }

  void edit(Site site, Subject subject) override {
    apply_conventions(*case_.evidence, site, subject);
    if (!options_.edit) return;
    options_.edit(site, subject,
                  {[this] { return input(); },
                   [this] { return gather(&Residual::before_mlp, Stage::mixer_residual); }, rounding_});
  }

 private:
  Matrix input() { return gather(&Residual::h, case_.window.index == 0 ? Stage::embed : Stage::output); }

  Matrix gather(CarriedPtr Residual::*member, Stage source) {
    Matrix rows(case_.window.rows(), case_.evidence->model.hidden);
    Index next = 0;
    for (size_t i = 0; i < case_.inputs.size(); ++i) {
      const Span& span = case_.window.spans[i];
      const Carried& value = *(case_.inputs[i].*member);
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
  LaneResult result_;
};

// The exact lane, which also works out the noise of each matrix product. Where a product's input and output
// are both traced, that gives the output's variance outright, and the noisy lanes can leave it out.
class Exact : public Rounding {
 public:
  Exact(const Case& c, const ReplayOptions& options) : case_(c), options_(options) {}

  std::optional<DType> weight_type(Site site) const override {
    return case_.arithmetics.of(site.stage).weights;
  }

  Matrix product(Site site, const Linear& linear, const Matrix& x) override {
    const bool traced = site.part.empty() && case_.tapped.contains(site.stage);
    ProductNoise& noise = products[site];
    noise.skip = traced && options_.only && options_.only != site.stage;
    if (noise.skip) return Matrix::Zero(x.rows(), linear.outputs());
    if (options_.lanes == 0) return Rounding::product(site, linear, x);

    const Arithmetic& arithmetic = case_.arithmetics.of(site.stage);
    const std::optional<DType> input =
        traced && options_.edited != site.stage ? traced_type(x) : std::nullopt;
    Matrix y = measure_product(arithmetic, linear, x, input, noise.amplitude);
    noise.skip = input.has_value();
    if (input)
      closed_form[site.stage] = noise.amplitude.cwiseAbs2() / 3 + bias_variance(arithmetic, linear, y);
    return y;
  }

  ProductNoises products;
  std::map<Stage, Matrix> closed_form;  // before the result is rounded

 private:
  std::optional<DType> traced_type(const Matrix& x) const {
    for (const auto& [stage, value] : case_.tapped) {
      if (value.cols() == x.cols() && value == x) return case_.arithmetics.of(stage).type;
    }
    return std::nullopt;
  }

  const Case& case_;
  const ReplayOptions& options_;
};

Check make_check(const Case& c, StateKey key, Matrix exact) {
  const auto [node, stage] = key;
  Check check{&c.evidence->table.at({c.window.index, stage}), node, nullptr, std::move(exact)};
  if (node != kEmpty) {
    check.engine = &c.states.at(key)->in(0);
  } else if (c.tapped.contains(stage)) {
    check.engine = &c.tapped.at(stage);
  }
  return check;
}

void add_lane(Check& check, const Matrix& noisy, int lanes) {
  check.variance += (noisy - check.exact).cwiseAbs2() / lanes;
  if (check.stage->kind == StageKind::accumulated) {
    check.projected_variance +=
        (noisy - check.exact).cwiseProduct(check.exact).rowwise().sum().cwiseAbs2() / lanes;
  }
}

// Lanes run in any order but are summed in their own, so the result does not depend on the threads.
void run_noisy_lanes(const Case& c, const ReplayOptions& options, const Exact& exact,
                     std::vector<Check>& checks, std::vector<LaneResult>& kept) {
  const uint64_t window_seed = (static_cast<uint64_t>(c.window.index + 2) << 44) +
                               (static_cast<uint64_t>(c.window.part) << 42) +
                               (static_cast<uint64_t>(c.window.spans[0].node) << 12);
  std::exception_ptr failure;
#pragma omp parallel for ordered schedule(static, 1)
  for (int lane = 1; lane <= options.lanes; ++lane) {
    LaneResult result;
    std::exception_ptr thrown;
    try {
      Noise noise(c.arithmetics, exact.products, window_seed + lane);
      result = Lane(c, options, lane, noise).run();
    } catch (...) {
      thrown = std::current_exception();
    }
#pragma omp ordered
    if (thrown) {
      failure = thrown;
    } else {
      for (Check& check : checks)
        add_lane(check, result.computed.at({check.node, check.stage->id.stage}), options.lanes);
      result.computed.clear();
      if (lane <= kLanes) std::swap(kept.emplace_back(), result);
    }
  }
  if (failure) std::rethrow_exception(failure);
}

void keep_outputs(const Case& c, std::vector<LaneResult>& lanes, Replay& out) {
  const auto rows_of = [&](Matrix LaneResult::*member, Stage stage, const Segment& segment) {
    std::vector<Matrix> rows(c.tapped.contains(stage) ? 1 : lanes.size());
    for (size_t i = 0; i < rows.size(); ++i)
      rows[i] = (lanes[i].*member).middleRows(segment.first, segment.rows);
    return carry(std::move(rows));
  };
  for (const Segment& segment : c.window.segments(c.evidence->history())) {
    if (c.window.part == Window::embed) {
      out.outputs.push_back({rows_of(&LaneResult::h, Stage::embed, segment)});
    } else if (c.window.part == Window::layer) {
      out.outputs.push_back({rows_of(&LaneResult::h, Stage::output, segment),
                             rows_of(&LaneResult::before_mlp, Stage::mixer_residual, segment)});
    }
  }
  out.states = c.states;
  for (const auto& [key, unused] : lanes[0].untraced) {
    std::vector<Matrix> values(lanes.size());
    for (size_t i = 0; i < lanes.size(); ++i) values[i] = std::move(lanes[i].untraced.at(key));
    out.states[key] = carry(std::move(values));
  }
}

}  // namespace

Matrix read_state(const Evidence& evidence, int node, const StageInfo& stage, bool whole) {
  Matrix state =
      reference::to_matrix(evidence.trace.read(evidence.key(node, stage.id)).view(), stage.width());
  if (stage.kind == StageKind::cache && !whole) {
    state.conservativeResizeLike(Matrix::Zero(evidence.history().length(node), state.cols()));
  }
  return state;
}

Case::Case(const Evidence& evidence, Window from, const std::vector<Residual>& residuals, const States& known)
    : evidence(&evidence),
      window(std::move(from)),
      arithmetics(evidence.trace.header().precision.in(window.phase)) {
  for (const Stage stage : window.tapped) tapped[stage] = read_rows(evidence, window, stage);
  for (const Span& span : window.spans) {
    inputs.push_back(residuals[span.node]);
    if (window.part != Window::layer) continue;
    const int parent = evidence.history()[span.node].parent;
    for (const StageInfo& stage : evidence.table.layer(window.index)) {
      if (!stage.is_state()) continue;
      if (parent != kEmpty && parent < window.spans[0].node)
        states[{parent, stage.id.stage}] = known.at({parent, stage.id.stage});
      if (evidence.has(span.node, stage.id))
        states[{span.node, stage.id.stage}] = carry({read_state(evidence, span.node, stage)});
    }
  }
}

Replay replay(const Case& c, const ReplayOptions& options) {
  poll_interrupt();
  Exact exact(c, options);
  std::vector<LaneResult> lanes;
  lanes.push_back(Lane(c, options, 0, exact).run());
  Replay out;
  for (auto& [key, value] : lanes[0].computed) {
    if (!options.only || options.only == key.second)
      out.checks.push_back(make_check(c, key, std::move(value)));
  }
  if (options.lanes == 0) return out;

  for (Check& check : out.checks) {
    check.variance.setZero(check.exact.rows(), check.exact.cols());
    check.projected_variance.setZero(check.exact.rows());
  }
  run_noisy_lanes(c, options, exact, out.checks, lanes);
  for (Check& check : out.checks) {
    const Stage stage = check.stage->id.stage;
    const Matrix floor = rounding_variance(c.arithmetics.of(stage).type, check.exact);
    const auto closed = exact.closed_form.find(stage);
    if (closed != exact.closed_form.end()) {
      check.variance = closed->second + floor;
    } else {
      check.variance = (check.variance.array() < floor.array()).select(floor, check.variance);  // keeps a NaN
    }
  }
  if (options.lanes >= kLanes) keep_outputs(c, lanes, out);
  return out;
}

}  // namespace firstdiff
