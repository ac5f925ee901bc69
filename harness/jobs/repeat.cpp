#include "harness/jobs/repeat.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>

#include "harness/jobs/check.h"
#include "harness/judge/evidence.h"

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
  return differing == 0 ? "" : fmt::format("{} of its {} values differ", differing, a.bytes.size() / size);
}

}  // namespace

void compare_repeat(const Model& model, const Trace& once, const Trace& again, Scenario::Repeat how,
                    ScenarioResult& result) {
  const bool taps_off = how == Scenario::Repeat::taps_off;
  const std::string when = taps_off ? "in a second run with taps off" : "in a second run of the same steps";
  const Evidence evidence(model, once), second(model, again);
  const auto order = [&](const Finding& f) {
    return std::pair(f.step, f.tensor ? evidence.table.order(*f.tensor) : INT32_MAX);
  };
  const auto report = [&](const Finding& finding) {
    if (result.first && order(*result.first) < order(finding)) return;
    result.first = finding;
    result.verdict = Verdict::diverged;
    result.reason.clear();
  };

  int compared = 0;
  for (const StageInfo& stage : evidence.table.all()) {
    if (taps_off && stage.id.stage != Stage::logits) continue;
    for (int n = 0; n < evidence.history().size(); ++n) {
      const TensorKey key = evidence.key(n, stage.id);
      if (!once.has(key) || key.event >= std::ssize(again.header().events)) continue;
      ++compared;
      const std::string differs =
          again.has(key) ? difference(once.read(key), again.read(key), stage) : "it is missing";
      if (differs.empty()) continue;
      Finding finding = locate(model, once.header(), evidence.history()[n], stage.id);
      finding.cause = Cause::nondeterministic;
      finding.message = fmt::format("{} is not the same {}: {}", name_of(stage.id.stage), when, differs);
      report(finding);
      break;
    }
  }
  if (auto failure = control_failure(again.header(), second.history())) {
    failure->message += ", " + when;
    report(*failure);
  }
  if (compared == 0 && result.verdict == Verdict::pass) {
    result.verdict = Verdict::inconclusive;
    result.reason = "the engine sends no logits, so its two runs could not be compared";
  }
}

}  // namespace firstdiff
