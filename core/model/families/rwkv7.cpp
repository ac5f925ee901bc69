// RWKV-7, from GGUF alone: Hugging Face layouts differ between publishers.
#include <fmt/format.h>

#include <array>

#include "core/model/parts.h"

namespace firstdiff::loader {
namespace {

struct Rwkv7Settings {
  int head_size = 0;
  int decay_rank = 0, a_rank = 0, value_rank = 0, gate_rank = 0;
};

// The file calls the bias of a low-rank pair 0, its first matrix 1 and its second 2, as in time_mix_w1.
std::string low_rank_name(char letter, int number) {
  return fmt::format("time_mix_{}{}.weight", letter, number);
}

Rwkv7::LowRank bind_low_rank(const Scope& scope, Stage stage, char letter, int64_t rank,
                             std::optional<WeightKind> bias) {
  const int64_t hidden = scope.hidden();
  Rwkv7::LowRank pair{
      scope.matrix({stage, "down"}, scope.take({"", low_rank_name(letter, 1)}, {rank, hidden})),
      scope.matrix({stage, "up"}, scope.take({"", low_rank_name(letter, 2)}, {hidden, rank}))};
  if (bias)
    pair.up.bias = scope.parameters({stage, "up.bias", *bias}, {"", low_rank_name(letter, 0)}, {hidden});
  return pair;
}

Rwkv7 bind_rwkv7(const Scope& layer, const Rwkv7Settings& s) {
  using enum WeightKind;
  constexpr double kHeadNormEps = 64e-5;
  constexpr std::array<std::pair<Stage, const char*>, Rwkv7::kInputs> kMixes{
      {{Stage::r_proj, "mix_r"},
       {Stage::log_decay, "mix_decay"},
       {Stage::k_proj, "mix_k"},
       {Stage::v_proj, "mix_v"},
       {Stage::a_proj, "mix_a"},
       {Stage::gate_proj, "mix_gate"}}};
  const Scope scope = layer.in("rwkv7");
  const int64_t hidden = scope.hidden();
  Rwkv7 mixer{.heads = static_cast<int>(hidden / s.head_size), .head_size = s.head_size};
  const NamedTensor mixes = scope.take({"", "time_mix_lerp_fused.weight"}, {Rwkv7::kInputs, hidden});
  for (int i = 0; i < Rwkv7::kInputs; ++i)
    mixer.mix[i] =
        scope.small({kMixes[i].first, kMixes[i].second, fraction}, mixes.name, entry(mixes, i).view.values());
  mixer.r = scope.linear({Stage::r_proj, "r"}, {"", "time_mix_receptance"}, hidden, hidden);
  mixer.k = scope.linear({Stage::k_proj, "k"}, {"", "time_mix_key"}, hidden, hidden);
  mixer.v = scope.linear({Stage::v_proj, "v"}, {"", "time_mix_value"}, hidden, hidden);
  mixer.decay = bind_low_rank(scope.in("decay"), Stage::log_decay, 'w', s.decay_rank, log_rate);
  mixer.a = bind_low_rank(scope.in("a"), Stage::a_proj, 'a', s.a_rank, bias);
  mixer.gate = bind_low_rank(scope.in("gate"), Stage::gate_proj, 'g', s.gate_rank, std::nullopt);
  if (layer.index() > 0) {
    mixer.value_mix = bind_low_rank(scope.in("value_mix"), Stage::v_mixed, 'v', s.value_rank, bias);
  } else {  // the converter fills these in, and nothing reads them
    for (const int number : {0, 1, 2})
      scope.loader().weights.skip(scope.full({"", low_rank_name('v', number)}));
  }
  mixer.k_k = scope.parameters({Stage::scan, "k_k", factor}, {"", "time_mix_k_k.weight"}, {hidden});
  mixer.k_a = scope.parameters({Stage::scan, "k_a", fraction}, {"", "time_mix_k_a.weight"}, {hidden});
  mixer.r_k = scope.parameters({Stage::scan_gated, "r_k", factor}, {"", "time_mix_r_k.weight"}, {hidden});
  mixer.norm = scope.norm({Stage::scan_gated, "norm"}, {"", "time_mix_ln"}, {hidden},
                          {.eps = kHeadNormEps, .centred = true, .biased = true});
  mixer.norm.group = s.head_size;
  mixer.out = scope.linear({Stage::mixer_out, "out", output}, {"", "time_mix_output"}, hidden, hidden);
  return mixer;
}

ChannelMix bind_channel_mix(const Scope& layer, int64_t width) {
  const Scope scope = layer.in("channel_mix");
  const int64_t hidden = scope.hidden();
  return {
      scope.parameters({Stage::mlp_up, "mix", WeightKind::fraction}, {"", "channel_mix_lerp_k.weight"},
                       {hidden}),
      scope.linear({Stage::mlp_up, "up"}, {"", "channel_mix_key"}, width, hidden),
      scope.linear({Stage::mlp_out, "down", WeightKind::output}, {"", "channel_mix_value"}, hidden, width)};
}

void load_rwkv7(Loader& m) {
  const Settings& keys = m.config;
  m.require({{"token_shift_count", "2", "a channel mix without its token shift"}});
  const int width = read_mlp_width(m);
  const Rwkv7Settings rwkv{read_gguf_rwkv_head_size(m), keys.size("attention.decay_lora_rank"),
                           keys.size("attention.iclr_lora_rank"),
                           keys.size("attention.value_residual_mix_lora_rank"),
                           keys.size("attention.gate_lora_rank")};

  const Frame frame{.eps_key = {"", "attention.layer_norm_epsilon"},
                    .centred_norms = true,
                    .biased_norms = true,
                    .embedding_norm = {"", "token_embd_norm"}};
  m.bind(frame, [&](LayerBuilder& layer) {
    layer.begin_mixer();
    layer.add(bind_rwkv7(layer, rwkv));
    layer.begin_mlp({"", "attn_norm_2"});
    layer.add(bind_channel_mix(layer, width));
  });
}

}  // namespace

Family rwkv7() {
  return {.name = "rwkv7", .architectures = {"rwkv7"}, .gguf_only = true, .load = load_rwkv7};
}

}  // namespace firstdiff::loader
