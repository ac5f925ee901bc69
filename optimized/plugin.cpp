#include "core/plugin.h"

#include "core/error.h"
#include "optimized/engine.h"

namespace firstdiff::gpu {
namespace {

std::unique_ptr<Engine> create(const EngineConfig& config) {
  if (!config.fault.empty()) {
    throw InputError("this engine has no faults; '" + config.fault + "' needs its mutant plugin");
  }
  return create_engine(open_model(config), config);
}

}  // namespace
}  // namespace firstdiff::gpu

const fd_plugin* firstdiff_plugin() { return firstdiff::export_plugin(firstdiff::gpu::create); }
