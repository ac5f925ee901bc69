// An engine in the caller's process. There is no watchdog, so its crash or hang is the caller's too.
#pragma once

#include <functional>
#include <memory>

#include "harness/runner/driver.h"

namespace firstdiff {

using EngineMaker = std::function<std::unique_ptr<Engine>(const EngineConfig&)>;

// A std::exception from the engine is its failure. Anything else that it throws passes through, which is how
// a host stops the job.
class InProcess : public Driver {
 public:
  // Throws as `apply` does, and InputError.
  InProcess(const EngineMaker& make, const EngineConfig& config, StateSchedule states);

  EngineInfo info() const { return engine_->info(); }
  void apply(const Op& op, Listener& listener) override;

 private:
  class Relay;

  std::unique_ptr<Engine> engine_;
  StateSchedule states_;
};

}  // namespace firstdiff
