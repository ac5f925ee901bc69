// An engine plugin in another process, under a watchdog.
#pragma once

#include <chrono>
#include <filesystem>
#include <nlohmann/json_fwd.hpp>

#include "core/engine.h"
#include "harness/runner/channel.h"
#include "harness/runner/process.h"
#include "harness/trace/cause.h"

namespace firstdiff {

// The engine crashed, hung, failed or broke the ABI's rules.
class EngineFailure : public std::runtime_error {
 public:
  EngineFailure(Cause cause, const std::string& message) : std::runtime_error(message), cause(cause) {}
  Cause cause;
};

class Worker {
 public:
  // Like Sink, but nothing that it is given has been checked against the model.
  class Listener {
   public:
    virtual ~Listener() = default;
    virtual void tensor(int seq, const std::string& name, const TensorView& value) = 0;
    virtual void recomputed(int position) = 0;
    virtual void did(const Op& op) = 0;
    virtual void token(int32_t token) = 0;
  };

  // `timeout` is in seconds, for each step.
  Worker(const std::filesystem::path& program, const std::filesystem::path& plugin, const std::string& model,
         double timeout);

  // These two also throw InputError and Unavailable. Loading may take ten times the timeout.
  EngineInfo create(const EngineConfig& config);
  std::string faults();

  // Sends the op's tensors, then the states of every sequence in use. Each token that generate was asked
  // for restarts the clock.
  void apply(const Op& op, Listener& listener);

 private:
  void request(MessageKind kind, const nlohmann::json& text, double seconds);
  Message next();
  nlohmann::json load(MessageKind kind, const nlohmann::json& text);

  Process process_;
  double timeout_;
  double allowed_ = 0;
  std::chrono::steady_clock::time_point started_;
};

}  // namespace firstdiff
