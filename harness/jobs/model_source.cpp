#include "harness/jobs/model_source.h"

#include "core/error.h"
#include "core/suggest.h"
#include "core/temp_dir.h"
#include "fixtures/models/presets.h"
#include "reference/builtin.h"
#include "reference/engine.h"

namespace firstdiff {

Model open_model(const std::string& name) {
  std::error_code ignored;
  if (std::filesystem::exists(name, ignored)) return load_model(name);
  if (!models::is_preset(name)) {
    std::vector<std::string> names;
    for (const models::Preset& preset : models::presets()) names.push_back(preset.name);
    throw InputError(name, "no such folder, file or preset" + suggest(name, names));
  }
  struct Written {
    TempDir folder;
    std::shared_ptr<const void> files;
  };
  const auto written = std::make_shared<Written>();
  const std::filesystem::path path = written->folder.path() / name;
  models::write_preset(name, path);
  Model model = load_model(path);
  written->files = model.storage;
  model.storage = written;
  return model;
}

std::shared_ptr<const Reference> open_reference(const std::string& name) {
  return std::make_shared<reference::Builtin>(open_model(name));
}

AnyModel open_any_model(const std::string& name) {
  try {
    const std::shared_ptr<const Reference> reference = open_reference(name);
    return {reference, reference.get()};
  } catch (const UnsupportedModel&) {
    const Outline outline = read_outline(name);
    return {std::make_shared<ModelFacts>(
        ModelFacts{.path = name, .family = outline.family, .vocab = outline.vocab})};
  }
}

std::function<Tokens(const Tokens&, int)> greedy_of(const Reference* reference) {
  if (!reference) return {};
  return [reference](const Tokens& prompt, int count) {
    return reference::greedy_tokens(*reference, prompt, count);
  };
}

}  // namespace firstdiff
