// Finds a checkpoint's family, and has that load it.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <climits>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/formats/limits.h"
#include "core/json.h"
#include "core/model/gguf_scales.h"
#include "core/model/loader.h"
#include "core/model/quantised_folder.h"
#include "core/text.h"

// Every family, by the name of the function in families/ that describes it.
// clang-format off
#define FIRSTDIFF_FAMILIES(X) \
  X(qwen3_5) X(qwen3_5_moe) X(qwen3_next) X(rwkv6qwen2) X(rwkv7) X(granitemoehybrid) \
  X(bamba) X(falcon_h1) X(mamba2) X(nemotron_h) X(jamba) X(lfm2) \
  X(lfm2_moe) X(olmo_hybrid) X(kimi_linear) X(gemma2) X(gemma3) X(gemma4) \
  X(gemma4_unified) X(gpt_oss) X(qwen2) X(qwen3) X(qwen3_moe) X(mellum) \
  X(llama) X(llama4) X(smollm3) X(seed_oss) X(apertus) X(phi3) \
  X(mistral) X(ministral) X(ministral3) X(mixtral) X(mistral4) X(granite) \
  X(granitemoe) X(granite_swa) X(deepseek_v3) X(glm4) X(glm4_moe) X(glm4_moe_lite) \
  X(solar_open) X(ernie4_5_moe) X(hy_v3) X(minimax_m2) X(mimo_v2_flash) X(laguna) \
  X(afmoe) X(olmo3) X(exaone4) X(exaone_moe) X(cohere2) X(cohere2_moe)
// clang-format on

namespace firstdiff {
namespace loader {

#define FIRSTDIFF_DECLARE(name) Family name();
FIRSTDIFF_FAMILIES(FIRSTDIFF_DECLARE)
#undef FIRSTDIFF_DECLARE

namespace {

const std::vector<Family>& families() {
#define FIRSTDIFF_DESCRIBE(name) name(),
  static const std::vector<Family> kFamilies{FIRSTDIFF_FAMILIES(FIRSTDIFF_DESCRIBE)};
#undef FIRSTDIFF_DESCRIBE
  return kFamilies;
}

std::string_view family_key(Format format) {
  return format == Format::gguf ? "general.architecture" : "model_type";
}

const Family* find_family(const std::string& wanted, Format format) {
  const auto found = std::ranges::find_if(families(), [&](const Family& family) {
    if (format == Format::gguf) return std::ranges::count(family.architectures, wanted) > 0;
    return wanted == family.name || (!wanted.empty() && wanted == family.text_type);
  });
  return found == families().end() ? nullptr : &*found;
}

// Types that only wrap a text model of another family, and the family that they take if they name none.
constexpr std::pair<std::string_view, std::string_view> kWrappers[] = {{"mistral3", "mistral"},
                                                                       {"kimi_k25", "deepseek_v3"}};

const Family& family_of(const Settings& root, Format format) {
  const bool gguf = format == Format::gguf;
  const std::string_view key = family_key(format);
  std::string wanted = root.text(key);
  for (const auto& [wrapper, usual] : kWrappers) {
    if (gguf || wanted != wrapper) continue;
    if (!root.has("text_config")) root.unsupported("text_config", "is missing");
    wanted = root.object("text_config").text(key, usual);
    if (wanted == "kimi_k2") wanted = usual;  // Kimi's own name for it
  }
  if (const Family* family = find_family(wanted, format)) {
    if (!gguf && family->gguf_only) root.refuse(key, "this family is read from GGUF only");
    return *family;
  }
  std::vector<std::string_view> known;
  for (const Family& family : families()) {
    if (!gguf) known.push_back(family.name);
    if (gguf) known.insert(known.end(), family.architectures.begin(), family.architectures.end());
  }
  root.unsupported(key, fmt::format("{} is an unknown family; the supported ones are {}", quote(wanted),
                                    fmt::join(known, ", ")));
}

Format format_of(const std::filesystem::path& path) {
  namespace fs = std::filesystem;
  std::error_code ignored;  // opening the path reports it
  if (fs::is_directory(path, ignored))
    return fs::exists(fs::symlink_status(path / "config.json", ignored)) ? Format::hugging_face
                                                                         : Format::gguf;
  if (fs::exists(path, ignored) && (path.extension() == ".safetensors" || path.extension() == ".json"))
    throw InputError(path, "this is one part of a Hugging Face model; give the path of its folder");
  return Format::gguf;
}

Settings read_config(const std::filesystem::path& folder) {
  const std::filesystem::path file = folder / "config.json";
  return {file, std::make_shared<const nlohmann::json>(read_json_file(file))};
}

Checkpoint read_checkpoint(const std::filesystem::path& path) {
  if (format_of(path) == Format::gguf) {
    Checkpoint file = read_gguf(path);
    join_gguf_scales(file);
    return file;
  }
  // An unknown family is refused as such, even if its weights are in a form that is never read.
  if (const Settings config = read_config(path); config.has("model_type"))
    family_of(config, Format::hugging_face);
  Checkpoint folder = read_hf_folder(path);
  join_quantised_tensors(folder);
  restore_taps(folder);
  return folder;
}

// No formula depends on these lengths, so one that is malformed counts as not stated.
Outline with_contexts(Outline outline, const Settings& text) {
  try {
    const std::string_view key = text.stated_of({"max_position_embeddings", "n_positions", "context_length"});
    outline.max_context = text.states(key) ? text.integer(key, 0, INT_MAX, 0) : 0;
    const Settings rope = text.object(text.either("rope_scaling", "rope_parameters"));
    constexpr std::string_view kOriginal = "original_max_position_embeddings";
    outline.original_context = (text.has(kOriginal) ? text : rope).integer(kOriginal, 0, INT_MAX, 0);
    if (rope.text(rope.either("rope_type", "type"), "") == "dynamic") {  // it stretches the stated context
      outline.original_context = outline.max_context;
      outline.max_context =
          static_cast<int>(std::min<double>(outline.max_context * rope.positive("factor"), INT_MAX));
    }
  } catch (const InputError&) {
  }
  return outline;
}

struct Loaded {
  Inventory record;
  LegacySettings legacy;
};

Loaded run_family(Checkpoint checkpoint, const std::filesystem::path& path, bool invents = false) {
  const Settings root(checkpoint.settings_file, checkpoint.settings);
  const Family& family = family_of(root, checkpoint.format);
  Loader loader(family, root, Weights(std::move(checkpoint), invents));
  family.load(loader);
  Loaded loaded{.legacy = loader.legacy};
  const Settings text = loader.config;
  loaded.record = std::move(loader).finish();
  loaded.record.model.max_context = with_contexts({}, text).max_context;
  loaded.record.model.path = path;
  return loaded;
}

// The rows of the embedding, or 0 if no tensor has one of its usual names.
int stored_vocab(const Checkpoint& checkpoint) {
  for (const auto& [name, tensor] : checkpoint.tensors) {
    const Shape& shape = tensor.view.shape;
    if ((name == "token_embd.weight" || name.ends_with("embed_tokens.weight")) && shape.size() == 2 &&
        shape[0] <= limits::kSize)
      return static_cast<int>(shape[0]);
  }
  return 0;
}

int vocab_or(const Settings& settings, int stored) {
  return settings.size("vocab_size", stored > 0 ? std::optional(stored) : std::nullopt);
}

// The text model's settings may be nested, even twice. transformers leaves out of nested ones any value that
// is its default.
int folder_vocab(const std::filesystem::path& folder, Settings config, const Family* family) {
  for (const char* part : {"thinker_config", "text_config", "llm_config", "language_config"}) {
    const bool says_more =
        config.has(part) && (!config.has("vocab_size") || config.object(part).has("vocab_size"));
    if (says_more) config = config.object(part);
  }
  if (family) config = config.with_defaults(family->defaults);
  const std::string_view key = config.either("vocab_size", config.either("padded_vocab_size", "n_vocab"));
  return config.has(key) ? config.size(key) : vocab_or(config, stored_vocab(read_hf_folder(folder)));
}

}  // namespace
}  // namespace loader

Inventory read_inventory(const std::filesystem::path& path) {
  return loader::run_family(loader::read_checkpoint(path), path).record;
}

Inventory invent_inventory(std::string_view config, const std::string& origin) {
  const auto settings = std::make_shared<const nlohmann::json>(parse_json(config, origin));
  return loader::run_family({Format::hugging_face, origin, settings, origin, {}, {origin}}, origin, true)
      .record;
}

Model load_model(const std::filesystem::path& path) {
  loader::Loaded loaded = loader::run_family(loader::read_checkpoint(path), path);
  loaded.record.model.fingerprint = loader::fingerprint_of(loaded.record, loaded.legacy);
  return std::move(loaded.record.model);
}

Model load_model_without_fingerprint(const std::filesystem::path& path) { return read_inventory(path).model; }

bool is_builtin_family(const std::string& model_type) {
  return loader::find_family(model_type, Format::hugging_face) != nullptr ||
         std::ranges::any_of(loader::kWrappers,
                             [&](const auto& wrapper) { return wrapper.first == model_type; });
}

Outline read_outline(const std::filesystem::path& path) {
  const Format format = loader::format_of(path);
  if (format == Format::hugging_face) {
    const loader::Settings config = loader::read_config(path);
    const std::string family = printable(config.text(loader::family_key(format)));
    return loader::with_contexts(
        {family, loader::folder_vocab(path, config, loader::find_family(family, format))},
        config.is_object("text_config") ? config.object("text_config") : config);
  }
  const Checkpoint checkpoint = read_gguf(path);
  const loader::Settings root(checkpoint.settings_file, checkpoint.settings);
  const std::string family = root.text(loader::family_key(format));
  const loader::Settings keys = root.with_prefix(family + ".");
  return loader::with_contexts({family, loader::vocab_or(keys, loader::stored_vocab(checkpoint))}, keys);
}

}  // namespace firstdiff
