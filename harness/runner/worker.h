// An engine in another process, under a watchdog.
#pragma once

#include <chrono>
#include <nlohmann/json_fwd.hpp>

#include "core/platform/process.h"
#include "harness/runner/channel.h"
#include "harness/runner/driver.h"

namespace firstdiff {

class Worker : public Driver {
 public:
  static constexpr int kTokensInTimeout = 512;

  // `command` starts a program that calls `serve`. `timeout` is in seconds, for each step. If it `grows`, a
  // step gets that much for every kTokensInTimeout of its tokens.
  Worker(const std::vector<std::string>& command, double timeout, bool grows);
  ~Worker() override;

  // These two throw as `apply` does, and InputError. Loading may take ten times the timeout.
  EngineInfo create(const EngineConfig& config, const StateSchedule& states);
  std::string faults();

  // Each token that generate was asked for restarts the clock.
  void apply(const Op& op, Listener& listener) override;

  // Frees the engine. The process can then create another.
  void destroy();

 private:
  void request(MessageKind kind, const nlohmann::json& text, double seconds, const std::string& data = {});
  Message next();
  nlohmann::json load(MessageKind kind, const nlohmann::json& text, const std::string& data = {});

  platform::Process process_;
  double timeout_;
  bool grows_;
  int context_ = 0;
  double allowed_ = 0;
  bool destroyed_ = false;  // the last request was a destroy that returned
  std::chrono::steady_clock::time_point started_;
};

}  // namespace firstdiff
