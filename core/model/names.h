// What each weight is called in a Hugging Face folder and in a GGUF file.
#pragma once

#include <string_view>

namespace firstdiff::loader {

struct Name {
  std::string_view hf, gguf;
};

// The usual names; a family overrides those that it spells differently. A norm, a convolution or a linear map
// adds
// ".weight" and ".bias" to its name, and any other parameter is named in full.
struct Names {
  Name embedding{"embed_tokens", "token_embd"};
  Name embedding_norm;
  Name final_norm{"norm", "output_norm"};
  Name head{"lm_head", "output"};  // has no prefix
  Name rope_divisors{"", "rope_freqs.weight"};
  Name layer{"layers", "blk"};  // everything below follows "<layer>.<i>."

  Name mixer_norm{"input_layernorm", "attn_norm"};
  Name mlp_norm{"post_attention_layernorm", "ffn_norm"};

  struct Mlp {
    Name gate{"mlp.gate_proj", "ffn_gate"};
    Name up{"mlp.up_proj", "ffn_up"};
    Name down{"mlp.down_proj", "ffn_down"};
    Name gate_up;  // the two as one matrix, in place of gate and up
  } mlp;

  struct Experts {
    Name router{"mlp.gate", "ffn_gate_inp"};
    Name gate_stack{"", "ffn_gate_exps.weight"};
    Name up_stack{"", "ffn_up_exps.weight"};
    Name gate_up_stack{"mlp.experts.gate_up_proj", "ffn_gate_up_exps.weight"};
    Name down_stack{"mlp.experts.down_proj", "ffn_down_exps.weight"};
    Name one{"mlp.experts", ""};  // without stacks, `of_one` follows "<one>.<e>."
    Mlp of_one{{"gate_proj", ""}, {"up_proj", ""}, {"down_proj", ""}};
    Mlp shared{{"mlp.shared_expert.gate_proj", "ffn_gate_shexp"},
               {"mlp.shared_expert.up_proj", "ffn_up_shexp"},
               {"mlp.shared_expert.down_proj", "ffn_down_shexp"}};
    Name shared_gate{"mlp.shared_expert_gate", "ffn_gate_inp_shexp"};
  } experts;

  struct ChannelMix {
    Name mix{"", "channel_mix_lerp_k.weight"};
    Name up{"", "channel_mix_key"};
    Name down{"", "channel_mix_value"};
  } channel_mix;

  struct Attention {
    Name q{"self_attn.q_proj", "attn_q"};
    Name k{"self_attn.k_proj", "attn_k"};
    Name v{"self_attn.v_proj", "attn_v"};
    Name qkv{"", "attn_qkv"};  // the three as one matrix, which a file may have in their place
    Name out{"self_attn.o_proj", "attn_output"};
    Name q_norm{"self_attn.q_norm", "attn_q_norm"};
    Name k_norm{"self_attn.k_norm", "attn_k_norm"};
  } attention;

  struct DeltaNet {
    Name qkv{"linear_attn.in_proj_qkv", "attn_qkv"};
    Name z{"linear_attn.in_proj_z", "attn_gate"};
    Name b{"linear_attn.in_proj_b", "ssm_beta"};
    Name a{"linear_attn.in_proj_a", "ssm_alpha"};
    Name qkv_z{"", "attn_qkv_gate"};  // these two may stand for the four above
    Name b_a{"", "ssm_beta_alpha"};
    Name conv{"linear_attn.conv1d", "ssm_conv1d"};
    Name a_log{"linear_attn.A_log", "ssm_a"};  // GGUF stores -exp(A_log)
    Name dt_bias{"linear_attn.dt_bias", "ssm_dt.bias"};
    Name norm{"linear_attn.norm", "ssm_norm"};
    Name out{"linear_attn.out_proj", "ssm_out"};
  } delta_net;

  struct Rwkv6 {
    Name mix_x{"self_attn.time_maa_x", "time_mix_lerp_x.weight"};
    Name mix_base{"self_attn.time_maa_", "time_mix_lerp_fused.weight"};  // five tensors, or one
    Name mix_down{"self_attn.time_maa_w1", "time_mix_w1.weight"};
    Name mix_up{"self_attn.time_maa_w2", "time_mix_w2.weight"};
    Name decay{"self_attn.time_decay", "time_mix_decay.weight"};
    Name decay_down{"self_attn.time_decay_w1", "time_mix_decay_w1.weight"};
    Name decay_up{"self_attn.time_decay_w2", "time_mix_decay_w2.weight"};
    Name r{"self_attn.q_proj", "time_mix_receptance"};
    Name k{"self_attn.k_proj", "time_mix_key"};
    Name v{"self_attn.v_proj", "time_mix_value"};
    Name gate{"self_attn.gate", "time_mix_gate"};
    Name out{"self_attn.o_proj", "time_mix_output"};
  } rwkv6;

  struct Mamba2 {
    Name in{"mamba.in_proj", "ssm_in"};
    Name conv{"mamba.conv1d", "ssm_conv1d"};
    Name a_log{"mamba.A_log", "ssm_a"};  // GGUF stores -exp(A_log)
    Name dt_bias{"mamba.dt_bias", "ssm_dt.bias"};
    Name skip{"mamba.D", "ssm_d"};
    Name norm{"mamba.norm.weight", "ssm_norm.weight"};
    Name out{"mamba.out_proj", "ssm_out"};
  } mamba2;

  struct ShortConv {
    Name in{"conv.in_proj", "shortconv.in_proj"};
    Name conv{"conv.conv", "shortconv.conv"};
    Name out{"conv.out_proj", "shortconv.out_proj"};
  } short_conv;

  struct Rwkv7 {
    struct LowRank {
      Name down, up, bias;
    };
    Name mix{"", "time_mix_lerp_fused.weight"};
    Name r{"", "time_mix_receptance"};
    Name k{"", "time_mix_key"};
    Name v{"", "time_mix_value"};
    LowRank decay{{"", "time_mix_w1.weight"}, {"", "time_mix_w2.weight"}, {"", "time_mix_w0.weight"}};
    LowRank a{{"", "time_mix_a1.weight"}, {"", "time_mix_a2.weight"}, {"", "time_mix_a0.weight"}};
    LowRank value_mix{{"", "time_mix_v1.weight"}, {"", "time_mix_v2.weight"}, {"", "time_mix_v0.weight"}};
    LowRank gate{{"", "time_mix_g1.weight"}, {"", "time_mix_g2.weight"}};
    Name k_k{"", "time_mix_k_k.weight"};
    Name k_a{"", "time_mix_k_a.weight"};
    Name r_k{"", "time_mix_r_k.weight"};
    Name norm{"", "time_mix_ln"};
    Name out{"", "time_mix_output"};
  } rwkv7;
};

}  // namespace firstdiff::loader
