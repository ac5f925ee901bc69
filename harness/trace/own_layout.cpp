// The keys "axes", "rotary_pairs" and "ranks" of a mapping, which are both read and written.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <array>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/suggest.h"
#include "core/text.h"
#include "harness/scenario/op_json.h"
#include "harness/trace/dump_mapping.h"
#include "harness/trace/trace.h"

namespace firstdiff {
namespace {

using nlohmann::json;

constexpr auto kPairsNames = std::to_array<std::string_view>({"halves", "interleaved"});
constexpr auto kJoinNames = std::to_array<std::string_view>({"replica", "split", "sum"});

template <class Enum>
Enum one_of(const json& value, std::span<const std::string_view> names, const std::string& origin) {
  const auto found = std::ranges::find(names, value.is_string() ? value.get<std::string>() : "");
  if (found == names.end())
    throw InputError(origin, fmt::format("expected \"{}\"", fmt::join(names, "\" or \"")));
  return static_cast<Enum>(found - names.begin());
}

const StageInfo* first_tensor_of(Stage stage, const Schema& table) {
  const auto found = std::ranges::find(table.all(), stage, [](const StageInfo& s) { return s.id.stage; });
  return found == table.all().end() ? nullptr : &*found;
}

AxisOrder axis_order(const json& list, const StageInfo& stage, const std::string& origin) {
  std::vector<std::string> known(stage.axes.begin(), stage.axes.end());
  const std::string rule =
      fmt::format("{} needs each of [{}] once", name_of(stage.id.stage), fmt::join(known, ", "));
  known.emplace_back("batch");
  AxisOrder order;
  for (const json& axis : list) {
    if (!axis.is_string()) throw InputError(origin, rule + ", by name");
    const std::string name = axis;
    const auto found = std::ranges::find(known, name);
    if (found == known.end()) {
      throw InputError(origin,
                       fmt::format("{}, and has no axis {}{}", rule, quote(name), suggest(name, known)));
    }
    if (name == "batch") continue;  // its size is 1, so its place changes nothing
    const int index = static_cast<int>(found - known.begin());
    if (std::ranges::count(order, index) > 0) throw InputError(origin, rule);
    order.push_back(index);
  }
  if (order.size() != stage.axes.size()) throw InputError(origin, rule);
  return order;
}

// One mapping may serve several families, so a stage that this model lacks is no mistake, here or below.
void read_axes(const json& axes, const Schema* table, const std::string& origin, OwnLayout& layout) {
  layout.axes.clear();
  for (const auto& item : axes.items()) {
    const Stage stage = stage_called(item.key(), table, origin);
    const json& list = list_at(axes, item.key(), origin);
    if (!table) throw InputError(origin, "an order of axes can be undone only with the model; give --model");
    if (const StageInfo* found = first_tensor_of(stage, *table))
      layout.axes[stage] = axis_order(list, *found, origin);
  }
}

void read_pairs(const json& value, const MappedModel& model, const std::string& origin, OwnLayout& layout) {
  layout.pairs.reset();
  layout.pairs_by_stage.clear();
  if (value.is_object() && value.empty()) return;
  if (!value.is_object()) layout.pairs = one_of<Pairs>(value, kPairsNames, origin);
  if (!model.table || !model.rotary)
    throw InputError(origin, "an order of pairs can be undone only with the model; give --model");
  if (layout.pairs) return;
  for (const auto& item : value.items()) {
    const Stage stage = stage_called(item.key(), model.table, origin);
    layout.pairs_by_stage[stage] = one_of<Pairs>(item.value(), kPairsNames, origin + ": " + item.key());
    const auto is_it = [stage](const auto& span) { return span.first.stage == stage; };
    if (model.table->has_stage(stage) && std::ranges::none_of(model.rotary(), is_it))
      throw InputError(origin, fmt::format("{} has no rotary pairs in this model", item.key()));
  }
}

void read_joins(const json& joins, const Schema* table, const std::string& origin, OwnLayout& layout) {
  layout.joins.clear();
  for (const auto& item : joins.items()) {
    std::string name = item.key();
    const StageInfo* stage = nullptr;
    if (!name.starts_with("layers.")) {
      const Stage called = stage_called(name, table, origin);
      if (table) stage = first_tensor_of(called, *table);
    } else if (table) {
      try {
        stage = &stage_named(name, *table);
      } catch (const InputError& error) {
        throw InputError(origin, error.what());
      }
      name = name_of(stage->id);
    }
    const Join join = one_of<Join>(item.value(), kJoinNames, origin + ": " + printable(name));
    if (join == Join::sum && stage && stage->is_state())
      throw InputError(origin, fmt::format("{} is a state, and only an activation can be a sum", name));
    layout.joins[name] = join;
  }
}

}  // namespace

AxisOrder OwnLayout::axes_of(const StageInfo& stage) const {
  const auto found = axes.find(stage.id.stage);
  // In a hybrid model, a stage may have heads in some layers only.
  return found != axes.end() && found->second.size() == stage.axes.size() ? found->second : AxisOrder();
}

std::optional<Pairs> OwnLayout::pairs_of(Stage stage) const {
  const auto found = pairs_by_stage.find(stage);
  return found != pairs_by_stage.end() ? found->second : pairs;
}

std::optional<Join> OwnLayout::join_of(TensorId id) const {
  auto found = joins.find(name_of(id));
  if (found == joins.end()) found = joins.find(std::string(name_of(id.stage)));
  return found == joins.end() ? std::nullopt : std::optional(found->second);
}

void read_layout(const json& keys, const MappedModel& model, const std::string& origin, OwnLayout& layout) {
  if (keys.contains("axes"))
    read_axes(mapping_part(keys, "axes", json::object(), origin), model.table, origin + ": axes", layout);
  if (keys.contains("rotary_pairs"))
    read_pairs(keys["rotary_pairs"], model, origin + ": rotary_pairs", layout);
  if (keys.contains("ranks"))
    read_joins(mapping_part(keys, "ranks", json::object(), origin), model.table, origin + ": ranks", layout);
}

std::string to_json_text(const OwnLayout& layout, const OwnLayout& before, const Schema& table) {
  std::vector<std::string> keys, items;
  const auto end_object = [&](const char* key, bool was_there) {
    if (was_there || !items.empty())
      keys.push_back(fmt::format("\"{}\": {{{}}}", key, fmt::join(items, ", ")));
    items.clear();
  };
  const auto add = [&](std::string_view key, std::string_view value) {
    items.push_back(fmt::format(R"("{}": "{}")", key, value));
  };
  for (const auto& [stage, order] : layout.axes) {
    std::vector<std::string> names;
    for (const int axis : order) names.push_back(json(first_tensor_of(stage, table)->axes[axis]).dump());
    items.push_back(fmt::format("\"{}\": [{}]", name_of(stage), fmt::join(names, ", ")));
  }
  end_object("axes", !before.axes.empty());
  if (layout.pairs) {
    keys.push_back(fmt::format(R"("rotary_pairs": "{}")", kPairsNames[static_cast<size_t>(*layout.pairs)]));
  } else {
    for (const auto& [stage, pairs] : layout.pairs_by_stage)
      add(name_of(stage), kPairsNames[static_cast<size_t>(pairs)]);
    end_object("rotary_pairs", before.pairs || !before.pairs_by_stage.empty());
  }
  for (const auto& [name, join] : layout.joins) add(name, kJoinNames[static_cast<size_t>(join)]);
  end_object("ranks", !before.joins.empty());
  return fmt::format("{{{}}}", fmt::join(keys, ", "));
}

}  // namespace firstdiff
