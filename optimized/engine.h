// The CUDA engine: `cuda` when nvcc builds its kernels, `cuda-sim` when the emulator runs them.
#pragma once

#include <functional>
#include <memory>

#include "core/engine.h"
#include "core/model/model.h"
#include "optimized/generate/loop.h"
#include "optimized/plan/plan.h"

namespace firstdiff::gpu {

// Ways to inspect or change the engine from outside. Either may be empty.
struct Hooks {
  PlanHook edit_plan;                                     // before each plan is run or captured
  std::function<void(GenerationParts&)> edit_generation;  // once
};

// Checks the settings and the device, and only then loads the model. Throws InputError or Unavailable.
Model open_model(const EngineConfig& config);

// The engine knows no faults, and does not look at config.fault.
std::unique_ptr<Engine> create_engine(Model model, const EngineConfig& config, const Hooks& hooks = {});

}  // namespace firstdiff::gpu
