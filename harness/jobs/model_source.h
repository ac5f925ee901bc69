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
  std::string name;                // as `locate` takes it; a user's own reference may need none
  std::string reference = "auto";  // or builtin, transformers, or module:Factory
  bool trust_remote_code = false;
};

// What only the Python package can do for a model. In the C++ program, the functions are empty.
struct Python {
  enum class Files { model, tokenizer, config };

  // Its PyTorch source. `facts` has the path, and the fingerprint if the built-in loader knows the model.
  std::function<std::shared_ptr<const Reference>(ModelFacts facts, bool trust_remote_code)> open_source;
  // The place of those of its files in the cache of the Hugging Face Hub, which gets them if need be.
  std::function<std::string(const std::string& name, Files files)> fetch;
  std::string arguments;  // of the command

  // The message for what the C++ program lacks, with the command to run. `extra` is as in firstdiff[extra].
  std::string needed_for(std::string_view what, std::string_view extra = "") const;
};

// A name on the Hub, OWNER/MODEL[@REVISION][/FILE.gguf], becomes a path. Any other stays as it is.
std::string locate(const std::string& name, const Python& python, Python::Files files = Python::Files::model);
std::string hub_revision(const std::filesystem::path& path);  // empty unless the path is in the Hub's cache

// These throw InputError. The first is for the built-in reference.
std::shared_ptr<const Reference> open_reference(const std::string& name);
std::shared_ptr<const Reference> open_reference(const ModelChoice& model, const Python& python);

// A model that need not be known, for the jobs that judge nothing.
struct AnyModel {
  std::shared_ptr<const ModelFacts> facts;
  const Reference* reference = nullptr;  // the same object, if a reference knows the model
};
// It traces no PyTorch source unless the choice names one.
AnyModel open_any_model(const ModelChoice& model, const Python& python = {});

// For ScenarioOptions::greedy. It is empty without a reference, and must not outlive one.
std::function<Tokens(const Tokens&, int)> greedy_of(const Reference* reference);

}  // namespace firstdiff
