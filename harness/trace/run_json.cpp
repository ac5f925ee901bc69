#include "harness/trace/run_json.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/formats/limits.h"
#include "core/json.h"
#include "harness/scenario/op_json.h"
#include "harness/trace/conventions.h"

namespace firstdiff {

using nlohmann::json;

namespace {

json failure_json(const Failure& failure) {
  return {{"step", failure.step},
          {"seq", failure.seq},
          {"cause", name_of(failure.cause)},
          {"message", failure.message}};
}

std::optional<Failure> failure_in(const json& object, const std::string& origin) {
  if (!object.contains("failure")) return std::nullopt;
  const json& failure = object["failure"];
  return Failure{count_at(failure, "step", origin), count_at(failure, "seq", origin),
                 parse_cause(text_at(failure, "cause", origin)).value_or(Cause::engine_error),
                 text_at(failure, "message", origin)};
}

json second_run_json(const SecondRun& second) {
  json object = json::object();
  if (second.failure) object["failure"] = failure_json(*second.failure);
  if (second.tensor) object.update({{"tensor", name_of(*second.tensor)}, {"event", second.event}});
  if (!second.doubt.empty()) object["doubt"] = second.doubt;
  return object;
}

SecondRun second_run_in(const json& run, const std::string& scenario, const std::string& origin) {
  SecondRun second;
  if (!run.contains("second_run")) {
    if (scenario == "repeat" || scenario == "taps-off")
      second.doubt = "the scenario compares two runs, but the trace tells of only one; record it again";
    return second;
  }
  const json& object = run["second_run"];
  second.failure = failure_in(object, origin);
  if (object.contains("tensor")) {
    second.tensor = parse_tensor_name(text_at(object, "tensor", origin));
    second.event = count_at(object, "event", origin);
  }
  if (object.contains("doubt")) second.doubt = text_at(object, "doubt", origin);
  return second;
}

}  // namespace

std::string run_to_json_text(const TraceHeader& header) {
  json run{{"conventions", header.conventions}, {"steps", header.steps}, {"events", json::array()}};
  for (const Event& event : header.events)
    run["events"].push_back({{"step", event.step}, {"inner", event.inner}, {"did", event_to_json(event)}});
  if (header.failure) run["failure"] = failure_json(*header.failure);
  run["second_run"] = second_run_json(header.second_run);
  if (!header.kept_steps.empty()) run["kept_steps"] = header.kept_steps.text();
  for (const auto& [from, place] : header.taps.changes())
    run["taps"].push_back({{"tensor", name_of(from.first)}, {"event", from.second}, {"at", place}});
  return run.dump(-1, ' ', false, json::error_handler_t::replace);
}

void parse_run(std::string_view text, const std::string& origin, TraceHeader& header) {
  const json run = parse_json(text, origin);
  header.steps = count_at(run, "steps", origin);
  if (header.steps > limits::kSteps)
    throw InputError(origin, fmt::format("{} steps are over the limit of {}", header.steps, limits::kSteps));
  header.conventions = conventions_at(run, origin);
  int next = 0;
  for (const json& item : list_at(run, "events", origin)) {
    // With a step left out, a partial trace could pass for a whole one.
    const int step = count_at(item, "step", origin);
    if (step != next || step >= limits::kSteps)
      throw InputError(origin, fmt::format("step {} is out of place among the events", step));
    Event event = event_from_json(item.value("did", json()), fmt::format("{}: step {}", origin, step));
    event.step = step;
    event.inner = item.value("inner", json()) == true;
    if (!event.inner) ++next;
    header.events.push_back(std::move(event));
  }
  if (run.contains("kept_steps"))
    header.kept_steps = Ranges::parse(text_at(run, "kept_steps", origin), "step", origin + ": kept_steps");
  if (run.contains("taps")) {
    for (const json& tap : list_at(run, "taps", origin)) {
      if (const auto id = parse_tensor_name(text_at(tap, "tensor", origin)))
        header.taps.note(*id, count_at(tap, "event", origin), text_at(tap, "at", origin));
    }
  }
  header.failure = failure_in(run, origin);
  header.second_run = second_run_in(run, header.scenario, origin);
}

}  // namespace firstdiff
