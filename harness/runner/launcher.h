// Finds the engine that a user named, and starts it.
#pragma once

#include <memory>
#include <optional>

#include "core/interrupt.h"
#include "harness/runner/in_process.h"
#include "harness/runner/worker.h"
#include "harness/trace/trace.h"

namespace firstdiff {

// What one of an engine's tensors is to be recorded as. Throws InputError, naming only the cause.
using Rename = std::function<std::vector<NamedPart>(const std::string&, const TensorView&)>;

struct EngineOptions {
  std::filesystem::path home;  // holds the worker and our own plugins
  std::string engine = "auto";
  DType precision = DType::bf16;
  std::string fault;  // NAME or NAME:LAYER
  double timeout = 120;
  std::map<std::string, std::string> options;  // for the engine itself
  EngineMaker make;                            // if set, it is the engine, and `engine` is only its name
  Capture capture;
  // If set, the command of a worker that holds the engine, and `engine` is only its name. Such a worker is
  // slow to start, so one serves each scenario in turn.
  std::vector<std::string> worker;
  Rename rename;              // empty if the engine has firstdiff's names
  bool timeout_grows = true;  // `timeout` is for each Worker::kTokensInTimeout tokens of a step
  Progress progress;          // hears how far a long recording has come
};

struct FaultInfo {
  std::string name, summary;
  std::string model, scenario;  // that show it
  // Where it first shows, when planted in its default layer.
  int step = 0;
  std::optional<TensorId> tensor;
  Cause cause = Cause::unexplained;
  std::map<std::string, std::string> options;  // of the engine, which the fault sets for itself
};

struct EngineListing {
  std::string name, summary;
};

std::vector<EngineListing> list_engines(const std::filesystem::path& home);

class Launcher {
 public:
  struct Running {
    std::shared_ptr<Driver> driver;
    EngineInfo info;
  };

  // Throws InputError if there is no such engine.
  explicit Launcher(EngineOptions options);

  const EngineOptions& options() const { return options_; }
  // The engine's name before it has given its own. For `auto`, it is settled by the first start.
  const std::string& name() const { return candidates_.front(); }

  // Whether the engine is the one that judges, whose failures are firstdiff's own.
  bool is_reference() const { return !is_given() && name() == "reference"; }

  // Throws InputError if the engine cannot be had, and as Driver::apply does if it breaks while loading.
  Running start(const std::filesystem::path& model, int sequences, int context, bool taps,
                const StateSchedule& states = {});
  // For an engine that has not failed. Throws as Driver::apply does.
  void finish(const Running& running);
  std::vector<FaultInfo> faults() const;
  // Later engines get this one of those faults, in its default layer.
  void plant(const std::string& fault);
  void rename_with(Rename rename) { options_.rename = std::move(rename); }

 private:
  bool is_given() const { return options_.make || !options_.worker.empty(); }  // rather than found by name
  std::shared_ptr<Worker> spawn(bool mutant) const;

  EngineOptions options_;
  std::vector<std::string> candidates_;
  std::string fault_;
  int fault_layer_ = -1;
  std::shared_ptr<Worker> resting_;  // it holds no engine
};

}  // namespace firstdiff
