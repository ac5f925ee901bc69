#include "harness/jobs/requests.h"

#include <fmt/format.h>

#include <cmath>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "core/error.h"
#include "core/fingerprint.h"
#include "core/json.h"
#include "core/platform/signals.h"
#include "harness/compare/diff.h"
#include "harness/jobs/check_ranks.h"
#include "harness/jobs/command_text.h"
#include "harness/jobs/merge.h"
#include "harness/jobs/model_source.h"
#include "harness/jobs/model_watch.h"
#include "harness/jobs/prompt.h"
#include "harness/jobs/repeat.h"
#include "harness/jobs/rotary.h"
#include "harness/jobs/run.h"
#include "harness/jobs/shrink.h"
#include "harness/scenario/builtin.h"

namespace firstdiff {
namespace {

namespace fs = std::filesystem;

constexpr int kDefaultGenerated = 16;
constexpr auto kPythonEngines =
    std::to_array<std::string_view>({"transformers", "mlx", "vllm", "llama-cpp-python"});

// From the parts of a request to what the harness takes.

CheckOptions check_options(const Allowances& allowances, std::optional<double> max_kl = {},
                           const Host& host = {}, const PartChoice& part = {}) {
  if (max_kl && part != PartChoice()) throw InputError(kNoKlOfPart);
  if (max_kl && !(*max_kl >= 0)) throw InputError("--max-kl must be 0 or more");
  const auto* file = std::get_if<fs::path>(&allowances.waivers);
  return {.max_kl = max_kl,
          .no_conventions = allowances.no_conventions,
          .conventions = allowances.conventions,
          .waivers = file ? read_waivers(*file) : std::get<std::vector<Waiver>>(allowances.waivers),
          .progress = host.progress,
          .part = part,
          .note = host.note};
}

GivenMapping given_mapping(const MappingChoice& choice) {
  if (std::holds_alternative<std::monostate>(choice)) return {};
  const auto* file = std::get_if<fs::path>(&choice);
  const std::string origin = file ? file->string() : "mapping";
  return [origin, keys = file ? read_json_file(*file) : parse_json(std::get<std::string>(choice), origin)](
             Mapping& mapping) { mapping.lay_over(keys, origin); };
}

// The launcher's engines are then recorded under the mapping's names.
Mapping declare_mapping(const MappingChoice& choice, const MappedModel& model, Launcher& launcher) {
  Mapping mapping(model);
  if (const GivenMapping given = given_mapping(choice)) given(mapping);
  if (!mapping.is_empty()) launcher.rename_with(std::bind_front(as_recorded, mapping));
  return mapping.without_names();
}

// The paths of modules are names only in a model's PyTorch source.
ModelChoice model_for(ModelChoice model, const Launcher& launcher) {
  const EngineOptions& engine = launcher.options();
  const auto names = engine.options.find("names");
  if (model.reference == "auto" && engine.engine == "transformers" && names != engine.options.end() &&
      names->second == "modules")
    model.reference = "transformers";
  return model;
}

template <class Request>
Launcher launcher_for(const Request& request, const Host& host, const Capture& capture = {},
                      const Progress& progress = {}) {
  EngineOptions options = engine_options(request.engine, host);
  if (request.model.trust_remote_code && options.engine == "transformers")
    options.options["trust-remote-code"] = "yes";
  options.capture = capture;
  options.progress = progress;
  return Launcher(std::move(options));
}

Versions versions_of(const Host& host) {
  Versions all = host.versions ? host.versions() : Versions();
  all.emplace(all.begin(), "firstdiff", FIRSTDIFF_VERSION + (host.commit.empty() ? "" : "+g" + host.commit));
  return all;
}

// For the jobs that judge nothing, or whose result is a scenario.
void require_one_prompt(const Prompt& prompt, const Host& host) {
  require_sound(prompt, host);
  if (prompt.text && prompt.tokens)
    throw InputError("give --prompt or --tokens, not both; only run and check compare the two");
}

// The steps that a trace has, as a scenario.
Scenario steps_of(const TraceHeader& header) {
  Scenario scenario;
  for (const Event& event : header.events) {
    if (!event.inner) scenario.steps.push_back(event.op);
  }
  return scenario;
}

ModelLengths lengths_of(const ModelFacts& model) {
  std::set<int> windows;
  for (const StageInfo& stage : model.schema.all()) windows.insert(stage.reach);
  return {
      {windows.upper_bound(0), windows.end()}, model.original_contexts, model.max_context, model.is_known()};
}

// `reference` is the model's, if it has one.
std::vector<Scenario> scenarios_of(const ScenarioChoice& choice, const std::string& name,
                                   const ModelFacts& model, const Reference* reference, const Host& host) {
  const ScenarioOptions options{choice.seed, ModelPrompt(choice.prompt, name, model, host).tokens(),
                                choice.prompt.decode, greedy_of(reference), lengths_of(model)};
  const auto* given = std::get_if<Scenario>(&choice.which);
  if (!given) return select_scenarios(std::get<std::string>(choice.which), model.vocab, options);
  const std::string as_file = given->name + ".json";  // so that it is not taken for a built-in one
  require_options_apply(as_file, options);
  require_possible(*given, model.vocab, as_file);
  return {*given};
}

// What surrounds a job.

// A model that changes under a job explains whatever else came of the job, so that error replaces it.
template <class Job>
auto watching(const std::vector<std::string>& models, const Job& job) {
  const ModelWatch watch(models);
  try {
    auto result = job([&] { watch.confirm(); });
    watch.confirm();
    return result;
  } catch (const std::exception&) {
    watch.confirm();
    throw;
  }
}

// For the jobs whose `out` gets reports. It must not show an earlier verdict if this job ends with none.
Report reporting(const std::string& model, const fs::path& out,
                 const std::function<Report(std::function<void()> confirm)>& job) {
  try {
    return watching({model}, job);
  } catch (...) {
    // A job that is stopped by a signal leaves the folder as a kill would.
    if (!out.empty() && !platform::StopDeadline::is_running()) withdraw_reports(out);
    throw;
  }
}

// The same, for those that read traces and write none.
template <class Request>
Report comparing(const Request& request, const Host& host, const std::string& model,
                 const std::vector<fs::path>& traces, Report (*compare)(const Request&, const Host&)) {
  return reporting(model, request.out, [&](std::function<void()> confirm) {
    if (!request.out.empty()) require_result_names(request.out, {});
    Report report = compare(request, host);
    const Reproduction again = reproduction(request, host);
    report.command = again.command;
    report.versions = versions_of(host);
    if (!request.out.empty())
      save_report(report, request.out, {again.private_texts, traces, std::move(confirm)});
    return report;
  });
}

// The work itself.

Report judge_trace(const CheckRequest& request, const Host& host) {
  const CheckOptions options = check_options(request.allowances, request.max_kl, host, request.part);
  require_sound(request.prompt, host);
  if (request.prompt.tokenizer && !request.prompt.text)
    throw InputError("--tokenizer needs the text, as --prompt");
  if (request.prompt.text && request.part != PartChoice())
    throw InputError("--prompt needs a check of the whole trace; leave out the options that choose a part");
  const auto reference = open_reference(request.model, host.python);
  const Reference& model = *reference;
  const Ranks ranks(request.traces, as_mapped(model), given_mapping(request.allowances.mapping));
  const auto trace = ranks.view();
  Report report = start_report(request.model.name, model, options);
  report.engine = engine_facts(model, trace->header(), trace->file(), options);
  report.engine.tensor_ranks = ranks.tp_size();
  report.engine.pipeline_stages = ranks.size() / ranks.tp_size();
  const auto tokens = ModelPrompt(request.prompt, request.model.name, model, host).check_tokens_of(*trace);
  ScenarioResult& result = report.scenarios.emplace_back(check_ranks(model, ranks, options));
  weigh_second_run(model, trace->header(), result);
  if (tokens) {
    report.prompt = *request.prompt.text;
    report.token_check = tokens->check;
    tokens->apply_to(result);
  }
  if (result.first && !trace->header().events.empty())
    result.replay = to_json_text(steps_of(trace->header()));
  if (result.part) {
    const Reproduction again = reproduction(request, host);
    report.command = again.command;
    report.versions = versions_of(host);
    report.merge_state = to_merge_state({report, again.private_texts, trace_digest(*trace, model.schema),
                                         to_json_text(ranks.mapping().layout, {}, model.schema)});
  }
  return report;
}

void require_trace_of(const ModelFacts& model, const std::string& name, const Trace& trace) {
  if (same_model(trace.header().fingerprint, model.fingerprint)) return;
  throw InputError(trace.file(),
                   fmt::format("it was recorded on another model than {}; give the model that it "
                               "was recorded on, or leave out --model",
                               name));
}

Report compare_traces(const DiffRequest& request, const Host& host) {
  const auto& [a, b, atol, rtol, choice, out] = request;
  if (!(atol >= 0 && rtol >= 0 && std::isfinite(atol + rtol)))
    throw InputError("--atol and --rtol must be finite, and 0 or more");
  const auto [model, reference] = choice ? open_any_model(*choice, host.python) : AnyModel();
  const Schema* schema = model && model->is_known() ? &model->schema : nullptr;
  const auto [first, second] = open_both(a, b, reference ? as_mapped(*reference) : MappedModel());
  if (model) {
    require_trace_of(*model, choice->name, *first);
    require_trace_of(*model, choice->name, *second);
  }
  Report report = diff_traces(*first, *second, {{atol, rtol}, !out.empty(), schema, host.progress});
  report.engine = engine_facts(second->header());
  report.baseline = {a, b, engine_facts(first->header()), atol, rtol};
  if (model) {
    const Report known = start_report(choice->name, *model, {});
    std::tie(report.model, report.family, report.fingerprint, report.mixers) =
        std::tie(known.model, known.family, known.fingerprint, known.mixers);
  }
  return report;
}

Shrunk find_and_shrink(const ShrinkRequest& request, const Host& host) {
  const std::string& name = request.model.name;
  require_one_prompt(request.scenario.prompt, host);
  const CheckOptions options = check_options(request.allowances);
  Launcher launcher = launcher_for(request, host);
  const auto reference = open_reference(model_for(request.model, launcher), host.python);
  const Reference& model = *reference;
  const Mapping mapping = declare_mapping(request.allowances.mapping, as_mapped(model), launcher);
  const auto attempt = [&](const Scenario& scenario) {
    if (host.progress)
      host.progress(fmt::format("trying {} steps, {} tokens", scenario.steps.size(), token_count(scenario)));
    return try_scenario(launcher, model, scenario, options, mapping).scenarios[0].first;
  };
  Report all = start_report(name, model, options);
  all.versions = versions_of(host);
  for (const Scenario& scenario : scenarios_of(request.scenario, name, model, &model, host)) {
    const Report report = try_scenario(launcher, model, scenario, options, mapping);
    all.engine = report.engine;
    all.scenarios.push_back(report.scenarios[0]);
    if (!report.first_diverged()) continue;

    Scenario small = shrink(scenario, *report.scenarios[0].first, model.vocab, attempt);
    small.name = request.name;
    EngineChoice settled = request.engine;
    settled.name = launcher.name();
    settled.precision = launcher.options().precision;
    return {run_scenarios(launcher, name, model, {small},
                          {.check = options, .mapping = mapping, .versions = all.versions}),
            small, scenario, settled};
  }
  return {all};
}

Generated generate_tokens(const GenerateRequest& request, const Host& host) {
  const Prompt& prompt = request.prompt;
  const std::string& name = request.model.name;
  require_one_prompt(prompt, host);
  if (!prompt.tokens && !prompt.text) throw InputError("generate needs a prompt: --tokens 1,2,3");
  if (prompt.decode == 0) throw InputError("--decode must be 1 or more to generate");
  Launcher launcher = launcher_for(request, host);
  const auto facts = open_any_model(model_for(request.model, launcher), host.python).facts;
  const ModelFacts& model = *facts;
  const ModelPrompt own(prompt, name, model, host);
  const Op op{OpKind::generate,
              0,
              0,
              prompt.decode.value_or(kDefaultGenerated),
              {{0, own.tokens()}},
              request.stop ? tokens_in(model, "--stop", *request.stop) : Tokens()};
  struct Nowhere : TraceSink {
    void add(const TensorKey&, const TensorView&) override {}
    void finish(const TraceHeader&) override {}
  };
  const auto nowhere = [](const Schema&) { return std::make_shared<Nowhere>(); };
  const auto loaded = [&](const EngineInfo& info, const Precision& precision) {
    require_precision(launcher, info.name, precision);
  };
  Generated generated{{record(launcher, model, {"generate", {op}}, nowhere, false, loaded), model}};
  const std::vector<Event>& events = generated.recorded.recording.header.events;
  if (!events.empty()) generated.tokens = events.back().generated;
  if (prompt.text || prompt.tokenizer) generated.text = own.text_of(generated.tokens);
  return generated;
}

}  // namespace

DType parse_precision(const std::string& text) {
  const auto type = parse_float_type(text);
  if (!type || type == DType::f64)
    throw InputError(fmt::format("--precision {}: expected bf16, f16 or f32", text));
  return *type;
}

EngineOptions engine_options(const EngineChoice& engine, const Host& host) {
  if (engine.timeout && !(*engine.timeout > 0)) throw InputError("--timeout must be more than 0");
  for (const auto& [key, value] : engine.options) {
    if (key.empty() || key.find('=') != std::string::npos)
      throw InputError(fmt::format("--engine-option {}={}: expected KEY=VALUE", key, value));
  }
  EngineOptions options{
      .home = host.home, .engine = engine.name, .fault = engine.fault, .options = engine.options};
  options.precision = engine.precision.value_or(options.precision);
  options.timeout = engine.timeout.value_or(options.timeout);
  options.timeout_grows = !engine.timeout;
  if (host.find_engine) options.make = host.find_engine(engine.name);
  if (host.find_worker) options.worker = host.find_worker(engine.name);
  std::error_code ignored;
  if (!host.find_engine && !host.find_worker && std::ranges::count(kPythonEngines, engine.name) > 0 &&
      !fs::is_regular_file(engine.name, ignored)) {
    throw InputError(host.python.needed_for("--engine " + engine.name, engine.name));
  }
  return options;
}

Report run_job(const RunRequest& request, const Host& host) {
  const std::string& name = request.model.name;
  return reporting(request.model.name, request.out, [&](std::function<void()> confirm) {
    require_sound(request.scenario.prompt, host);
    const Reproduction again = reproduction(request, host);
    RunOptions options{.check = check_options(request.allowances, request.max_kl, host,
                                              {.steps = request.capture.steps, .last = request.capture.last}),
                       .out = request.out,
                       .require_all = request.require_all,
                       .progress = host.progress,
                       .command = again.command,
                       .prompt = request.scenario.prompt.text.value_or(""),
                       .note = host.note,
                       .keeping = {again.private_texts, {}, std::move(confirm)}};
    Launcher launcher = launcher_for(request, host, request.capture, host.progress);
    const auto reference = open_reference(model_for(request.model, launcher), host.python);
    const Reference& model = *reference;
    options.mapping = declare_mapping(request.allowances.mapping, as_mapped(model), launcher);
    options.versions = versions_of(host);
    options.tokens = ModelPrompt(request.scenario.prompt, name, model, host).check_given_tokens();
    return run_scenarios(launcher, name, model, scenarios_of(request.scenario, name, model, &model, host),
                         options);
  });
}

Report check_job(const CheckRequest& request, const Host& host) {
  return comparing(request, host, request.model.name, request.traces, judge_trace);
}

Report merge_job(const MergeRequest& request, const Host& host) {
  if (is_among_parts(request.out, request.files))
    throw InputError(request.out,
                     "holds one of the reports to merge, which would be lost; give --out another folder");
  return reporting({}, request.out, [&](const auto&) {
    if (!request.out.empty()) require_result_names(request.out, {});
    std::vector<SavedPart> parts;
    parts.reserve(request.files.size() + request.texts.size());
    for (const fs::path& file : request.files) parts.push_back(read_saved_part(file));
    for (const std::string& text : request.texts)
      parts.push_back(parse_saved_part(text, fmt::format("report {} of the list", parts.size())));
    SavedPart merged = merge_parts(std::move(parts), reproduction(request, host));
    merged.report.merge_state = to_merge_state(merged);
    if (!request.out.empty()) save_report(merged.report, request.out, {merged.private_texts});
    return std::move(merged.report);
  });
}

Report diff_job(const DiffRequest& request, const Host& host) {
  return comparing(request, host, request.model ? request.model->name : "", {request.a, request.b},
                   compare_traces);
}

WeightsReport weights_job(const WeightsRequest& request, const Host& host) {
  return watching({request.a, request.b}, [&](const auto&) {
    const auto open = [&](const std::string& name) { return open_model(locate(name, host.python)); };
    WeightsReport report = compare_weights(request.a, request.b, open, host.progress);
    report.version = versions_of(host).front().second;
    return report;
  });
}

Recorded record_job(const RecordRequest& request, const Host& host) {
  const std::string& name = request.model.name;
  require_one_prompt(request.scenario.prompt, host);
  if (const auto* which = std::get_if<std::string>(&request.scenario.which); which && is_scenario_set(*which))
    throw InputError("record writes one trace, so it takes one scenario; `run --out DIR` keeps them all");
  return watching({request.model.name}, [&](const std::function<void()>& confirm) {
    Launcher launcher = launcher_for(request, host, request.capture, host.progress);
    const auto [model, reference] = open_any_model(model_for(request.model, launcher), host.python);
    const Scenario scenario = scenarios_of(request.scenario, name, *model, reference, host).at(0);
    declare_mapping(request.mapping, reference ? as_mapped(*reference) : MappedModel(), launcher);
    return record_to_file(launcher, *model, scenario, request.out, host.note, confirm);
  });
}

Generated generate_job(const GenerateRequest& request, const Host& host) {
  return watching({request.model.name}, [&](const auto&) { return generate_tokens(request, host); });
}

Shrunk shrink_job(const ShrinkRequest& request, const Host& host) {
  return watching({request.model.name}, [&](const auto&) { return find_and_shrink(request, host); });
}

}  // namespace firstdiff
