#include "harness/adapters/llama/arithmetic.h"

#include <algorithm>
#include <array>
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

// The names in the file of the weights that make a stage, each with the type that the CPU gives its input.
using Products = std::map<TensorId, std::map<std::string, ggml_type>>;

ggml_type input_for(DType stored) {
  return stored == DType::f64 ? GGML_TYPE_F32 : input_type_for(to_ggml(stored).value());
}

// A quantiser's name lets the judge replay it. That takes one quantiser for all of a stage's products.
// Otherwise the coarsest input is declared as noise.
std::string matmul_input(const Inputs& inputs) {
  const bool is_exact = inputs.size() == 1;
  if (inputs.contains(GGML_TYPE_Q8_K)) return is_exact ? "q8_k" : "int8:256";
  if (inputs.contains(GGML_TYPE_Q8_1)) return is_exact ? "q8_1" : "int8:32";
  if (inputs.contains(GGML_TYPE_Q8_0)) return is_exact ? "q8_0" : "int8:32";
  return inputs.contains(GGML_TYPE_BF16) ? "bf16" : inputs.contains(GGML_TYPE_F16) ? "f16" : "activations";
}

// The file has each weight's own type, where the model may have only a view of its values.
Products products_of(const Model& model) {
  const Checkpoint file = read_gguf(model.path);
  Products inputs;
  for (const Weight& weight : read_inventory(model.path).weights) {
    if (weight.stored && weight.stage != Stage::embed)
      inputs[{weight.layer, weight.stage}][weight.stored_name] =
          input_for(file.tensors.at(weight.stored_name).view.dtype);
  }
  // The inventory has the last product of each branch under the stage of their sum.
  for (int layer = 0; layer < std::ssize(model.layers); ++layer) {
    for (const Sublayer& sublayer : model.layers[layer].sublayers) {
      const auto last = inputs[{layer, result_of(sublayer)}];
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
// keep the running sum of f16 values in f16. A latent cache serves as the values too.
json cpu_attention(const Settings& settings, bool latent) {
  const bool flash = settings.flash_attention;
  const DType keys = settings.key_cache, values = latent ? keys : settings.value_cache;
  const ggml_type query = input_for(keys);
  Inputs inputs{query}, others;
  // The result is f32, and saying so keeps the next product sharp. Only a rounding that `matmul_input` cannot
  // state has to be declared for the whole stage.
  if (!flash) (ggml_is_quantized(query) ? others : inputs).insert(input_for(values));
  if (flash && (keys == DType::f32 || values == DType::f32)) others.insert(GGML_TYPE_F16);
  const bool reads_f16 = values == DType::f16 || values == DType::f32;
  const bool f16_sums = flash && reads_f16 && flash_attention_sums_in_f16();
  return {{"activations", others.contains(GGML_TYPE_BF16)  ? "bf16"
                          : others.contains(GGML_TYPE_F16) ? "f16"
                                                           : "f32"},
          {"accumulate", f16_sums ? "f16" : "f32"},
          {"matmul_input", matmul_input(inputs)}};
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

json& settings_of(Declared& declared, TensorId id) {
  json& settings = declared[id.layer][std::string(name_of(id.stage))];
  if (settings.is_null()) settings = json::object();
  return settings;
}

// Of every activation, if the CPU runs all nodes.
Declared on_cpu(const Model& model, const Settings& settings, const Products& products) {
  Declared declared;
  for (const auto& [id, weights] : products) {
    Inputs inputs;
    for (const auto& [name, input] : weights) inputs.insert(input);
    json& own = settings_of(declared, id);
    if (const std::string input = matmul_input(inputs); input != "activations") own["matmul_input"] = input;
  }
  const json plain = cpu_attention(settings, false), latent = cpu_attention(settings, true);
  const bool gelu_is_in_f16 = gelu_is_tabulated();
  for (int i = 0; i < std::ssize(model.layers); ++i) {
    const Layer& layer = model.layers[i];
    if (layer.find<Attention>()) settings_of(declared, {i, Stage::attn}) = plain;
    if (layer.find<LatentAttention>()) settings_of(declared, {i, Stage::attn}) = latent;
    for (const Stage each : gelu_is_in_f16 ? gelu_stages(layer) : std::set<Stage>())
      settings_of(declared, {i, each})["activations"] = "f16";
  }
  return declared;
}

// What a stage has if it declares nothing.
const json& unrounded() {
  static const json settings{{"matmul_input", "activations"},
                             {"accumulate", "f32"},
                             {"activations", "f32"},
                             {"approximate", json::array()},
                             {"chunk", 1}};
  return settings;
}

constexpr std::array kInputNames{"activations", "f16",     "tf32",     "bf16",
                                 "int8:32",     "int8:64", "int8:256", "fp8_e4m3"};  // by Rounding::Input

// Widens a stage's settings, so that they cover a GPU's kernel too. The CPU's quantisers then count as noise.
void add_rounding(json& settings, Rounding rounding) {
  const std::string input = settings.value("matmul_input", "activations");
  Rounding before{.f16_sums = settings.value("accumulate", "f32") == "f16",
                  .result = parse_float_type(settings.value("activations", "f32")).value(),
                  .chunk = settings.value("chunk", 1)};
  if (input.starts_with("q8_")) {
    before.input = input == "q8_k" ? Rounding::int8_256 : Rounding::int8_32;
  } else {
    before.input = static_cast<Rounding::Input>(std::ranges::find(kInputNames, input) - kInputNames.begin());
  }
  rounding.widen(before);
  if (rounding.input != Rounding::f32) settings["matmul_input"] = kInputNames.at(rounding.input);
  if (rounding.f16_sums) settings["accumulate"] = "f16";
  if (rounding.result != DType::f32) settings["activations"] = info(rounding.result).name;
  if (rounding.chunk > 1) settings["chunk"] = rounding.chunk;
}

// `declared` has what the CPU does. That is dropped where only a GPU ran the nodes, and widened where both
// did.
Declared with_gpu(Declared declared, const Schema& table, const Products& products,
                  const Placement& placement) {
  for (const StageInfo& stage : table.all()) {
    if (stage.is_state() || stage.is_copy()) continue;
    json& settings = settings_of(declared, stage.id);
    const auto part = [&](Placement::Part which) {
      const auto found = placement.parts.find({stage.id.layer, which});
      return found == placement.parts.end() ? Ran() : found->second;
    };
    Ran ran = stage.role == Role::attention ? part(Placement::attention)
              : stage.role == Role::scan    ? part(Placement::scan)
                                            : Ran();
    if (const auto weights = products.find(stage.id); weights != products.end()) {
      for (const auto& [name, input] : weights->second) {
        if (placement.products.contains(name)) ran.add(placement.products.at(name));
      }
    }
    const Ran tanh = part(Placement::tanh), rope = part(Placement::rope);
    // Outside attention, only the CPU's table for GELU narrows a result.
    const bool is_attention = stage.role == Role::attention;
    if (!is_attention && tanh.on_gpu && !tanh.on_cpu) settings.erase("activations");
    if (ran.on_gpu && !ran.on_cpu) {
      if (is_attention) settings.clear();
      settings.erase("matmul_input");
    }
    if (ran.on_gpu) add_rounding(settings, *ran.on_gpu);
    // A quantised input is the query's alone, so the softmax weights' rounding goes with the result.
    if (is_attention && ran.on_gpu && ran.on_gpu->input >= Rounding::int8_32)
      add_rounding(settings, {.result = DType::f16});
    if (rope.on_gpu && rope.on_gpu->fast_sincos && stage.role == Role::rotation)
      settings["approximate"].push_back("sincos");
    if (tanh.on_gpu && tanh.on_gpu->fast_tanh && stage.role != Role::residual && stage.role != Role::norm)
      settings["approximate"].push_back("tanh");
  }
  return declared;
}

// Each stage gets what most layers have for it, and `layers` gets the rest. `place` leads to the stages.
void add_with_exceptions(json& precision, const std::string& place, const Declared& declared) {
  std::map<std::string, std::map<json, int>> counts;
  for (const auto& [layer, stages] : declared) {
    for (const auto& stage : stages.items()) ++counts[stage.key()][stage.value()];
  }
  json all = precision[json::json_pointer(place)];
  if (all.is_null()) all = json::object();
  for (const auto& [name, count] : counts) {
    const json usual =
        std::ranges::max_element(count, {}, [](const auto& each) { return each.second; })->first;
    if (!usual.empty()) all[name] = usual;
    for (const auto& [layer, stages] : declared) {
      if (!stages.contains(name) || stages[name] == usual) continue;
      json own = stages[name];
      // A layer inherits each key that it does not set.
      for (const auto& setting : unrounded().items()) {
        if (own.is_object() && usual.contains(setting.key())) own.emplace(setting.key(), setting.value());
      }
      precision["layers"][std::to_string(layer)][json::json_pointer(place)][name] = own;
    }
  }
  precision[json::json_pointer(place)] = all;
}

}  // namespace

std::string declare_arithmetic(const Model& model, const Schema& table, const Settings& settings,
                               const CacheForms& caches, const Placements& placements) {
  // The fused scans go token by token.
  json precision{{"activations", "f32"}, {"chunk", 1}, {"rope", "stepped"}};
  if (placements.prefill.solved_chunk > 1) precision["prefill"]["chunk"] = placements.prefill.solved_chunk;
  Declared stored;
  for (const auto& [id, form] : caches) settings_of(stored, id) = cache(form);
  add_with_exceptions(precision, "/stages", stored);

  const Products products = products_of(model);
  const Declared cpu = on_cpu(model, settings, products);
  if (placements.prefill.gpu.empty()) {
    precision["weights"] = "stored";
    add_with_exceptions(precision, "/stages", cpu);
  } else {
    add_with_exceptions(precision, "/prefill/stages", with_gpu(cpu, table, products, placements.prefill));
    add_with_exceptions(precision, "/decode/stages", with_gpu(cpu, table, products, placements.decode));
  }
  return precision.dump();
}

}  // namespace firstdiff::llama
