// From a trace to a verdict.
#pragma once

#include "harness/jobs/part_choice.h"
#include "harness/result/report.h"
#include "harness/trace/trace.h"
#include "reference/reference.h"

namespace firstdiff {

class Evidence;
struct Judgement;

constexpr size_t kMostListed = 100;  // of a result's divergences
constexpr const char* kNoKlOfPart =
    "--max-kl needs the reference's own run from the first token, so it cannot go with a part of a trace";

inline bool is_named(Cause cause) { return cause != Cause::unexplained && cause != Cause::undiagnosed; }

struct CheckOptions {
  bool impact = true;  // without it, nothing is worked out but the verdict and the first divergence
  std::optional<double> max_kl;
  bool no_conventions = false;           // ignore those that the engine declares
  std::vector<std::string> conventions;  // declared by the user
  std::vector<Waiver> waivers;
  Progress progress;
  // Sees the result while the judge's own findings are still at hand, and may add to it.
  std::function<void(const Evidence&, const Judgement&, ScenarioResult&)> review;
  PartChoice part;  // a part has no impact
  Progress note;    // is told if a part is slow to reach
};

// The reference's own trace of the same events goes to `reference`, if given, unless only a part is judged.
ScenarioResult check_trace(const Reference& model, const Trace& trace, const CheckOptions& options = {},
                           TraceSink* reference = nullptr);

// A report with no scenarios yet. `name` is the model as the user gave it.
Report start_report(const std::string& name, const ModelFacts& model, const CheckOptions& options);
Report start_report(const std::string& name, const Reference& model, const CheckOptions& options);
EngineFacts engine_facts(const TraceHeader& header, const std::string& fault = {});
// The same for a trace that is judged, with the conventions that are in force. `origin` is where it comes
// from.
EngineFacts engine_facts(const ModelFacts& model, const TraceHeader& header, const std::string& origin,
                         const CheckOptions& options, const std::string& fault = {});

// The earliest of a trace's control failures that shows without judging any tensor.
std::optional<Finding> control_failure(const TraceHeader& header, const History& history);

// Where a tensor is, in words; the cause is left open.
Finding locate(const ModelFacts& model, const TraceHeader& header, const Node& node, TensorId id);

}  // namespace firstdiff
