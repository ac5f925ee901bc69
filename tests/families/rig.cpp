#include "tests/families/rig.h"

#include <algorithm>

#include "harness/jobs/run.h"
#include "harness/scenario/builtin.h"
#include "reference/engine.h"
#include "reference/hooks.h"
#include "tests/support/on_model.h"

namespace firstdiff::test {
namespace {

using reference::Departure;
using reference::Site;

struct Hooks : reference::Rounding, reference::Edits {
  explicit Hooks(const Simulated& how) : how(how) {}

  void stored(Site site, Values x) override {
    round_to(site.stage == Stage::recurrent_state ? DType::f32 : how.precision, x);
  }
  void accumulated(Site, Values x) override { round_to(DType::f32, x); }
  void carried(Stage, Values x) override { round_to(DType::f32, x); }

  void edit(Site site, Subject subject) override {
    if (how.edit) how.edit(site, subject);
    Departure** departure = std::get_if<Departure*>(&subject);
    if (!departure) return;
    constexpr std::array kCauses{"update_order", "activation",   "term_dropped",
                                 "layout",       "head_mapping", "scale"};
    (*departure)->taken = site.part == how.departure;
    if (std::ranges::count(seen, site.part, &WrongTurn::text) == 0)
      seen.push_back({std::string(site.part), kCauses.at((*departure)->kind)});
  }

  const Simulated& how;
  std::vector<WrongTurn> seen;
};

MemoryTrace record_with(const Model& model, Hooks& hooks) {
  Launcher launcher({.engine = "simulated", .make = [&](const EngineConfig&) {
                       return reference::make_engine(model, true, &hooks, &hooks);
                     }});
  MemoryTrace trace;
  Scenario scenario = select_scenarios(hooks.how.scenario, model, {.seed = hooks.how.seed}).at(0);
  if (!hooks.how.steps.empty()) scenario.steps = hooks.how.steps;
  record(launcher, model, scenario, trace);
  trace.mutable_header().precision = Precision::of(hooks.how.precision);
  return trace;
}

}  // namespace

MemoryTrace simulate(const Model& model, const Simulated& how) {
  Hooks hooks(how);
  return record_with(model, hooks);
}

std::vector<WrongTurn> departures_of(const Model& model) {
  const Simulated plain;
  Hooks hooks(plain);
  record_with(model, hooks);
  return hooks.seen;
}

ScenarioResult check_with(const Model& model, MemoryTrace trace, const std::set<Stage>& stages,
                          CheckOptions options) {
  if (!stages.empty()) trace.keep([&](const TensorKey& key) { return stages.contains(key.id.stage); });
  options.impact = false;
  return check_trace(model, trace, options);
}

std::string outcome_of(const ScenarioResult& result) {
  if (!result.first) return std::string(name_of(result.verdict));
  return std::to_string(result.first->step) + " " +
         (result.first->tensor ? name_of(*result.first->tensor) : "control") + " " +
         std::string(name_of(result.first->cause));
}

}  // namespace firstdiff::test
