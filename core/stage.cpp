#include "core/stage.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <map>
#include <mutex>
#include <stdexcept>

namespace firstdiff {
namespace {

struct CommonStage {
  std::string_view name;
  StageKind kind;
  Role role;
};

#define FIRSTDIFF_ENTRY(name, kind, role) CommonStage{#name, StageKind::kind, Role::role},
constexpr std::array kCommon{FIRSTDIFF_COMMON_STAGES(FIRSTDIFF_ENTRY)};
#undef FIRSTDIFF_ENTRY

constexpr size_t kLongestStage = 128;
constexpr std::string_view kLayerPrefix = "layers.";

// The names that are not common. None is ever removed, so views of them stay valid.
struct OtherStages {
  std::mutex mutex;
  std::map<Stage, std::string> names;
};

OtherStages& other_stages() {
  static OtherStages all;
  return all;
}

bool is_well_formed(std::string_view name) {
  const auto is_letter = [](char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_'; };
  return !name.empty() && name.size() <= kLongestStage && is_letter(name[0]) &&
         std::ranges::all_of(
             name, [&](char c) { return is_letter(c) || (c >= '0' && c <= '9') || c == '.' || c == '-'; });
}

bool is_outside_layers(Stage stage) { return stage == Stage::embed || stage > Stage::output; }

}  // namespace

std::vector<Stage> common_stages() {
  std::vector<Stage> all(kCommon.size());
  for (size_t i = 0; i < all.size(); ++i) all[i] = static_cast<Stage>(i);
  return all;
}

StageKind common_kind(Stage stage) {
  return is_common(stage) ? kCommon[static_cast<size_t>(stage)].kind : StageKind::opaque;
}

Role common_role(Stage stage) {
  return is_common(stage) ? kCommon[static_cast<size_t>(stage)].role : Role::none;
}

std::string_view name_of(Stage stage) {
  if (is_common(stage)) return kCommon[static_cast<size_t>(stage)].name;
  const std::lock_guard lock(other_stages().mutex);
  return other_stages().names.at(stage);
}

std::optional<Stage> parse_stage(std::string_view name) {
  const auto* common = std::ranges::find(kCommon, name, &CommonStage::name);
  if (common != kCommon.end()) return static_cast<Stage>(common - kCommon.begin());
  if (!is_well_formed(name)) return std::nullopt;
  const std::lock_guard lock(other_stages().mutex);
  // The top bit keeps it apart from the common stages. Should two names have one hash, the later moves up.
  for (uint64_t value = std::hash<std::string_view>()(name) >> 2 | uint64_t{1} << 63;; ++value) {
    const auto entry = other_stages().names.try_emplace(static_cast<Stage>(value), name).first;
    if (entry->second == name) return entry->first;
  }
}

Stage own_stage(std::string_view name) {
  if (const auto stage = parse_stage(name)) return *stage;
  throw std::invalid_argument("not a name for a stage: " + std::string(name));
}

std::string name_of(TensorId id) {
  const std::string stage(name_of(id.stage));
  return id.layer == kNoLayer ? stage : std::string(kLayerPrefix) + std::to_string(id.layer) + "." + stage;
}

std::optional<TensorId> parse_tensor_name(std::string_view name) {
  TensorId id;
  std::string_view rest = name;
  if (name.starts_with(kLayerPrefix)) {
    const char* end = name.data() + name.size();
    const auto [dot, error] = std::from_chars(name.data() + kLayerPrefix.size(), end, id.layer);
    if (error != std::errc() || dot == end || id.layer < 0) return std::nullopt;
    rest = {dot + 1, end};
  }
  const auto stage = parse_stage(rest);
  if (!stage || (is_common(*stage) && is_outside_layers(*stage) != (id.layer == kNoLayer)))
    return std::nullopt;
  id.stage = *stage;
  if (name_of(id) != name) return std::nullopt;  // one spelling only: not layers.03.attn
  return id;
}

}  // namespace firstdiff
