#include "harness/runner/recorder.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/json.h"
#include "core/text.h"
#include "harness/runner/observed_types.h"
#include "harness/scenario/op_json.h"
#include "harness/trace/conventions.h"

namespace firstdiff {
namespace {

// Generate may take a pass for each token and some bookkeeping for each pass. Far more is a loop that
// would fill the disk before it met the timeout.
int event_limit(const Op& generate) {
  return 16 * (static_cast<int>(generate.pieces[0].tokens.size()) + generate.count) + 64;
}

// Passes on what an engine sends, once it is known to make sense, so that every trace can be judged.
class Recorder : public Driver::Listener {
 public:
  Recorder(const ModelFacts& model, Schema& table, const Capture& capture, TraceSink& sink,
           TraceHeader& header, bool adapter, ObservedTypes* types, const Rename& rename, Progress heard)
      : known_(model.is_known()),
        table_(table),
        capture_(capture),
        history_(model.vocab, [](int, int) { return true; }),
        sink_(sink),
        events_(header.events),
        places_(header.taps),
        adapter_(adapter),
        types_(types),
        rename_(rename),
        heard_(std::move(heard)) {}

  void run(Driver& driver, int step, const Op& op) {
    outer_ = {step, op};
    if (op.kind == OpKind::generate && op.source != 0) follow_last_output(outer_.op);
    inner_events_ = 0;
    driver.apply(outer_.op, *this);
    commit(outer_);
  }

  void tensor(int seq, const std::string& name, const TensorView& value, const SourceLine& line) override {
    heard_(name);
    const std::string place = line.file.empty() ? "" : fmt::format("{}:{}", line.file, line.line);
    if (!rename_) return keep(seq, name, value, place);
    for (const NamedPart& part : blame_taps([&] { return rename_(name, value); }))
      keep(seq, part.name, part.value, place);
  }

  void keep(int seq, const std::string& name, const TensorView& value, const std::string& place) {
    const TensorKey key{static_cast<int>(events_.size()), seq, blame_taps([&] {
                          const StageInfo& stage =
                              known_ ? known_stage(name, value.shape) : any_stage(name, value.shape);
                          if (seq < 0 || seq >= History::kMaxSequences)
                            throw InputError(fmt::format("{} is for sequence {}", name, seq));
                          if (!pending_.emplace(std::pair(seq, stage.id), value.shape).second)
                            throw InputError(name + " was sent twice");
                          return stage.id;
                        })};
    if (capture_.keeps(key.id)) places_.note(key.id, key.event, place);
    if (types_) types_->add(table_.at(key.id), value);
    if (capture_.keeps(table_.at(key.id), outer_.step)) sink_.add(key, value);
    if (capture_.keeps_last_row(table_, key.id, outer_.step)) {
      const StageInfo& stage = table_.at(key.id);
      Shape shape = stage.row;
      shape.insert(shape.begin(), 1);
      const size_t bytes = byte_size(value.dtype, stage.width());
      if (value.bytes.size() >= bytes) sink_.add(key, {value.dtype, shape, value.bytes.last(bytes)});
    }
  }

  void recomputed(int position) override { recomputed_ = std::max(position, 0); }

  void did(const Op& op) override {
    require_generate("an operation");
    if (++inner_events_ > event_limit(outer_.op)) {
      throw EngineFailure(Cause::no_progress,
                          fmt::format("generate made {} operations without ending", inner_events_));
    }
    Event event{outer_.step, op, true};
    event.op.padding = {};  // as across the C ABI
    commit(std::move(event));
  }

  void token(int32_t token) override {
    require_generate("a token");
    if (std::ssize(outer_.generated) > outer_.op.count) {
      throw EngineFailure(Cause::wrong_tokens,
                          fmt::format("generate went on past its limit of {} tokens", outer_.op.count));
    }
    outer_.generated.push_back(token);
  }

 private:
  // A generate op with a `source` "follows" the sequence's last one: that one's prompt and output overwrite
  // the start of its prompt. The engine and the trace get the result, as an ordinary op.
  void follow_last_output(Op& op) const {
    op.source = 0;
    const auto last = std::find_if(events_.rbegin(), events_.rend(), [&](const Event& event) {
      return event.op.kind == OpKind::generate && event.op.seq == op.seq;
    });
    if (last == events_.rend()) return;
    Tokens text = last->op.pieces[0].tokens;
    text.insert(text.end(), last->generated.begin(), last->generated.end());
    Tokens& prompt = op.pieces[0].tokens;
    std::copy_n(text.begin(), std::min(text.size(), prompt.size()), prompt.begin());
  }

  const StageInfo& known_stage(const std::string& name, const Shape& shape) const {
    const StageInfo& stage = stage_named(name, table_);
    // Until the event is known, any number of rows will do.
    checked_rows(stage, shape, std::max<int>(1, element_count(shape) / stage.width()));
    return stage;
  }

  const StageInfo& any_stage(const std::string& name, const Shape& shape) {
    const auto id = parse_tensor_name(name);
    if (!id) throw InputError(quote(name) + " is not a name for a tensor");
    if (!table_.find(*id)) table_.insert(stage_as_sent(*id, shape));
    const StageInfo& stage = table_.at(*id);
    // This is a limit of the trace, and no fault of the engine's.
    if (element_count(shape) % stage.width() != 0) {
      throw AdapterError(fmt::format(
          "{} has shape {}, but its rows had shape {} before; only a tensor's first axis may change", name,
          to_string(shape), to_string(stage.row)));
    }
    return stage;
  }

  template <class Check>
  static auto blame_engine(Check check) -> decltype(check()) {
    try {
      return check();
    } catch (const InputError& error) {
      throw EngineFailure(Cause::engine_error,
                          std::string("what the engine sent cannot be right: ") + error.what());
    }
  }

  template <class Check>
  auto blame_taps(Check check) const -> decltype(check()) {
    if (!adapter_) return blame_engine(check);
    try {
      return check();
    } catch (const InputError& error) {
      throw AdapterError(error.what());
    }
  }

  void require_generate(const char* what) const {
    if (outer_.op.kind != OpKind::generate) {
      throw EngineFailure(Cause::engine_error, fmt::format("the engine reported {} outside generate", what));
    }
  }

  void commit(Event event) {
    if (event.op.kind == OpKind::rollback) event.recomputed_from = recomputed_;
    const int first = history_.size();
    blame_engine([&] { history_.add(event); });
    blame_taps([&] {
      std::map<int, int> tokens;  // by sequence
      for (int n = first; n < history_.size(); ++n)
        tokens[history_[n].seq] = history_[n].kind == Node::eval ? history_[n].rows() : 0;
      for (const auto& [key, shape] : pending_) {
        const auto [seq, id] = key;
        if (!tokens.contains(seq))
          throw InputError(fmt::format("{} is for sequence {}, which is not in use", name_of(id), seq));
        if (known_) checked_rows(table_.at(id), shape, tokens[seq]);
      }
    });
    pending_.clear();
    recomputed_.reset();
    events_.push_back(std::move(event));
  }

  bool known_;
  Schema& table_;
  const Capture& capture_;
  History history_;
  TraceSink& sink_;
  std::vector<Event>& events_;
  TapPlaces& places_;
  bool adapter_;
  ObservedTypes* types_;  // null if the engine declares its precision
  const Rename& rename_;
  Progress heard_;  // is given the name of each tensor
  Event outer_;
  int inner_events_ = 0;
  std::optional<int> recomputed_;
  std::map<std::pair<int, TensorId>, Shape> pending_;
};

void describe_engine(const ModelFacts& model, const EngineInfo& info, TraceHeader& header) {
  constexpr std::array kKernels{"cpu", "gpu", "emulated"};
  const std::string origin = fmt::format("engine {}: precision", info.name);
  header.engine = info.name;
  header.device = info.device;
  header.conventions = info.conventions;
  header.kernels = kKernels.at(info.kernels);
  if (info.precision != kUndeclared)
    header.precision = Precision::parse(parse_json(info.precision, origin), origin);
  if (!model.is_known()) return;
  // These throw for a misspelt name, before any step is run.
  combine_conventions(model.conventions, {}, info.conventions, "engine " + info.name);
  header.precision.in(Phase::prefill, model.schema);
  header.precision.by_layer(model.schema);
}

}  // namespace

Capture capture_for(const Launcher& launcher, const Scenario& scenario) {
  Capture capture = launcher.options().capture.for_scenario(scenario);
  if (scenario.repeat == Scenario::Repeat::taps_off && !capture.stages.empty())
    capture.stages.insert(Stage::logits);
  return capture;
}

Recording record(Launcher& launcher, const ModelFacts& model, const Scenario& scenario,
                 const MakeSink& make_sink, bool taps, const Loaded& loaded) {
  const Capture capture = capture_for(launcher, scenario);
  if (model.is_known()) capture.check(model.schema);
  const auto is_kept_state = [&](const StageInfo& stage) {
    return stage.is_state() && capture.keeps(stage.id);
  };
  const bool states = taps && (!model.is_known() || std::ranges::any_of(model.schema.all(), is_kept_state));
  const Needs needs = needs_of(scenario, model.vocab);
  Recording recording{{.kernels = "unknown",
                       .precision = Precision::of(launcher.options().precision),
                       .fingerprint = model.fingerprint,
                       .scenario = scenario.name,
                       .steps = static_cast<int>(scenario.steps.size()),
                       .schema = model.schema,
                       .kept_steps = capture.steps == Ranges(0, static_cast<int>(scenario.steps.size()))
                                         ? Ranges()
                                         : capture.steps}};
  TraceHeader& header = recording.header;
  const std::shared_ptr<TraceSink> sink = make_sink(header.schema);
  std::optional<ObservedTypes> types;
  std::string during;  // empty until the engine has loaded
  int step = 0;
  const Progress tell = [&](const std::string& tensor) {
    if (!launcher.options().progress) return;
    launcher.options().progress(fmt::format("recording {}, step {} of {}{}{}", scenario.name, step + 1,
                                            header.steps, tensor.empty() ? "" : ", past ", tensor));
  };
  try {
    const Launcher::Running running =
        launcher.start(model.path, needs.sequences, needs.context, taps,
                       {states ? capture.states_every : 0, header.steps, capture.steps, capture.starts});
    const EngineInfo& info = running.info;
    describe_engine(model, info, header);
    if (info.precision == kUndeclared) types.emplace();
    recording.skipped = unmet(needs, info);
    if (!recording.skipped.empty()) {
      try {
        launcher.finish(running);
      } catch (const EngineFailure&) {
        // There is no step to count it against. Any scenario that runs will show it.
      }
      return recording;
    }
    if (loaded) loaded(info, header.precision);
    Recorder recorder(model, header.schema, capture, *sink, header, (info.capabilities & FD_IS_ADAPTER) != 0,
                      types ? &*types : nullptr, launcher.options().rename, tell);
    for (int next = 0; next < header.steps; ++next) {
      step = next;
      during = name_of(scenario.steps[step].kind);
      tell("");
      recorder.run(*running.driver, step, scenario.steps[step]);
    }
    during = "destroy";
    launcher.finish(running);
  } catch (const EngineFailure& failure) {
    if (during.empty())
      throw NoVerdict(fmt::format("engine {} cannot load the model: {}", launcher.name(), failure.what()));
    if (launcher.is_reference())
      throw NoVerdict(fmt::format("firstdiff's own reference failed in step {}: {}", step, failure.what()));
    header.failure = {step, scenario.steps[step].seq, failure.cause,
                      fmt::format("in {}: {}", during, failure.what())};
  } catch (const AdapterError& error) {
    throw NoVerdict(fmt::format("the adapter of engine {} failed, which says nothing of the engine: {}",
                                launcher.name(), error.what()));
  } catch (const Unavailable& error) {
    throw NoVerdict(fmt::format("engine {} could not finish step {} on this machine: {}", launcher.name(),
                                step, error.what()));
  }
  if (types) header.precision = types->precision(launcher.options().precision);
  // A name that selects nothing is misspelt, but an unknown model shows that only now.
  if (!model.is_known() && taps && !header.failure) capture.check(header.schema);
  sink->finish(header);
  return recording;
}

}  // namespace firstdiff
