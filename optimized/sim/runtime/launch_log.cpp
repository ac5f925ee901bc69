#include "optimized/sim/launch_log.h"

#include <fmt/format.h>

#include <boost/core/demangle.hpp>
#include <map>
#include <stdexcept>
#include <utility>

#include "core/platform/process.h"

namespace firstdiff::sim {
namespace {

LaunchLog* live_log = nullptr;

// A stripped file leaves only the address.
std::string find_symbol(const void* function) {
  const std::string name = platform::symbol_at(function);
  return name.empty() ? fmt::format("{}", function) : boost::core::demangle(name.c_str());
}

}  // namespace

LaunchLog::LaunchLog(Mode mode) : mode_(mode) {
  if (live_log != nullptr) throw std::logic_error("there is already a launch log");
  live_log = this;
}

LaunchLog::~LaunchLog() { live_log = nullptr; }

std::vector<Launch> LaunchLog::take() { return std::exchange(launches_, {}); }

bool is_dry_run() { return live_log != nullptr && live_log->mode_ == LaunchLog::kDryRun; }

void log_launch(const void* kernel, Launch launch) {
  if (live_log == nullptr) return;
  static std::map<const void*, std::string> names{{nullptr, "cublasGemmEx"}};
  const auto [name, is_new] = names.try_emplace(kernel);
  if (is_new) name->second = find_symbol(kernel);
  launch.kernel = name->second;
  live_log->launches_.push_back(std::move(launch));
}

}  // namespace firstdiff::sim
