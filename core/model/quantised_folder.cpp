// The methods by which safetensors folders are quantised. Each reads its settings, and then every matrix.
//
// The tensors tell which modules are quantised, so the lists of those that are not play no part. Where the
// settings choose among several schemes by patterns of names, a matrix has the one that its tensors fit.
#include "core/model/quantised_folder.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <functional>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/formats/limits.h"
#include "core/json.h"
#include "core/model/quantised_module.h"
#include "core/model/settings.h"
#include "core/text.h"

namespace firstdiff::loader {
namespace {

using Code = ScaledMatrix::Code;
using Module = QuantisedModule;

std::string lower_text(const Settings& settings, std::string_view key, std::string_view fallback) {
  std::string text = settings.text(key, fallback);
  std::ranges::transform(text, text.begin(), [](unsigned char c) { return std::tolower(c); });
  return text;
}

void require_one_of(const Settings& settings, std::string_view key,
                    std::initializer_list<std::string_view> values, std::string_view feature) {
  if (std::ranges::count(values, lower_text(settings, key, *values.begin())) == 0)
    settings.refuse(key, feature);
}

// The objects that are the members of `key`.
std::vector<Settings> members_of(const Settings& settings, std::string_view key) {
  const Settings all = settings.object(key);
  std::vector<Settings> members;
  for (const std::string& name : all.unread_keys()) members.push_back(all.object(name));
  return members;
}

class Joiner {
 public:
  explicit Joiner(Checkpoint& folder) : folder_(folder) {}

  // For each tensor whose name ends in a separator and `suffix`, and that has no floating-point type.
  void each(std::string_view separator, std::string_view suffix, const std::function<void(Module&)>& read) {
    for (const std::string& name : coded(fmt::format("{}{}", separator, suffix))) {
      Module module(folder_, descriptions_, name.substr(0, name.size() - suffix.size()), name);
      read(module);
    }
  }

  // The same for a stack of experts that is a parameter, so that its scales are NAME_scale and the like.
  void each_stack(const std::function<void(Module&)>& read) {
    for (const std::string& name : coded("_proj")) {
      Module module(folder_, descriptions_, name + "_", name);
      read(module);
    }
  }

  void allow_unused(const std::string& name) { folder_.tensors.at(name).may_be_unused = true; }

 private:
  std::vector<std::string> coded(std::string_view ending) const {
    std::vector<std::string> names;
    for (const auto& [name, tensor] : folder_.tensors) {
      if (name.ends_with(ending) && !tensor.unreadable_type.empty()) names.push_back(name);
    }
    return names;
  }

  Checkpoint& folder_;
  Descriptions descriptions_;
};

bool is_all_zero(std::span<const std::byte> bytes) {
  return std::ranges::count(bytes, std::byte{0}) == std::ssize(bytes);
}

void require_whole_groups(const Module& module, int64_t group) {
  if (module.matrix.columns % group == 0) return;
  module.fail(module.codes(), fmt::format("has rows of {} weights, which are not whole groups of {}",
                                          module.matrix.columns, group));
}

// These two return the format's name.
std::string read_fp8(Module& module, const Piece& scales, const std::vector<GroupShape>& allowed) {
  module.require_type(module.codes(), {"F8_E4M3", "F8_E5M2"});
  module.require_type(scales, {"F32", "F16", "BF16", "F8_E8M0", "U8"});
  const bool is_e4m3 = module.codes().type == "F8_E4M3";
  module.read_codes(is_e4m3 ? Code::e4m3 : Code::e5m2, 8);
  module.read_scales(scales, allowed);
  const ScaledMatrix& m = module.matrix;
  if (is_e4m3 && m.scales.type == GroupNumbers::e8m0 && m.group == 32 && m.group_rows == 1) return "MXFP8";
  return is_e4m3 ? "FP8 e4m3" : "FP8 e5m2";
}

// NVFP4 has a global scale, under the name `global`, and MXFP4 has none.
std::string read_fp4(Module& module, bool is_nvfp4, std::string_view global, bool divides) {
  const Piece scales = module.take("weight_scale");
  module.require_type(module.codes(), {"U8"});
  is_nvfp4 ? module.require_type(scales, {"F8_E4M3"}) : module.require_type(scales, {"U8", "F8_E8M0"});
  module.read_codes(Code::e2m1, 4);
  module.read_scales(scales, {{1, is_nvfp4 ? 16 : 32}});
  if (is_nvfp4) module.read_global_scale(global, divides);
  return is_nvfp4 ? "NVFP4" : "MXFP4";
}

GroupShape read_block(const Settings& settings, std::string_view key) {
  const std::vector<int> sizes = settings.integers(key, 1, limits::kSize);
  if (sizes.size() != 2) settings.fail(key, "must be a list of two sizes");
  return {sizes[0], sizes[1]};
}

// Despite its name, weight_scale_inv multiplies.
void join_fp8(Joiner& joiner, const Settings& settings) {
  constexpr std::string_view kBlock = "weight_block_size";
  require_one_of(settings, "expert_dtype", {"fp8"}, "experts in another type");
  const std::string method = lower_text(settings, "quant_method", "");
  std::vector<GroupShape> allowed{GroupShape::tensor(), GroupShape::channel()};
  if (method == "fp8" && !settings.is_null(kBlock)) allowed.push_back({128, 128});  // transformers' default
  if (method == "mxfp8") allowed = {{1, 32}};
  const bool is_static = lower_text(settings, "activation_scheme", "") == "static";
  if (settings.has(kBlock)) allowed = {read_block(settings, kBlock)};
  joiner.each(".", "weight", [&](Module& module) {
    const bool is_plain =
        module.has("weight_scale") || (!settings.has(kBlock) && !module.has("weight_scale_inv"));
    const std::string label =
        read_fp8(module, module.take(is_plain ? "weight_scale" : "weight_scale_inv"), allowed);
    module.read_input_scale(module.has("activation_scale") ? "activation_scale" : "input_scale", is_static);
    module.drop({"input_scale_ub", "output_scale"});
    module.finish(label);
  });
  joiner.each_stack([&](Module& module) {
    const std::string label = read_fp8(module, module.take("scale_inv"), allowed);
    module.read_input_scale("activation_scale", is_static);
    module.finish(label, module.path());
  });
}

void join_modelopt(Joiner& joiner, const Settings& outer) {
  const Settings settings = outer.has("quantization") ? outer.object("quantization") : outer;
  std::vector<GroupShape> fp8;
  bool has_nvfp4 = false, has_mxfp4 = false;
  const bool is_mixed = lower_text(settings, "quant_algo", "") == "mixed_precision";
  for (const Settings& scheme : is_mixed ? members_of(settings, "quantized_layers") : std::vector{settings}) {
    const std::string algorithm = lower_text(scheme, "quant_algo", "");
    if (algorithm == "fp8") {
      fp8.push_back(GroupShape::tensor());
    } else if (algorithm == "fp8_per_channel_per_token") {
      fp8.push_back(GroupShape::channel());
    } else if (algorithm == "fp8_pb_wo") {
      fp8.push_back({scheme.size("group_size", 128), scheme.size("group_size", 128)});
    } else if (algorithm == "mxfp8") {
      fp8.push_back({1, 32});
    } else if (algorithm == "nvfp4" || algorithm == "w4a16_nvfp4") {
      scheme.require({"group_size", "16", "NVFP4 in groups of other than 16"});
      has_nvfp4 = true;
    } else if (algorithm == "mxfp4" || algorithm == "w4a16_mxfp4" || algorithm == "w4a8_mxfp4_fp8") {
      scheme.require({"group_size", "32", "MXFP4 in groups of other than 32"});
      has_mxfp4 = true;
    } else if (!algorithm.empty()) {
      scheme.refuse("quant_algo", "one of ModelOpt's other than FP8, MXFP8, NVFP4 and MXFP4");
    }
  }
  std::ranges::sort(fp8, {}, [](GroupShape group) { return std::pair(group.rows, group.columns); });
  fp8.erase(std::unique(fp8.begin(), fp8.end()), fp8.end());
  joiner.each(".", "weight", [&](Module& module) {
    const bool is_fp4 = (has_nvfp4 || has_mxfp4) && (fp8.empty() || module.codes().type == "U8");
    if (!is_fp4 && fp8.empty())
      module.fail(module.codes(), "is quantised, but the settings have no quant_algo");
    const bool is_nvfp4 = is_fp4 && has_nvfp4 && (!has_mxfp4 || module.has("weight_scale_2"));
    const std::string label = is_fp4 ? read_fp4(module, is_nvfp4, "weight_scale_2", false)
                                     : read_fp8(module, module.take("weight_scale"), fp8);
    if (!is_nvfp4) module.read_input_scale("input_scale");  // NVFP4's only scales the input's own scales
    module.drop({"input_scale", "output_scale"});
    module.finish(label);
  });
  joiner.each_stack([&](Module& module) {
    const std::string label = read_fp8(module, module.take("weight_scale"), {GroupShape::tensor()});
    module.read_input_scale("input_scale");
    module.finish(label, module.path());
  });
}

// gpt-oss: NAME_blocks is [experts, outputs, groups, 16 bytes], though a plain NAME is [experts, inputs,
// outputs].
void join_mxfp4(Joiner& joiner, const Settings& /*settings*/) {
  joiner.each("_", "blocks", [](Module& module) {
    const Piece scales = module.take("scales");
    module.require_type(module.codes(), {"U8"});
    module.require_type(scales, {"U8"});
    module.merge_blocks(16);
    module.read_codes(Code::e2m1, 4);
    module.read_scales(scales, {{1, 32}});
    module.finish("MXFP4");
  });
}

struct GptqScheme {
  int bits = 4, group = 128;  // -1 for whole rows
  bool is_reordered = false;
};

GptqScheme read_gptq_scheme(const Settings& settings, std::optional<GptqScheme> usual) {
  const GptqScheme scheme{settings.integer("bits", 1, 32, usual ? std::optional(usual->bits) : std::nullopt),
                          settings.integer("group_size", -1, limits::kSize, usual ? usual->group : 128),
                          settings.flag("desc_act", usual && usual->is_reordered)};
  if (scheme.group == 0) settings.fail("group_size", "must be positive, or -1 for whole rows");
  if (scheme.bits != 8 && (scheme.bits < 2 || scheme.bits > 4))
    settings.refuse("bits", "a width other than 2, 3, 4 or 8 bits");
  return scheme;
}

// What AWQ and GPTQ share: scales of [groups, rows], and zero points that are packed along the rows.
void read_transposed_groups(Module& module, const Piece& scales, const Piece& zero_points, int group) {
  ScaledMatrix& m = module.matrix;
  m.group = group < 0 ? m.columns : std::min<int64_t>(group, m.columns);
  module.require_type(module.codes(), {"I32"});
  module.require_type(scales, {"F16", "BF16", "F32"});
  module.require_type(zero_points, {"I32"});
  if (scales.shape != Shape{m.groups(), m.rows}) {
    module.fail(scales, fmt::format("has shape {}, but {} by {} weights need {} for a group size of {}",
                                    to_string(scales.shape), m.rows, m.columns,
                                    to_string({m.groups(), m.rows}), group));
  }
  module.require_shape(zero_points, {m.groups(), (m.rows * m.bits + 31) / 32});
  m.scales = module.numbers(scales);
  m.packed_zero_points = zero_points.bytes;
}

// Old exporters give every quantised module a bias, of zeros if it has none.
void allow_empty_bias(Joiner& joiner, const Module& module) {
  if (const StoredTensor* bias = module.peek("bias"); bias && is_all_zero(bias->view.bytes))
    joiner.allow_unused(module.path() + ".bias");
}

void refuse_gptq_extras(const Settings& settings) {
  require_one_of(settings, "pack_dtype", {"int32"}, "words of other than 32 bits");
  for (const Settings& each : {settings, settings.object("meta")}) {
    each.require({"rotation", "null", "weights that are stored after a Hadamard transform"});
    each.require({"adapter", "null", "an adapter beside the weights"});
  }
}

void join_awq(Joiner& joiner, const Settings& settings) {
  for (const char* key : {"version", "format", "checkpoint_format"})
    require_one_of(settings, key, {"gemm"}, "an AWQ packing other than GEMM");
  if (lower_text(settings, "backend", "") == "llm-awq") settings.refuse("backend", "llm-awq's own packing");
  settings.require({"bits", "4", "AWQ in other than 4 bits"});
  settings.require({"zero_point", "true", "AWQ without zero points"});
  refuse_gptq_extras(settings);
  const int group = read_gptq_scheme(settings, GptqScheme()).group;
  joiner.each(".", "qweight", [&](Module& module) {
    const Shape& shape = module.codes().shape;
    module.require_shape(module.codes(), {shape[0], shape[1]});
    module.matrix.packing = ScaledMatrix::awq;
    module.matrix.rows = 8 * shape[1];
    module.matrix.columns = shape[0];
    const Piece scales = module.take("scales");
    read_transposed_groups(module, scales, module.take("qzeros"), group);
    require_whole_groups(module, module.matrix.group);
    allow_empty_bias(joiner, module);
    module.finish("AWQ 4-bit");
  });
}

// Of the schemes that fit, or else the usual one, by which the tensors are then found wrong.
GptqScheme fitting_scheme(const Module& module, const std::vector<GptqScheme>& schemes, const Piece& scales,
                          const Piece& zero_points) {
  const Shape& shape = module.codes().shape;
  std::optional<GptqScheme> found;
  for (const GptqScheme& scheme : schemes) {
    const int64_t columns = shape[0] * 32 / scheme.bits;
    const int64_t groups = scheme.group < 0 ? 1 : (columns + scheme.group - 1) / scheme.group;
    if (zero_points.shape != Shape{groups, (shape[1] * scheme.bits + 31) / 32}) continue;
    if (found && (found->bits != scheme.bits || (groups > 1 && found->group != scheme.group)))
      module.fail(scales, "fits two of the settings' schemes, so its meaning is not clear");
    found = found.value_or(scheme);
  }
  return found.value_or(schemes[0]);
}

void join_gptq(Joiner& joiner, const Settings& settings) {
  const std::string_view format = settings.either("checkpoint_format", "format");
  require_one_of(settings, format, {"gptq", "gptq_v2"}, "a GPTQ packing other than gptq and gptq_v2");
  if (settings.has("format") && lower_text(settings, "format", "") != lower_text(settings, format, ""))
    settings.fail("format", "differs from checkpoint_format");
  settings.require({"is_marlin_format", "false", "Marlin's packing"});
  refuse_gptq_extras(settings);
  std::vector<GptqScheme> schemes{read_gptq_scheme(settings, {})};
  for (const Settings& own : members_of(settings, "dynamic")) {
    refuse_gptq_extras(own);
    schemes.push_back(read_gptq_scheme(own, schemes[0]));
  }
  const auto reordered = std::ranges::count(schemes, true, &GptqScheme::is_reordered);
  const bool is_static = settings.is_on("static_groups") || settings.object("meta").is_on("static_groups");
  joiner.each(".", "qweight", [&](Module& module) {
    const Shape& shape = module.codes().shape;
    module.require_shape(module.codes(), {shape[0], shape[1]});
    const Piece scales = module.take("scales"), zero_points = module.take("qzeros");
    const GptqScheme scheme = fitting_scheme(module, schemes, scales, zero_points);
    if (shape[0] * 32 % scheme.bits != 0) {
      module.fail(module.codes(), fmt::format("has shape {}, whose columns are not whole fields of {} bits",
                                              to_string(shape), scheme.bits));
    }
    ScaledMatrix& m = module.matrix;
    m.packing = ScaledMatrix::by_columns;
    m.bits = scheme.bits;
    m.rows = shape[1];
    m.columns = shape[0] * 32 / scheme.bits;
    m.zero_points_less_one = lower_text(settings, format, "gptq") == "gptq";
    read_transposed_groups(module, scales, zero_points, scheme.group);
    if (module.has("g_idx") || (reordered == std::ssize(schemes) && !is_static && m.groups() > 1)) {
      const Piece indices = module.take("g_idx");
      module.read_column_groups(indices);
      // Some engines would go by the tensor, and others by the setting.
      if (!module.column_groups.empty() && reordered == 0 && settings.has("desc_act"))
        module.fail(indices, "is not in order, but desc_act is false");
    }
    allow_empty_bias(joiner, module);
    module.finish(fmt::format("GPTQ {}-bit", scheme.bits));
  });
}

struct CompressedScheme {
  bool is_float = false, is_symmetric = true, is_reordered = false;
  int bits = 8;
  GroupShape group;
};

CompressedScheme read_compressed_scheme(const Settings& weights) {
  require_one_of(weights, "type", {"int", "float"}, "weights other than integers or floats");
  const std::string order = weights.holds("actorder", "true")    ? "group"
                            : weights.holds("actorder", "false") ? ""
                                                                 : lower_text(weights, "actorder", "");
  CompressedScheme scheme{lower_text(weights, "type", "int") == "float", weights.flag("symmetric", true),
                          order == "group" || order == "dynamic", weights.integer("num_bits", 1, 32, 8)};
  if (scheme.bits > 8 || (scheme.is_float && scheme.bits != 4 && scheme.bits != 8))
    weights.refuse("num_bits", "integers of more than 8 bits, or floats of other than 4 or 8");
  if (scheme.is_float) weights.require({"symmetric", "true", "floats with a zero point"});
  const int size = weights.integer("group_size", -1, limits::kSize, 0);
  const std::string strategy = lower_text(weights, "strategy",
                                          size > 0   ? "group"
                                          : size < 0 ? "channel"
                                                     : "tensor");
  if (strategy == "group" || strategy == "tensor_group") {
    scheme.group = {1, weights.size("group_size")};
  } else if (strategy == "block") {
    scheme.group = read_block(weights, "block_structure");
  } else if (strategy == "tensor" || strategy == "channel") {
    scheme.group = strategy == "tensor" ? GroupShape::tensor() : GroupShape::channel();
  } else {
    weights.refuse("strategy", "scales other than by tensor, channel, group or block");
  }
  if (scheme.is_float && scheme.bits == 4 && size != 16 && size != 32)
    weights.unsupported("group_size", "must be 16 or 32 for floats of 4 bits");
  return scheme;
}

void read_compressed_zero_points(Module& module, const Piece& scales) {
  const Piece zero_points = module.take("weight_zero_point");
  ScaledMatrix& m = module.matrix;
  module.require_type(zero_points, {"I8", "I32"});
  if (zero_points.type == "I8") {
    module.require_shape(zero_points, scales.shape);
    m.zero_points = {GroupNumbers::i8, zero_points.bytes};
    return;
  }
  if (m.group_rows != 1 || m.code != Code::integer) module.require_type(zero_points, {"I8"});
  Shape shape = module.codes().shape;
  shape.back() = m.groups();
  shape[shape.size() - 2] = (m.rows * m.bits + 31) / 32;
  module.require_shape(zero_points, shape);
  m.packed_zero_points = zero_points.bytes;
}

// `schemes` are those of which the codes' type admits.
std::string read_compressed_integers(Module& module, std::vector<CompressedScheme> schemes) {
  const Piece scales = module.take("weight_scale");
  module.require_type(scales, {"F32", "F16", "BF16"});
  const Shape& stored = module.codes().shape;
  if (module.codes().type == "I32") {
    const Piece piece = module.take("weight_shape");
    module.require_shape(piece, {std::ssize(stored)});
    const Shape shape = module.integers(piece);
    const auto misfits = [&](const CompressedScheme& each) {
      return (shape.back() * each.bits + 31) / 32 != stored.back();
    };
    if (shape.back() < 1 || shape.back() > limits::kSize ||
        !std::equal(shape.begin(), shape.end() - 1, stored.begin()))
      module.fail(piece,
                  fmt::format("is {}, but the packed weights are {}", to_string(shape), to_string(stored)));
    if (!std::ranges::all_of(schemes, misfits)) std::erase_if(schemes, misfits);
    module.read_codes(Code::integer, schemes[0].bits, shape.back());
    module.matrix.lowest = -(1 << (schemes[0].bits - 1));
  } else {
    module.read_codes(Code::signed_byte, 8);
  }
  std::vector<GroupShape> allowed;
  allowed.reserve(schemes.size());
  for (const CompressedScheme& scheme : schemes) allowed.push_back(scheme.group);
  module.read_scales(scales, allowed);
  std::erase_if(schemes, [&](const CompressedScheme& each) { return !module.fits(scales, each.group); });
  const int bits = std::ranges::max(schemes, {}, &CompressedScheme::bits).bits;
  ScaledMatrix& m = module.matrix;
  if (m.code == Code::integer &&
      (bits != m.bits || std::ranges::min(schemes, {}, &CompressedScheme::bits).bits != bits))
    module.fail(module.codes(), "fits two of the settings' widths, so its meaning is not clear");
  m.bits = bits;  // narrower integers may have a byte each
  m.lowest = -(1 << (bits - 1));

  const bool may_be_symmetric = std::ranges::any_of(schemes, &CompressedScheme::is_symmetric);
  if (const StoredTensor* zeros = module.peek("weight_zero_point");
      may_be_symmetric && (!zeros || (type_of(*zeros) == "I8" && is_all_zero(zeros->view.bytes)))) {
    module.drop({"weight_zero_point"});
  } else if (std::ranges::all_of(schemes, &CompressedScheme::is_symmetric)) {
    module.fail(module.take("weight_zero_point"), "is not all zeros, but the settings say symmetric");
  } else {
    read_compressed_zero_points(module, scales);
  }
  if (module.has("weight_g_idx") || std::ranges::all_of(schemes, &CompressedScheme::is_reordered)) {
    const Piece indices = module.take("weight_g_idx");  // all -1 if it was never filled in
    if (std::ranges::count(indices.bytes, std::byte{255}) != std::ssize(indices.bytes))
      module.read_column_groups(indices);
  }
  return fmt::format("int{}", bits);
}

std::string read_compressed_floats(Module& module, const std::vector<CompressedScheme>& schemes) {
  if (const auto zeros = module.take_if_there("weight_zero_point"); zeros && !is_all_zero(zeros->bytes))
    module.fail(*zeros, "is not all zeros, but the settings say symmetric");
  std::vector<GroupShape> allowed;
  allowed.reserve(schemes.size());
  for (const CompressedScheme& scheme : schemes) allowed.push_back(scheme.group);
  if (schemes[0].bits == 8) return read_fp8(module, module.take("weight_scale"), allowed);
  const auto of_16 = std::ranges::count(allowed, 16, &GroupShape::columns);
  const bool is_nvfp4 = of_16 == std::ssize(allowed) || (of_16 > 0 && module.has("weight_global_scale"));
  return read_fp4(module, is_nvfp4, "weight_global_scale", true);
}

void join_compressed_tensors(Joiner& joiner, const Settings& settings) {
  const auto require_format = [](const Settings& each) {
    require_one_of(each, "format",
                   {"dense", "mixed-precision", "naive-quantized", "int-quantized", "float-quantized",
                    "pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"},
                   "another of compressed-tensors' formats");
  };
  require_format(settings);
  require_one_of(settings.object("sparsity_config"), "format", {"dense"}, "weights that are stored sparsely");
  if (!settings.object("transform_config").object("config_groups").unread_keys().empty())
    settings.unsupported("transform_config",
                         "is not supported (weights that are stored after a transform, such as Hadamard's)");
  std::vector<CompressedScheme> all;
  for (const Settings& group : members_of(settings, "config_groups")) {
    require_format(group);
    if (group.has("weights")) all.push_back(read_compressed_scheme(group.object("weights")));
  }
  const auto read = [&](Module& module) {
    const Piece& codes = module.codes();
    codes.name.ends_with("packed") ? module.require_type(codes, {"I32", "U8"})
                                   : module.require_type(codes, {"I8", "F8_E4M3", "F8_E5M2"});
    const bool is_float = !codes.type.starts_with('I');
    std::vector<CompressedScheme> schemes = all;
    std::erase_if(schemes, [&](const CompressedScheme& each) {
      return each.is_float != is_float || (is_float && (each.bits == 4) != (codes.type == "U8"));
    });
    if (schemes.empty())
      module.fail(codes, fmt::format("has type {}, which fits none of config_groups", codes.type));
    const std::string label =
        is_float ? read_compressed_floats(module, schemes) : read_compressed_integers(module, schemes);
    if (codes.type != "U8") module.read_input_scale("input_scale");
    module.drop({"weight_shape", "input_scale", "input_zero_point", "input_global_scale", "output_scale",
                 "output_zero_point"});
    module.finish(label);
  };
  joiner.each(".", "weight_packed", read);
  joiner.each(".", "weight", read);
}

struct MlxMode {
  std::string_view name, label;
  Code code;
  int bits, group;  // the only ones, except for affine
  GroupNumbers::Type scales;
};

constexpr MlxMode kMlxModes[] = {{"affine", "", Code::integer, 4, 64, GroupNumbers::f32},
                                 {"mxfp4", "MXFP4", Code::e2m1, 4, 32, GroupNumbers::e8m0},
                                 {"nvfp4", "NVFP4", Code::e2m1, 4, 16, GroupNumbers::e4m3},
                                 {"mxfp8", "MXFP8", Code::e4m3, 8, 32, GroupNumbers::e8m0}};

MlxMode read_mlx_mode(const Settings& settings) {
  const auto* found = std::ranges::find(kMlxModes, settings.text("mode", "affine"), &MlxMode::name);
  if (found == std::end(kMlxModes)) settings.refuse("mode", "one other than affine, mxfp4, nvfp4 and mxfp8");
  MlxMode mode = *found;
  const bool is_affine = mode.code == Code::integer;
  mode.bits = settings.integer("bits", is_affine ? 1 : mode.bits, is_affine ? 8 : mode.bits, mode.bits);
  mode.group = settings.integer("group_size", is_affine ? 1 : mode.group,
                                is_affine ? limits::kSize : mode.group, mode.group);
  return mode;
}

// A module's path is a key of the settings if it has its own.
void join_mlx(Joiner& joiner, const Settings& settings) {
  read_mlx_mode(settings);
  joiner.each(".", "weight", [&](Module& module) {
    const std::string path = module.path();
    if (settings.holds(path, "false"))
      module.fail(module.codes(), "is quantised, but the settings say it is not");
    const Settings own =
        settings.has(path) && !settings.holds(path, "true") ? settings.object(path) : settings;
    const MlxMode mode = read_mlx_mode(own);
    const Piece scales = module.take("scales");
    const bool is_affine = mode.code == Code::integer;
    module.require_type(module.codes(), {"U32"});
    is_affine ? module.require_type(scales, {"F32", "F16", "BF16"}) : module.require_type(scales, {"U8"});
    module.read_codes(mode.code, mode.bits);
    module.read_scales(scales, {{1, mode.group}});
    ScaledMatrix& m = module.matrix;
    require_whole_groups(module, mode.group);
    if (is_affine) {
      const Piece offsets = module.take("biases");
      module.require_type(offsets, {"F32", "F16", "BF16"});
      module.require_shape(offsets, scales.shape);
      m.offsets = module.numbers(offsets);
      return module.finish(fmt::format("MLX {}-bit", mode.bits));
    }
    m.scales.type = mode.scales;
    if (!are_finite(m.scales)) module.fail(scales, "holds a NaN or an infinity");
    // MLX stores the matrix's largest magnitude, which stands for the largest scale times the largest level.
    if (mode.name == "nvfp4" && (module.has("global_scale") || own.is_on("global_scale"))) {
      module.read_global_scale("global_scale", false);
      for (float& scale : m.global_scales) scale /= 448 * 6;
    }
    module.finish(std::string(mode.label));
  });
}

// Or says nothing of its cache.
bool has_fp8_cache(const Settings& outer) {
  const Settings settings = outer.is_object("quantization") ? outer.object("quantization") : outer;
  const std::string_view key = settings.either("kv_cache_scheme", "kv_cache_quant_algo");
  if (!settings.is_object(key)) return lower_text(settings, key, "fp8") == "fp8";
  const Settings scheme = settings.object(key);
  return lower_text(scheme, "type", "int") == "float" && scheme.integer("num_bits", 1, 32, 8) == 8;
}

// Exporters put these on the attention module, on a child of it, or on the projections' outputs.
void move_cache_scales(Checkpoint& folder, const Settings& settings) {
  const auto ends = [](const std::string& name, std::initializer_list<std::string_view> endings) {
    return std::ranges::any_of(endings, [&](std::string_view ending) { return name.ends_with(ending); });
  };
  const bool is_fp8 = has_fp8_cache(settings);
  std::erase_if(folder.tensors, [&](const auto& entry) {
    const std::string& name = entry.first;
    const bool of_keys = ends(name, {".k_scale", ".kv_scale", ".k_proj.output_scale"}),
               of_values = ends(name, {".v_scale", ".kv_scale", ".v_proj.output_scale"});
    if (of_keys && is_fp8) folder.key_scales[name] = positive_values(folder, name);
    if (of_values && is_fp8) folder.value_scales[name] = positive_values(folder, name);
    return of_keys || of_values ||
           ends(name, {".q_scale", ".prob_scale", ".q_zero_point", ".k_zero_point", ".v_zero_point"});
  });
}

// What is left of a quantised matrix would be refused by a family too, but not by every other reader.
void refuse_remains(const Checkpoint& folder, bool has_settings) {
  constexpr std::string_view kCodes[] = {".weight", ".qweight", ".weight_packed", "_proj", "_blocks"};
  constexpr std::string_view kCompanions[] = {"weight_scale", "_scale_inv", ".scales",  "_proj_scales",
                                              ".qzeros",      ".biases",    ".qweight", ".weight_packed"};
  for (const auto& [name, tensor] : folder.tensors) {
    const auto ends = [&name = name](std::string_view ending) { return name.ends_with(ending); };
    if (tensor.unreadable_type.empty() || std::ranges::none_of(kCodes, ends)) continue;
    throw UnsupportedModel(
        folder.files[tensor.file],
        fmt::format("tensor {} has type {}, which is not supported {}", quote(name), tensor.unreadable_type,
                    has_settings ? "by the quantisation that config.json names"
                                 : "without a quantization_config in config.json"));
  }
  for (const auto& [name, tensor] : folder.tensors) {
    const auto ends = [&name = name](std::string_view ending) { return name.ends_with(ending); };
    if (has_settings && std::ranges::any_of(kCompanions, ends)) {
      throw InputError(
          folder.files[tensor.file],
          "tensor " + quote(name) + " belongs to quantised weights, but there are none beside it");
    }
  }
}

using Method = void (*)(Joiner&, const Settings&);

constexpr std::pair<std::string_view, Method> kMethods[] = {
    {"fp8", join_fp8},     {"fbgemm_fp8", join_fp8},
    {"mxfp8", join_fp8},   {"modelopt", join_modelopt},
    {"mxfp4", join_mxfp4}, {"awq", join_awq},
    {"gptq", join_gptq},   {"compressed-tensors", join_compressed_tensors}};

std::optional<std::pair<Method, Settings>> find_method(const Checkpoint& folder) {
  const Settings root(folder.settings_file, folder.settings);
  for (const Settings& config : {root, root.is_object("text_config") ? root.object("text_config") : root}) {
    if (config.has("quantization")) {
      const Settings settings = config.object("quantization");
      if (settings.has("bits") && settings.has("group_size")) return {{join_mlx, settings}};
      config.refuse("quantization", "MLX's has bits and group_size");
    }
    const std::string_view key = config.either("quantization_config", "compression_config");
    if (!config.has(key)) continue;
    const Settings settings = config.object(key);
    const std::string method = lower_text(settings, "quant_method", "");
    for (const auto& [name, join] : kMethods) {
      if (method == name) return {{join, settings}};
    }
    if (!method.empty()) {
      settings.refuse(
          "quant_method",
          "the known ones are fp8, fbgemm_fp8, mxfp8, modelopt, mxfp4, awq, gptq, compressed-tensors");
    }
    if (settings.has("quant_algo") || settings.has("quantization")) return {{join_modelopt, settings}};
    config.refuse(key, "it has no quant_method");
  }
  const std::filesystem::path file = folder.settings_file.parent_path() / "hf_quant_config.json";
  if (std::error_code ignored; !std::filesystem::exists(file, ignored)) return std::nullopt;
  return {{join_modelopt, {file, std::make_shared<const nlohmann::json>(read_json_file(file))}}};
}

}  // namespace

void join_quantised_tensors(Checkpoint& folder) {
  const auto method = find_method(folder);
  if (method) {
    Joiner joiner(folder);
    move_cache_scales(folder, method->second);
    method->first(joiner, method->second);
  }
  refuse_remains(folder, method.has_value());
}

}  // namespace firstdiff::loader
