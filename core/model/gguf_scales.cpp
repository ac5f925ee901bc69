#include "core/model/gguf_scales.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/simd.h"
#include "core/text.h"

namespace firstdiff::loader {
namespace {

// At -O2, only a loop of a fixed length is vectorised.
FIRSTDIFF_ALSO_AVX2 void multiply_all(std::span<double> values, double factor) {
  size_t i = 0;
  for (; i + 16 <= values.size(); i += 16) {
    for (size_t j = 0; j < 16; ++j) values[i + j] *= factor;
  }
  for (; i < values.size(); ++i) values[i] *= factor;
}

// llama.cpp multiplies the product by the scale, so the scaled weights are never rounded.
class ScaledWeightCodec : public Codec {
 public:
  ScaledWeightCodec(ScaledWeight weight, std::optional<double> input_scale) : weight_(std::move(weight)) {
    if (const Quantisation* own = weight_.stored.quantisation()) {
      quantisation_ = *own;
      quantisation_->input_scale = input_scale;
    }
  }

  const ScaledWeight& weight() const { return weight_; }
  const Quantisation* quantisation() const override { return quantisation_ ? &*quantisation_ : nullptr; }

  void decode(int64_t line, int64_t first, std::span<double> out) const override {
    const int64_t block = info(weight_.stored.dtype).block_elements, before = first % block;
    if (before == 0 && std::ssize(out) % block == 0) {
      weight_.stored.decode(line, first, out);
    } else {  // a transposed matrix is read one column at a time
      std::vector<double> blocks((before + out.size() + block - 1) / block * block);
      weight_.stored.decode(line, first - before, blocks);
      std::copy_n(blocks.begin() + before, out.size(), out.begin());
    }
    multiply_all(out, scale_of(line));
  }

  void take_apart(int64_t line, int64_t first, std::span<QuantisedValue> out) const override {
    weight_.stored.take_apart(line, first, out);
    const double scale = scale_of(line);
    for (QuantisedValue& value : out) value = {value.level, value.scale * scale, value.offset * scale};
  }

 private:
  double scale_of(int64_t line) const { return weight_.scales[line / weight_.stored.shape.end()[-2]]; }

  ScaledWeight weight_;
  std::optional<Quantisation> quantisation_;
};

// Empty if the file has no such tensor.
std::vector<double> take_gguf_scales(Checkpoint& file, const std::string& name, int64_t count,
                                     bool may_be_zero) {
  const auto node = file.tensors.extract(name);
  if (!node) return {};
  const StoredTensor& tensor = node.mapped();
  const auto fail = [&](const std::string& cause) {
    throw InputError(file.files[tensor.file], fmt::format("tensor {} {}", quote(name), cause));
  };
  if (!tensor.unreadable_type.empty() || is_quantised(tensor.view.dtype))
    fail("is a scale, so it must have a floating-point type");
  if (element_count(tensor.view.shape) != count) {
    fail(fmt::format("has shape {}, but must hold {}", to_string(tensor.view.shape),
                     count == 1 ? "one scale" : fmt::format("one scale for each of {} matrices", count)));
  }
  std::vector<double> scales = tensor.view.values();
  for (const double scale : scales) {
    if (!std::isfinite(scale) || scale < 0 || (scale == 0 && !may_be_zero))
      fail(fmt::format("holds {}, which is no scale", scale));
  }
  return scales;
}

// Gemma 4's files use two such names for parameters of the router, and the family reads those. The converter
// multiplies the scales of NVFP4's down projections into the second, which gives the same results.
bool is_gemma4_parameter(const Checkpoint& file, std::string_view stem) {
  return (stem.ends_with(".ffn_gate_inp.") || stem.ends_with(".ffn_down_exps.")) &&
         file.settings->value("general.architecture", nlohmann::json()) == "gemma4";
}

void join_weight_scales(Checkpoint& file, const std::string& stem, TensorView& view) {
  const int64_t matrices = view.shape.size() == 3 ? view.shape[0] : 1;
  std::vector<double> scales;
  if (!is_gemma4_parameter(file, stem)) scales = take_gguf_scales(file, stem + "scale", matrices, true);
  const std::vector<double> inputs = take_gguf_scales(file, stem + "input_scale", matrices, true);
  // NVFP4's only scales the input's own scales.
  std::optional<double> input_scale;
  if (view.dtype == DType::f8_e4m3 && !inputs.empty() && std::ranges::max(inputs) > 0)
    input_scale = std::ranges::max(inputs);
  if (scales.empty() && !input_scale) return;
  scales.resize(matrices, 1);
  view = {DType::f64,
          view.shape,
          {},
          std::make_shared<ScaledWeightCodec>(ScaledWeight{view, scales}, input_scale)};
}

void join_cache_scales(Checkpoint& file, const std::string& layer) {
  const std::string keys = layer + "attn_k.k_scale", values = layer + "attn_v.v_scale";
  if (file.tensors.contains(keys)) file.key_scales[keys] = take_gguf_scales(file, keys, 1, false);
  if (file.tensors.contains(values)) file.value_scales[values] = take_gguf_scales(file, values, 1, false);
}

}  // namespace

void join_gguf_scales(Checkpoint& file) {
  std::vector<std::string> names;
  names.reserve(file.tensors.size());
  for (const auto& entry : file.tensors) names.push_back(entry.first);
  for (const std::string& name : names) {
    if (!name.ends_with(".weight")) continue;
    const std::string stem = name.substr(0, name.rfind('.') + 1);
    if (stem.ends_with(".attn_output.")) join_cache_scales(file, stem.substr(0, stem.rfind("attn_output.")));
    StoredTensor& weight = file.tensors.at(name);
    const Shape& shape = weight.view.shape;
    if (weight.unreadable_type.empty() && (shape.size() == 2 || shape.size() == 3) &&
        element_count(shape) > 0)
      join_weight_scales(file, stem, weight.view);
  }
}

const ScaledWeight* scaled_weight_of(const TensorView& view) {
  const auto* codec = dynamic_cast<const ScaledWeightCodec*>(view.codec.get());
  return codec ? &codec->weight() : nullptr;
}

}  // namespace firstdiff::loader
