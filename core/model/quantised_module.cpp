#include "core/model/quantised_module.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <cmath>

#include "core/error.h"
#include "core/formats/limits.h"
#include "core/load_value.h"
#include "core/text.h"

namespace firstdiff::loader {
namespace {

constexpr std::pair<std::string_view, int> kElementBytes[] = {
    {"F32", 4}, {"F16", 2}, {"BF16", 2}, {"F8_E4M3", 1}, {"F8_E5M2", 1}, {"F8_E8M0", 1},
    {"I8", 1},  {"U8", 1},  {"I32", 4},  {"U32", 4},     {"I64", 8},     {"F64", 8}};

int element_bytes(std::string_view type) {
  const auto* found = std::ranges::find(kElementBytes, type, &std::pair<std::string_view, int>::first);
  return found == std::end(kElementBytes) ? 0 : found->second;
}

void set_group(ScaledMatrix& m, GroupShape group) {
  m.group_rows = group.rows == 0 ? m.rows : std::min(group.rows, m.rows);
  m.group = group.columns == 0 ? m.columns : std::min(group.columns, m.columns);
}

Shape grid_of(ScaledMatrix m, GroupShape group, bool is_stack) {
  set_group(m, group);
  return is_stack ? Shape{m.matrices, m.row_groups(), m.groups()} : Shape{m.row_groups(), m.groups()};
}

Shape without_last_ones(Shape shape) {
  while (!shape.empty() && shape.back() == 1) shape.pop_back();
  return shape;
}

std::string in_words(GroupShape group) {
  if (group.columns == 0) return group.rows == 0 ? "one scale" : "a scale for each row";
  return group.rows == 1 ? fmt::format("a group size of {}", group.columns)
                         : fmt::format("blocks of {} by {}", group.rows, group.columns);
}

}  // namespace

std::string type_of(const StoredTensor& tensor) {
  if (!tensor.unreadable_type.empty()) return tensor.unreadable_type;
  std::string name(info(tensor.view.dtype).name);
  std::ranges::transform(name, name.begin(), [](unsigned char c) { return std::toupper(c); });
  return name;
}

std::vector<double> positive_values(const Checkpoint& folder, const std::string& name) {
  const StoredTensor& tensor = folder.tensors.at(name);
  std::vector<double> values = tensor.unreadable_type.empty() ? tensor.view.values() : std::vector<double>();
  if (values.empty() || !std::ranges::all_of(values, [](double x) { return x > 0 && std::isfinite(x); }))
    throw InputError(folder.files[tensor.file], "tensor " + quote(name) + " must hold positive scales");
  return values;
}

QuantisedModule::QuantisedModule(Checkpoint& folder, Descriptions& descriptions, std::string stem,
                                 const std::string& codes)
    : folder_(folder), descriptions_(descriptions), stem_(std::move(stem)), codes_(extract(codes)) {
  matrix.codes = codes_.bytes;
  const auto is_bad = [](int64_t size) { return size < 1 || size > limits::kSize; };
  if (codes_.shape.size() < 2 || std::ranges::any_of(codes_.shape, is_bad))
    fail(codes_, fmt::format("has shape {}, which is no quantised matrix's", to_string(codes_.shape)));
}

Piece QuantisedModule::extract(const std::string& name) {
  const StoredTensor tensor = std::move(folder_.tensors.extract(name).mapped());
  Piece piece{name, type_of(tensor), tensor.view.shape, tensor.view.bytes, tensor.file};
  const int size = element_bytes(piece.type);
  if (size == 0) {
    throw UnsupportedModel(
        folder_.files[piece.file],
        fmt::format("tensor {} has type {}, which is not supported", quote(name), piece.type));
  }
  if (const int64_t needed = size * element_count(piece.shape); needed != std::ssize(piece.bytes)) {
    fail(piece, fmt::format("has {} bytes, but {} {} needs {}", piece.bytes.size(), piece.type,
                            to_string(piece.shape), needed));
  }
  return piece;
}

const StoredTensor* QuantisedModule::peek(std::string_view suffix) const {
  const auto found = folder_.tensors.find(stem_ + std::string(suffix));
  return found == folder_.tensors.end() ? nullptr : &found->second;
}

bool QuantisedModule::has(std::string_view suffix) const { return peek(suffix) != nullptr; }

std::optional<Piece> QuantisedModule::take_if_there(std::string_view suffix) {
  return has(suffix) ? std::optional(take(suffix)) : std::nullopt;
}

Piece QuantisedModule::take(std::string_view suffix) {
  const std::string name = stem_ + std::string(suffix);
  if (has(suffix)) return extract(name);
  throw InputError(folder_.listing_file,
                   fmt::format("missing tensor {}, which {} needs", quote(name), quote(codes_.name)));
}

void QuantisedModule::drop(std::initializer_list<std::string_view> suffixes) {
  for (const std::string_view suffix : suffixes) folder_.tensors.erase(stem_ + std::string(suffix));
}

void QuantisedModule::fail(const Piece& piece, const std::string& cause) const {
  throw InputError(folder_.files[piece.file], "tensor " + quote(piece.name) + " " + cause);
}

void QuantisedModule::require_type(const Piece& piece, std::initializer_list<std::string_view> types) const {
  if (std::ranges::count(types, piece.type) == 0) {
    fail(piece, fmt::format("has type {}, but the settings need {}", piece.type,
                            fmt::join(types.begin(), types.end(), " or ")));
  }
}

void QuantisedModule::require_shape(const Piece& piece, const Shape& shape) const {
  if (piece.shape == shape) return;
  fail(piece, fmt::format("has shape {}, but the settings and {} need {}", to_string(piece.shape),
                          quote(codes_.name), to_string(shape)));
}

std::vector<int64_t> QuantisedModule::integers(const Piece& piece) const {
  require_type(piece, {"I32", "I64"});
  const auto* in = reinterpret_cast<const uint8_t*>(piece.bytes.data());
  const bool is_wide = piece.type == "I64";
  std::vector<int64_t> values(element_count(piece.shape));
  for (size_t i = 0; i < values.size(); ++i)
    values[i] = is_wide ? load_value<int64_t>(in + 8 * i) : load_value<int32_t>(in + 4 * i);
  return values;
}

GroupNumbers QuantisedModule::numbers(const Piece& piece) const {
  using N = GroupNumbers;
  require_type(piece, {"F32", "F16", "BF16", "F8_E4M3", "F8_E8M0", "U8"});
  const std::string& type = piece.type;
  const GroupNumbers result{type == "F32"       ? N::f32
                            : type == "F16"     ? N::f16
                            : type == "BF16"    ? N::bf16
                            : type == "F8_E4M3" ? N::e4m3
                                                : N::e8m0,
                            piece.bytes};
  if (!are_finite(result)) fail(piece, "holds a NaN or an infinity");
  return result;
}

void QuantisedModule::merge_blocks(int64_t size) {
  Shape& shape = codes_.shape;
  if (shape.size() < 3 || shape.back() != size)
    fail(codes_,
         fmt::format("has shape {}, which does not end in blocks of {} bytes", to_string(shape), size));
  shape.pop_back();
  shape.back() *= size;
}

void QuantisedModule::read_codes(ScaledMatrix::Code code, int bits, std::optional<int64_t> columns) {
  const Shape& shape = codes_.shape;
  if (shape.size() > 3)
    fail(codes_, fmt::format("has shape {}, which is no quantised matrix's", to_string(shape)));
  is_stack_ = shape.size() == 3;
  const int64_t unit = 8 * element_bytes(codes_.type);
  matrix.code = code;
  matrix.bits = bits;
  matrix.lowest = code == ScaledMatrix::signed_byte ? -128 : 0;
  matrix.matrices = is_stack_ ? shape[0] : 1;
  matrix.rows = shape[shape.size() - 2];
  matrix.columns = columns.value_or(shape.back() * unit / bits);
  if (columns ? (*columns * bits + unit - 1) / unit != shape.back() : shape.back() * unit % bits != 0) {
    fail(codes_, fmt::format("has shape {}, whose rows are not {} fields of {} bits", to_string(shape),
                             columns ? std::to_string(*columns) : "whole", bits));
  }
}

// Axes of length 1 may be left off the end. ModelOpt puts one after each axis of its blocks.
bool QuantisedModule::fits(const Piece& scales, GroupShape group) const {
  const Shape grid = grid_of(matrix, group, is_stack_);
  if (element_count(scales.shape) == 1) return grid.back() * grid[grid.size() - 2] == 1;
  return without_last_ones(scales.shape) == without_last_ones(grid) ||
         (!is_stack_ && scales.shape == Shape{grid[0], 1, grid[1], 1});
}

void QuantisedModule::read_scales(const Piece& scales, const std::vector<GroupShape>& allowed) {
  matrix.scales = numbers(scales);
  std::vector<std::string> needs;
  std::optional<std::pair<int64_t, int64_t>> found;
  for (const GroupShape group : allowed) {
    const std::string need =
        fmt::format("{} for {}", to_string(grid_of(matrix, group, is_stack_)), in_words(group));
    if (needs.size() < 4 && std::ranges::count(needs, need) == 0) needs.push_back(need);
    if (!fits(scales, group)) continue;
    set_group(matrix, group);
    if (found && *found != std::pair(matrix.group_rows, matrix.group))
      fail(scales, "fits two of the settings' group sizes, so its meaning is not clear");
    found = {matrix.group_rows, matrix.group};
  }
  if (found) return;
  fail(scales, fmt::format("has shape {}, but {} by {} weights need {}", to_string(scales.shape), matrix.rows,
                           matrix.columns, fmt::join(needs, ", or ")));
}

void QuantisedModule::read_global_scale(std::string_view suffix, bool divides) {
  const std::vector<double> values =
      has(suffix) ? positive_values(folder_, stem_ + std::string(suffix)) : std::vector<double>();
  const Piece piece = take(suffix);
  if (values.size() != 1 && std::ssize(values) != matrix.matrices)
    fail(piece, fmt::format("has shape {}, but must hold one scale for each matrix", to_string(piece.shape)));
  matrix.global_scales.assign(values.begin(), values.end());
  matrix.global_scales.resize(matrix.matrices, static_cast<float>(values[0]));
  matrix.global_divides = divides;
}

void QuantisedModule::read_column_groups(const Piece& indices) {
  require_type(indices, {"I32"});
  require_shape(indices, {matrix.columns});
  const std::vector<int64_t> groups = integers(indices);
  const int64_t count = matrix.groups();
  std::vector<int64_t> sizes(count);
  for (int64_t column = 0; column < matrix.columns; ++column) {
    if (groups[column] < 0 || groups[column] >= count) {
      fail(indices,
           fmt::format("puts column {} in group {}, but there are {} groups", column, groups[column], count));
    }
    if (++sizes[groups[column]] > matrix.group)
      fail(indices, fmt::format("puts more than {} columns in group {}", matrix.group, groups[column]));
    if (groups[column] != column / matrix.group && column_groups.empty())
      column_groups.assign(groups.begin(), groups.end());
  }
}

// Engines give all the experts of a stack the largest of their scales.
void QuantisedModule::read_input_scale(std::string_view suffix, bool is_needed) {
  if (!has(suffix) && is_needed) take(suffix);  // which fails
  if (!has(suffix)) return;
  input_scale = std::ranges::max(positive_values(folder_, stem_ + std::string(suffix)));
  drop({suffix});
}

void QuantisedModule::finish(const std::string& label, const std::string& name) {
  for (auto next = folder_.tensors.lower_bound(stem_);
       next != folder_.tensors.end() && next->first.starts_with(stem_); ++next) {
    if (next->first != stem_ + "bias") {
      fail({.name = next->first, .file = next->second.file},
           fmt::format("is no part of a matrix in {}, and may change what its weights mean", label));
    }
  }
  Quantisation own = describe(matrix, label);
  own.input_scale = input_scale;
  const int flags = (own.has_offsets ? 1 : 0) + (own.has_zero_points ? 2 : 0);
  own.groups = std::move(column_groups);
  std::shared_ptr<const Quantisation> alone;
  auto& shared =
      own.groups.empty() ? descriptions_[{label, own.group, own.group_rows, flags, input_scale}] : alone;
  if (!shared) shared = std::make_shared<const Quantisation>(std::move(own));
  const StoredTensor joined{scaled_view(std::move(matrix), is_stack_, shared), "", codes_.file};
  if (!folder_.tensors.emplace(name.empty() ? path() + ".weight" : name, joined).second)
    fail(codes_, "has a second tensor of weights beside it");
}

}  // namespace firstdiff::loader
