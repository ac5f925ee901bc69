#include "harness/trace/shares.h"

#include <fmt/format.h>

#include <numeric>

#include "core/error.h"

namespace firstdiff {
namespace {

// A convolution before a scan takes the scan's values together with two narrower things that have heads of
// their own: a delta net's q and k come before its v, and Mamba-2's B and C after its x.
std::vector<Section> sections_of_convolved(const Schema& schema, const StageInfo& stage) {
  const StageInfo* window = schema.find({stage.id.layer, Stage::conv_state});
  const StageInfo* state = schema.find({stage.id.layer, Stage::recurrent_state});
  if (!window || !window->source || !state || state->row.size() != 2 || stage.width() != window->width() ||
      (&stage != window && stage.id != *window->source && stage.id.stage != Stage::conv))
    return {};
  const Section values{state->rows * state->row[1], state->rows};
  const int64_t each = (stage.width() - values.width) / 2;
  if (each <= 0 || each % state->row[0] != 0 || 2 * each + values.width != stage.width()) return {};
  const Section keys{each, each / state->row[0]};
  return window->source->stage == Stage::qkv_proj ? std::vector{keys, keys, values}
                                                  : std::vector{values, keys, keys};
}

std::vector<Section> sections_of(const Schema& schema, const StageInfo& stage) {
  if (stage.kind == StageKind::accumulated) return {{line_width(stage), stage.rows}};
  if (stage.axes[1] == "head") return {{stage.width(), stage.row[0]}};
  if (auto sections = sections_of_convolved(schema, stage); !sections.empty()) return sections;
  if (const int64_t hidden = schema.hidden(); stage.id.stage == Stage::in_proj && stage.width() == 3 * hidden)
    return std::vector<Section>(3, {hidden, hidden});
  return {{stage.width(), stage.width()}};
}

}  // namespace

int64_t line_width(const StageInfo& stage) {
  return stage.width() * (stage.kind == StageKind::accumulated ? stage.rows : 1);
}

std::optional<Columns> units_of(int64_t units, Cut::Kind kind, int rank, int ranks) {
  if (kind == Cut::whole) return Columns{0, units};
  if (units < ranks)
    return ranks % units == 0 ? std::optional(Columns{rank / (ranks / units), 1}) : std::nullopt;
  const int64_t least = units / ranks, larger = units % ranks;
  if (kind == Cut::spread)
    return Columns{rank * least + std::min<int64_t>(rank, larger), least + (rank < larger)};
  const int64_t chunk = least + (larger > 0 ? 1 : 0);
  if (chunk * (ranks - 1) >= units) return std::nullopt;
  return Columns{rank * chunk, std::min(chunk, units - rank * chunk)};
}

std::optional<Share> share_of(const Schema& schema, const StageInfo& stage, Cut cut, int rank, int ranks) {
  Share share{stage};
  if (cut.kind == Cut::padded) {
    if (cut.width >= stage.width() || cut.width * ranks < stage.width()) return std::nullopt;
    const int64_t first = std::min(rank * cut.width, stage.width());
    share.stage.row = {cut.width};
    return Share{
        share.stage, {{cut.width, cut.width}}, {{first, std::min(cut.width, stage.width() - first)}}};
  }
  int64_t start = 0, width = 0;
  for (const Section& section : sections_of(schema, stage)) {
    const auto units = units_of(section.units, cut.kind, rank, ranks);
    if (!units) return std::nullopt;
    const int64_t size = section.width / section.units;
    share.sections.push_back({units->count * size, units->count});
    share.columns.push_back({start + units->first * size, units->count * size});
    start += section.width;
    width += units->count * size;
  }
  if (width == line_width(stage)) return share;
  if (stage.kind == StageKind::accumulated) {
    share.stage.rows = static_cast<int>(share.sections[0].units);
  } else if (stage.axes[1] == "head") {
    share.stage.row[0] = share.sections[0].units;
  } else {
    share.stage.row = {width};
    share.stage.axes = {stage.axes[0], "channel"};
  }
  return share;
}

std::vector<Columns> columns_of_part(std::span<const Share* const> parts, int groups, size_t part) {
  int64_t count = std::max(groups, 0), total = 0;
  for (const Share* each : parts) {
    for (const Section& section : each->sections) {
      if (groups < 0) count = std::gcd(count, groups == Joint::kByHead ? section.units : section.width);
      total += section.width;
    }
  }
  std::vector<Columns> columns;
  int64_t start = 0;  // within a group
  for (size_t i = 0; i < parts.size(); ++i) {
    for (const Section& section : parts[i]->sections) {
      if (section.width % count != 0) {
        throw InputError(fmt::format("{} channels of {} do not fall into {} equal groups", section.width,
                                     name_of(parts[i]->stage.id), count));
      }
      for (int64_t group = 0; group < count && i == part; ++group)
        columns.push_back({group * (total / count) + start, section.width / count});
      start += section.width / count;
    }
  }
  return columns;
}

Tensor take_columns(const TensorView& tensor, int64_t width, std::span<const Columns> columns) {
  const int64_t lines = element_count(tensor.shape) / width, size = byte_size(tensor.dtype, 1);
  Tensor taken{tensor.dtype, {lines, 0}};
  for (const Columns& run : columns) taken.shape[1] += run.count;
  taken.bytes.reserve(element_count(taken.shape) * size);
  for (int64_t line = 0; line < lines; ++line) {
    for (const Columns& run : columns) {
      const auto bytes = tensor.bytes.subspan((line * width + run.first) * size, run.count * size);
      taken.bytes.insert(taken.bytes.end(), bytes.begin(), bytes.end());
    }
  }
  return taken;
}

}  // namespace firstdiff
