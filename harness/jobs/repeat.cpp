#include "harness/jobs/repeat.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>

#include "core/text.h"
#include "harness/jobs/check.h"

namespace firstdiff {
namespace {

// How the second differs from the first; empty if it does not.
std::string difference(Tensor a, Tensor b, const StageInfo& stage) {
  if (stage.id.stage == Stage::logits && a.dtype == b.dtype &&
      a.bytes.size() != b.bytes.size()) {  // one has only the last row
    for (Tensor* each : {&a, &b})
      each->bytes.erase(each->bytes.begin(), each->bytes.end() - byte_size(a.dtype, stage.width()));
  }
  if (a.dtype != b.dtype || a.bytes.size() != b.bytes.size()) return "its type or shape differs";
  const auto size = static_cast<size_t>(byte_size(a.dtype, 1));
  size_t differing = 0;
  for (size_t at = 0; at < a.bytes.size(); at += size)
    differing += std::memcmp(&a.bytes[at], &b.bytes[at], size) != 0 ? 1 : 0;
  return differing == 0 ? ""
                        : fmt::format("{} of its {} values {}", differing, a.bytes.size() / size,
                                      differing == 1 ? "differs" : "differ");
}

std::pair<int, int> order_of(const Schema& table, int step, std::optional<TensorId> tensor) {
  return {step, tensor ? table.order(*tensor) : INT32_MAX};
}

// With a node for every sequence in use at every event.
History history_of(int vocab, const TraceHeader& header) {
  History history(vocab, [](int, int) { return true; });
  for (const Event& event : header.events) history.add(event);
  return history;
}

}  // namespace

SecondRun compare_runs(int vocab, const Trace& once, const Trace& again, Scenario::Repeat how) {
  const bool taps_off = how == Scenario::Repeat::taps_off;
  const std::string when = taps_off ? "in a second run with taps off" : "in a second run of the same steps";
  const Schema& schema = once.header().schema;
  const History history = history_of(vocab, once.header());
  SecondRun earliest;
  const auto offer = [&](Failure failure, std::optional<TensorId> tensor, int event) {
    if (!earliest.failure ||
        order_of(schema, failure.step, tensor) < order_of(schema, earliest.failure->step, earliest.tensor))
      earliest = {std::move(failure), tensor, event};
  };

  int compared = 0;
  for (const StageInfo& stage : schema.all()) {
    if (taps_off && stage.id.stage != Stage::logits) continue;
    for (int n = 0; n < history.size(); ++n) {
      const TensorKey key{history[n].event, history[n].seq, stage.id};
      if (!once.has(key) || key.event >= std::ssize(again.header().events)) continue;
      ++compared;
      const std::string differs =
          again.has(key) ? difference(once.read(key), again.read(key), stage) : "it is missing";
      if (differs.empty()) continue;
      offer({history[n].step, key.seq, Cause::nondeterministic,
             fmt::format("{} is not the same {}: {}", name_of(stage.id.stage), when, differs)},
            stage.id, key.event);
      break;
    }
  }
  if (const auto failure = control_failure(again.header(), history_of(vocab, again.header())))
    offer({failure->step, failure->seq, failure->cause, failure->message + ", " + when}, std::nullopt, 0);
  if (compared == 0) earliest.doubt = "the engine sends no logits, so its two runs could not be compared";
  return earliest;
}

std::optional<Finding> second_run_finding(const ModelFacts& model, const TraceHeader& header) {
  const auto& [failure, tensor, event, doubt] = header.second_run;
  if (!failure) return std::nullopt;
  Finding finding{.step = failure->step, .seq = failure->seq};
  if (tensor && (model.is_known() ? model.schema : header.schema).find(*tensor)) {
    const History history = history_of(model.vocab, header);
    for (const Node& node : history.nodes()) {
      if (node.event == event && node.seq == failure->seq) finding = locate(model, header, node, *tensor);
    }
  }
  finding.cause = failure->cause;
  finding.message = failure->message;
  return finding;
}

void weigh_second_run(const ModelFacts& model, const TraceHeader& header, ScenarioResult& result) {
  if (const auto finding = second_run_finding(model, header)) {
    const Schema& table = model.schema;
    if (result.first && order_of(table, result.first->step, result.first->tensor) <
                            order_of(table, finding->step, finding->tensor))
      return;
    result.first = finding;
    result.verdict = Verdict::diverged;
    result.reason.clear();
  } else if (!header.second_run.doubt.empty() && result.verdict == Verdict::pass) {
    result.verdict = Verdict::inconclusive;
    result.reason = header.second_run.doubt;
  }
}

}  // namespace firstdiff
