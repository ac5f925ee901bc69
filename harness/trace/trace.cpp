#include "harness/trace/trace.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "core/error.h"
#include "core/suggest.h"
#include "harness/trace/dump_folder.h"
#include "harness/trace/hdf5_trace.h"

namespace firstdiff {
namespace {

Shape without_ones(Shape shape) {
  std::erase(shape, 1);
  return shape;
}

}  // namespace

std::unique_ptr<Trace> open_trace(const std::filesystem::path& path, const StageTable& table) {
  std::error_code ignored;
  if (!std::filesystem::exists(path, ignored)) throw InputError(path, "no such file or folder");
  return std::filesystem::is_directory(path) ? open_dump_folder(path, table) : open_hdf5_trace(path);
}

const StageInfo& stage_named(const std::string& name, const StageTable& table) {
  const auto id = parse_tensor_name(name);
  if (const StageInfo* stage = id ? table.find(*id) : nullptr) return *stage;
  if (id) throw InputError(fmt::format("this model has no tensor {}", name));
  std::vector<std::string> names;
  for (const StageInfo& stage : table.all()) names.push_back(name_of(stage.id));
  throw InputError(fmt::format("unknown tensor name '{}'{}", name, suggest(name, names)));
}

int64_t checked_rows(const StageInfo& stage, const Shape& shape, int tokens) {
  const int64_t rows = element_count(shape) / stage.width();
  const bool last_row_only =
      (stage.id.stage == Stage::final_norm || stage.id.stage == Stage::logits) && rows == 1;
  Shape expected = stage.row;
  expected.insert(expected.begin(), stage.is_state() ? stage.rows : tokens);
  if (stage.kind == StageKind::cache || last_row_only) expected[0] = rows;

  if (!stage.is_state() && tokens == 0) {
    throw InputError(name_of(stage.id) +
                     " is an activation, but the step evaluates no tokens of its sequence");
  }
  // A state with the right axes in another order would flatten to nonsense.
  const Shape axes = without_ones(shape), expected_axes = without_ones(expected);
  const bool reordered = stage.is_state() && axes.size() == expected_axes.size() && axes != expected_axes;
  if (reordered || element_count(shape) != element_count(expected)) {
    throw InputError(fmt::format("{} has shape {}, where [{}] = {} is expected", name_of(stage.id),
                                 to_string(shape), fmt::join(stage.axes, ", "), to_string(expected)));
  }
  return rows;
}

}  // namespace firstdiff
