#include "harness/adapters/llama/arithmetic.h"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "core/model/inventory.h"
#include "harness/adapters/llama/graph.h"
#include "harness/adapters/llama/kernels.h"
#include "harness/adapters/llama/types.h"

namespace firstdiff::llama {
namespace {

using nlohmann::json;

using Inputs = std::set<ggml_type>;
using Declared = std::map<int, json>;  // the `stages` of each layer, and of kNoLayer

// A GPU's kernels may round to f16 where the CPU's do not.
ggml_type input_for(DType stored, const Settings& settings) {
  if (stored == DType::f16 && settings.gpu_layers > 0) return GGML_TYPE_F16;
  return stored == DType::f64 ? GGML_TYPE_F32 : input_type_for(to_ggml(stored).value());
}

// A quantiser's name lets the judge replay it. That takes the CPU's kernels, and one quantiser for all of a
// stage's products. Otherwise the coarsest input is declared as noise.
std::string matmul_input(const Inputs& inputs, const Settings& settings) {
  const bool is_exact = inputs.size() == 1 && settings.gpu_layers == 0;
  if (inputs.contains(GGML_TYPE_Q8_K)) return is_exact ? "q8_k" : "int8:256";
  if (inputs.contains(GGML_TYPE_Q8_1)) return is_exact ? "q8_1" : "int8:32";
  if (inputs.contains(GGML_TYPE_Q8_0)) return is_exact ? "q8_0" : "int8:32";
  return inputs.contains(GGML_TYPE_BF16) ? "bf16" : inputs.contains(GGML_TYPE_F16) ? "f16" : "activations";
}

// The file has each weight's own type, where the model may have only a view of its values.
std::map<TensorId, Inputs> inputs_of_products(const Model& model, const Settings& settings) {
  const Checkpoint file = read_gguf(model.path);
  std::map<TensorId, Inputs> inputs;
  for (const Weight& weight : read_inventory(model.path).weights) {
    if (weight.stored && weight.stage != Stage::embed)
      inputs[{weight.layer, weight.stage}].insert(
          input_for(file.tensors.at(weight.stored_name).view.dtype, settings));
  }
  // The inventory has the last product of each branch under the stage of their sum.
  for (int layer = 0; layer < std::ssize(model.layers); ++layer) {
    for (const Sublayer& sublayer : model.layers[layer].sublayers) {
      const Inputs last = inputs[{layer, result_of(sublayer)}];
      for (size_t i = 0; i < sublayer.branches.size(); ++i)
        inputs[{layer, result_of(sublayer, i)}].insert(last.begin(), last.end());
    }
  }
  return inputs;
}

// The judge takes an FP8 cache's scale from the model.
json cache(const CacheForm& form) {
  if (!is_quantised(form.type)) return info(form.type).name;
  return {{"kv_cache", form.type == DType::f8_e4m3 ? "fp8_e4m3" : info(form.type).name},
          {"kv_rotation", form.rotation}};
}

// The keys are the weights of a product whose input is the query, and without flash attention the values are
// those of one with the softmax weights. Flash attention first narrows an f32 cache to f16, and some releases
// keep the running sum of f16 values in f16. A GPU's kernels may too. A latent cache serves as the values
// too.
json attention(const Settings& settings, bool latent) {
  const bool flash = settings.flash_attention, on_gpu = settings.gpu_layers > 0;
  const DType keys = settings.key_cache, values = latent ? keys : settings.value_cache;
  const ggml_type query = input_for(keys, settings);
  Inputs inputs{query}, others;
  // The result is f32, and saying so keeps the next product sharp. Only a rounding that `matmul_input` cannot
  // state has to be declared for the whole stage.
  if (!flash || on_gpu) (ggml_is_quantized(query) ? others : inputs).insert(input_for(values, settings));
  if (flash && (on_gpu || keys == DType::f32 || values == DType::f32)) others.insert(GGML_TYPE_F16);
  const bool reads_f16 = values == DType::f16 || values == DType::f32;
  const bool f16_sums =
      flash && (on_gpu ? values != DType::bf16 : reads_f16 && flash_attention_sums_in_f16());
  return {{"activations", others.contains(GGML_TYPE_BF16)  ? "bf16"
                          : others.contains(GGML_TYPE_F16) ? "f16"
                                                           : "f32"},
          {"accumulate", f16_sums ? "f16" : "f32"},
          {"matmul_input", matmul_input(inputs, settings)}};
}

// The stages that have a GELU inside.
std::set<Stage> gelu_stages(const Layer& layer) {
  const auto is_gelu = [](Activation activation) { return activation == Activation::gelu_tanh; };
  std::set<Stage> stages;
  if (const auto* m = layer.find<Mlp>(); m && is_gelu(m->activation)) stages.insert(Stage::mlp_act);
  if (const auto* m = layer.find<EmbeddingGate>(); m && is_gelu(m->activation)) stages.insert(Stage::ple_act);
  if (const auto* m = layer.find<Experts>(); m && is_gelu(m->routed[0].activation))
    stages.insert(Stage::experts_out);
  return stages;
}

// Each stage gets what most layers have for it, and `layers` gets the rest.
void add_with_exceptions(json& precision, const Declared& declared) {
  std::map<std::string, std::map<json, int>> counts;
  for (const auto& [layer, stages] : declared) {
    for (const auto& stage : stages.items()) ++counts[stage.key()][stage.value()];
  }
  json& usual = precision["stages"] = json::object();
  for (const auto& [stage, count] : counts)
    usual[stage] = std::ranges::max_element(count, {}, [](const auto& each) { return each.second; })->first;
  for (const auto& [layer, stages] : declared) {
    for (const auto& stage : stages.items()) {
      if (stage.value() != usual[stage.key()])
        precision["layers"][std::to_string(layer)]["stages"][stage.key()] = stage.value();
    }
  }
  const json unrounded{{"matmul_input", "activations"}};
  for (auto stage = usual.begin(); stage != usual.end();)
    stage = *stage == unrounded ? usual.erase(stage) : std::next(stage);
}

}  // namespace

std::string declare_arithmetic(const Model& model, const Settings& settings, const CacheForms& caches) {
  Declared declared;
  const auto stage = [&](TensorId id) -> json& { return declared[id.layer][std::string(name_of(id.stage))]; };
  for (const auto& [id, inputs] : inputs_of_products(model, settings))
    stage(id)["matmul_input"] = matmul_input(inputs, settings);
  for (const auto& [id, form] : caches) stage(id) = cache(form);
  const json plain_attention = attention(settings, false), latent_attention = attention(settings, true);
  const bool gelu_is_in_f16 = gelu_is_tabulated();
  for (int i = 0; i < std::ssize(model.layers); ++i) {
    const Layer& layer = model.layers[i];
    if (layer.find<Attention>()) stage({i, Stage::attn}) = plain_attention;
    if (layer.find<LatentAttention>()) stage({i, Stage::attn}) = latent_attention;
    for (const Stage each : gelu_is_in_f16 ? gelu_stages(layer) : std::set<Stage>())
      stage({i, each})["activations"] = "f16";
  }
  // The fused scans go token by token.
  json precision{{"activations", "f32"}, {"chunk", 1}, {"rope", "stepped"}};
  if (settings.gpu_layers == 0) precision["weights"] = "stored";
  add_with_exceptions(precision, declared);
  return precision.dump();
}

}  // namespace firstdiff::llama
