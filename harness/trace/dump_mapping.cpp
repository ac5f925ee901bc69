#include "harness/trace/dump_mapping.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/formats/limits.h"
#include "core/json.h"
#include "core/suggest.h"
#include "core/text.h"
#include "harness/scenario/op_json.h"
#include "harness/trace/trace.h"

namespace firstdiff {
namespace {

using nlohmann::json;

constexpr std::string_view kPlaceholder = "{layer}";
constexpr size_t kEntries = 4096;  // in each part of the file
constexpr size_t kNone = std::string_view::npos;

bool is_digit(char c) { return c >= '0' && c <= '9'; }

// `*` is any text and the placeholder any number.
bool matches(std::string_view pattern, std::string_view name) {
  size_t p = 0, n = 0, star = kNone, resume = 0;
  while (n < name.size()) {
    const std::string_view rest = pattern.substr(p);
    if (rest.starts_with('*')) {
      star = ++p;
      resume = n;
    } else if (rest.starts_with(kPlaceholder) && is_digit(name[n])) {
      p += kPlaceholder.size();
      while (n < name.size() && is_digit(name[n])) ++n;
    } else if (rest.starts_with(name[n])) {
      ++p;
      ++n;
    } else if (star != kNone) {
      p = star;
      n = ++resume;
    } else {
      return false;
    }
  }
  return pattern.find_first_not_of('*', p) == kNone;
}

std::optional<int> layer_in(std::string_view pattern, std::string_view name) {
  const size_t at = pattern.find(kPlaceholder);
  if (!name.starts_with(pattern.substr(0, at))) return std::nullopt;
  int layer = -1;
  const char* end = name.data() + name.size();
  const std::string_view after(std::from_chars(name.data() + at, end, layer).ptr, end);
  return layer >= 0 && after == pattern.substr(at + kPlaceholder.size()) ? std::optional(layer)
                                                                         : std::nullopt;
}

// Returns how often the placeholder is there.
int check_pattern(std::string_view pattern, const std::string& origin) {
  if (pattern.empty() || pattern.size() > limits::kNameBytes) {
    throw InputError(origin, fmt::format("{} must have 1 to {} bytes", quote(pattern), limits::kNameBytes));
  }
  int count = 0;
  for (size_t at = 0; (at = pattern.find('{', at)) != kNone; ++at, ++count) {
    if (!pattern.substr(at).starts_with(kPlaceholder)) {
      throw InputError(origin, fmt::format("{}: the only placeholder is {}", quote(pattern), kPlaceholder));
    }
  }
  return count;
}

int groups_from_json(const json& by, const std::string& origin) {
  if (by == "head") return Joint::kByHead;
  if (by == "channel") return Joint::kByChannel;
  if (by.is_number_integer() && by >= 1 && by <= limits::kSize) return by;
  throw InputError(origin, R"("by" must be "head", "channel" or a number of groups)");
}

}  // namespace

json mapping_part(const json& keys, const char* key, const json& empty, const std::string& origin) {
  json part = keys.value(key, empty);
  if (part.type() != empty.type()) {
    throw InputError(origin,
                     fmt::format("\"{}\" must be {}", key, empty.is_array() ? "a list" : "an object"));
  }
  if (part.size() > kEntries) {
    throw InputError(origin, fmt::format("\"{}\" is over the limit of {} entries", key, kEntries));
  }
  return part;
}

void Mapping::lay_over_file_in(const std::filesystem::path& folder) {
  const std::string path = folder / kFile;
  std::error_code ignored;
  if (exists(std::filesystem::symlink_status(path, ignored))) lay_over(read_json_file(path), path);
}

void Mapping::lay_over(const json& keys, const std::string& origin) {
  require_keys(keys, {"names", "joined", "ignore", "axes", "rotary_pairs", "last_row", "ranks", "replicas"},
               origin);
  if (keys.contains("names")) read_names(keys, origin);
  if (keys.contains("joined")) read_joined(keys, origin);
  read_layout(keys, model_, origin, layout);
  if (keys.contains("last_row")) read_last_row(keys["last_row"], origin + ": last_row");
  if (keys.contains("replicas")) {
    exact_replicas = keys["replicas"] == "exact";
    if (!exact_replicas && keys["replicas"] != "close")
      throw InputError(origin, R"("replicas" must be "exact" or "close")");
  }
  if (keys.contains("ignore")) ignored_.clear();
  for (const json& pattern : mapping_part(keys, "ignore", json::array(), origin)) {
    if (!pattern.is_string()) throw InputError(origin, "\"ignore\" must be a list of strings");
    check_pattern(ignored_.emplace_back(pattern.get<std::string>()), origin + ": ignore");
  }
}

void Mapping::read_names(const json& keys, const std::string& origin) {
  exact_.clear();
  patterns_.clear();
  const json names = mapping_part(keys, "names", json::object(), origin);
  for (const auto& item : names.items()) {
    if (!item.value().is_string())
      throw InputError(origin, "names: " + quote(item.key()) + " must map to a string");
    add_name(item.key(), item.value(), origin + ": names");
  }
}

void Mapping::read_joined(const json& keys, const std::string& origin) {
  joined_.clear();
  const json joined = mapping_part(keys, "joined", json::object(), origin);
  for (const auto& item : joined.items()) {
    const std::string entry_origin = fmt::format("{}: joined: {}", origin, quote(item.key()));
    if (!model_.table)
      throw InputError(entry_origin, "it can be taken apart only with the model; give --model");
    if (check_pattern(item.key(), origin + ": joined") != 1)
      throw InputError(entry_origin, fmt::format("the name needs {} once", kPlaceholder));
    const json entry = item.value().is_array() ? json{{"parts", item.value()}} : item.value();
    require_keys(entry, {"parts", "by"}, entry_origin);
    JoinedStages& stages = joined_[item.key()];
    if (entry.contains("by")) stages.groups = groups_from_json(entry["by"], entry_origin);
    for (const json& part : list_at(entry, "parts", entry_origin)) {
      if (!part.is_string()) throw InputError(entry_origin, "each part must be the name of a stage");
      const Stage stage = stage_called(part, model_.table, entry_origin);
      if (std::ranges::count(stages.parts, stage) > 0)
        throw InputError(entry_origin, fmt::format("{} is there twice", name_of(stage)));
      stages.parts.push_back(stage);
    }
    if (stages.parts.size() < 2)
      throw InputError(entry_origin, R"(it needs two parts or more; one goes under "names")");
  }
}

void Mapping::read_last_row(const json& value, const std::string& origin) {
  const char* rule = "expected true, false or a list of stages";
  if (!value.is_boolean() && !value.is_array()) throw InputError(origin, rule);
  all_last_rows_ = value == true;
  last_rows_.clear();
  for (const json& name : value.is_array() ? value : json::array()) {
    if (!name.is_string()) throw InputError(origin, rule);
    const Stage stage = last_rows_.emplace_back(stage_called(name, model_.table, origin));
    if (is_common(stage) && common_kind(stage) != StageKind::activation)
      throw InputError(origin, fmt::format("{} is a state, which needs all its rows", name_of(stage)));
  }
  if (!model_.table && (all_last_rows_ || !last_rows_.empty()))
    throw InputError(origin, "rows can be told apart only with the model; give --model");
}

bool Mapping::takes_last_row(const StageInfo& stage) const {
  return !stage.is_state() && (all_last_rows_ || std::ranges::count(last_rows_, stage.id.stage) > 0);
}

bool Mapping::is_empty() const {
  return exact_.empty() && patterns_.empty() && joined_.empty() && ignored_.empty() &&
         layout == OwnLayout() && !all_last_rows_ && last_rows_.empty();
}

Mapping Mapping::without_names() const {
  Mapping rest = *this;
  rest.lay_over({{"names", json::object()}, {"joined", json::object()}, {"ignore", json::array()}}, kFile);
  return rest;
}

void Mapping::add_name(const std::string& name, const std::string& target, const std::string& origin) {
  const int placeholders = check_pattern(name, origin);
  const StageInfo* known = model_.table ? model_.table->find(target) : nullptr;
  std::optional<TensorId> id = known ? known->id : parse_tensor_name(target);
  // A name that is not a common one could be a stage of a layer as well as a whole tensor name.
  if (id && !is_common(id->stage) &&
      (model_.table ? !model_.table->find(*id) : id->layer == kNoLayer && placeholders > 0))
    id.reset();
  if (id && placeholders == 0) {
    exact_[name] = *id;
    return;
  }
  if (id) {
    throw InputError(origin, fmt::format("{} has {}, so it must map to a stage of a layer, not to {}",
                                         quote(name), kPlaceholder, target));
  }
  patterns_[name] = stage_called(target, model_.table, origin);
  if (placeholders != 1) {
    throw InputError(origin, fmt::format("{} needs {} once, or a whole tensor name such as layers.0.{}",
                                         quote(name), kPlaceholder, target));
  }
}

bool Mapping::ignores(std::string_view name) const {
  return std::ranges::any_of(ignored_, [&](const std::string& pattern) { return matches(pattern, name); });
}

// In a hybrid model, a joined tensor's name may be a plain one in the layers that lack its parts.
Joint Mapping::tensors(const std::string& name) const {
  std::optional<Joint> found;
  std::optional<TensorId> lacking;
  for (const auto& [pattern, stages] : joined_) {
    const std::optional<int> layer = layer_in(pattern, name);
    if (!layer) continue;
    Joint joint{{}, stages.groups};
    for (const Stage stage : stages.parts) joint.parts.push_back({*layer, stage});
    const auto absent =
        std::ranges::find_if(joint.parts, [&](TensorId id) { return !model_.table->find(id); });
    if (absent != joint.parts.end()) {
      lacking = *absent;
      continue;
    }
    for (const TensorId id : std::span(joint.parts).subspan(1)) {
      const StageInfo &part = model_.table->at(id), &first = model_.table->at(joint.parts[0]);
      if (part.kind != first.kind || part.rows != first.rows || part.kind == StageKind::accumulated) {
        throw InputError(fmt::format("{} cannot join {} and {}, whose rows are not for the same tokens",
                                     quote(name), name_of(first.id.stage), name_of(id.stage)));
      }
    }
    if (found) throw InputError(fmt::format("{} fits two of the joined names in {}", quote(name), kFile));
    found = std::move(joint);
  }
  if (found) return *found;
  try {
    return {{tensor(name)}};
  } catch (const InputError&) {
    if (!lacking) throw;
    throw InputError(
        fmt::format("{} joins {}, which this model does not have", quote(name), name_of(*lacking)));
  }
}

TensorId Mapping::tensor(const std::string& name) const {
  std::optional<TensorId> id;
  if (const auto found = exact_.find(name); found != exact_.end()) {
    id = found->second;
  } else {
    for (const auto& [pattern, stage] : patterns_) {
      const std::optional<int> layer = layer_in(pattern, name);
      if (layer && id) throw InputError(fmt::format("{} fits two of the names in {}", quote(name), kFile));
      if (layer) id = {*layer, stage};
    }
  }
  if (!id) {
    if (const StageInfo* stage = model_.table ? model_.table->find(name) : nullptr) return stage->id;
    const std::optional<TensorId> own = parse_tensor_name(name);
    if (!own || (model_.table && !is_common(own->stage) && !model_.table->find(*own))) refuse_unknown(name);
    return model_.table ? stage_named(name, *model_.table).id : *own;
  }
  if (!model_.table || model_.table->find(*id)) return *id;
  throw InputError(fmt::format("{} maps to {}, which this model does not have", quote(name), name_of(*id)));
}

void Mapping::refuse_unknown(const std::string& name) const {
  std::vector<std::string> known;
  known.reserve(exact_.size());
  for (const auto& [own, id] : exact_) known.push_back(own);
  for (const StageInfo& info : model_.table ? std::span(model_.table->all()) : std::span<const StageInfo>()) {
    known.push_back(name_of(info.id));
    for (const auto& [pattern, stage] : patterns_) {
      if (stage != info.id.stage) continue;
      known.push_back(pattern);
      known.back().replace(pattern.find(kPlaceholder), kPlaceholder.size(), std::to_string(info.id.layer));
    }
  }
  std::string hint = suggest(name, known);
  if (hint.empty()) hint = fmt::format("; list it under \"names\" or \"ignore\" in {}", kFile);
  throw InputError("unknown tensor name " + quote(name) + hint +
                   (model_.table ? hint_for_module(name, *model_.table) : ""));
}

}  // namespace firstdiff
