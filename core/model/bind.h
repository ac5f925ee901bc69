// Joins settings and weights into a Model.
#pragma once

#include "core/model/spec.h"
#include "core/model/weights.h"
#include "core/model/model.h"

namespace firstdiff::loader {

// Fills everything but `path` and `fingerprint`. Throws InputError for a tensor that is missing, misshapen or
// left over.
Model bind_model(const Spec& spec, Weights& weights);

}  // namespace firstdiff::loader
