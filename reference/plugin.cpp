#include "core/plugin.h"

#include "core/error.h"
#include "reference/engine.h"

const fd_plugin* firstdiff_plugin() {
  using namespace firstdiff;
  return export_plugin([](const EngineConfig& config) {
    if (!config.fault.empty()) throw InputError("the reference has no faults to plant");
    return reference::make_engine(load_model(config.model), config.taps);
  });
}
