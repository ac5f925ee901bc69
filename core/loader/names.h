// What each weight is called in a Hugging Face folder and in a GGUF file.
#pragma once

#include <string_view>

namespace firstdiff::loader {

struct Name {
  std::string_view hf, gguf;
};

// The usual names; a family overrides those that it spells differently. A norm or a linear map adds
// ".weight" and ".bias" to its name, and any other parameter is named in full.
struct Names {
  Name embedding{"embed_tokens", "token_embd"};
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
  } mlp;

  struct Attention {
    Name q{"self_attn.q_proj", "attn_q"};
    Name k{"self_attn.k_proj", "attn_k"};
    Name v{"self_attn.v_proj", "attn_v"};
    Name out{"self_attn.o_proj", "attn_output"};
    Name q_norm{"self_attn.q_norm", "attn_q_norm"};
    Name k_norm{"self_attn.k_norm", "attn_k_norm"};
  } attention;

  struct DeltaNet {
    Name qkv{"linear_attn.in_proj_qkv", "attn_qkv"};
    Name z{"linear_attn.in_proj_z", "attn_gate"};
    Name b{"linear_attn.in_proj_b", "ssm_beta"};
    Name a{"linear_attn.in_proj_a", "ssm_alpha"};
    Name conv{"linear_attn.conv1d.weight", "ssm_conv1d.weight"};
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
};

}  // namespace firstdiff::loader
