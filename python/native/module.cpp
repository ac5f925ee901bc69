// firstdiff._native. Jobs take the words of a command line, so that Python's options mean the same as the
// command's, and are checked by the same code.
#include <pybind11/stl.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "fixtures/models/presets.h"
#include "harness/cli/command_line.h"
#include "harness/cli/jobs.h"
#include "harness/jobs/result_folder.h"
#include "harness/report/json.h"
#include "harness/report/terminal.h"
#include "harness/scenario/builtin.h"
#include "harness/scenario/op_json.h"
#include "harness/trace/hdf5_trace.h"
#include "python/native/host.h"

namespace firstdiff::python {
namespace {

using Words = std::vector<std::string>;

std::vector<const char*> argv_of(const Words& words) {
  std::vector<const char*> argv(words.size());
  std::ranges::transform(words, argv.begin(), &std::string::c_str);
  return argv;
}

int command_line(const Words& words, py::handle python_host) {
  const cli::Host host = adapt_host(python_host);
  const Job job;
  return cli::run_command_line(static_cast<int>(words.size()), argv_of(words).data(), host);
}

template <class Work>
auto run_job(const Words& words, py::handle python_host, Work work) {
  const cli::Host host = adapt_host(python_host);
  const Job job;
  return work(cli::parse_arguments(static_cast<int>(words.size()), argv_of(words).data(), host).value());
}

py::tuple judge(const Words& words, py::handle host) {
  const Report report = run_job(words, host, [](const cli::Arguments& a) {
    if (a.command == "diff") return cli::diff_report(a);
    return a.command == "check" ? cli::check_report(a) : cli::run_report(a);
  });
  return py::make_tuple(to_json_text(report), text(to_terminal_text(report)));
}

py::tuple weights(const Words& words, py::handle host) {
  const WeightsReport report =
      run_job(words, host, [](const cli::Arguments& a) { return cli::weights_report(a); });
  return py::make_tuple(to_json_text(report), text(to_terminal_text(report)));
}

// Why the trace is not whole; empty if it is.
py::str record_trace(const Words& words, py::handle host) {
  return text(run_job(words, host, [](const cli::Arguments& a) -> std::string {
    const cli::Recorded recorded = cli::record_trace(a);
    if (!recorded.recording.skipped.empty()) throw InputError(recorded.recording.skipped);
    return recorded.describe_failure();
  }));
}

std::optional<std::string> shrink_scenario(const Words& words, py::handle host) {
  return run_job(words, host, [](const cli::Arguments& a) -> std::optional<std::string> {
    const cli::Shrunk shrunk = cli::shrink_first_failure(a, "shrunk", {});
    if (shrunk.small) return to_json_text(*shrunk.small);
    if (shrunk.report.verdict() != Verdict::pass)
      throw InputError("the run is inconclusive, so it cannot be shrunk: " + shrunk.report.reason());
    return std::nullopt;
  });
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
  bind_engines(module);
  module.attr("version") = FIRSTDIFF_VERSION;
  module.def("main", command_line);
  module.def("judge", judge);
  module.def("weights", weights);
  module.def("record", record_trace);
  module.def("shrink", shrink_scenario);
  module.def("make_model", [](const Words& words, py::handle host) {
    run_job(words, host, [](const cli::Arguments& a) { models::write_preset(a.subject, a.out, a.seed); });
  });
  module.def("withdraw_reports", [](const std::string& folder) { withdraw_reports(folder); });
  module.def("models", [] { return names_of(models::presets()); });
  module.def("scenarios", [] { return names_of(builtin_scenarios()); });
  py::class_<TraceFile>(module, "TraceFile")
      .def(py::init<const std::string&>())
      .def("keys", &TraceFile::keys)
      .def("events", &TraceFile::events)
      .def("read", &TraceFile::read);
}

}  // namespace firstdiff::python
