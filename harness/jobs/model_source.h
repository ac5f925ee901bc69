#pragma once

#include <functional>
#include <memory>

#include "core/engine.h"
#include "core/model/model.h"
#include "reference/reference.h"

namespace firstdiff {

// A Hugging Face folder, a GGUF file or a preset. A preset is written to a temporary folder, where an engine
// can load it, for as long as the Model lives.
Model open_model(const std::string& name);

// The reference that knows such a model. Throws InputError.
std::shared_ptr<const Reference> open_reference(const std::string& name);

// A model that need not be known, for the jobs that judge nothing.
struct AnyModel {
  std::shared_ptr<const ModelFacts> facts;
  const Reference* reference = nullptr;  // the same object, if a reference knows the model
};
AnyModel open_any_model(const std::string& name);

// For ScenarioOptions::greedy. It is empty without a reference, and must not outlive one.
std::function<Tokens(const Tokens&, int)> greedy_of(const Reference* reference);

}  // namespace firstdiff
