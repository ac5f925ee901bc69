#pragma once

#include <memory>

#include "core/engine.h"

namespace firstdiff::reference {

// The reference as an engine, one step at a time. It has every capability, and always computes in float64.
std::unique_ptr<Engine> make_engine(Model model, bool taps);

}  // namespace firstdiff::reference
