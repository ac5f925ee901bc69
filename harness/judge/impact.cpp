#include "harness/judge/impact.h"

#include <algorithm>
#include <cmath>

#include "core/interrupt.h"
#include "harness/judge/window.h"

namespace firstdiff {
namespace {

using reference::Segment;

class FreeRun : public reference::Taps {
 public:
  FreeRun(const Evidence& evidence, TraceSink* sink)
      : evidence_(evidence),
        sink_(sink),
        last_use_(last_uses(evidence.history())),
        residuals_(evidence.history().size()) {}

  Matrix run(const Window& window) {
    poll_interrupt();
    window_ = &window;
    segments_ = window.segments(evidence_.history());
    Matrix h(window.rows(), evidence_.model.hidden);
    for (size_t i = 0; i < segments_.size() && window.part != Window::embed; ++i) {
      const Span& span = window.spans[i];
      h.middleRows(segments_[i].first, span.rows) = residuals_[span.node].middleRows(span.first, span.rows);
    }
    reference::Rounding exact;
    reference::Pass pass(segments_, *this, exact);
    h = window.run(evidence_, pass, h);
    if (window.part <= Window::layer) {
      for (const Segment& segment : segments_)
        residuals_[segment.id] = h.middleRows(segment.first, segment.rows);
    }
    std::erase_if(
        states_, [&](const auto& state) { return last_use_[state.first.first] <= window.spans.back().node; });
    return h;
  }

  bool tap(Stage stage, Matrix& value) override {
    for (size_t i = 0; i < segments_.size(); ++i) {
      const Segment& s = segments_[i];
      const Node& node = evidence_.history()[s.id];
      if (node.kind != Node::eval) continue;
      if (window_->part <= Window::layer) {
        write(s.id, stage, value.middleRows(s.first, s.rows));
      } else if (s.position + s.rows == node.length()) {
        write(s.id, stage, value.middleRows(s.first + s.rows - 1, 1));
      }
    }
    return false;
  }

  Matrix load(Stage state, const Segment& segment) override {
    const int parent = evidence_.history()[segment.id].parent;
    return parent == kEmpty ? Matrix() : states_.at({parent, state});
  }

  bool store(Stage state, const Segment& segment, Matrix& value) override {
    write(segment.id, state, value);
    states_[{segment.id, state}] = value;
    return false;
  }

 private:
  void write(int node, Stage stage, const reference::Block& rows) {
    const TensorId id{window_->index, stage};
    if (sink_)
      sink_->add(evidence_.key(node, id), reference::to_tensor(rows, evidence_.table.at(id).row).view());
  }

  const Evidence& evidence_;
  TraceSink* sink_;
  std::vector<int> last_use_;
  std::vector<Matrix> residuals_;  // by node
  std::map<std::pair<int, Stage>, Matrix> states_;
  const Window* window_ = nullptr;
  std::vector<Segment> segments_;
};

Eigen::ArrayXd log_softmax(const Eigen::ArrayXd& logits) {
  const Eigen::ArrayXd shifted = logits - logits.maxCoeff();
  return shifted - std::log(shifted.exp().sum());
}

struct Tally {
  Impact impact;
  int rows = 0, agreeing = 0;

  void add(const Node& node, const Eigen::ArrayXd& reference, const Eigen::ArrayXd& engine) {
    const Eigen::ArrayXd p = log_softmax(reference);
    const bool finite = engine.allFinite();
    const double kl = finite ? (p.exp() * (p - log_softmax(engine))).sum() : INFINITY;
    if (kl > impact.max_kl)
      std::tie(impact.max_kl, impact.worst_step, impact.worst_seq) = std::tuple(kl, node.step, node.seq);
    Index best = 0;
    reference.maxCoeff(&best);
    const bool agrees = finite && engine[best] == engine.maxCoeff();
    if (!agrees && !impact.first_changed_step) impact.first_changed_step = node.step;
    agreeing += agrees ? 1 : 0;
    impact.top1_agreement = static_cast<double>(agreeing) / ++rows;
  }
};

}  // namespace

std::optional<Impact> measure_impact(const Evidence& evidence, TraceSink* reference) {
  const auto has_logits = [](const Window& window) {
    return std::ranges::count(window.tapped, Stage::logits) > 0;
  };
  const std::vector<Window> heads = head_windows(evidence, reference != nullptr);
  if (!reference && std::ranges::none_of(heads, has_logits)) return std::nullopt;

  FreeRun free_run(evidence, reference);
  for (const Window& window : embed_windows(evidence)) free_run.run(window);
  for (int layer = 0; layer < std::ssize(evidence.model.layers); ++layer) {
    for (const Window& window : layer_windows(evidence, layer)) free_run.run(window);
  }
  Tally tally;
  for (const Window& window : heads) {
    if (window.part != Window::logits) continue;
    const Matrix expected = free_run.run(window);
    if (!has_logits(window)) continue;
    const Matrix engine = read_rows(evidence, window, Stage::logits);
    for (const Segment& s : window.segments(evidence.history())) {
      for (Index t = s.first; t < s.first + s.rows; ++t)
        tally.add(evidence.history()[s.id], expected.row(t), engine.row(t));
    }
  }

  if (reference) {
    TraceHeader header = evidence.trace.header();
    header.engine = "reference";
    header.device = "CPU";
    header.kernels = "cpu";
    header.precision = Precision::of(DType::f64);
    header.failure.reset();
    reference->finish(header);
  }
  return tally.rows > 0 ? std::optional(tally.impact) : std::nullopt;
}

}  // namespace firstdiff
