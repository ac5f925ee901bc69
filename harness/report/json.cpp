#include "harness/report/json.h"

#include <nlohmann/json.hpp>

namespace firstdiff {
namespace {

using Json = nlohmann::ordered_json;

Json or_null(const std::string& text) { return text.empty() ? Json() : Json(text); }

Json first_of(const ScenarioResult* result) {
  return result && result->first ? to_json(result->name, *result->first) : Json();
}

Json impact_json(const std::optional<Impact>& impact) {
  if (!impact) return {};
  return {{"max_kl", impact->max_kl}, {"top1_agreement", impact->top1_agreement}};
}

Json span_json(const Finding& finding) {
  if (finding.untapped.empty()) return {};
  Json span{{"from", name_of(finding.untapped.front())}, {"to", name_of(*finding.tensor)}};
  for (const TensorId id : finding.next_taps) span["tap_next"].push_back(name_of(id));
  return span;
}

Json waivers_json(const Report& report) {
  Json all = Json::array();
  for (const Waiver& w : report.waivers) {
    all.push_back({{"layer", w.layer ? Json(*w.layer) : Json()},
                   {"stage", w.stage ? Json(name_of(*w.stage)) : Json()},
                   {"cause", w.cause ? Json(name_of(*w.cause)) : Json()},
                   {"reason", w.reason},
                   {"waived", report.waived(all.size())}});
  }
  return all;
}

Json worst_json(const std::optional<TensorFigure>& worst) {
  if (!worst) return {};
  return {{"tensor", name_of(worst->tensor)}, {"score", worst->value}};
}

}  // namespace

std::string json_text(const Json& json) {
  return json.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

Json to_json(const EngineFacts& engine) {
  return {{"name", engine.name},
          {"device", or_null(engine.device)},
          {"kernels", engine.kernels},
          {"precision", Json::parse(engine.precision)},
          {"conventions", engine.conventions},
          {"fault", or_null(engine.fault)}};
}

Json to_json(const std::string& scenario, const Finding& finding) {
  const auto& tensor = finding.tensor;
  Json candidates = Json::array();
  for (const Cause cause : finding.candidates) candidates.push_back(name_of(cause));
  return {{"scenario", scenario},
          {"step", finding.step},
          {"seq", finding.seq},
          {"layer", tensor && tensor->layer != kNoLayer ? Json(tensor->layer) : Json()},
          {"stage", tensor ? Json(name_of(tensor->stage)) : Json()},
          {"score", finding.score ? Json(*finding.score) : Json()},
          {"cause", name_of(finding.cause)},
          {"message", finding.message},
          {"candidates", candidates},
          {"extent", or_null(finding.extent)},
          {"span", span_json(finding)}};
}

std::string to_json_text(const Report& report) {
  Json scenarios = Json::array();
  for (const ScenarioResult& s : report.scenarios) {
    scenarios.push_back({{"name", s.name},
                         {"verdict", name_of(s.verdict)},
                         {"reason", or_null(s.reason)},
                         {"steps", s.steps},
                         {"compared", s.compared},
                         {"diverged", s.diverged},
                         {"tokens_checked", s.tokens},
                         {"first", first_of(&s)},
                         {"impact", impact_json(s.impact)},
                         {"worst_passing", worst_json(s.worst)}});
  }
  const Coverage coverage = report.coverage();
  Json sensitivity;
  if (const auto found = report.sensitivity()) {
    sensitivity = {{"typical", found->typical},
                   {"worst", found->worst.value},
                   {"worst_tensor", name_of(found->worst.tensor)}};
  }
  return json_text(
      {{"schema", "firstdiff-report/1"},
       {"verdict", name_of(report.verdict())},
       {"reason", or_null(report.reason())},
       {"compared", report.compared()},
       {"first", first_of(report.first_diverged())},
       {"impact", impact_json(report.impact())},
       {"worst_passing", worst_json(report.worst())},
       {"sensitivity", sensitivity},
       {"coverage",
        {{"tensors", coverage.tensors},
         {"tensors_tapped", coverage.tapped},
         {"tapped", coverage.everywhere},
         {"partly_tapped", coverage.partly},
         {"untapped", coverage.nowhere}}},
       {"waivers", waivers_json(report)},
       {"engine", to_json(report.engine)},
       {"model", {{"name", report.model}, {"family", report.family}, {"fingerprint", report.fingerprint}}},
       {"scenarios", scenarios}});
}

}  // namespace firstdiff
