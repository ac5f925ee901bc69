#include "harness/trace/trace.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "core/error.h"
#include "core/suggest.h"
#include "core/text.h"

namespace firstdiff {

Shape without_ones(Shape shape) {
  std::erase(shape, 1);
  return shape;
}

void TraceSink::add_rows(const TensorKey& key, int64_t first, int64_t total, const TensorView& rows) {
  if (rows.rows() == total) return add(key, rows);
  Tensor& whole = unfinished_[key];
  whole.dtype = rows.dtype;
  whole.shape = rows.shape;
  whole.shape[0] = total;
  whole.bytes.insert(whole.bytes.end(), rows.bytes.begin(), rows.bytes.end());
  if (first + rows.rows() < total) return;
  add(key, whole.view());
  unfinished_.erase(key);
}

Stage stage_called(const std::string& name, const Schema* schema, const std::string& origin) {
  const auto stage = parse_stage(name);
  if (stage && !name.starts_with("layers.") && (is_common(*stage) || !schema || schema->has_stage(*stage)))
    return *stage;
  std::vector<std::string> names;
  for (const Stage common : common_stages()) names.emplace_back(name_of(common));
  for (const StageInfo& own : schema ? std::span(schema->all()) : std::span<const StageInfo>()) {
    if (!is_common(own.id.stage)) names.emplace_back(name_of(own.id.stage));
  }
  const std::string hint = suggest(name.substr(name.rfind('.') + 1), names);
  throw InputError(origin, "unknown stage " + quote(name) +
                               (hint.empty() ? "; see `firstdiff list stages`" : hint) +
                               (schema ? hint_for_module(name, *schema) : ""));
}

StageInfo stage_as_sent(TensorId id, const Shape& shape) {
  StageInfo stage{.id = id, .kind = common_kind(id.stage), .role = common_role(id.stage)};
  // Axes of length 1 in front of a tensor's own are a batch.
  const int rank = stage.kind == StageKind::cache || stage.kind == StageKind::accumulated ? 3 : 2;
  auto rows = shape.begin();
  while (shape.end() - rows > rank && *rows == 1) ++rows;
  stage.row = shape.end() - rows > 1 ? Shape(rows + 1, shape.end()) : Shape{element_count(shape)};
  if (shape.size() == 1 && !is_common(id.stage)) stage.row = {1};  // It may have a value for each token.
  stage.axes = {"row"};
  for (size_t axis = 1; axis <= stage.row.size(); ++axis) stage.axes.push_back(fmt::format("axis {}", axis));
  return stage;
}

std::string hint_for_module(std::string_view name, const Schema& schema) {
  const auto id = parse_tensor_name(name);
  const bool looks_so = id && (name_of(id->stage).find('.') != std::string_view::npos || name == "lm_head");
  const auto has_path = [](const StageInfo& stage) { return !stage.path.empty(); };
  return looks_so && std::ranges::none_of(schema.all(), has_path)
             ? "; if it is a module's path, pass --reference transformers"
             : "";
}

const StageInfo& stage_named(const std::string& name, const Schema& table) {
  if (const StageInfo* stage = table.find(name)) return *stage;
  const auto id = parse_tensor_name(name);
  if (id && is_common(id->stage)) throw InputError(fmt::format("this model has no tensor {}", name));
  std::vector<std::string> names;
  for (const StageInfo& stage : table.all()) names.insert(names.end(), {name_of(stage.id), stage.path});
  throw InputError(fmt::format("unknown tensor name {}{}{}", quote(name), suggest(name, names),
                               hint_for_module(name, table)));
}

int64_t checked_rows(const StageInfo& stage, const Shape& shape, int tokens) {
  const int64_t rows = element_count(shape) / stage.width();
  // A part of every row, such as one rank's, may have as many values as one whole row.
  const Shape axes = without_ones(shape);
  const bool in_head =
      stage.in_head || stage.id.stage == Stage::final_norm || stage.id.stage == Stage::logits;
  const bool last_row_only =
      !stage.is_state() && rows == 1 &&
      (in_head || shape.size() <= 1 || shape[0] != tokens || axes == without_ones(stage.row));
  Shape expected = stage.row;
  expected.insert(expected.begin(), stage.is_state() ? stage.rows : tokens);
  if (stage.kind == StageKind::cache || last_row_only) expected[0] = rows;

  if (!stage.is_state() && tokens == 0) {
    throw InputError(name_of(stage.id) +
                     " is an activation, but the step evaluates no tokens of its sequence");
  }
  // A state with the right axes in another order would flatten to nonsense.
  const Shape expected_axes = without_ones(expected);
  const bool reordered = stage.is_state() && axes.size() == expected_axes.size() && axes != expected_axes;
  if (reordered || element_count(shape) != element_count(expected)) {
    throw InputError(fmt::format("{} has shape {}, where [{}] = {} is expected{}", name_of(stage.id),
                                 to_string(shape), fmt::join(stage.axes, ", "), to_string(expected),
                                 reordered && std::ranges::is_permutation(axes, expected_axes)
                                     ? "; a mapping can declare another order of axes"
                                     : ""));
  }
  return rows;
}

}  // namespace firstdiff
