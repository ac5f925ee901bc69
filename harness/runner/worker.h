// An engine plugin in another process, under a watchdog.
#pragma once

#include <chrono>
#include <filesystem>
#include <nlohmann/json_fwd.hpp>

#include "harness/runner/channel.h"
#include "harness/runner/driver.h"
#include "harness/runner/process.h"

namespace firstdiff {

class Worker : public Driver {
 public:
  // `timeout` is in seconds, for each step.
  Worker(const std::filesystem::path& program, const std::filesystem::path& plugin, const std::string& model,
         double timeout);

  // These two also throw InputError and Unavailable. Loading may take ten times the timeout.
  EngineInfo create(const EngineConfig& config, const StateSchedule& states);
  std::string faults();

  // Each token that generate was asked for restarts the clock.
  void apply(const Op& op, Listener& listener) override;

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
