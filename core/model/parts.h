// The parts that families are made of, one file each. A part reads its settings from either format into the
// Spec, and binds its weights. Everything here throws InputError.
#pragma once

#include "core/model/spec.h"
#include "core/model/weights.h"

namespace firstdiff::loader {

// attention.cpp
void read_hf_heads(const Settings& config, Spec& spec);
void read_hf_rope(const Settings& config, Spec& spec);
HeadMap read_gguf_head_map(const Settings& keys, int heads);
void read_gguf_attention(const Settings& keys, Spec& spec);
Operation bind_attention(const Spec& spec, const Scope& layer);

// mlp.cpp
void read_hf_mlp(const Settings& config, Spec& spec);
void read_gguf_mlp(const Settings& keys, Spec& spec);
Operation bind_mlp(const Spec& spec, const Scope& layer);
void read_hf_experts(const Settings& config, Spec& spec);
void read_gguf_experts(const Settings& keys, Spec& spec);
Operation bind_experts(const Spec& spec, const Scope& layer);

// delta_net.cpp
void read_hf_delta_net(const Settings& config, Spec& spec);
void read_gguf_delta_net(const Settings& keys, Spec& spec);
Operation bind_delta_net(const Spec& spec, const Scope& layer);
ScanSpec read_gguf_scan(const Settings& keys);
Parameters bind_a_log(const Scope& layer, const Name& name, int heads);

// rwkv6.cpp
void read_hf_rwkv6(const Settings& config, Spec& spec);
void read_gguf_rwkv_heads(const Settings& keys, Spec& spec);
void read_gguf_rwkv6(const Settings& keys, Spec& spec);
Operation bind_rwkv6(const Spec& spec, const Scope& layer);

// granite.cpp
void read_hf_granite(const Settings& config, Spec& spec);
void read_gguf_granite(const Settings& keys, Spec& spec);
Operation bind_mamba2(const Spec& spec, const Scope& layer);

// lfm2.cpp
void read_hf_lfm2(const Settings& config, Spec& spec);
void read_gguf_lfm2(const Settings& keys, Spec& spec);
Operation bind_short_conv(const Spec& spec, const Scope& layer);

// rwkv7.cpp
void read_gguf_rwkv7(const Settings& keys, Spec& spec);
Operation bind_rwkv7(const Spec& spec, const Scope& layer);
Operation bind_channel_mix(const Spec& spec, const Scope& layer);

}  // namespace firstdiff::loader
