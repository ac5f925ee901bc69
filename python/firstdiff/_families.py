"""The model types that the built-in reference knows, whose tensors have the common names."""

# They are listed here since an engine may run without the extension module.
_BUILTIN = """
    afmoe apertus bamba cohere2 cohere2_moe deepseek_v3 ernie4_5_moe exaone4 exaone_moe falcon_h1 gemma2
    gemma3 gemma3_text gemma4 gemma4_text gemma4_unified gemma4_unified_text glm4 glm4_moe glm4_moe_lite
    gpt_oss granite granite_swa granitemoe granitemoehybrid hy_v3 jamba kimi_k25 kimi_linear laguna lfm2
    lfm2_moe llama llama4 llama4_text mamba2 mellum mimo_v2_flash minimax_m2 ministral ministral3 mistral
    mistral3 mistral4 mixtral nemotron_h olmo3 olmo_hybrid phi3 qwen2 qwen3 qwen3_5 qwen3_5_moe
    qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_next seed_oss smollm3 solar_open
"""
BUILTIN_TYPES = frozenset(_BUILTIN.split())
