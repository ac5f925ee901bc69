#include "harness/compare/diff.h"

#include <fmt/format.h>

#include <algorithm>
#include <climits>
#include <mutex>

#include "core/error.h"
#include "core/fingerprint.h"
#include "core/text.h"
#include "harness/compare/name_diff.h"
#include "harness/report/wording.h"
#include "harness/result/moment.h"
#include "harness/trace/dump_folder.h"
#include "reference/linalg/parallel.h"

namespace firstdiff {
namespace {

constexpr size_t kNamesAtOnce = 128;  // Their results are held until all have ended.

// A name that no schema explains is an activation if it always has a row for each token.
StageKind kind_from_shapes(const Side& a, const Side& b, TensorId id) {
  for (const Side* side : {&a, &b}) {
    const auto shapes = side->shapes.find(id);
    for (int n = 0; shapes != side->shapes.end() && n < side->history.size(); ++n) {
      if (!shapes->second[n]) continue;
      const Node& node = side->history[n];
      const Shape axes = without_ones(*shapes->second[n]);
      if (node.kind != Node::eval || (node.rows() > 1 && (axes.empty() || axes[0] != node.rows())))
        return StageKind::opaque;
    }
  }
  return StageKind::activation;
}

// The tensors that either trace has, in dataflow order, as far as the model or the traces themselves tell it.
std::vector<StageInfo> tensors_in_order(const Side& a, const Side& b, const Schema* of_model) {
  Schema schema = of_model ? *of_model : b.trace.header().schema;
  if (schema.all().empty()) schema = a.trace.header().schema;
  std::set<TensorId> names;
  for (const Side* side : {&a, &b}) {
    for (const auto& [id, shapes] : side->shapes) names.insert(id);
  }
  // The layers come first, so that any other name outside them is taken to follow them.
  for (const bool in_layers : {true, false}) {
    for (const TensorId id : names) {
      if ((id.layer != kNoLayer) == in_layers && !schema.find(id)) schema.insert(stage_as_sent(id, {1}));
    }
  }
  std::vector<StageInfo> tensors;
  for (const StageInfo& stage : schema.all()) {
    if (!names.contains(stage.id)) continue;
    tensors.push_back(stage);
    if (stage.kind == StageKind::opaque) tensors.back().kind = kind_from_shapes(a, b, stage.id);
  }
  return tensors;
}

// The schema of a model that was not known has only the layers that the engine showed, and no names for them.
int known_layers(const Side& side) {
  const Schema& schema = side.trace.header().schema;
  return schema.layers() > 0 && !schema.layer_names()[0].empty() ? schema.layers() : 0;
}

// A dump's names are free only while nothing says what the model is.
void require_known_names(const Side& dump, const Side& other) {
  if (!dump.trace.header().schema.all().empty() || known_layers(other) == 0) return;
  for (const auto& [id, shapes] : dump.shapes) {
    try {
      if (!is_common(id.stage)) stage_named(name_of(id), other.trace.header().schema);
    } catch (const InputError& error) {
      throw InputError(dump.trace.file(), error.what());
    }
  }
}

// How far through the model a step's tensors go.
enum class Reach { short_of_the_end, last_output, final_norm, logits };

Reach reach_of(TensorId id, int last_layer) {
  if (id.stage == Stage::logits) return Reach::logits;
  if (id.stage == Stage::final_norm) return Reach::final_norm;
  return id == TensorId{last_layer, Stage::output} ? Reach::last_output : Reach::short_of_the_end;
}

// By node: whether it is a piece of a prompt that another piece continues. Engines skip the head for those.
std::vector<bool> continued_pieces(const Side& side) {
  std::vector<bool> continued(side.history.size());
  for (const Node& node : side.history.nodes()) {
    if (node.kind != Node::eval) continue;
    int before = node.parent;
    while (before != kEmpty && side.history[before].kind == Node::copy) before = side.history[before].parent;
    if (before == kEmpty) continue;
    continued[before] =
        side.history[before].rows() > 1 || side.trace.header().events[side.history[before].event].inner;
  }
  return continued;
}

// Why a trace cannot vouch for all of its own steps; empty if it can.
std::string incompleteness(const Side& side, int last_layer) {
  if (side.trace.header().is_partial()) return side.label + " is partial: it ends before its last step";
  std::vector<Reach> reaches(side.history.size());
  Reach furthest = Reach::last_output;
  for (const auto& [id, shapes] : side.shapes) {
    for (int n = 0; n < side.history.size(); ++n) {
      if (shapes[n]) reaches[n] = std::max(reaches[n], reach_of(id, last_layer));
      furthest = std::max(furthest, reaches[n]);
    }
  }
  const std::vector<bool> continued = continued_pieces(side);
  for (int n = 0; n < side.history.size(); ++n) {
    if (side.history[n].kind != Node::eval || reaches[n] >= (continued[n] ? Reach::last_output : furthest))
      continue;
    return fmt::format("step {} of {} {}, so a difference could pass", side.history[n].step, side.label,
                       reaches[n] == Reach::short_of_the_end
                           ? "has no tensor from the last layer's output on"
                           : fmt::format("stops before the {} that its other steps have",
                                         furthest == Reach::logits ? "logits" : "final_norm"));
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
  Differ(const Side& a, const Side& b, const DiffOptions& options)
      : a_(a), b_(b), alignment_(a_, b_), options_(options) {}

  Report run() && {
    const TraceHeader& header = b_.trace.header();
    result_ = {.name = header.scenario, .steps = header.steps, .moments = moments_of(header, b_.history)};
    const std::vector<StageInfo> tensors = tensors_in_order(a_, b_, options_.schema);
    Report report{.mixers = header.schema.layer_names()};
    for (const StageInfo& stage : tensors) {
      report.tensors.push_back(stage.id);
      if (stage.is_state()) report.states[stage.id.stage] = stage.kind;
      if (stage.chosen > 0) report.has_choices = true;
    }
    compare_names(tensors);
    std::ranges::stable_sort(result_.tensors, {}, &Measured::moment);
    result_.details = std::move(keeper_).take();
    conclude(report.tensors);
    report.scenarios.push_back(std::move(result_));
    return report;
  }

 private:
  void compare_names(std::vector<StageInfo> names) {
    std::erase_if(names,
                  [&](const StageInfo& s) { return !a_.shapes.contains(s.id) || !b_.shapes.contains(s.id); });
    std::mutex mutex;
    size_t begun = 0;
    for (size_t first = 0; first < names.size(); first += kNamesAtOnce) {
      std::vector<NameDiff> batch(std::min(kNamesAtOnce, names.size() - first));
      // The logits come last and take longest.
      reference::parallel_for(std::ssize(batch), [&](int64_t from_end) {
        const size_t i = batch.size() - 1 - from_end;
        if (options_.progress) {
          const std::lock_guard lock(mutex);
          options_.progress(fmt::format("comparing {}, name {} of {}", name_of(names[first + i].id), ++begun,
                                        names.size()));
        }
        batch[i] = NameDiff::of(a_, b_, alignment_, names[first + i], options_);
      });
      for (size_t i = 0; i < batch.size(); ++i) add(names[first + i], batch[i]);
    }
  }

  void add(const StageInfo& stage, const NameDiff& name) {
    const TensorId id = stage.id;
    if (!name.tensors.empty()) result_.tapped[id] = true;
    for (const Measured& tensor : name.tensors) keep(tensor);
    for (const auto& each : name.details) keeper_.offer(each.first, [&] { return each.second; });
    ImpactTally tally(result_.moments);
    for (const auto& [node, shift] : name.shifts) tally.add(node, shift);
    if (tally.impact()) result_.impact = tally.impact();
    if (Finding* first = name.first ? new_first(name.first->node, id) : nullptr)
      std::visit([&](const auto& how) { describe(*first, stage.kind, how); }, name.first->how);
  }

  void keep(Measured tensor) {
    tensor.accumulated = tensor.relative_l2;  // nothing is replayed, so every error includes the earlier ones
    result_.tensors.push_back(tensor);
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
    result_.first = {.step = node.step,
                     .seq = node.seq,
                     .tensor = id,
                     .cause = Cause::undiagnosed,
                     .during = result_.moments[n].during,
                     .moment = n};
    for (const Measured& earlier : result_.tensors) {
      if (earlier.moment == n && earlier.id != id) result_.first->last_sound = earlier.id;
    }
    return &*result_.first;
  }

  static void describe(Finding& finding, StageKind, const PairedTensor::ShapeMismatch& shapes) {
    finding.message =
        fmt::format("the shape is {} in B, but {} in A", to_string(shapes.b), to_string(shapes.a));
  }

  void describe(Finding& finding, StageKind kind, const DiffTally& tally) const {
    const bool finite = std::isfinite(tally.sums.max_abs);
    finding.score = tally.score;
    if (!finite) finding.cause = Cause::non_finite;
    finding.message = fmt::format(
        "{} of {}, {}", tally.beyond, counted(tally.elements, "value"),
        finite ? "by up to " + three_digits(tally.sums.max_abs) : "with NaN or infinity among them");
    const std::string &a = a_.trace.header().fingerprint, &b = b_.trace.header().fingerprint;
    if (!same_model(a, b)) finding.message += "; the traces are of different checkpoints";
    const char* noun = kind == StageKind::accumulated ? "head"
                       : kind == StageKind::window    ? "tap"
                       : kind == StageKind::opaque    ? "row"
                                                      : "position";
    const auto [first, end] = tally.wrong_rows;
    finding.extent = end - first == 1 ? fmt::format("{} {}", noun, first)
                                      : fmt::format("{}s {} to {}", noun, first, end - 1);
  }

  std::string doubt(const std::vector<TensorId>& names) const {
    if (result_.compared == 0) {
      return "the traces have nothing in common: " +
             (alignment_.unmatched.empty() ? "no tensor is in both" : alignment_.unmatched);
    }
    int last_layer = layers_ - 1;
    for (const TensorId id : names) last_layer = std::max(last_layer, id.layer);
    for (const Side* side : {&a_, &b_}) {
      if (std::string why = incompleteness(*side, last_layer); !why.empty()) return why;
    }
    if (!alignment_.unmatched.empty()) return alignment_.unmatched;
    if (std::string why = uncompared_end(last_layer); !why.empty()) return why;
    const std::string& unrepeated = b_.trace.header().second_run.doubt;
    return unrepeated.empty() ? "" : "in B, " + unrepeated;
  }

  // Each trace may reach the end of the model by tensors that the other lacks.
  std::string uncompared_end(int last_layer) const {
    const auto decodes = [](const Node& node) { return node.rows() == 1; };
    std::set<int> nodes;
    std::set<bool> phases;
    for (const Measured& t : result_.tensors) {
      if (reach_of(t.id, last_layer) == Reach::short_of_the_end) continue;
      nodes.insert(t.moment);
      phases.insert(decodes(b_.history[t.moment]));
    }
    for (int n = 0; n < b_.history.size(); ++n) {
      const Node& node = b_.history[n];
      if (node.kind != Node::eval || nodes.contains(n)) continue;
      // Where B splits a piece of A's, A has no logits for the first part. Those of the last part depend on
      // it, but cannot vouch for a phase, since prefill and decode are different code.
      const Overlap& last = alignment_.overlaps[n].back();
      if (last.a_row + last.rows < a_.history[last.a_node].rows() && phases.contains(decodes(node))) continue;
      return fmt::format(
          "in step {}, no {} tensor from the last layer's output on is in both traces, so a difference could "
          "pass",
          node.step, decodes(node) ? "decode" : "prefill");
    }
    return {};
  }

  std::string uncompared_head() const {
    if (result_.tapped.contains({kNoLayer, Stage::logits})) {
      std::set<int> with_logits;
      for (const Measured& t : result_.tensors) {
        if (t.id.stage == Stage::logits) with_logits.insert(t.moment);
      }
      for (int n = 0; n < b_.history.size(); ++n) {
        if (b_.history[n].kind == Node::eval && !with_logits.contains(n))
          return fmt::format("the head was not compared in every step: step {} has no logits in both traces",
                             b_.history[n].step);
      }
      return {};
    }
    const char* part = result_.tapped.contains({kNoLayer, Stage::final_norm}) ? "the head was"
                       : layers_ > 0 ? "the final norm and the head were"
                                     : "the final norm, the head and any later layer were";
    return fmt::format("{} not compared, since no logits are in both traces", part);
  }

  void conclude(const std::vector<TensorId>& names) {
    std::optional<Finding> control = other_tokens(a_.trace.header(), b_.trace.header());
    for (const auto& failure : {b_.trace.header().failure, b_.trace.header().second_run.failure}) {
      if (!failure || control) continue;
      control = {
          .step = failure->step, .seq = failure->seq, .cause = failure->cause, .message = failure->message};
    }
    if (control && (!result_.first || control->step < result_.first->step)) result_.first = control;
    if (!result_.first) result_.reason = doubt(names);
    result_.unchecked = uncompared_head();
    result_.verdict = result_.first            ? Verdict::diverged
                      : result_.reason.empty() ? Verdict::pass
                                               : Verdict::inconclusive;
  }

  const Side &a_, &b_;
  const Alignment alignment_;
  DiffOptions options_;
  // Of the model; 0 if nothing says.
  const int layers_ =
      std::max({options_.schema ? options_.schema->layers() : 0, known_layers(a_), known_layers(b_)});
  ScenarioResult result_;
  DetailKeeper keeper_;
};

}  // namespace

std::array<std::unique_ptr<Trace>, 2> open_both(const std::filesystem::path& a,
                                                const std::filesystem::path& b, const MappedModel& model) {
  const std::array openings{start_opening(a, model), start_opening(b, model)};
  std::array<std::unique_ptr<Trace>, 2> traces;
  // A PyTorch source is traced on the thread that runs the job.
  if (model.rotary) return {openings[0](), openings[1]()};
  reference::parallel_for(2, [&](int64_t i) { traces[i] = openings[i](); });
  return traces;
}

Report diff_traces(const Trace& a, const Trace& b, const DiffOptions& options) {
  Report report;
  reference::with_threads([&] {
    std::array<std::unique_ptr<Side>, 2> sides;
    reference::parallel_for(
        2, [&](int64_t i) { sides[i] = std::make_unique<Side>(i == 0 ? a : b, i == 0 ? "A" : "B"); });
    require_known_names(*sides[0], *sides[1]);
    require_known_names(*sides[1], *sides[0]);
    report = Differ(*sides[0], *sides[1], options).run();
  });
  return report;
}

}  // namespace firstdiff
