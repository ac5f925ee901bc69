#include "harness/judge/evidence.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/error.h"
#include "core/fingerprint.h"
#include "harness/trace/conventions.h"

namespace firstdiff {

namespace {

bool has_tensors(const Trace& trace, int event, int seq) {
  const auto next = trace.shapes().lower_bound({event, seq, {}});
  return next != trace.shapes().end() && next->first.event == event && next->first.seq == seq;
}

// A trace is judged by the defaults of the release that wrote it, unless the engine declared otherwise.
std::vector<size_t> conventions_to_follow(const Reference& model, const Trace& trace,
                                          std::vector<std::string> names) {
  const auto place_of = [&](const std::string& name) {
    return find_convention(model.conventions, name, trace.file());
  };
  for (const std::string& name : model.assumed_for(trace.header().fingerprint)) {
    if (std::ranges::count(names, name) +
            std::ranges::count(names, model.conventions[place_of(name)].opposite) ==
        0)
      names.push_back(name);
  }
  std::vector<size_t> places(names.size());
  std::ranges::transform(names, places.begin(), place_of);
  return places;
}

History history_of(const ModelFacts& model, const Trace& trace) {
  const TraceHeader& header = trace.header();
  if (!same_model(header.fingerprint, model.fingerprint)) {
    throw InputError(
        trace.file(),
        fmt::format("it was recorded on another model: its fingerprint is {}, and that of {} is {}",
                    header.fingerprint, model.path.string(), model.fingerprint));
  }
  History history(model.vocab, [&trace](int event, int seq) { return has_tensors(trace, event, seq); });
  for (const Event& event : header.events) {
    try {
      history.add(event);
    } catch (const InputError& error) {
      throw InputError(trace.file(), fmt::format("step {}: {}", event.step, error.what()));
    }
  }
  return history;
}

void require_tensors_fit(const Schema& schema, const Trace& trace, const History& history) {
  std::map<std::pair<int, int>, int> tokens;  // by event and sequence
  for (const Node& node : history.nodes())
    tokens[{node.event, node.seq}] = node.kind == Node::eval ? node.rows() : 0;
  for (const auto& [key, shape] : trace.shapes()) {
    try {
      const auto found = tokens.find({key.event, key.seq});
      if (found == tokens.end())
        throw InputError(fmt::format("{} is for sequence {}, which is not in use", name_of(key.id), key.seq));
      const StageInfo* stage = schema.find(key.id);
      if (!stage) {
        throw InputError(fmt::format("{} was not stored as {}; record it again with --reference",
                                     name_of(key.id), name_of(stage_named(name_of(key.id), schema).id)));
      }
      checked_rows(*stage, shape, found->second);
    } catch (const InputError& error) {
      throw InputError(trace.file(key.event),
                       fmt::format("step {}: {}", trace.header().events[key.event].step, error.what()));
    }
  }
}

std::shared_ptr<const Reference> prepare(const Reference& model, const Trace& trace, const History& history,
                                         const Progress& progress) {
  const Arithmetics arithmetics = trace.header().precision.in(Phase::unknown, model.schema);
  require_tensors_fit(model.schema, trace, history);
  std::vector<Step> steps;
  for (const Node& node : history.nodes()) steps.push_back({node.parent, node.tokens});
  const bool narrow = std::ranges::any_of(model.schema.all(), [&](const StageInfo& stage) {
    return !stage.is_state() && !holds(arithmetics.of(stage.id.stage).type, DType::f32);
  });
  return model.prepared_for(
      steps, narrow, progress ? progress : [](const std::string&) {});
}

}  // namespace

Evidence::Evidence(const Reference& given, const Trace& trace, std::vector<std::string> conventions,
                   const Progress& progress)
    : history_(history_of(given, trace)),
      prepared_(prepare(given, trace, history_, progress)),
      model(prepared_ ? *prepared_ : given),
      trace(trace),
      schema(model.schema),
      conventions(conventions_to_follow(model, trace, std::move(conventions))) {
  for (const Phase phase : {Phase::prefill, Phase::decode, Phase::unknown})
    arithmetics_[static_cast<size_t>(phase)] = trace.header().precision.in(phase, schema);
}

int Evidence::rows(int node, TensorId id) const {
  return has(node, id)
             ? static_cast<int>(element_count(trace.shapes().at(key(node, id))) / schema.at(id).width())
             : 0;
}

bool Evidence::is_rollback(int node) const {
  return history_[node].kind == Node::replay &&
         trace.header().events[history_[node].event].op.kind == OpKind::rollback;
}

Phase Evidence::phase(int node) const {
  if (history_[node].kind != Node::eval) return Phase::unknown;
  return history_[node].rows() == 1 ? Phase::decode : Phase::prefill;
}

}  // namespace firstdiff
