// From a trace to a verdict.
#pragma once

#include "harness/result/report.h"
#include "harness/trace/trace.h"
#include "reference/reference.h"

namespace firstdiff {

class Evidence;
struct Judgement;

struct CheckOptions {
  bool impact = true;  // without it, nothing is worked out but the verdict and the first divergence
  std::optional<double> max_kl;
  bool no_conventions = false;           // ignore those that the engine declares
  std::vector<std::string> conventions;  // declared by the user
  std::vector<Waiver> waivers;
  Progress progress;
  // Sees the result while the judge's own findings are still at hand, and may add to it.
  std::function<void(const Evidence&, const Judgement&, ScenarioResult&)> review;
};

// The reference's own trace of the same events goes to `reference`, if given.
ScenarioResult check_trace(const Reference& model, const Trace& trace, const CheckOptions& options = {},
                           TraceSink* reference = nullptr);

// A report with no scenarios yet. `name` is the model as the user gave it.
Report start_report(const std::string& name, const ModelFacts& model, const CheckOptions& options);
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
