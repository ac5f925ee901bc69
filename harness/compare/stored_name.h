#pragma once

#include "core/model/inventory.h"

namespace firstdiff {

bool is_hugging_face(const Model& model);

// What the model's files call a weight, found by its content. Empty if no tensor has that, or several do.
std::string stored_name(const Model& model, const Weight& weight);

}  // namespace firstdiff
