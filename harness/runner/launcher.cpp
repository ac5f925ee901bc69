#include "harness/runner/launcher.h"

#include <fmt/format.h>

#include <charconv>
#include <nlohmann/json.hpp>
#include <utility>

#include "core/error.h"
#include "core/json.h"
#include "core/suggest.h"
#include "harness/scenario/op_json.h"

namespace firstdiff {
namespace {

namespace fs = std::filesystem;

const std::vector<std::string> kOwnEngines{"auto", "cuda", "cuda-sim", "reference", "llama.cpp"};

bool is_own(const std::string& engine) { return std::ranges::count(kOwnEngines, engine) > 0; }

bool has_mutant(const std::string& engine) { return engine == "cuda" || engine == "cuda-sim"; }

bool cuda_built(const fs::path& home) { return fs::exists(home / "cuda.so"); }

FaultInfo parse_fault(const nlohmann::json& item, const std::string& origin) {
  FaultInfo fault{text_at(item, "name", origin), text_at(item, "summary", origin),
                  text_at(item, "model", origin), text_at(item, "scenario", origin)};
  const nlohmann::json expect = item.value("expect", nlohmann::json());
  fault.step = count_at(expect, "step", origin);
  const auto cause = parse_cause(text_at(expect, "cause", origin));
  if (!cause) throw InputError(origin, fault.name + " expects an unknown cause");
  fault.cause = *cause;
  const auto given = [&](const char* key) { return expect.contains(key) && !expect[key].is_null(); };
  if (given("stage")) {
    const auto stage = parse_stage(text_at(expect, "stage", origin));
    if (!stage) throw InputError(origin, fault.name + " expects an unknown stage");
    fault.tensor = {given("layer") ? count_at(expect, "layer", origin) : kNoLayer, *stage};
  }
  const nlohmann::json options = item.value("options", nlohmann::json::object());
  for (const auto& option : options.items())
    fault.options[option.key()] = text_at(options, option.key(), origin);
  return fault;
}

}  // namespace

std::vector<EngineListing> list_engines(const fs::path& home) {
  return {{"auto", "cuda if there is a GPU, else cuda-sim"},
          {"cuda", cuda_built(home) ? "the CUDA engine, on an NVIDIA GPU"
                                    : "the CUDA engine, on an NVIDIA GPU (not in this build)"},
          {"cuda-sim", "the same sources, emulated on the CPU"},
          {"reference", "the float64 reference"},
          {"llama.cpp", fs::exists(home / "llama.cpp.so") ? "llama.cpp, on GGUF models"
                                                          : "llama.cpp, on GGUF models (not in this build)"},
          {"PLUGIN.so", "your own engine, behind the C ABI"}};
}

Launcher::Launcher(EngineOptions options) : options_(std::move(options)), candidates_{options_.engine} {
  const std::string& engine = options_.engine;
  if (is_given()) {
    if (!options_.fault.empty()) throw InputError(engine, "this engine has no faults to plant");
  } else if (engine == "auto") {
    candidates_ = {"cuda-sim"};
    if (cuda_built(options_.home)) candidates_.insert(candidates_.begin(), "cuda");
  } else if (engine == "cuda" && !cuda_built(options_.home)) {
    throw InputError(
        "the cuda engine needs an NVIDIA GPU and a build with nvcc, and this build has none; --engine "
        "cuda-sim needs neither");
  } else if (engine == "llama.cpp" && !fs::exists(options_.home / "llama.cpp.so")) {
    throw InputError(
        "the llama.cpp plugin is not in this build; `./dev llama PREFIX` builds it against your llama.cpp");
  } else if (!is_own(engine) && !fs::is_regular_file(engine)) {
    throw InputError(engine, "no such engine or plugin file" + suggest(engine, kOwnEngines));
  }

  const size_t colon = options_.fault.find(':');
  fault_ = options_.fault.substr(0, colon);
  if (colon != std::string::npos) {
    const char* end = options_.fault.data() + options_.fault.size();
    const auto [last, error] = std::from_chars(options_.fault.data() + colon + 1, end, fault_layer_);
    if (error != std::errc() || last != end || fault_layer_ < 0 || fault_.empty()) {
      throw InputError(
          fmt::format("--fault {}: expected NAME or NAME:LAYER, with layers counted from 0", options_.fault));
    }
  }
}

std::shared_ptr<Worker> Launcher::spawn(bool mutant) const {
  if (!options_.worker.empty())
    return std::make_shared<Worker>(options_.worker, options_.timeout, options_.timeout_grows);
  fs::path plugin = name();
  if (is_own(name()))
    plugin = options_.home / (name() + (mutant && has_mutant(name()) ? "-mutant.so" : ".so"));
  const std::vector<std::string> command{options_.home / "firstdiff-worker", fs::absolute(plugin)};
  return std::make_shared<Worker>(command, options_.timeout, options_.timeout_grows);
}

Launcher::Running Launcher::start(const fs::path& model, int sequences, int context, bool taps,
                                  const StateSchedule& states) {
  for (;; candidates_.erase(candidates_.begin())) {
    try {
      if (!fault_.empty() && !has_mutant(name()) && faults().empty())
        throw InputError(name(), "this engine has no faults to plant");
      const EngineConfig config{model,  options_.precision, sequences,       context, taps,
                                fault_, fault_layer_,       options_.options};
      if (options_.make) {
        auto engine = std::make_shared<InProcess>(options_.make, config, states);
        EngineInfo info = engine->info();
        return {std::move(engine), std::move(info)};
      }
      auto worker = resting_ ? std::exchange(resting_, nullptr) : spawn(!fault_.empty());
      EngineInfo info = worker->create(config, states);
      return {std::move(worker), std::move(info)};
    } catch (const Unavailable& error) {
      if (candidates_.size() == 1)
        throw InputError(fmt::format("engine {} cannot run here: {}", name(), error.what()));
    }
  }
}

void Launcher::finish(const Running& running) {
  auto worker = std::dynamic_pointer_cast<Worker>(running.driver);
  if (worker) worker->destroy();
  // A CUDA context is slow to make, too. Other plugins have never been promised a second engine in a process.
  if (!options_.worker.empty() || has_mutant(name())) resting_ = std::move(worker);
}

void Launcher::plant(const std::string& fault) {
  if (fault_.empty()) resting_.reset();  // it has loaded the plugin without faults
  options_.fault = fault_ = fault;
  fault_layer_ = -1;
}

std::vector<FaultInfo> Launcher::faults() const {
  if (is_given()) return {};
  const std::string origin = fmt::format("the faults of {}", name());
  const nlohmann::json list{{"faults", parse_json(spawn(true)->faults(), origin)}};
  std::vector<FaultInfo> faults;
  for (const auto& item : list_at(list, "faults", origin)) faults.push_back(parse_fault(item, origin));
  return faults;
}

}  // namespace firstdiff
