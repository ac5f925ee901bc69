#include <fmt/format.h>

#include "core/error.h"
#include "core/fingerprint.h"
#include "core/formats/checkpoint.h"
#include "core/model/bind.h"
#include "core/model/fingerprint.h"
#include "core/model/model.h"

namespace firstdiff {
namespace {

namespace fs = std::filesystem;

Checkpoint read_checkpoint(const fs::path& path) {
  std::error_code ignored;  // opening the path reports it
  if (fs::is_directory(path, ignored)) {
    const bool has_config = fs::exists(fs::symlink_status(path / "config.json", ignored));
    return has_config ? read_hf_folder(path) : read_gguf(path);
  }
  if (fs::exists(path, ignored) && (path.extension() == ".safetensors" || path.extension() == ".json")) {
    throw InputError(path, "this is one part of a Hugging Face model; give the path of its folder");
  }
  return read_gguf(path);
}

Model load_checkpoint(const fs::path& path, bool with_fingerprint) {
  Checkpoint checkpoint = read_checkpoint(path);
  const loader::Settings settings(checkpoint.settings_file, checkpoint.settings);
  const loader::Spec spec =
      checkpoint.format == Format::gguf ? loader::gguf_spec(settings) : loader::hf_spec(settings);
  loader::Weights weights(std::move(checkpoint));
  Model model = loader::bind_model(spec, weights);
  model.path = path;
  model.window = spec.window;
  if (with_fingerprint) model.fingerprint = loader::fingerprint_of(model, spec, weights);
  return model;
}

}  // namespace

Model load_model(const fs::path& path) { return load_checkpoint(path, true); }

void require_within_window(const Model& model, int64_t tokens) {
  if (!model.window || tokens <= *model.window) return;
  throw InputError(model.path / "config.json",
                   fmt::format("sliding_window = {0} is not supported (sliding-window attention), except in "
                               "sequences of up to {0} tokens, where it changes nothing",
                               *model.window));
}

Model load_model_without_fingerprint(const fs::path& path) { return load_checkpoint(path, false); }

}  // namespace firstdiff
