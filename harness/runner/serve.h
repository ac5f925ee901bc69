// The worker's side of the channel, for a plugin and for a Python engine alike.
#pragma once

#include <string>

#include "core/abi/firstdiff_engine.h"

namespace firstdiff {

// Comes first. From then on the process ends when the harness does.
void start_worker();

// Answers the harness until it asks the worker to quit. A request that fails ends the worker.
void serve(const fd_plugin& plugin) noexcept;

// Answers the request with an fd_status, and ends the worker.
[[noreturn]] void fail_request(int status, const std::string& message);

// Ends this process and every child of the engine's.
[[noreturn]] void end_worker();

}  // namespace firstdiff
