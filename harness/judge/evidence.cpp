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
  const auto by_layer = trace.header().precision.by_layer(model.schema);
  const bool narrow = std::ranges::any_of(model.schema.all(), [&](const StageInfo& stage) {
    const auto own = by_layer.find(stage.id.layer);
    const Arithmetics& here =
        own == by_layer.end() ? arithmetics : own->second[static_cast<size_t>(Phase::unknown)];
    return !stage.is_state() && !holds(here.of(stage.id.stage).type, DType::f32);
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
  for (int n = 0; n < history_.size(); ++n) {
    last_uses_.push_back(n);
    if (history_[n].parent != kEmpty) last_uses_[history_[n].parent] = n;
  }
  for (const Phase phase : {Phase::prefill, Phase::decode, Phase::unknown})
    arithmetics_[static_cast<size_t>(phase)] = trace.header().precision.in(phase, schema);
  by_layer_ = trace.header().precision.by_layer(schema);
  for (const StageInfo& stage : schema.all()) {
    for (const Phase phase : {Phase::prefill, Phase::decode, Phase::unknown}) {
      if (!arithmetics(phase, stage.id.layer).of(stage.id.stage).cache) continue;
      Arithmetics& own =
          by_layer_.try_emplace(stage.id.layer, arithmetics_).first->second[static_cast<size_t>(phase)];
      std::optional<Quantiser>& cache = own[own.index_of(stage.id.stage)].cache;
      if (cache) cache = fitted_to(stage, *cache);
    }
  }
}

const Arithmetics& Evidence::arithmetics(Phase phase, int layer) const {
  const auto own = by_layer_.find(layer);
  return (own == by_layer_.end() ? arithmetics_ : own->second)[static_cast<size_t>(phase)];
}

Quantiser Evidence::fitted_to(const StageInfo& cache, Quantiser quantiser) const {
  if (quantiser.rotation > 0 && cache.width() % quantiser.rotation != 0) {
    throw InputError(trace.file(), fmt::format("kv_rotation is {}, but a row of {} has {} channels",
                                               quantiser.rotation, name_of(cache.id), cache.width()));
  }
  if (quantiser.rule != Quantiser::float8) return quantiser;
  quantiser.block = static_cast<int>(cache.head_width());
  if (const auto given = model.cache_scales.find(cache.id);
      given != model.cache_scales.end() && !quantiser.scale_declared)
    quantiser.scales = given->second;
  if (const int64_t heads = cache.width() / cache.head_width();
      quantiser.scales.size() > 1 && std::ssize(quantiser.scales) != heads) {
    throw InputError(trace.file(), fmt::format("{} has {} heads, but {} scales", name_of(cache.id), heads,
                                               quantiser.scales.size()));
  }
  return quantiser;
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
