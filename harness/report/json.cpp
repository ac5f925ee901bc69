#include "harness/report/json.h"

#include <fmt/format.h>

#include <array>
#include <nlohmann/json.hpp>

#include "core/interrupt.h"
#include "harness/report/wording.h"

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
                   {"max_error", w.bound() ? Json(*w.bound()) : Json()},
                   {"waived", report.waived(all.size()).count},
                   {"largest_error", report.waived(all.size()).largest_error}});
  }
  return all;
}

Json conventions_json(const Report& report) {
  Json all = Json::array();
  for (const auto& [name, effect] : report.conventions()) {
    all.push_back({{"name", name}, {"effect", effect ? Json(*effect) : Json()}});
  }
  return all;
}

Json worst_json(const std::optional<TensorFigure>& worst) {
  if (!worst) return {};
  return {{"tensor", name_of(worst->tensor)}, {"score", worst->value}};
}

Json baseline_json(const std::optional<Baseline>& baseline) {
  if (!baseline) return {};
  return {{"a", baseline->path},
          {"b", baseline->other_path},
          {"engine", to_json(baseline->engine)},
          {"atol", baseline->atol},
          {"rtol", baseline->rtol}};
}

// Escaping all that is not ASCII keeps the controls from U+007F to U+009F off a terminal.
std::string dumped(const Json& json, int indent = -1) {
  return json.dump(indent, ' ', true, Json::error_handler_t::replace);
}

template <class Real>
std::string json_number(std::optional<Real> value) {
  return value && std::isfinite(*value) ? fmt::format("{}", *value) : "null";
}

// The two long lists are written as text, one item a line: as a tree they would take a gigabyte.
std::string long_lists(const Report& report) {
  constexpr std::array kStatuses{"pass", "diverged", "waived"};
  std::string timeline, tensors;
  const auto next_item = [](std::string& list) {
    return std::back_inserter(list += list.empty() ? "\n    " : ",\n    ");
  };
  size_t earlier = 0;
  for (const ScenarioResult& s : report.scenarios) {
    const std::string name = dumped(s.name);
    for (const Moment& m : s.moments) {
      fmt::format_to(
          next_item(timeline),
          R"({{"scenario":{},"step":{},"seq":{},"position":{},"tokens":{},"during":{},"kl":{},"top1_agreement":{}}})",
          name, m.step, m.seq, m.position, dumped(m.tokens), dumped(m.during), json_number(m.kl),
          json_number(m.top1));
    }
    for (const Measured& t : s.tensors) {
      poll_interrupt();
      const Moment& m = s.moments.at(t.moment);
      fmt::format_to(next_item(tensors),
                     R"({{"scenario":{},"at":{},"step":{},"seq":{},"layer":{},"stage":"{}","status":"{}",)"
                     R"("score":{},"max_abs":{},"relative_l2":{},"cosine":{},"accumulated":{}}})",
                     name, earlier + t.moment, m.step, m.seq,
                     t.id.layer == kNoLayer ? "null" : std::to_string(t.id.layer), name_of(t.id.stage),
                     kStatuses.at(t.status), json_number<float>(t.score), json_number<float>(t.max_abs),
                     json_number<float>(t.relative_l2), json_number<double>(1.0 - t.cosine_gap),
                     json_number(t.accumulated));
    }
    earlier += s.moments.size();
  }
  return fmt::format("\"timeline\": [{}\n  ],\n  \"tensors\": [{}\n  ]", timeline, tensors);
}

}  // namespace

std::string json_text(const Json& json) { return dumped(json, 2) + "\n"; }

Json to_json(const EngineFacts& engine) {
  return {{"name", engine.name},
          {"device", or_null(engine.device)},
          {"kernels", engine.kernels},
          {"precision", Json::parse(engine.precision)},
          {"conventions", engine.conventions},
          {"fault", or_null(engine.fault)},
          {"ranks", {{"tp_size", engine.tensor_ranks}, {"pp_size", engine.pipeline_stages}}}};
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
          {"sites", finding.sites},
          {"source", or_null(finding.source)},
          {"extent", or_null(finding.extent)},
          {"span", span_json(finding)},
          {"unseen", or_null(finding.unseen)},
          {"layers", finding.layers},
          {"ranks", finding.ranks},
          {"mapping", finding.mapping.empty() ? Json() : Json::parse(finding.mapping)}};
}

std::string to_json_text(const Report& report, size_t most_tensors) {
  Json scenarios = Json::array(), divergences = Json::array();
  size_t tensors = 0;
  for (const ScenarioResult& s : report.scenarios) {
    tensors += s.tensors.size();
    for (const Finding* finding : divergences_of(s)) divergences.push_back(to_json(s.name, *finding));
    scenarios.push_back({{"name", s.name},
                         {"verdict", name_of(s.verdict)},
                         {"reason", or_null(s.reason)},
                         {"remark", or_null(s.remark)},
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
  std::string text = json_text({{"schema", "firstdiff-report/1"},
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
                                {"unchecked", or_null(report.unchecked())},
                                {"conventions", conventions_json(report)},
                                {"waivers", waivers_json(report)},
                                {"engine", to_json(report.engine)},
                                {"model",
                                 {{"name", or_null(report.model)},
                                  {"family", or_null(report.family)},
                                  {"fingerprint", or_null(report.fingerprint)}}},
                                {"reference", or_null(report.reference)},
                                {"baseline", baseline_json(report.baseline)},
                                {"command", or_null(report.command)},
                                {"prompt", or_null(report.prompt)},
                                {"scenarios", scenarios},
                                {"divergences", divergences},
                                {"timeline", nullptr},
                                {"tensors", nullptr}});
  if (tensors > most_tensors) return text;
  text.resize(text.rfind("\"timeline\""));
  return text + long_lists(report) + "\n}\n";
}

}  // namespace firstdiff
