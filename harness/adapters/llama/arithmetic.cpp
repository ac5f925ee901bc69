#include "harness/adapters/llama/arithmetic.h"

#include <algorithm>
#include <array>
#include <map>
#include <nlohmann/json.hpp>

#include "core/stage.h"
#include "harness/adapters/llama/kernels.h"

namespace firstdiff::llama {
namespace {

using nlohmann::json;

// ggml converts a product's input to suit the weight: to its float type, or to int8 in blocks of its size.
enum class Input { f32, f16, bf16, int8_by_32, int8_by_256 };  // from fine to coarse
constexpr std::array kInputNames{"activations", "f16", "bf16", "int8:32", "int8:256"};

Input input_for(DType weight) {
  if (is_quantised(weight)) return info(weight).block_elements == 32 ? Input::int8_by_32 : Input::int8_by_256;
  if (weight == DType::bf16) return Input::bf16;
  return weight == DType::f16 ? Input::f16 : Input::f32;
}

// A declaration is by stage, so each stage gets the coarsest input that it has in any layer.
struct Products {
  std::map<Stage, Input> inputs;

  void add(Stage stage, const Linear& linear) {
    inputs[stage] = std::max(inputs[stage], input_for(linear.weight.dtype));
  }
  void operator()(const Attention& m) {
    add(Stage::q_proj, m.q);
    add(Stage::k_proj, m.k);
    add(Stage::v_proj, m.v);
    add(Stage::mixer_out, m.out);
  }
  void operator()(const GatedDeltaNet& m) {
    add(Stage::qkv_proj, m.qkv);
    add(Stage::z_proj, m.z);
    add(Stage::b_proj, m.b);
    add(Stage::a_proj, m.a);
    add(Stage::mixer_out, m.out);
  }
  void operator()(const Rwkv6& m) {
    const auto shifted = [&](Stage stage, Rwkv6::Input input, const Linear& linear) {
      for (const Linear* product : {&m.mix[input].down, &m.mix[input].up, &linear}) add(stage, *product);
    };
    shifted(Stage::r_proj, Rwkv6::kR, m.r);
    shifted(Stage::k_proj, Rwkv6::kK, m.k);
    shifted(Stage::v_proj, Rwkv6::kV, m.v);
    shifted(Stage::gate_proj, Rwkv6::kG, m.gate);
    shifted(Stage::log_decay, Rwkv6::kW, m.decay_down);
    add(Stage::log_decay, m.decay_up);
    add(Stage::mixer_out, m.out);
  }
  void operator()(const Mamba2& m) {
    add(Stage::z_proj, m.z);
    add(Stage::conv_in, m.conv_in);
    add(Stage::dt_proj, m.dt);
    add(Stage::mixer_out, m.out);
  }
  void operator()(const ShortConv& m) {
    add(Stage::in_proj, m.in);
    add(Stage::mixer_out, m.out);
  }
  void operator()(const Rwkv7& m) {
    const auto low_rank = [&](Stage stage, const Rwkv7::LowRank& pair) {
      add(stage, pair.down);
      add(stage, pair.up);
    };
    add(Stage::r_proj, m.r);
    add(Stage::k_proj, m.k);
    add(Stage::v_proj, m.v);
    low_rank(Stage::a_proj, m.a);
    low_rank(Stage::gate_proj, m.gate);
    low_rank(Stage::log_decay, m.decay);
    if (m.value_mix) low_rank(Stage::v_mixed, *m.value_mix);
    add(Stage::mixer_out, m.out);
  }

  void gated_mlp(const Mlp& m, Stage result) {
    add(Stage::mlp_gate, m.gate.value_or(m.up));
    add(Stage::mlp_up, m.up);
    add(result, m.down);
  }
  void operator()(const Mlp& m) { gated_mlp(m, Stage::mlp_out); }
  void operator()(const Experts& m) {
    add(Stage::router, m.router);
    for (const Mlp& expert : m.routed) {
      for (const Linear* product : {expert.gate ? &*expert.gate : &expert.up, &expert.up, &expert.down})
        add(Stage::experts_out, *product);
    }
    if (m.shared) gated_mlp(*m.shared, Stage::shared_out);
    if (m.shared_gate) add(Stage::mlp_out, *m.shared_gate);
  }
  void operator()(const ChannelMix& m) {
    add(Stage::mlp_up, m.up);
    add(Stage::mlp_out, m.down);
  }
};

// Attention rounds the query to the keys' type, and the softmax weights to the values' type. Flash attention
// first narrows an f32 cache to f16, and some releases then keep the running sum of f16 values in f16. A
// GPU's kernels may too.
json attention(const Settings& settings) {
  const auto as_read = [&](DType cache) {
    return settings.flash_attention && cache == DType::f32 ? DType::f16 : cache;
  };
  const DType keys = as_read(settings.key_cache), values = as_read(settings.value_cache);
  const DType coarser = values == DType::bf16 || keys == DType::f32 ? values : keys;
  const bool f16_sums = settings.flash_attention && values == DType::f16 &&
                        (settings.gpu_layers > 0 || flash_attention_sums_in_f16());
  return {{"activations", info(coarser).name}, {"accumulate", f16_sums ? "f16" : "f32"}};
}

}  // namespace

std::string declare_arithmetic(const Model& model, const Settings& settings) {
  Products products;
  bool attends = false;
  for (const Layer& layer : model.layers) {
    attends = attends || layer.find<Attention>() != nullptr;
    for (const Sublayer& sublayer : layer.sublayers) {
      for (const Branch& branch : sublayer.branches) std::visit(products, branch.operation);
    }
  }
  products.add(Stage::logits, model.head);

  json stages = json::object();
  for (const auto& [stage, input] : products.inputs) {
    if (input != Input::f32)
      stages[std::string(name_of(stage))]["matmul_input"] = kInputNames.at(static_cast<size_t>(input));
  }
  if (attends) {
    stages["k_cache"] = info(settings.key_cache).name;
    stages["v_cache"] = info(settings.value_cache).name;
    stages["attn"] = attention(settings);
  }
  // The fused scans go token by token.
  return json{{"activations", "f32"}, {"chunk", 1}, {"rope", "stepped"}, {"stages", stages}}.dump();
}

}  // namespace firstdiff::llama
