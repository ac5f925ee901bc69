#include "python/native/host.h"

#include <pybind11/stl.h>

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/json.h"
#include "core/plugin.h"
#include "core/text.h"
#include "harness/cli/command_line.h"
#include "harness/runner/serve.h"
#include "harness/scenario/op_json.h"
#include "harness/trace/trace.h"
#include "python/native/traced.h"

namespace firstdiff::python {
namespace {

using namespace pybind11::literals;

py::handle engine_failed;  // the exception type, which lives as long as the interpreter

// As with_python, but EngineFailed becomes the C++ exception of the fd_status that it names.
template <class Call>
auto call_engine(Call call) {
  return with_python([&] {
    try {
      return call();
    } catch (const py::error_already_set& error) {
      if (!error.matches(engine_failed)) throw;
      const py::tuple args = error.value().attr("args");
      const auto status = args[0].cast<std::string>();
      const auto why = args[1].attr("encode")("utf-8", "replace").cast<std::string>();
      if (status == "bad_input") throw InputError(why);
      if (status == "unavailable") throw Unavailable(why);
      if (status == "adapter_error") throw AdapterError(why);
      throw std::runtime_error(why);
    }
  });
}

// A Sink for one call. Python may keep it for longer, so it can be closed.
class SinkHandle {
 public:
  explicit SinkHandle(Sink& sink) : sink_(&sink) {}
  void close() { sink_ = nullptr; }

  void tensor(int seq, const std::string& name, const std::string& dtype, const Shape& shape,
              const py::buffer& data, const std::string& file, int line) {
    const py::buffer_info buffer = data.request();
    const TensorView value{parse_float_type(dtype).value(),
                           shape,
                           {static_cast<const std::byte*>(buffer.ptr), static_cast<size_t>(buffer.size)}};
    const std::optional<TensorId> id = parse_tensor_name(name);
    if (!id) throw InputError(quote(name) + " is not a name for a tensor");
    open().tensor_at(seq, *id, value, {file, line});
  }
  void recomputed(int position) { open().recomputed(position); }
  void did(const std::string& op) { open().did(op_from_json(parse_json(op, "did"), "did")); }
  void token(int32_t token) { open().token(token); }

 private:
  Sink& open() const {
    if (!sink_) throw std::runtime_error("a tap works only until the call that was given it returns");
    return *sink_;
  }

  Sink* sink_;
};

class PythonEngine : public Engine {
 public:
  PythonEngine(py::handle host, const EngineConfig& config) : host_(host) {
    call_engine([&] {
      py::object bridge =
          host.attr("create")(py::bytes(config.model), "precision"_a = firstdiff::info(config.precision).name,
                              "sequences"_a = config.sequences, "context"_a = config.context,
                              "taps"_a = config.taps, "options"_a = config.options);
      info_ = bridge.attr("info").cast<EngineInfo>();
      bridge_ = std::move(bridge);
    });
  }
  PythonEngine(const PythonEngine&) = delete;
  PythonEngine& operator=(const PythonEngine&) = delete;
  ~PythonEngine() override {
    const py::gil_scoped_acquire gil;
    bridge_ = py::object();
  }

  EngineInfo info() const override { return info_; }
  void apply(const Op& op, Sink& sink) override { call("apply", op_to_json(op).dump(), sink); }
  void states(int seq, Sink& sink) override { call("states", seq, sink); }

 private:
  template <class Argument>
  void call(const char* method, const Argument& argument, Sink& sink) {
    call_engine([&] {
      const auto handle = std::make_shared<SinkHandle>(sink);
      const std::shared_ptr<void> closer(nullptr, [&](void*) { handle->close(); });
      host_.attr(method)(bridge_, argument, handle);
    });
  }

  py::handle host_;
  py::object bridge_;
  EngineInfo info_;
};

EngineInfo make_info(const std::string& name, const std::string& gpu, const std::string& precision,
                     const std::vector<std::string>& conventions,
                     const std::vector<std::string>& capabilities, int max_rollback) {
  const std::map<std::string, uint32_t> flags{
      {"sequences", FD_CAN_SEQUENCES}, {"batch", FD_CAN_BATCH},       {"reset", FD_CAN_RESET},
      {"fork", FD_CAN_FORK},           {"snapshot", FD_CAN_SNAPSHOT}, {"rollback", FD_CAN_ROLLBACK},
      {"generate", FD_CAN_GENERATE},   {"adapter", FD_IS_ADAPTER},    {"pad_left", FD_CAN_PAD_LEFT},
      {"pad_right", FD_CAN_PAD_RIGHT}};
  EngineInfo info{.name = name,
                  .device = gpu.empty() ? "CPU" : gpu,
                  .kernels = gpu.empty() ? FD_ON_CPU : FD_ON_GPU,
                  .precision = precision,
                  .max_rollback = max_rollback,
                  .conventions = conventions};
  for (const std::string& capability : capabilities) info.capabilities |= flags.at(capability);
  return info;
}

void serve_engine(py::handle host) {
  static py::handle served;
  served = host;
  const py::gil_scoped_release released;
  start_worker();
  fd_plugin plugin = *export_plugin([](const EngineConfig& config) -> std::unique_ptr<Engine> {
    return std::make_unique<PythonEngine>(served, config);
  });
  // An engine that refers to itself would keep its model until Python's next collection.
  static const auto release = plugin.destroy;
  plugin.destroy = [](fd_engine* engine) {
    release(engine);
    const py::gil_scoped_acquire gil;
    PyGC_Collect();
  };
  serve(plugin);
}

}  // namespace

Host adapt_host(py::handle host) {
  Host adapted{.home = host.attr("home").cast<std::string>(),
               .call = host.attr("call").cast<std::string>(),
               .engines = {{"transformers", "Hugging Face transformers, on the CPU or a GPU"},
                           {"vllm", "vLLM, in one process"},
                           {"mlx", "mlx-lm"},
                           {"llama-cpp-python", "its class Llama, with its caches"},
                           {"module:Class", "your own engine, in Python"}},
               .commit = cli::kCommit};
  adapted.find_engine = [host](const std::string& name) -> EngineMaker {
    if (!with_python([&] { return host.attr("find_engine")(text(name)).cast<bool>(); })) return nullptr;
    return [host](const EngineConfig& config) { return std::make_unique<PythonEngine>(host, config); };
  };
  adapted.find_worker = [host](const std::string& name) {
    return with_python([&] { return host.attr("find_worker")(text(name)).cast<std::vector<std::string>>(); });
  };
  adapted.versions = [host] { return with_python([&] { return host.attr("versions")().cast<Versions>(); }); };
  const auto tokenizer = [host](const TokenizerFile& file) {
    return host.attr("tokenizer")(py::bytes(file.path.string()), py::bytes(file.name));
  };
  adapted.encode = [=](const TokenizerFile& file, const Prompt& prompt, const Tokens& engine) {
    return with_python([&] {
      return tokenizer(file).attr("encode")(py::bytes(*prompt.text), prompt.chat, engine).cast<Tokens>();
    });
  };
  adapted.decode = [=](const TokenizerFile& file, const Tokens& tokens) {
    return with_python([&] { return tokenizer(file).attr("decode")(tokens).cast<std::string>(); });
  };
  adapted.explain_tokens = [=](const TokenizerFile& file, const Prompt& prompt, const Tokens& engine,
                               int at) {
    return with_python([&] {
      return host.attr("explain_tokens")(tokenizer(file), py::bytes(*prompt.text), prompt.chat, engine, at)
          .cast<std::pair<std::string, std::string>>();
    });
  };
  adapted.python.fetch = [host](const std::string& name, Python::Files files) {
    constexpr std::array kFiles{"model", "tokenizer", "config"};
    return with_python([&] {
      return host.attr("fetch")(text(name), kFiles.at(static_cast<size_t>(files))).cast<std::string>();
    });
  };
  adapted.make_model_like = [host](const std::string& model, const std::filesystem::path& folder,
                                   uint64_t seed) {
    with_python([&] { host.attr("make_model_like")(py::bytes(model), py::bytes(folder.string()), seed); });
  };
  adapted.python.open_source = [host](ModelFacts facts, bool trust_remote_code) {
    return open_traced(host, std::move(facts), trust_remote_code);
  };
  return adapted;
}

void bind_engines(py::module_& module) {
  engine_failed = py::exception<EngineFailure>(module, "EngineFailed").release();
  module.def("serve", serve_engine);
  py::class_<EngineInfo>(module, "EngineInfo")
      .def(py::init(&make_info), py::kw_only(), "name"_a, "gpu"_a, "precision"_a, "conventions"_a,
           "capabilities"_a, "max_rollback"_a);
  py::class_<SinkHandle, std::shared_ptr<SinkHandle>>(module, "Sink")
      .def("tensor", &SinkHandle::tensor)
      .def("recomputed", &SinkHandle::recomputed)
      .def("did", &SinkHandle::did)
      .def("token", &SinkHandle::token);
}

}  // namespace firstdiff::python
