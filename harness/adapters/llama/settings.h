// The engine's options, which are named after llama.cpp's own flags.
#pragma once

#include "core/engine.h"

namespace firstdiff::llama {

struct Settings {
  bool flash_attention = true;
  bool unified_cache = true;
  DType key_cache = DType::f16;
  DType value_cache = DType::f16;
  int gpu_layers = 0;
  int threads = 1;
  int micro_batch = 512;
  int rollback_snapshots = 0;  // of a recurrent state
};

// Throws InputError for an unknown key or a bad value.
Settings read_settings(const EngineConfig& config);

}  // namespace firstdiff::llama
