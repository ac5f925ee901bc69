#include "harness/report/json.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "core/interrupt.h"
#include "harness/report/part_text.h"

namespace firstdiff {
namespace {

using Json = nlohmann::ordered_json;

Json or_null(const std::string& text) { return text.empty() ? Json() : Json(text); }

Json finding_json(const Report& report, const ScenarioResult& result, const Finding& finding) {
  Json json = to_json(result.name, finding);
  json["formula"] = or_null(formula_of(report, finding.tensor));
  json["follows_omitted"] = may_follow_unjudged(result, finding);
  return json;
}

Json first_of(const Report& report, const ScenarioResult* result) {
  return result && result->first ? finding_json(report, *result, *result->first) : Json();
}

Json regions_json(const JudgedPart& part, const CellsByBlock& cells) {
  const auto first_and_last = [](Ranges::Run run) {
    return run.second > run.first ? Json::array({run.first, run.second - 1}) : Json();
  };
  Json all = Json::array();
  for (const Region& region : part.regions(cells)) {
    Json layers = Json::array(), rows = Json::array();
    for (int layer = 0; layer < part.layers(); ++layer) {
      if (region.blocks.contains(layer + 1)) layers.push_back(layer);
    }
    for (const StepRun& run : region.runs)
      rows.push_back({{"seq", run.seq},
                      {"steps", first_and_last(run.steps)},
                      {"positions", first_and_last(run.positions)}});
    all.push_back({{"embed", region.blocks.contains(0)},
                   {"layers", layers},
                   {"head", region.blocks.contains(part.layers() + 1)},
                   {"rows", rows}});
  }
  return all;
}

Json part_json(const ScenarioResult* result) {
  if (!result || !result->part) return {};
  const JudgedPart& part = *result->part;
  return {{"scenario", result->name},
          {"judged", regions_json(part, part.judged)},
          {"omitted", regions_json(part, part.omitted())},
          {"share", or_null(part.share)},
          {"merged", part.reports},
          {"slow", or_null(part.replayed)}};
}

const ScenarioResult* scenario_for_part(const Report& report) {
  if (const ScenarioResult* diverged = report.first_diverged()) return diverged;
  const auto found =
      std::ranges::find_if(report.scenarios, [](const ScenarioResult& s) { return s.part.has_value(); });
  return found == report.scenarios.end() ? nullptr : &*found;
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

Json token_check_json(const std::optional<TokenCheck>& check) {
  if (!check) return {};
  return {{"tokens", check->tokens},
          {"differs_at", check->differs_at ? Json(*check->differs_at) : Json()},
          {"pieces", or_null(check->pieces)}};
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
          {"tapped_at", or_null(finding.tapped_at)},
          {"last_sound", finding.last_sound ? Json(name_of(*finding.last_sound)) : Json()},
          {"last_sound_at", or_null(finding.last_sound_at)},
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
    for (const Finding* finding : divergences_of(s)) divergences.push_back(finding_json(report, s, *finding));
    scenarios.push_back({{"name", s.name},
                         {"verdict", name_of(s.verdict)},
                         {"reason", or_null(s.reason)},
                         {"remark", or_null(s.remark)},
                         {"steps", s.steps},
                         {"compared", s.compared},
                         {"diverged", s.diverged},
                         {"tokens_checked", s.tokens},
                         {"first", first_of(report, &s)},
                         {"impact", impact_json(s.impact)},
                         {"worst_passing", worst_json(s.worst)},
                         {"part", part_json(&s)}});
  }
  const Coverage coverage = report.coverage();
  Json sensitivity;
  if (const auto found = report.sensitivity()) {
    sensitivity = {{"typical", found->typical},
                   {"worst", found->worst.value},
                   {"worst_tensor", name_of(found->worst.tensor)}};
  }
  Json versions = Json::object();
  for (const auto& [name, version] : report.versions) versions[name] = version;
  std::string text = json_text({{"schema", "firstdiff-report/1"},
                                {"versions", versions},
                                {"verdict", name_of(report.verdict())},
                                {"reason", or_null(report.reason())},
                                {"compared", report.compared()},
                                {"first", first_of(report, report.first_diverged())},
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
                                {"part", part_json(scenario_for_part(report))},
                                {"conventions", conventions_json(report)},
                                {"waivers", waivers_json(report)},
                                {"engine", to_json(report.engine)},
                                {"model",
                                 {{"name", or_null(report.model)},
                                  {"family", or_null(report.family)},
                                  {"revision", or_null(report.revision)},
                                  {"fingerprint", or_null(report.fingerprint)}}},
                                {"reference", or_null(report.reference)},
                                {"baseline", baseline_json(report.baseline)},
                                {"command", or_null(report.command)},
                                {"prompt", or_null(report.prompt)},
                                {"token_check", token_check_json(report.token_check)},
                                {"scenarios", scenarios},
                                {"divergences", divergences},
                                {"replay", nullptr},
                                {"timeline", nullptr},
                                {"tensors", nullptr}});
  if (tensors > most_tensors) return text;
  text.resize(text.rfind("\"replay\""));
  const ScenarioResult* diverged = report.first_diverged();
  const bool has_replay = diverged && !diverged->replay.empty();
  text += fmt::format("\"replay\": {},\n  {}", has_replay ? dumped(Json::parse(diverged->replay)) : "null",
                      long_lists(report));
  if (!report.merge_state.empty()) text += ",\n  \"merge\": " + report.merge_state;
  return text + "\n}\n";
}

}  // namespace firstdiff
