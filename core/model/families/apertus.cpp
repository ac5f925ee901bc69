// Apertus: norms on q and k, and an MLP without a gate, whose activation xIELU has learnt factors.
#include <algorithm>
#include <cmath>

#include "core/model/parts.h"

namespace firstdiff::loader {
namespace {

// GGUF has the four numbers as keys outside the architecture's name, with one value or one for each layer.
Xielu bind_xielu(const Scope& layer) {
  const Loader& m = layer.loader();
  const Scope scope = layer.in("mlp", {"mlp.act_fn."});
  const auto number = [&](const std::string& name, const Shape& shape) {
    const Use use{Stage::mlp_act, name, WeightKind::fraction};
    if (!m.is_gguf()) return scope.parameters(use, {name}, shape)[0];
    const std::string key = "xielu." + name;
    const Parameters all =
        m.root.is_list(key) ? m.root.numbers(key) : Parameters(m.layer_count(), m.root.number(key));
    if (std::ssize(all) < m.layer_count()) m.root.fail(key, "must have a number for each layer");
    return scope.small({use.stage, name, WeightKind::computed}, "", {all[layer.index()]})[0];
  };
  const auto softplus = [](double x) { return std::max(x, 0.0) + std::log1p(std::exp(-std::abs(x))); };
  const Shape one = m.weights.is_from_mlx() ? Shape{} : Shape{1};
  const double positive = number("alpha_p", one), negative = number("alpha_n", one),
               beta = number("beta", {});
  return {softplus(positive), beta + softplus(negative), beta, number("eps", {})};
}

void load_apertus(Loader& m) {
  AttentionSettings attention = read_attention(m, {.theta = 1.2e7});
  attention.qk_norm = AttentionSettings::by_head;
  MlpSettings mlp{.width = read_mlp_width(m), .gated = false};
  const bool learns = m.is_gguf() || m.config.text("hidden_act") == "xielu";
  if (!learns) read_activation(m.config, "hidden_act", mlp);
  m.root.ignore({"xielu.alpha_p", "xielu.alpha_n", "xielu.beta", "xielu.eps"});

  m.bind({}, [&](LayerBuilder& layer) {
    layer.begin_mixer({"attention_layernorm", "attn_norm"});
    layer.add(bind_attention(layer, attention));
    layer.begin_mlp({"feedforward_layernorm", "ffn_norm"});
    Mlp bound = bind_mlp(layer, mlp);
    if (learns) bound.xielu = bind_xielu(layer);
    layer.add(std::move(bound));
  });
}

}  // namespace

Family apertus() {
  return {.name = "apertus",
          .architectures = {"apertus"},
          .defaults = R"({"hidden_act": "xielu", "rms_norm_eps": 1e-5,
                          "rope_parameters": {"rope_type": "llama3", "rope_theta": 12000000.0, "factor": 8,
                          "original_max_position_embeddings": 8192, "low_freq_factor": 1,
                          "high_freq_factor": 4}})",
          .load = load_apertus};
}

}  // namespace firstdiff::loader
