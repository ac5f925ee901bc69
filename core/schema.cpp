#include "core/schema.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <map>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/formats/limits.h"
#include "core/json.h"
#include "core/text.h"

namespace firstdiff {
namespace {

constexpr std::array<std::string_view, 5> kKindNames{"activation", "cache", "window", "accumulated",
                                                     "opaque"};
constexpr std::array<std::string_view, 8> kRoleNames{"none",     "residual",  "norm", "term",
                                                     "rotation", "attention", "scan", "token_shift"};
static_assert(kKindNames.size() == static_cast<size_t>(StageKind::opaque) + 1 &&
              kRoleNames.size() == static_cast<size_t>(Role::token_shift) + 1);

// What is wrong with a tensor's own fields; empty if nothing is.
std::string_view flaw_of(const StageInfo& stage) {
  if (stage.row.empty() || stage.row.size() >= limits::kRank || !limits::is_countable(stage.row) ||
      stage.width() == 0)
    return "has an impossible shape";
  if (stage.axes.size() != stage.row.size() + 1)
    return "needs a name for its rows and for each axis of a row";
  const bool counted = stage.kind == StageKind::window || stage.kind == StageKind::accumulated;
  if (stage.rows < 0 || stage.rows > limits::kSize || (stage.rows > 0 && !counted))
    return "has a number of rows that its kind does not take";
  if (stage.reach < 0 || (stage.reach > 0 && stage.kind != StageKind::cache) ||
      (stage.chunked && stage.reach == 0))
    return "has an impossible reach";
  if (stage.chosen < 0 || stage.chosen > stage.width() || (stage.chosen > 0 && stage.inputs.empty()))
    return "is an impossible choice";
  return {};
}

TensorId tensor_in(const nlohmann::json& name) {
  if (const auto id = parse_tensor_name(name.get<std::string>())) return *id;
  throw InputError(quote(name.get<std::string>()) + " is not a name for a tensor");
}

template <class Enum, size_t kCount>
Enum enumerator_in(const nlohmann::json& item, const char* key,
                   const std::array<std::string_view, kCount>& names) {
  const std::string name = item.value(key, std::string(names[0]));
  const auto* found = std::ranges::find(names, name);
  if (found == names.end()) throw InputError(fmt::format("{} is not a known {}", quote(name), key));
  return static_cast<Enum>(found - names.begin());
}

StageInfo stage_in(const nlohmann::json& item) {
  StageInfo stage{.id = tensor_in(item.at("name")),
                  .kind = enumerator_in<StageKind>(item, "kind", kKindNames),
                  .row = item.at("row").get<Shape>(),
                  .axes = item.at("axes").get<std::vector<std::string>>(),
                  .rows = item.value("rows", 0),
                  .role = enumerator_in<Role>(item, "role", kRoleNames),
                  .label = item.value("label", ""),
                  .reach = item.value("reach", 0),
                  .chunked = item.value("chunked", false),
                  .chosen = item.value("chosen", 0),
                  .bends = item.value("bends", false),
                  .path = item.value("path", "")};
  if (item.contains("source")) stage.source = tensor_in(item["source"]);
  for (const auto& input : item.value("inputs", nlohmann::json::array()))
    stage.inputs.push_back(tensor_in(input));
  return stage;
}

}  // namespace

Schema::Schema(std::vector<StageInfo> stages, std::vector<std::string> layers)
    : stages_(std::move(stages)), layers_(std::move(layers)) {
  if (layers_.size() > limits::kLayers)
    throw InputError(fmt::format("{} layers are over the limit of {}", layers_.size(), limits::kLayers));
  size_t next = 0;
  const auto skip_block = [&](int layer) {
    while (next < stages_.size() && stages_[next].id.layer == layer) ++next;
  };
  skip_block(kNoLayer);
  layer_starts_ = {next};
  for (int layer = 0; layer < this->layers(); ++layer) {
    skip_block(layer);
    layer_starts_.push_back(next);
  }
  skip_block(kNoLayer);
  if (next < stages_.size()) throw InputError(name_of(stages_[next].id) + " is out of its block");

  for (size_t i = layer_starts_.back(); i < stages_.size(); ++i) stages_[i].in_head = true;

  std::map<TensorId, StageInfo*> by_name;
  for (StageInfo& stage : stages_) {
    if (const std::string_view flaw = flaw_of(stage); !flaw.empty())
      throw InputError(fmt::format("{} {}", name_of(stage.id), flaw));
    if (!by_name.emplace(stage.id, &stage).second) throw InputError(name_of(stage.id) + " is there twice");
  }
  for (const StageInfo& stage : stages_) {
    if (stage.source && std::ranges::count(stage.inputs, *stage.source) == 0)
      throw InputError(name_of(stage.id) + " copies a tensor that is not among its inputs");
    for (const TensorId id : stage.inputs) {
      const auto input = by_name.find(id);
      if (input == by_name.end())
        throw InputError(
            fmt::format("{} is computed from {}, which is not there", name_of(stage.id), name_of(id)));
      if (id.layer != stage.id.layer && id.stage != Stage::embed && id.stage != Stage::output)
        input->second->read_later = true;
    }
  }
}

std::span<const StageInfo> Schema::layer(int index) const {
  return {stages_.data() + layer_starts_.at(index), stages_.data() + layer_starts_.at(index + 1)};
}

const StageInfo* Schema::find(TensorId id) const {
  const auto among = [id](std::span<const StageInfo> block) {
    const auto found = std::ranges::find(block, id, &StageInfo::id);
    return found == block.end() ? nullptr : &*found;
  };
  if (id.layer != kNoLayer) return id.layer >= 0 && id.layer < layers() ? among(layer(id.layer)) : nullptr;
  const StageInfo* found = among(embedding());
  return found ? found : among(head());
}

const StageInfo* Schema::find(std::string_view name) const {
  const auto id = parse_tensor_name(name);
  if (const StageInfo* stage = id ? find(*id) : nullptr) return stage;
  const auto found = std::ranges::find(stages_, name, &StageInfo::path);
  return name.empty() || found == stages_.end() ? nullptr : &*found;
}

const StageInfo& Schema::at(TensorId id) const {
  if (const StageInfo* found = find(id)) return *found;
  throw std::out_of_range("this model has no tensor " + name_of(id));
}

bool Schema::has_stage(Stage stage) const {
  return std::ranges::any_of(stages_, [stage](const StageInfo& each) { return each.id.stage == stage; });
}

bool Schema::leads_to(TensorId earlier, TensorId later) const {
  std::vector<TensorId> reached{earlier};
  for (int i = order(earlier) + 1; i <= order(later); ++i) {
    const StageInfo& each = stages_[i];
    if (std::ranges::find_first_of(each.inputs, reached) != each.inputs.end()) reached.push_back(each.id);
  }
  return reached.back() == later;
}

std::optional<Schema::Sum> Schema::sum_at(TensorId id) const {
  Sum sum;
  for (const TensorId input : at(id).inputs) {
    if (at(input).role == Role::residual) sum.stream = &at(input);
    if (at(input).role == Role::term) sum.term = &at(input);
  }
  return at(id).role == Role::residual && sum.stream && sum.term ? std::optional(sum) : std::nullopt;
}

void Schema::insert(StageInfo stage) {
  const TensorId id = stage.id;
  if (const std::string_view flaw = flaw_of(stage); !flaw.empty())
    throw InputError(fmt::format("{} {}", name_of(id), flaw));
  if (id.layer >= limits::kLayers)
    throw InputError(fmt::format("{} is past the limit of {} layers", name_of(id), limits::kLayers));
  if (id.layer >= layers()) {
    layers_.resize(id.layer + 1);
    layer_starts_.resize(id.layer + 2, layer_starts_.back());
  }
  // Block 0 is the embedding, which also takes any other name that comes before all the layers.
  const bool is_early = id.stage == Stage::embed || (!is_common(id.stage) && layers_.empty());
  const size_t block = id.layer != kNoLayer ? id.layer + 1 : is_early ? 0 : layer_starts_.size();
  const auto first = stages_.begin() + (block == 0 ? 0 : layer_starts_[block - 1]),
             end = block == layer_starts_.size() ? stages_.end() : stages_.begin() + layer_starts_[block];
  const auto follows = [id](const StageInfo& other) {
    return is_common(other.id.stage) && other.id.stage > id.stage;
  };
  stage.in_head = block == layer_starts_.size();
  stages_.insert(std::find_if(first, end, follows), std::move(stage));
  for (size_t i = block; i < layer_starts_.size(); ++i) ++layer_starts_[i];
}

std::string to_json_text(const Schema& schema) {
  auto tensors = nlohmann::json::array();
  for (const StageInfo& stage : schema.all()) {
    if (stage.is_internal) continue;
    nlohmann::json item{{"name", name_of(stage.id)}, {"row", stage.row}, {"axes", stage.axes}};
    if (stage.is_state()) item["kind"] = kKindNames.at(static_cast<size_t>(stage.kind));
    if (stage.role != Role::none) item["role"] = kRoleNames.at(static_cast<size_t>(stage.role));
    if (stage.source) item["source"] = name_of(*stage.source);
    if (stage.bends) item["bends"] = true;
    if (stage.chunked) item["chunked"] = true;
    if (!stage.path.empty()) item["path"] = stage.path;
    if (!stage.label.empty()) item["label"] = stage.label;
    for (const TensorId input : stage.inputs) item["inputs"].push_back(name_of(input));
    for (const auto& [key, count] :
         {std::pair("rows", stage.rows), {"reach", stage.reach}, {"chosen", stage.chosen}}) {
      if (count > 0) item[key] = count;
    }
    tensors.push_back(std::move(item));
  }
  return nlohmann::json{{"layers", schema.layer_names()}, {"tensors", std::move(tensors)}}.dump();
}

Schema parse_schema(std::string_view text, const std::string& origin) {
  const nlohmann::json object = parse_json(text, origin);
  try {
    std::vector<StageInfo> stages;
    for (const auto& item : object.at("tensors")) stages.push_back(stage_in(item));
    return {std::move(stages), object.at("layers").get<std::vector<std::string>>()};
  } catch (const InputError& error) {
    throw InputError(origin, error.what());
  } catch (const nlohmann::json::exception& error) {
    throw InputError(origin, printable(error.what(), 200));
  }
}

}  // namespace firstdiff
