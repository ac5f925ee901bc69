#include "harness/judge/free_run.h"

#include <cmath>

#include "harness/judge/sliding.h"

namespace firstdiff {

using reference::elements;
using reference::Segment;

FreeRun::FreeRun(const Evidence& evidence, TraceSink* sink)
    : evidence_(evidence),
      sink_(sink),
      last_use_(last_uses(evidence.history())),
      residuals_(evidence.history().size()) {
  for (const size_t kind : evidence.conventions)
    beside_[kind] = std::unique_ptr<FreeRun>(new FreeRun(evidence, kind));
}

FreeRun::FreeRun(const Evidence& evidence, size_t convention)
    : evidence_(evidence),
      sink_(nullptr),
      convention_(convention),
      last_use_(last_uses(evidence.history())),
      residuals_(evidence.history().size()) {}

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
  reference::Pass pass(segments_, *this, exact, convention_ ? this : nullptr);
  h = window.run(evidence_, pass, h);
  if (window.part <= Window::layer) {
    for (const Segment& segment : segments_)
      residuals_[segment.id] = h.middleRows(segment.first, segment.rows);
  }
  std::erase_if(states_,
                [&](const auto& state) { return last_use_[state.first.first] <= window.spans.back().node; });
  return h;
}

void FreeRun::flush() {
  for (const auto& [key, tensor, rows] : pending_) sink_->add(key, tensor->view().slice_rows(0, rows));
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
      read_later_[{s.id, id}] = rows;
    if (node.kind != Node::eval) continue;
    if (engine != case_->tapped.end()) {
      const Index seen = case_->window.has_last_only(stage) ? 1 : s.rows;
      drifts_[{s.id, {case_->window.index, stage}}] +=
          ErrorSums::of(elements(engine->second.middleRows(s.first + s.rows - seen, seen)),
                        elements(rows.bottomRows(seen)));
    }
    if (case_->window.part <= Window::layer) {
      write(s.id, stage, rows);
    } else if (case_->window.part == Window::logits && s.position + s.rows == node.length()) {
      write(s.id, stage, rows.bottomRows(1));
    }
  }
  return false;
}

Matrix FreeRun::earlier(TensorId id) {
  Matrix rows(case_->window.rows(), evidence_.schema.at(id).width());
  for (const Segment& s : segments_) rows.middleRows(s.first, s.rows) = read_later_.at({s.id, id});
  return rows;
}

Matrix FreeRun::load(Stage state, const Segment& segment) {
  const int parent = evidence_.history()[segment.id].parent;
  if (parent == kEmpty) return {};
  Matrix& value = states_.at({parent, state});
  if (last_use_[parent] == segment.id) return std::move(value);
  return value;
}

bool FreeRun::store(Stage state, const Segment& segment, Matrix& value) {
  const TensorId id{case_->window.index, state};
  const auto tensor = evidence_.schema.at(id).is_internal ? nullptr : for_sink(id, value);
  ErrorSums drift;
  Index first =
      evidence_.has(segment.id, id) ? first_judged_row(evidence_, segment.id, evidence_.schema.at(id)) : 0;
  for (const Span& span : case_->window.run_ending_in(segment.id)) {
    const Index end = span.node == segment.id ? value.rows() : evidence_.history()[span.node].length();
    if (evidence_.has(span.node, id)) {
      const Matrix& engine = case_->states.at({segment.id, state})->in(0);
      drifts_[{span.node, id}] = drift += ErrorSums::of(elements(engine.middleRows(first, end - first)),
                                                        elements(value.middleRows(first, end - first)));
    }
    if (tensor) pending_.push_back({evidence_.key(span.node, id), tensor, end});
    first = end;
  }
  const bool cache = evidence_.schema.at(id).kind == StageKind::cache;
  states_[{segment.id, state}] = cache ? value : std::move(value);
  return false;
}

std::shared_ptr<const Tensor> FreeRun::for_sink(TensorId id, const reference::Block& rows) const {
  return sink_ ? std::make_shared<Tensor>(reference::to_tensor(rows, evidence_.schema.at(id).row)) : nullptr;
}

void FreeRun::write(int node, Stage stage, const reference::Block& rows) {
  const TensorId id{case_->window.index, stage};
  if (sink_) pending_.push_back({evidence_.key(node, id), for_sink(id, rows), rows.rows()});
}

}  // namespace firstdiff
