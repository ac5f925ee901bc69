// firstdiff._native. Jobs take the same requests as the command line makes, so that Python's options mean the
// same as the command's, and are checked by the same code.
#include <pybind11/stl.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/formats/checkpoint.h"
#include "core/json.h"
#include "core/platform/process.h"
#include "fixtures/models/presets.h"
#include "harness/cli/command_line.h"
#include "harness/jobs/requests.h"
#include "harness/jobs/result_folder.h"
#include "harness/report/json.h"
#include "harness/report/terminal.h"
#include "harness/scenario/builtin.h"
#include "harness/scenario/op_json.h"
#include "harness/trace/hdf5_trace.h"
#include "python/native/host.h"
#include "python/native/quantised.h"
#include "python/native/traced.h"

namespace firstdiff::python {
namespace {

using namespace pybind11::literals;

using Words = std::vector<std::string>;
using MaybeText = std::optional<std::string>;

int command_line(const Words& words, py::handle python_host) {
  std::vector<const char*> argv(words.size());
  std::ranges::transform(words, argv.begin(), &std::string::c_str);
  const Host host = adapt_host(python_host);
  const Job job;
  return cli::run_command_line(static_cast<int>(argv.size()), argv.data(), host);
}

EngineChoice engine_choice(const std::string& name, const MaybeText& precision,
                           const std::map<std::string, std::string>& options, const std::string& fault,
                           std::optional<double> timeout) {
  return {name, precision ? std::optional(parse_precision(*precision)) : std::nullopt, options, fault,
          timeout};
}

Prompt prompt_of(const std::optional<TokenNumbers>& tokens, const MaybeText& text, const MaybeText& tokenizer,
                 std::optional<int> decode, bool chat) {
  return {tokens, text, tokenizer, decode, chat};
}

ScenarioChoice scenario_choice(const std::string& name, const MaybeText& json, const Prompt& prompt,
                               uint64_t seed) {
  ScenarioChoice choice{name, prompt, seed};
  if (json) choice.which = parse_scenario(parse_json(*json, name + ".json"), name + ".json");
  return choice;
}

MappingChoice mapping_choice(const MaybeText& file, const MaybeText& json) {
  if (file) return std::filesystem::path(*file);
  return json ? MappingChoice(std::in_place_type<std::string>, *json) : MappingChoice();
}

// A variant would be converted to one of its alternatives, so Python holds it in this.
struct HeldMapping {
  MappingChoice choice;
};

Allowances allowances_of(const Words& conventions, bool no_conventions, const MaybeText& waivers_file,
                         const std::string& waivers_json, const HeldMapping& mapping) {
  if (waivers_file)
    return {conventions, no_conventions, std::filesystem::path(*waivers_file), mapping.choice};
  return {conventions, no_conventions, parse_waivers(parse_json(waivers_json, "waivers"), "waivers"),
          mapping.choice};
}

void bind_request_parts(py::module_& module) {
  py::class_<ModelChoice>(module, "ModelChoice")
      .def(py::init<std::string, std::string, bool>(), py::kw_only(), "name"_a, "reference"_a,
           "trust_remote_code"_a);
  py::class_<EngineChoice>(module, "EngineChoice")
      .def(py::init(&engine_choice), py::kw_only(), "name"_a, "precision"_a, "options"_a, "fault"_a,
           "timeout"_a);
  py::class_<Prompt>(module, "Prompt")
      .def(py::init(&prompt_of), py::kw_only(), "tokens"_a, "text"_a, "tokenizer"_a, "decode"_a, "chat"_a);
  py::class_<ScenarioChoice>(module, "ScenarioChoice")
      .def(py::init(&scenario_choice), py::kw_only(), "name"_a, "json"_a, "prompt"_a, "seed"_a);
  py::class_<HeldMapping>(module, "MappingChoice")
      .def(py::init([](const MaybeText& file, const MaybeText& json) {
             return HeldMapping{mapping_choice(file, json)};
           }),
           py::kw_only(), "file"_a, "json"_a);
  py::class_<Allowances>(module, "Allowances")
      .def(py::init(&allowances_of), py::kw_only(), "conventions"_a, "no_conventions"_a, "waivers_file"_a,
           "waivers_json"_a, "mapping"_a);
  py::class_<Capture>(module, "Capture")
      .def(py::init(&parse_capture), py::kw_only(), "layers"_a, "stages"_a, "states_every"_a, "steps"_a,
           "last"_a);
  py::class_<PartChoice>(module, "PartChoice")
      .def(py::init(&parse_part_choice), py::kw_only(), "steps"_a, "positions"_a, "layers"_a, "last"_a,
           "part"_a);
}

template <class Request, class Result>
Result perform(Result (*work)(const Request&, const Host&), const Request& request, py::handle python_host) {
  const Host host = adapt_host(python_host);
  const Job job;
  return work(request, host);
}

// As JSON, and as the command prints it.
template <class AnyReport>
py::tuple texts_of(const AnyReport& report) {
  return py::make_tuple(to_json_text(report), text(to_terminal_text(report)));
}

py::tuple run_request(py::handle host, const ModelChoice& model, const EngineChoice& engine,
                      const ScenarioChoice& scenario, const Allowances& allowances, const Capture& capture,
                      std::optional<double> max_kl, bool require_all, const MaybeText& out) {
  return texts_of(perform(
      run_job, {model, engine, scenario, allowances, capture, max_kl, require_all, out.value_or("")}, host));
}

py::tuple check_request(py::handle host, const ModelChoice& model, const Words& traces,
                        const Allowances& allowances, std::optional<double> max_kl, const MaybeText& out,
                        const PartChoice& part, const Prompt& prompt) {
  return texts_of(perform(
      check_job, {model, {traces.begin(), traces.end()}, allowances, max_kl, out.value_or(""), part, prompt},
      host));
}

py::tuple merge_request(py::handle host, const Words& files, const Words& texts, const MaybeText& out) {
  return texts_of(perform(merge_job, {{files.begin(), files.end()}, texts, out.value_or("")}, host));
}

py::tuple diff_request(py::handle host, const std::string& a, const std::string& b, double atol, double rtol,
                       const std::optional<ModelChoice>& model, const MaybeText& out) {
  return texts_of(perform(diff_job, {a, b, atol, rtol, model, out.value_or("")}, host));
}

py::tuple weights_request(py::handle host, const std::string& a, const std::string& b) {
  return texts_of(perform(weights_job, {a, b}, host));
}

// Why the trace is not whole; empty if it is.
py::str record_request(py::handle host, const ModelChoice& model, const EngineChoice& engine,
                       const ScenarioChoice& scenario, const Capture& capture, const std::string& out,
                       const HeldMapping& mapping) {
  const Recorded recorded =
      perform(record_job, {model, engine, scenario, capture, out, mapping.choice}, host);
  if (!recorded.recording.skipped.empty()) throw InputError(recorded.recording.skipped);
  return text(recorded.describe_failure());
}

MaybeText shrink_request(py::handle host, const ModelChoice& model, const EngineChoice& engine,
                         const ScenarioChoice& scenario, const Allowances& allowances) {
  const Shrunk shrunk = perform(shrink_job, {model, engine, scenario, allowances}, host);
  if (shrunk.small) return to_json_text(*shrunk.small);
  if (shrunk.report.verdict() != Verdict::pass)
    throw InputError("the run is inconclusive, so it cannot be shrunk: " + shrunk.report.reason());
  return std::nullopt;
}

class TraceFile {
 public:
  explicit TraceFile(const std::string& path) {
    std::error_code ignored;
    if (!std::filesystem::is_regular_file(path, ignored)) throw InputError(path, "no such file");
    const Job job;
    trace_ = open_hdf5_trace(path);
  }
  TraceFile(const TraceFile&) = delete;
  TraceFile& operator=(const TraceFile&) = delete;
  ~TraceFile() { retire(std::move(trace_)); }

  std::vector<std::tuple<std::string, int, int>> keys() const {
    std::vector<std::tuple<std::string, int, int>> keys;
    for (const auto& [key, shape] : trace_->shapes()) keys.emplace_back(name_of(key.id), key.event, key.seq);
    return keys;
  }

  std::string events() const {
    auto events = nlohmann::json::array();
    for (const Event& event : trace_->header().events) {
      events.push_back(event_to_json(event));
      events.back()["step"] = event.step;
    }
    return events.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
  }

  py::tuple read(const std::string& name, int event, int seq) const {
    const Tensor tensor = [&] {
      const Job job;
      return trace_->read({event, seq, parse_tensor_name(name).value()});
    }();
    return py::make_tuple(info(tensor.dtype).name, tensor.shape,
                          py::bytes(reinterpret_cast<const char*>(tensor.bytes.data()), tensor.bytes.size()));
  }

 private:
  std::shared_ptr<Trace> trace_;
};

template <class Listed>
Words names_of(const std::vector<Listed>& all) {
  Words names(all.size());
  std::ranges::transform(all, names.begin(), &Listed::name);
  return names;
}

void translate(std::exception_ptr thrown) {
  try {
    std::rethrow_exception(std::move(thrown));
  } catch (Unwinding& unwinding) {
    unwinding.error.restore();
  } catch (const InputError& error) {
    py::set_error(py::module_::import("firstdiff._errors").attr("InputError"), text(error.what()));
  } catch (const NoVerdict& error) {
    py::set_error(py::module_::import("firstdiff._errors").attr("EngineError"), text(error.what()));
  } catch (const std::filesystem::filesystem_error& error) {
    py::set_error(PyExc_OSError, py::make_tuple(error.code().value(), text(error.what())));
  }
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  py::register_local_exception_translator(translate);
  set_guard_folder(platform::library_holding(reinterpret_cast<const void*>(&translate)).parent_path() /
                   "lib");
  bind_engines(module);
  bind_graphs(module);
  bind_quantised(module);
  bind_request_parts(module);
  module.attr("version") = FIRSTDIFF_VERSION;
  module.def("main", command_line);
  module.def("run", run_request);
  module.def("check", check_request);
  module.def("merge", merge_request);
  module.def("diff", diff_request);
  module.def("weights", weights_request);
  module.def("record", record_request);
  module.def("shrink", shrink_request);
  module.def("make_model", [](const std::string& preset, const std::string& folder, uint64_t seed) {
    const Job job;
    models::write_preset(preset, folder, seed);
  });
  module.def("make_model_like",
             [](py::handle python_host, const std::string& model, const std::string& folder, uint64_t seed) {
               const Host host = adapt_host(python_host);
               const Job job;
               host.make_model_like(locate(model, host.python, Python::Files::config), folder, seed);
             });
  module.def("gguf_keys", [](const std::string& path) {
    return read_gguf_keys(find_gguf(path)).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
  });
  module.def("withdraw_reports", [](const std::string& folder) { withdraw_reports(folder); });
  module.def("models", [] { return names_of(models::presets()); });
  module.def("scenarios", [](const std::string& set) { return names_of(builtin_scenarios(set)); });
  py::class_<TraceFile>(module, "TraceFile")
      .def(py::init<const std::string&>())
      .def("keys", &TraceFile::keys)
      .def("events", &TraceFile::events)
      .def("read", &TraceFile::read);
}

}  // namespace firstdiff::python
