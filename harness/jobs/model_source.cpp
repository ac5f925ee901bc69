#include "harness/jobs/model_source.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>

#include "core/error.h"
#include "core/suggest.h"
#include "core/temp_dir.h"
#include "core/text.h"
#include "fixtures/models/presets.h"
#include "reference/builtin.h"

namespace firstdiff {
namespace {

// For a PyTorch reference, whose source does not say at which lengths it changes.
void add_contexts(const Model* known, ModelFacts& facts) {
  if (known) {
    facts.original_contexts = reference::Builtin(*known).original_contexts;
    facts.max_context = known->max_context;
    return;
  }
  try {
    const Outline outline = read_outline(facts.path);
    if (outline.original_context > 0) facts.original_contexts = {outline.original_context};
    facts.max_context = outline.max_context;
  } catch (const InputError&) {
    // A user's own model need have no config.
  }
}

// A mistyped path must not go to the Hub, where it could be somebody's model. So OWNER is no folder here.
bool is_hub_name(const std::string& name) {
  constexpr std::array kFileEndings{".json", ".safetensors", ".model", ".bin", ".pt", ".pth"};
  const auto is_word = [](std::string_view word) {
    return !word.empty() && std::isalnum(static_cast<unsigned char>(word[0])) != 0 &&
           std::ranges::all_of(word, [](unsigned char c) {
             return std::isalnum(c) != 0 || c == '-' || c == '_' || c == '.';
           });
  };
  const size_t slash = name.find('/');
  if (slash == std::string::npos) return false;
  const std::string owner = name.substr(0, slash), rest = name.substr(slash + 1);
  const bool has_file = rest.find('/') != std::string::npos;
  std::error_code ignored;
  return is_word(owner) && is_word(rest.substr(0, rest.find_first_of("@/"))) &&
         has_file == rest.ends_with(".gguf") &&
         std::ranges::none_of(kFileEndings, [&](const char* ending) { return rest.ends_with(ending); }) &&
         !std::filesystem::exists(std::filesystem::symlink_status(owner, ignored));
}

}  // namespace

std::string Python::needed_for(std::string_view what, std::string_view extra) const {
  return fmt::format("{} needs Python: install firstdiff{} with pip, and run: python -m firstdiff {}", what,
                     extra.empty() ? "" : fmt::format("[{}]", extra), arguments);
}

std::string locate(const std::string& name, const Python& python, Python::Files files) {
  if (!is_hub_name(name)) return name;
  if (!python.fetch)
    throw InputError(name, python.needed_for("no such folder or file; a model on the Hugging Face Hub"));
  return python.fetch(name, files);
}

std::string hub_revision(const std::filesystem::path& path) {
  for (std::filesystem::path at = path; at.has_relative_path(); at = at.parent_path()) {
    const std::filesystem::path above = at.parent_path();
    if (above.filename() == "snapshots" && above.parent_path().filename().string().starts_with("models--"))
      return at.filename();
  }
  return {};
}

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

std::shared_ptr<const Reference> open_reference(const ModelChoice& model, const Python& python) {
  const std::string& which = model.reference;
  const bool is_own = which.find(':') != std::string::npos;
  if (!is_own && which != "auto" && which != "builtin" && which != "transformers") {
    throw InputError(fmt::format("--reference {}: expected auto, builtin, transformers or module:Factory",
                                 printable(which, 200)));
  }
  if (model.name.empty() && !is_own) throw InputError("--model is required");
  const std::string name = locate(model.name, python);
  std::error_code ignored;
  std::shared_ptr<const Model> known;
  std::string refusal;
  try {
    if (which == "auto" || which == "builtin") return open_reference(name);
    if (!name.empty()) known = std::make_shared<Model>(open_model(name));
  } catch (const UnsupportedModel& error) {
    if (which == "builtin" || (which == "auto" && !std::filesystem::is_directory(name, ignored))) throw;
    if (which == "auto") refusal = error.what();
  } catch (const InputError&) {
    // A user's own model may be stored in any way, and transformers reads more kinds of file than we do.
    if (which == "auto" || which == "builtin" || !std::filesystem::exists(name, ignored)) throw;
  }
  if (!python.open_source) {
    throw UnsupportedModel(python.needed_for(refusal.empty() ? "--reference " + printable(which, 200)
                                                             : refusal + "; to judge by its PyTorch source",
                                             "transformers"));
  }
  try {
    ModelFacts facts{.path = known ? known->path : std::filesystem::path(name),
                     .fingerprint = known ? known->fingerprint : "",
                     .reference = is_own ? which : "transformers"};
    if (!name.empty()) add_contexts(known.get(), facts);
    if (std::filesystem::exists(name, ignored))
      known.reset();  // but a preset's files last only as long as its Model
    const auto traced = python.open_source(std::move(facts), model.trust_remote_code);
    return {std::make_shared<std::pair<decltype(known), decltype(traced)>>(known, traced), traced.get()};
  } catch (const InputError& error) {
    if (refusal.empty()) throw;
    throw UnsupportedModel(
        fmt::format("{}; and its PyTorch source cannot be the reference: {}", refusal, error.what()));
  }
}

AnyModel open_any_model(const ModelChoice& model, const Python& python) {
  const std::string name = locate(model.name, python);
  try {
    const auto reference = open_reference(
        {name, model.reference == "auto" ? "builtin" : model.reference, model.trust_remote_code}, python);
    return {reference, reference.get()};
  } catch (const UnsupportedModel&) {
    if (model.reference != "auto") throw;
    const Outline outline = read_outline(name);
    ModelFacts facts{.path = name, .family = outline.family, .vocab = outline.vocab};
    add_contexts(nullptr, facts);
    return {std::make_shared<ModelFacts>(std::move(facts))};
  }
}

std::function<Tokens(const Tokens&, int)> greedy_of(const Reference* reference) {
  if (!reference) return {};
  return std::bind_front(&Reference::greedy, reference);
}

}  // namespace firstdiff
