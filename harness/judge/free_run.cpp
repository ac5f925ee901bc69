#include "harness/judge/free_run.h"

#include <algorithm>
#include <cmath>

#include "harness/judge/sliding.h"
#include "reference/linalg/rough_product.h"

namespace firstdiff {

using reference::elements;
using reference::Segment;

namespace {

class RoughProducts : public reference::Rounding {
 public:
  explicit RoughProducts(const Arithmetics& arithmetics) : arithmetics_(arithmetics) {}

  Matrix product(reference::Site site, const Linear& linear, const Matrix& x) override {
    return reference::may_be_rough(arithmetics_.of(site.stage).type, linear.weight)
               ? reference::rough_product({linear.weight}, x)
               : Rounding::product(site, linear, x);
  }

 private:
  const Arithmetics& arithmetics_;
};

// Copies a segment's rows of a pass to their place among those of its step.
void put_rows(Matrix& of_step, const Segment& segment, const Matrix& of_pass) {
  of_step.resize(segment.step_end() - segment.step_start(), of_pass.cols());
  of_step.middleRows(segment.before, segment.rows) = of_pass.middleRows(segment.first, segment.rows);
}

}  // namespace

FreeRun::FreeRun(const Evidence& evidence, TraceSink* sink)
    : evidence_(evidence), sink_(sink), residuals_(evidence.history().size()) {
  for (const size_t kind : evidence.conventions)
    beside_[kind] = std::unique_ptr<FreeRun>(new FreeRun(evidence, kind));
}

FreeRun::FreeRun(const Evidence& evidence, size_t convention)
    : evidence_(evidence), sink_(nullptr), convention_(convention), residuals_(evidence.history().size()) {}

Matrix FreeRun::run(const Case& c) {
  case_ = &c;
  const Window& window = c.window;
  for (const auto& [kind, other] : beside_) {
    if (window.part <= Window::layer) other->run(c);
  }
  segments_ = window.segments(evidence_.history());
  Matrix h(window.rows(), evidence_.schema.hidden());
  for (size_t i = 0; i < segments_.size() && window.part != Window::embed; ++i) {
    const Span& span = window.spans[i];
    h.middleRows(segments_[i].first, span.rows) = residuals_[span.node].middleRows(span.first, span.rows);
  }
  reference::Rounding exact;
  RoughProducts rough(c.arithmetics);
  // A written trace and a convention's effect need more digits than the drift of a 16-bit engine does.
  const bool is_exact = sink_ || !evidence_.conventions.empty();
  reference::Pass pass(segments_, *this, is_exact ? exact : rough, convention_ ? this : nullptr);
  h = window.run(evidence_, pass, h);
  for (size_t i = 0; i < segments_.size() && window.part <= Window::layer; ++i)
    put_rows(residuals_[segments_[i].id], segments_[i], h);
  while (!unwritten_.empty()) write_appended(unwritten_.begin()->first);
  const int done = window.spans.back().node - (segments_.back().after > 0 ? 1 : 0);
  std::erase_if(states_, [&](const auto& state) { return evidence_.last_use(state.first.first) <= done; });
  return h;
}

void FreeRun::flush() {
  std::ranges::stable_sort(pending_, {}, [](const Pending& each) { return each.key.event; });
  for (const auto& [key, tensor, rows, first, total] : pending_) {
    const TensorView view = tensor->view().slice_rows(0, rows);
    rows < total ? sink_->add_rows(key, first, total, view) : sink_->add(key, view);
  }
  pending_.clear();
}

void FreeRun::finish() {
  if (!sink_) return;
  TraceHeader header = evidence_.trace.header();
  header.engine = "reference";
  header.device = "CPU";
  header.kernels = "cpu";
  header.precision = Precision::of(DType::f64);
  header.failure.reset();
  header.schema = evidence_.schema;
  sink_->finish(header);
}

std::optional<double> FreeRun::drift(int node, TensorId id) const {
  const auto found = drifts_.find({node, id});
  return found == drifts_.end() ? std::nullopt : std::optional(found->second.relative_l2());
}

double FreeRun::effect_of(size_t declared) const {
  const std::vector<Matrix>& changed = beside_.at(declared)->residuals_;
  double largest = 0;
  for (size_t node = 0; node < residuals_.size(); ++node) {
    for (Index t = 0; t < residuals_[node].rows(); ++t) {
      const auto sums = ErrorSums::of(elements(changed[node].row(t)), elements(residuals_[node].row(t)));
      largest = std::fmax(largest, sums.relative_l2());
    }
  }
  return largest;
}

void FreeRun::edit(reference::Site site, Subject subject) {
  evidence_.model.follow(convention_.value(), site, subject);
}

bool FreeRun::wants(Stage stage) const {
  return sink_ || case_->tapped.contains(stage) ||
         evidence_.schema.at({case_->window.index, stage}).read_later;
}

bool FreeRun::tap(Stage stage, Matrix& value) {
  const auto engine = case_->tapped.find(stage);
  for (const Segment& s : segments_) {
    const Node& node = evidence_.history()[s.id];
    const auto rows = value.middleRows(s.first, s.rows);
    if (const TensorId id{case_->window.index, stage}; evidence_.schema.at(id).read_later)
      put_rows(read_later_[{s.id, id}], s, value);
    if (node.kind != Node::eval) continue;
    if (engine != case_->tapped.end()) {
      const Index seen = case_->window.has_last_only(stage) ? 1 : s.rows;
      drifts_[{s.id, {case_->window.index, stage}}] +=
          ErrorSums::of(elements(engine->second.middleRows(s.first + s.rows - seen, seen)),
                        elements(rows.bottomRows(seen)));
    }
    if (case_->window.part <= Window::layer) {
      write(s.id, stage, rows, s.before, node.rows());
    } else if (case_->window.part == Window::logits && s.position + s.rows == node.length()) {
      write(s.id, stage, rows.bottomRows(1), 0, 1);
    }
  }
  return false;
}

Matrix FreeRun::earlier(TensorId id) {
  Matrix rows(case_->window.rows(), evidence_.schema.at(id).width());
  for (const Segment& s : segments_)
    rows.middleRows(s.first, s.rows) = read_later_.at({s.id, id}).middleRows(s.before, s.rows);
  return rows;
}

Matrix FreeRun::load(Stage state, const Segment& segment) {
  const int from = segment.before > 0 ? segment.id : evidence_.history()[segment.id].parent;
  if (from == kEmpty) return {};
  if (!segment.appends) write_appended({from, state});
  Matrix& value = states_.at({from, state});
  if (from == segment.id || evidence_.last_use(from) == segment.id) return std::move(value);
  return value;
}

bool FreeRun::store(Stage state, const Segment& segment, Matrix& value) {
  const StageInfo& stage = evidence_.schema.at({case_->window.index, state});
  if (const auto engine = case_->states.find({segment.id, state}); engine != case_->states.end()) {
    const Index rows = value.rows() - first_judged_row(evidence_, segment.id, stage);
    drifts_[{segment.id, stage.id}] =
        ErrorSums::of(elements(engine->second->in(0).bottomRows(rows)), elements(value.bottomRows(rows)));
  }
  if (!stage.is_internal && segment.after == 0) write(segment.id, state, value, 0, value.rows());
  states_[{segment.id, state}] = stage.kind == StageKind::cache ? value : std::move(value);
  return false;
}

reference::Block FreeRun::append(Stage state, const Segment& segment, Matrix rows) {
  const TensorId id{case_->window.index, state};
  const StateKey own{segment.id, state}, parent{evidence_.history()[segment.id].parent, state};
  if (case_->caches.contains(own)) {
    if (segment.before == 0) drifts_[{segment.id, id}] = drifts_.at({parent.first, id});
    drifts_[{segment.id, id}] += ErrorSums::of(elements(case_->states.at(own)->in(0)), elements(rows));
  }
  Matrix& cache = states_[own] = load(state, segment);
  cache.conservativeResize(segment.position + segment.rows, rows.cols());
  cache.bottomRows(rows.rows()) = rows;
  if (sink_ && segment.after == 0 && !evidence_.schema.at(id).is_internal) {
    if (auto earlier = unwritten_.extract(parent)) unwritten_[own] = std::move(earlier.mapped());
    unwritten_[own].push_back(segment.id);
  }
  return cache;
}

std::shared_ptr<const Tensor> FreeRun::for_sink(TensorId id, const reference::Block& rows) const {
  return std::make_shared<Tensor>(reference::to_tensor(rows, evidence_.schema.at(id).row));
}

void FreeRun::write(int node, Stage stage, const reference::Block& rows, Index first, Index total) {
  const TensorId id{case_->window.index, stage};
  if (sink_) pending_.push_back({evidence_.key(node, id), for_sink(id, rows), rows.rows(), first, total});
}

void FreeRun::write_appended(StateKey key) {
  const auto nodes = unwritten_.extract(key);
  if (!nodes) return;
  const TensorId id{case_->window.index, key.second};
  const auto tensor = for_sink(id, states_.at(key));
  for (const int node : nodes.mapped())
    pending_.push_back({evidence_.key(node, id), tensor, evidence_.history()[node].length()});
}

}  // namespace firstdiff
