#include "core/plugin.h"

#include "core/fingerprint.h"
#include "reference/engine.h"

const fd_plugin* firstdiff_plugin() {
  using namespace firstdiff;
  return export_plugin([](const EngineConfig& config) {
    refuse_options(config);
    return reference::make_engine(load_model_without_fingerprint(config.model), config.taps);
  });
}
