#pragma once

#include <memory>

#include "core/engine.h"
#include "core/model/model.h"

namespace firstdiff {
class Reference;
}

namespace firstdiff::reference {

class Edits;
class Rounding;

// The reference as an engine, one step at a time. It has every capability, and computes in float64 unless
// hooks, which must outlive it, make it round or go wrong.
std::unique_ptr<Engine> make_engine(Model model, bool taps, Rounding* rounding = nullptr,
                                    Edits* edits = nullptr);

// The `count` tokens that follow a prompt, if each is the likeliest.
Tokens greedy_tokens(const Reference& model, const Tokens& prompt, int count);

}  // namespace firstdiff::reference
