#include "harness/trace/run_json.h"

#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/formats/limits.h"
#include "core/json.h"
#include "harness/scenario/op_json.h"
#include "harness/trace/conventions.h"

namespace firstdiff {

using nlohmann::json;

std::string run_to_json_text(const TraceHeader& header) {
  json run{{"conventions", header.conventions}, {"steps", header.steps}, {"events", json::array()}};
  for (const Event& event : header.events)
    run["events"].push_back({{"step", event.step}, {"inner", event.inner}, {"did", event_to_json(event)}});
  if (const auto& failure = header.failure) {
    run["failure"] = {{"step", failure->step},
                      {"seq", failure->seq},
                      {"cause", name_of(failure->cause)},
                      {"message", failure->message}};
  }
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
  if (run.contains("failure")) {
    const json& failure = run["failure"];
    header.failure = {count_at(failure, "step", origin), count_at(failure, "seq", origin),
                      parse_cause(text_at(failure, "cause", origin)).value_or(Cause::engine_error),
                      text_at(failure, "message", origin)};
  }
}

}  // namespace firstdiff
