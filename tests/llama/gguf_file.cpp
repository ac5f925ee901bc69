#include "tests/llama/gguf_file.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <random>

#include "core/formats/checkpoint.h"
#include "core/model/model.h"
#include "tests/core/edit.h"
#include "tests/llama/ggml_library.h"

namespace firstdiff::test {
namespace {

int32_t type_code(const nlohmann::json& value) {
  return value.is_array()          ? 9
         : value.is_string()       ? 8
         : value.is_boolean()      ? 7
         : value.is_number_float() ? 6
                                   : 4;
}

std::string untyped_value(const nlohmann::json& value) {
  if (value.is_string()) return gguf_string(value);
  if (value.is_boolean()) return bytes_of(value.get<bool>());
  if (value.is_number_float()) return bytes_of(value.get<float>());
  if (value.is_number()) return bytes_of(value.get<uint32_t>());
  std::string bytes = bytes_of(5, uint64_t{value.size()});  // of int32
  for (const nlohmann::json& item : value) bytes += untyped_value(item);
  return bytes;
}

// llama.cpp turns neighbouring channels, so rows 2m and 2m + 1 of a head are the source's m and m + d/2.
Tensor with_pairs_together(const TensorView& weight, int64_t d) {
  Tensor paired = Tensor::copy_of(weight);
  for (int64_t row = 0; row < weight.rows(); ++row) {
    const TensorView source = weight.slice_rows(row / d * d + row % d / 2 + row % 2 * (d / 2), 1);
    std::copy(source.bytes.begin(), source.bytes.end(), &paired.bytes[row * weight.row_bytes()]);
  }
  return paired;
}

}  // namespace

GgufFile GgufFile::read(const std::filesystem::path& path) {
  const Checkpoint checkpoint = read_gguf(path);
  GgufFile file{*checkpoint.settings};
  for (const auto& [name, tensor] : checkpoint.tensors) file.tensors[name] = Tensor::copy_of(tensor.view);
  return file;
}

GgufFile GgufFile::random(const std::string& architecture, int layers, int64_t size,
                          const nlohmann::json& keys, const std::map<std::string, Shape>& shapes) {
  nlohmann::json own{{"block_count", layers},     {"context_length", 512},
                     {"embedding_length", size},  {"feed_forward_length", size},
                     {"attention.head_count", 1}, {"attention.layer_norm_rms_epsilon", 1e-6},
                     {"rope.freq_base", 1e4}};
  own.update(keys);
  GgufFile file{{{"general.architecture", architecture}}};
  for (const auto& key : own.items()) file.keys[architecture + "." + key.key()] = key.value();

  std::mt19937 random(0);
  const auto add = [&](const std::string& name, const Shape& shape) {
    const double middle = name.ends_with("norm") ? 1 : 0, spread = 1.4 / std::sqrt(size);
    std::vector<double> values(element_count(shape));
    for (double& value : values) value = middle + spread * (static_cast<double>(random() % 2001) / 1000 - 1);
    file.tensors[name.ends_with(".bias") ? name : name + ".weight"] =
        Tensor::from_values(DType::f32, shape, values);
  };
  add("token_embd", {size, size});
  add("output_norm", {size});
  for (int layer = 0; layer < layers; ++layer) {
    for (const auto& [name, shape] : shapes) add("blk." + std::to_string(layer) + "." + name, shape);
  }
  return file;
}

GgufFile GgufFile::from_llama(const std::filesystem::path& folder) {
  const Model model = load_model(folder);
  const auto norm = [&](const Norm& n) { return Tensor::from_values(DType::f32, {model.hidden}, n.weight); };
  const auto& first = model.layers[0].get<Attention>();
  GgufFile file{{{"general.architecture", "llama"},
                 {"llama.block_count", model.layers.size()},
                 {"llama.context_length", 8192},
                 {"llama.embedding_length", model.hidden},
                 {"llama.feed_forward_length", model.layers[0].get<Mlp>().up.outputs()},
                 {"llama.attention.head_count", first.map.heads},
                 {"llama.attention.head_count_kv", first.map.sources},
                 {"llama.attention.layer_norm_rms_epsilon", model.final_norm.eps},
                 {"llama.rope.freq_base", first.rope.theta}}};
  file.tensors["token_embd.weight"] = Tensor::copy_of(model.embedding);
  file.tensors["output_norm.weight"] = norm(model.final_norm);
  if (model.head.weight.bytes.data() != model.embedding.bytes.data())
    file.tensors["output.weight"] = Tensor::copy_of(model.head.weight);
  for (size_t i = 0; i < model.layers.size(); ++i) {
    const Layer& layer = model.layers[i];
    const auto& attention = layer.get<Attention>();
    const auto& mlp = layer.get<Mlp>();
    const auto weight = [&](const char* name) -> Tensor& {
      return file.tensors[fmt::format("blk.{}.{}.weight", i, name)];
    };
    weight("attn_norm") = norm(*layer.sublayers[0].before);
    weight("attn_q") = with_pairs_together(attention.q.weight, attention.head_size);
    weight("attn_k") = with_pairs_together(attention.k.weight, attention.head_size);
    weight("attn_v") = Tensor::copy_of(attention.v.weight);
    weight("attn_output") = Tensor::copy_of(attention.out.weight);
    weight("ffn_norm") = norm(*layer.sublayers[1].before);
    weight("ffn_gate") = Tensor::copy_of((*mlp.gate).weight);
    weight("ffn_up") = Tensor::copy_of(mlp.up.weight);
    weight("ffn_down") = Tensor::copy_of(mlp.down.weight);
  }
  return file;
}

void GgufFile::stack(const std::string& name, const std::vector<std::string>& parts) {
  for (int layer = 0; tensors.contains(fmt::format("blk.{}.attn_norm.weight", layer)); ++layer) {
    const auto in_layer = [&](const std::string& part) {
      return fmt::format("blk.{}.{}.weight", layer, part);
    };
    if (!std::ranges::all_of(parts, [&](const auto& part) { return tensors.contains(in_layer(part)); }))
      continue;
    Tensor whole{DType::f32, {0, 0}};
    for (const std::string& part : parts) {
      const Tensor rows = std::move(tensors.extract(in_layer(part)).mapped());
      whole.shape = {whole.shape[0] + rows.shape[0], rows.shape[1]};
      whole.bytes.insert(whole.bytes.end(), rows.bytes.begin(), rows.bytes.end());
    }
    tensors[in_layer(name)] = std::move(whole);
  }
}

std::string GgufFile::bytes() const {
  nlohmann::json all{{"tokenizer.ggml.model", "none"}};
  for (const auto& key : keys.items()) {
    if (!key.key().starts_with("tokenizer.")) all[key.key()] = key.value();
  }
  all[keys.at("general.architecture").get<std::string>() + ".vocab_size"] =
      tensors.at("token_embd.weight").shape[0];

  const auto padded = [](size_t size) { return (size + 31) / 32 * 32; };
  std::string file = "GGUF" + bytes_of(3, uint64_t{tensors.size()}, uint64_t{all.size()});
  for (const auto& key : all.items())
    file += gguf_string(key.key()) + bytes_of(type_code(key.value())) + untyped_value(key.value());
  uint64_t offset = 0;
  for (const auto& [name, tensor] : tensors) {
    file += gguf_string(name) + bytes_of(static_cast<int32_t>(tensor.shape.size()));
    for (auto size = tensor.shape.rbegin(); size != tensor.shape.rend(); ++size) file += bytes_of(*size);
    file += bytes_of(ggml_number(tensor.dtype), offset);
    offset += padded(tensor.bytes.size());
  }
  file.reserve(padded(file.size()) + offset);
  for (const auto& [name, tensor] : tensors) {
    file.resize(padded(file.size()));
    file.append(reinterpret_cast<const char*>(tensor.bytes.data()), tensor.bytes.size());
  }
  file.resize(padded(file.size()));
  return file;
}

}  // namespace firstdiff::test
