// The tensors of a built-in model, for engines that need their names and shapes but none of the arithmetic.
#pragma once

#include "core/model/model.h"
#include "core/schema.h"

namespace firstdiff::reference {

Schema schema_of(const Model& model);

std::vector<Convention> builtin_conventions();  // of every operation, by name

}  // namespace firstdiff::reference
