#include "harness/compare/diff.h"

#include <fmt/format.h>

#include <algorithm>
#include <climits>

#include "core/interrupt.h"
#include "core/stage_facts.h"
#include "harness/report/moment.h"
#include "harness/report/wording.h"

namespace firstdiff {
namespace {

int depth_of(TensorId id) { return id.layer != kNoLayer || id.stage == Stage::embed ? id.layer : INT_MAX; }

std::vector<TensorId> names_in_order(const Side& a, const Side& b) {
  std::set<TensorId> unique;
  for (const Side* side : {&a, &b}) {
    for (const auto& [id, shapes] : side->shapes) unique.insert(id);
  }
  std::vector<TensorId> names(unique.begin(), unique.end());
  std::ranges::sort(names, {}, [](TensorId id) { return std::pair(depth_of(id), dataflow_rank(id.stage)); });
  return names;
}

// Why a trace cannot vouch for all of its own steps; empty if it can.
std::string incompleteness(const Side& side, int last_layer) {
  const TraceHeader& header = side.trace.header();
  if (header.failure || header.events.empty() || header.events.back().step + 1 < header.steps ||
      header.events.back().inner)
    return side.label + " is partial: it ends before its last step";
  for (int n = 0; n < side.history.size(); ++n) {
    const auto reaches = [&](const auto& name) {
      return depth_of(name.first) >= last_layer && name.second[n];
    };
    if (side.history[n].kind == Node::eval && std::ranges::none_of(side.shapes, reaches)) {
      return fmt::format(
          "step {} of {} has no tensor of the last layer or after it, so a difference could pass",
          side.history[n].step, side.label);
    }
  }
  return {};
}

// The tokens of a generate step are its result, whether or not it has tensors.
std::optional<Finding> other_tokens(const TraceHeader& a, const TraceHeader& b) {
  auto next = a.events.begin();
  for (const Event& event : b.events) {
    if (event.op.kind != OpKind::generate) continue;
    const auto same = std::find_if(next, a.events.end(), [&](const Event& e) { return e.op == event.op; });
    if (same == a.events.end()) continue;
    next = same + 1;
    if (same->generated == event.generated) continue;
    const auto agreed = std::ranges::mismatch(event.generated, same->generated).in1 - event.generated.begin();
    return Finding{
        .step = event.step,
        .seq = event.op.seq,
        .cause = Cause::wrong_tokens,
        .message = fmt::format("generate gave other tokens than in A, after {} that agree", agreed)};
  }
  return std::nullopt;
}

class Differ {
 public:
  Differ(const Trace& a, const Trace& b, const DiffOptions& options)
      : a_(a, "A"), b_(b, "B"), alignment_(a_, b_), options_(options) {}

  Report run() && {
    const TraceHeader& header = b_.trace.header();
    result_ = {.name = header.scenario, .steps = header.steps, .moments = moments_of(header, b_.history)};
    Report report{.tensors = names_in_order(a_, b_)};
    for (const TensorId id : report.tensors) {
      if (a_.shapes.contains(id) && b_.shapes.contains(id)) compare_name(id);
    }
    std::ranges::stable_sort(result_.tensors, {}, &Measured::moment);
    result_.details = std::move(keeper_).take();
    conclude(report.tensors);
    report.scenarios.push_back(std::move(result_));
    return report;
  }

 private:
  struct Notable {
    Measured tensor;
    int64_t worst_row;
  };

  void compare_name(TensorId id) {
    poll_interrupt();
    PairedTensor pair(a_, b_, alignment_, id);
    std::optional<Notable> earliest, worst_pass;
    for (int n = 0; n < b_.history.size(); ++n) {
      if (!b_.shapes.at(id)[n]) continue;
      const int64_t width = pair.layout(n).width();
      DiffTally tally;
      try {
        const auto add = [&](const RowPair& row) {
          tally.add(row, width, options_.bound);
          if (id.stage == Stage::logits) add_impact(n, logit_shift(row, width));
        };
        if (!pair.visit(n, add)) continue;
      } catch (const PairedTensor::ShapeMismatch& shapes) {
        keep(Measured::of(n, id, Measured::diverged, NAN, {NAN, NAN, NAN, NAN}));
        if (Finding* first = new_first(n, id))
          first->message =
              fmt::format("the shape is {} in B, but {} in A", to_string(shapes.b), to_string(shapes.a));
        continue;
      }
      const Measured tensor = Measured::of(n, id, tally.diverged() ? Measured::diverged : Measured::pass,
                                           tally.score, tally.sums);
      keep(tensor);
      if (tally.diverged()) {
        if (!earliest) earliest = {tensor, tally.worst_row};
        if (Finding* first = new_first(n, id)) describe_values(*first, tally);
      } else if (tally.score > (worst_pass ? worst_pass->tensor.score : 0)) {
        worst_pass = {tensor, tally.worst_row};
      }
    }
    for (const auto& notable : {earliest, worst_pass}) {
      if (notable && options_.details) keeper_.offer(notable->tensor, [&] { return detail_of(*notable); });
    }
  }

  void keep(Measured tensor) {
    tensor.accumulated = tensor.relative_l2;  // nothing is replayed, so every error includes the earlier ones
    result_.tensors.push_back(tensor);
    result_.tapped[tensor.id] = true;
    ++result_.compared;
    if (tensor.status == Measured::diverged) {
      ++result_.diverged;
    } else if (tensor.score > (result_.worst ? result_.worst->value : 0)) {
      result_.worst = {tensor.id, tensor.score};
    }
  }

  // Names come in dataflow order, so only an earlier event displaces the first divergence.
  Finding* new_first(int n, TensorId id) {
    const Node& node = b_.history[n];
    if (result_.first && b_.history[*result_.first->moment].event <= node.event) return nullptr;
    result_.first = {
        .step = node.step, .seq = node.seq, .tensor = id, .during = result_.moments[n].during, .moment = n};
    for (const Measured& earlier : result_.tensors) {
      if (earlier.moment == n && earlier.id != id) result_.first->last_sound = earlier.id;
    }
    return &*result_.first;
  }

  void describe_values(Finding& finding, const DiffTally& tally) const {
    const bool finite = std::isfinite(tally.sums.max_abs);
    finding.score = tally.score;
    finding.cause = finite ? Cause::unexplained : Cause::non_finite;
    finding.message = fmt::format(
        "{} of {} values, {}", tally.beyond, tally.elements,
        finite ? "by up to " + three_digits(tally.sums.max_abs) : "with NaN or infinity among them");
    const std::string &a = a_.trace.header().fingerprint, &b = b_.trace.header().fingerprint;
    if (!a.empty() && !b.empty() && a != b) finding.message += "; the traces are of different checkpoints";
    const StageKind kind = kind_of(finding.tensor->stage);
    const char* noun = kind == StageKind::accumulated ? "head"
                       : kind == StageKind::window    ? "tap"
                                                      : "position";
    const auto [first, end] = tally.wrong_rows;
    finding.extent = end - first == 1 ? fmt::format("{} {}", noun, first)
                                      : fmt::format("{}s {} to {}", noun, first, end - 1);
  }

  void add_impact(int n, LogitShift shift) {
    Moment& moment = result_.moments[n];
    Impact& impact = result_.impact ? *result_.impact : result_.impact.emplace();
    if (!moment.kl) rows_of_moment_ = 0;
    const double same = shift.same_top ? 1 : 0;
    moment.kl = std::max(moment.kl.value_or(0), shift.kl);
    moment.top1 = moment.top1.value_or(0) + (same - moment.top1.value_or(0)) / ++rows_of_moment_;
    impact.max_kl = std::max(impact.max_kl, shift.kl);
    impact.top1_agreement += (same - impact.top1_agreement) / ++rows_of_logits_;
    if (!shift.same_top && !impact.first_changed_step) impact.first_changed_step = moment.step;
  }

  Detail detail_of(const Notable& notable) const {
    const int n = notable.tensor.moment;
    const TensorId id = notable.tensor.id;
    PairedTensor pair(a_, b_, alignment_, id);
    Detail detail = detail_around(pair, n, kind_of(id.stage), notable.worst_row, options_.bound);
    const Node& node = b_.history[n];
    const auto cache = [&](int at) {
      return at == kEmpty ? std::vector<double>() : b_.trace.read(b_.key(at, id)).view().values();
    };
    if (kind_of(id.stage) == StageKind::cache && node.kind == Node::eval &&
        (node.parent == kEmpty || b_.shapes.at(id)[node.parent]))
      detail.cache = cache_rows(cache(node.parent), cache(n), detail.width, {node.position, node.length()});
    return detail;
  }

  std::string doubt(const std::vector<TensorId>& names) const {
    if (result_.compared == 0) {
      return "the traces have nothing in common: " +
             (alignment_.unmatched.empty() ? "no tensor is in both" : alignment_.unmatched);
    }
    int last_layer = options_.layers - 1;
    for (const TensorId id : names) last_layer = std::max(last_layer, id.layer);
    for (const Side* side : {&a_, &b_}) {
      if (std::string why = incompleteness(*side, last_layer); !why.empty()) return why;
    }
    if (!alignment_.unmatched.empty()) return alignment_.unmatched;
    // Prefill and decode are different code, so each must be seen to the end.
    std::set<bool> reached;
    const auto decodes = [](const Node& node) { return node.rows() == 1; };
    for (const Measured& t : result_.tensors) {
      if (depth_of(t.id) > last_layer || t.id == TensorId{last_layer, Stage::output})
        reached.insert(decodes(b_.history[t.moment]));
    }
    for (const Node& node : b_.history.nodes()) {
      if (node.kind != Node::eval || reached.contains(decodes(node))) continue;
      return fmt::format(
          "no {} tensor from the last layer's output on is in both traces, so a difference could pass",
          decodes(node) ? "decode" : "prefill");
    }
    return {};
  }

  void conclude(const std::vector<TensorId>& names) {
    std::optional<Finding> control = other_tokens(a_.trace.header(), b_.trace.header());
    if (const auto& failure = b_.trace.header().failure; failure && !control)
      control = {
          .step = failure->step, .seq = failure->seq, .cause = failure->cause, .message = failure->message};
    if (control && (!result_.first || control->step < result_.first->step)) result_.first = control;
    if (!result_.first) result_.reason = doubt(names);
    result_.verdict = result_.first            ? Verdict::diverged
                      : result_.reason.empty() ? Verdict::pass
                                               : Verdict::inconclusive;
  }

  const Side a_, b_;
  const Alignment alignment_;
  DiffOptions options_;
  ScenarioResult result_;
  DetailKeeper keeper_;
  int rows_of_moment_ = 0, rows_of_logits_ = 0;
};

}  // namespace

Report diff_traces(const Trace& a, const Trace& b, const DiffOptions& options) {
  return Differ(a, b, options).run();
}

}  // namespace firstdiff
