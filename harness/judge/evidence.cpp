#include "harness/judge/evidence.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/error.h"
#include "core/fingerprint.h"
#include "harness/judge/declared.h"

namespace firstdiff {

namespace {

bool has_tensors(const Trace& trace, int event, int seq) {
  const auto next = trace.shapes().lower_bound({event, seq, {}});
  return next != trace.shapes().end() && next->first.event == event && next->first.seq == seq;
}

// In release 0.1.0, Mamba-2's norm took all channels together for a Hugging Face folder, unless the engine
// declared otherwise. Its traces, which hold half a fingerprint, are judged by that default.
std::vector<Convention::Kind> with_default_of_trace(std::vector<Convention::Kind> conventions,
                                                    const Model& model, const TraceHeader& header) {
  const bool declared = std::ranges::any_of(conventions, [](Convention::Kind kind) {
    return kind == Convention::mamba_norm_whole || kind == Convention::mamba_norm_per_group;
  });
  std::error_code ignored;
  if (!declared && is_first_half(header.fingerprint) && first_mamba(model) &&
      first_mamba(model)->map.sources > 1 && std::filesystem::exists(model.path / "config.json", ignored))
    conventions.push_back(Convention::mamba_norm_whole);
  return conventions;
}

}  // namespace

Evidence::Evidence(const Model& model, const Trace& trace, std::vector<Convention::Kind> conventions)
    : model(model),
      trace(trace),
      table(model),
      conventions(with_default_of_trace(std::move(conventions), model, trace.header())),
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

  for (const Node& node : history_.nodes()) require_within_window(model, node.length());

  std::map<std::pair<int, int>, int> tokens;  // by event and sequence
  for (const Node& node : history_.nodes())
    tokens[{node.event, node.seq}] = node.kind == Node::eval ? node.rows() : 0;
  for (const auto& [key, shape] : trace.shapes()) {
    try {
      const auto found = tokens.find({key.event, key.seq});
      if (found == tokens.end())
        throw InputError(fmt::format("{} is for sequence {}, which is not in use", name_of(key.id), key.seq));
      const StageInfo* stage = table.find(key.id);
      checked_rows(stage ? *stage : stage_named(name_of(key.id), table), shape, found->second);
    } catch (const InputError& error) {
      throw InputError(trace.file(key.event),
                       fmt::format("step {}: {}", header.events[key.event].step, error.what()));
    }
  }
}

int Evidence::rows(int node, TensorId id) const {
  return has(node, id)
             ? static_cast<int>(element_count(trace.shapes().at(key(node, id))) / table.at(id).width())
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
