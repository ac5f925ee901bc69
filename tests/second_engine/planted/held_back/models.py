"""Models of other shapes than those of the first set."""

from dataclasses import replace

from checkpoint import RandomModel

LLAMA = RandomModel("llama", 21, "aaa", 160, 400, 256, heads=6, kv_heads=2, head_size=48, theta=5e5)
BIASED = replace(LLAMA, seed=22, bias=True)
SMALL_EMBEDDING = replace(LLAMA, seed=23, embedding=0.02)
QWEN = RandomModel("qwen3_5", 24, "assa", 96, 256, 256, heads=4, kv_heads=2, head_size=64, scan_heads=6)
MOE = replace(QWEN, family="qwen3_5_moe", seed=25, layers="ssa", mlp=64)
