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

}  // namespace

Evidence::Evidence(const Reference& model, const Trace& trace, std::vector<std::string> conventions)
    : model(model),
      trace(trace),
      schema(model.schema),
      conventions(conventions_to_follow(model, trace, std::move(conventions))),
      history_(model.vocab, [&trace](int event, int seq) { return has_tensors(trace, event, seq); }) {
  const TraceHeader& header = trace.header();
  if (!same_model(header.fingerprint, model.fingerprint)) {
    throw InputError(
        trace.file(),
        fmt::format("it was recorded on another model: its fingerprint is {}, and that of {} is {}",
                    header.fingerprint, model.path.string(), model.fingerprint));
  }
  for (const Event& event : header.events) {
    try {
      history_.add(event);
    } catch (const InputError& error) {
      throw InputError(trace.file(), fmt::format("step {}: {}", event.step, error.what()));
    }
  }

  for (const Phase phase : {Phase::prefill, Phase::decode, Phase::unknown})
    arithmetics_[static_cast<size_t>(phase)] = header.precision.in(phase, schema);

  std::map<std::pair<int, int>, int> tokens;  // by event and sequence
  for (const Node& node : history_.nodes())
    tokens[{node.event, node.seq}] = node.kind == Node::eval ? node.rows() : 0;
  for (const auto& [key, shape] : trace.shapes()) {
    try {
      const auto found = tokens.find({key.event, key.seq});
      if (found == tokens.end())
        throw InputError(fmt::format("{} is for sequence {}, which is not in use", name_of(key.id), key.seq));
      const StageInfo* stage = schema.find(key.id);
      checked_rows(stage ? *stage : stage_named(name_of(key.id), schema), shape, found->second);
    } catch (const InputError& error) {
      throw InputError(trace.file(key.event),
                       fmt::format("step {}: {}", header.events[key.event].step, error.what()));
    }
  }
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
