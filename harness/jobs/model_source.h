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

struct ModelChoice {
  std::string name;                // as open_model takes it; a user's own reference may need none
  std::string reference = "auto";  // or builtin, transformers, or module:Factory
  bool trust_remote_code = false;
};

// How a program reaches a model's PyTorch source.
struct PyTorchSource {
  // Empty without Python. `facts` has the path, and the fingerprint if the built-in loader knows the model.
  std::function<std::shared_ptr<const Reference>(ModelFacts facts, bool trust_remote_code)> open;
  std::string arguments;  // of the command, for a message that says to run them with Python
};

// These throw InputError. The first is for the built-in reference.
std::shared_ptr<const Reference> open_reference(const std::string& name);
std::shared_ptr<const Reference> open_reference(const ModelChoice& model, const PyTorchSource& pytorch);

// A model that need not be known, for the jobs that judge nothing.
struct AnyModel {
  std::shared_ptr<const ModelFacts> facts;
  const Reference* reference = nullptr;  // the same object, if a reference knows the model
};
// It traces no PyTorch source unless the choice names one.
AnyModel open_any_model(const ModelChoice& model, const PyTorchSource& pytorch = {});

// For ScenarioOptions::greedy. It is empty without a reference, and must not outlive one.
std::function<Tokens(const Tokens&, int)> greedy_of(const Reference* reference);

}  // namespace firstdiff
