"""Makes a model's config.json narrow and shallow, knowing only what the names of its settings usually mean.

All head counts shrink by one factor, all head sizes by another, and all widths by their product. So whatever
the model assumes of them, such as hidden size = heads × head size, still holds without being known here.
"""

import itertools
import math
import re
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

Settings = dict[str, Any]

VOCABULARY = 256
WINDOW = 8  # The scenario `basic` has a prompt of 22 tokens.
LEAST_HIDDEN = 48

_HIDDEN = ("hidden_size", "n_embd", "d_model", "n_embed", "emb_dim")
_LAYERS = r"num_hidden_layers|n_layers?|num_layers|(num_)?decoder_layers|num_blocks"
_HEADS = r"(.*_)?heads(_per_layer)?|n_head(_kv)?|num_query_groups|(mamba_)?n_?groups|o_groups"
_HEAD_SIZES = r".*head_?(dim|size)|(.*_)?d_head|dim_head|d_kv|kv_channels|rotary_dim"
_WIDTHS = (
    r".*(hidden|intermediate|embedding|input|proj|forward)_size.*|.*_(dims?|width|rank|lowrank)"
    r"|d_(model|ff|inner)|n_(embd|embed|inner)|dff|dim_(ff|model_base)|.*d_ssm"
)
_LAYER_NUMBERS = r".*(layers|layer_ids|layer_indices|idxs)"
_WINDOWS = r".*window(_size|_len)?|local_attention|.*chunk_size|index_topk|indexer_budget|floor_scale"

# The most that each of these may be. The first that fits a name counts.
_LIMITS = {
    r".*vocab(_size.*)?": VOCABULARY,
    r".*swiglu_limit.*|clip_qkv": 1,  # Random weights give values near 1, and logits near 2.5.
    r".*softcapping": 4,
    r"num_nextn_predict_layers|.*mtp.*_(layers|modules)|use_mtp": 0,  # transformers builds no draft head.
    r".*state_size|.*d_state": 16,
    r".*multiple_of|.*divisible_by": 8,
    r"num_experts_per_tok(en)?|num_selected_experts|moe_(k|top_?k)|top_k_experts|experts_per_token": 2,
    r"n_group|num_expert_groups?": 2,
    r"topk_group": 1,
    r"(moe_)?num_(local_)?experts|n_routed_experts": 8,
    r"zero_expert_num": 4,
}


def _numbers(value: Any) -> list[int]:
    """The positive whole numbers in a setting, which may have one for each layer."""
    return [x for x in (value if isinstance(value, list) else [value]) if type(x) is int and x > 0]


def _hidden_size(settings: Settings) -> int | None:
    return next((settings[key] for key in _HIDDEN if type(settings.get(key)) is int), None)


def _is_own_model(value: Any) -> bool:
    """Whether a part of a config has sizes of its own, as a vision tower does."""
    return isinstance(value, dict) and bool(_hidden_size(value)) and any(_matching(_HEADS, value))


def _matching(pattern: str, settings: Settings) -> Iterator[Any]:
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from () if _is_own_model(value) else _matching(pattern, value)
        elif re.fullmatch(pattern, key) and value is not None:
            yield value


def _all_numbers(pattern: str, settings: Settings) -> list[int]:
    return [number for value in _matching(pattern, settings) for number in _numbers(value)]


def _head_size_factor(settings: Settings, hidden: int) -> Fraction:
    sizes = _all_numbers(_HEAD_SIZES, settings)
    heads = max(
        _all_numbers(r"(num_|decoder_|num_decoder_)?(attention_)?heads|n_heads?", settings), default=0
    )
    own = _numbers(settings.get("head_dim"))[:1]
    if not own and heads and hidden % heads == 0 and "qk_rope_head_dim" not in settings:
        own = [hidden // heads]
    if not (sizes := own + sizes):
        return Fraction(1)
    shares = list(_matching("partial_rotary_factor|rotary_pct|rope_pct", settings))
    unit = math.gcd(*sizes)

    def suits(factor: Fraction) -> bool:
        size = int(sizes[0] * factor)
        turned = {int(size * share): int(sizes[0] * share) * factor for share in shares if share}
        return (
            max(sizes) * factor >= 16
            and (size.bit_count() == 1) == (sizes[0].bit_count() == 1)  # An odd size takes other kernels.
            and all(count == meant and count >= 8 and count % 2 == 0 for count, meant in turned.items())
        )

    return next(filter(suits, (Fraction(new, unit) for new in range(8, unit, 8))), Fraction(1))


def _heads_factor(settings: Settings, width: Fraction) -> Fraction | None:
    """`width` is the hidden size with smaller heads, but as many. None for a model without heads."""
    counts = [count for count in _all_numbers(_HEADS, settings) if count > 1]
    if not counts:
        return None
    # The fewest that can be told apart are two key heads, or four heads where none are shared.
    unit, least = math.gcd(*counts), 4 if len(set(counts)) == 1 else 2
    while least < unit and width * least < LEAST_HIDDEN * unit:
        least *= 2
    return min(Fraction(1), Fraction(least, unit))


class _Shrinker:
    """The rule for each setting of one model, which is made from a config with every default filled in."""

    def __init__(self, whole: Settings) -> None:
        hidden = _hidden_size(whole) or 1
        self._head_size = _head_size_factor(whole, hidden)
        heads = _heads_factor(whole, hidden * self._head_size)
        self._heads = heads or Fraction(1)
        self._width = heads * self._head_size if heads else min(Fraction(1), Fraction(64, hidden))
        self._context = max(_all_numbers("max_position_embeddings", whole), default=math.inf)
        self._has_long_rope = any(_matching("long_factor", whole))

        # Rounding must not make two widths equal, or an engine could confuse them unseen.
        self._widths: dict[int, int] = {}
        widths = sorted(set(_all_numbers(_WIDTHS, whole)) - set(_all_numbers(_HEAD_SIZES, whole)) - {hidden})
        exact = [width for width in widths if self._rounded(width) == width * self._width]
        taken = {size * self._head_size for size in _all_numbers(_HEAD_SIZES, whole)}
        taken |= {Fraction(self._rounded(width)) for width in [hidden, *exact]}
        for width in widths:
            if width > 16 and width not in exact:
                self._widths[width] = next(
                    n for n in itertools.count(self._rounded(width), 8) if n not in taken
                )
                taken.add(Fraction(self._widths[width]))

    def _rounded(self, width: int) -> int:
        return max(16, 8 * math.ceil(width * self._width / 8))

    def _size(self, key: str, value: int) -> int:
        if re.fullmatch(_WINDOWS, key):
            return min(value, WINDOW) if value < self._context else value  # One that never acts must not.
        if key == "original_max_position_embeddings" and self._has_long_rope:
            return min(value, 2 * WINDOW)
        if re.fullmatch(_HEADS, key):
            return value if value == 1 else math.ceil(value * self._heads)
        if re.fullmatch(_HEAD_SIZES + "|query_pre_attn_scalar", key):
            return math.ceil(value * self._head_size)
        if re.fullmatch(_WIDTHS, key) and value > 16:  # A convolution's taps have such names too.
            return self._widths.get(value, self._rounded(value))
        if re.fullmatch(r".*token_(ids?|index)|.*suppress_tokens", key) and value >= VOCABULARY:
            return VOCABULARY - 1 - value % 16  # Special tokens are neighbours, and so stay distinct.
        return value

    def setting(self, key: str, value: Any) -> Any:
        if key in ("short_factor", "long_factor") and value:  # one for each rotary pair
            return [value[int(i / self._head_size)] for i in range(int(len(value) * self._head_size))]
        if key == "mrope_section" and value:  # these add up to the rotary pairs
            rest = [max(1, int(pairs * self._head_size)) for pairs in value[1:]]
            return [int(sum(value) * self._head_size) - sum(rest), *rest]
        if isinstance(value, list):
            return [self.setting(key, each) for each in value]
        if not isinstance(value, int | float):
            return value
        for pattern, limit in _LIMITS.items():
            if re.fullmatch(pattern, key):
                return type(value)(min(value, limit))
        if key == "attention_multiplier" and value < 1:  # Granite's is 1 / head size.
            return float(value / self._head_size)
        return self._size(key, value) if type(value) is int and value > 0 else value


def narrowed(settings: Settings, whole: Settings, shrinker: _Shrinker | None = None) -> Settings:
    """`whole` is the same config with every default filled in."""
    shrinker = shrinker or _Shrinker(whole)
    small = {}
    for key, value in settings.items():
        if isinstance(value, dict):
            part = whole.get(key) or value
            small[key] = narrowed(value, part, None if _is_own_model(part) else shrinker)
        else:
            small[key] = shrinker.setting(key, value)
    return small


def most_layers(settings: Settings) -> int:
    inner = [most_layers(part) for part in settings.values() if isinstance(part, dict)]
    return max([0, *inner, *_all_numbers(_LAYERS, settings)])


def by_layer(settings: Settings, layers: int) -> Settings:
    """The settings that have an entry for each layer."""
    return {
        key: value
        for key, value in settings.items()
        if (isinstance(value, list) or (isinstance(value, str) and "pattern" in key)) and len(value) == layers
    }


def first_layers(settings: Settings, layers: int, kept: int) -> Settings:
    """The config of a model that ends after the first `kept` of its layers."""
    lists = {key: value for key, value in settings.items() if isinstance(value, list)}
    numbered = {key: value for key, value in lists.items() if re.fullmatch(_LAYER_NUMBERS, key)}
    counts_from_one = any(layers in value for value in numbered.values())
    each = by_layer(settings, layers)
    small = dict(settings)
    for key, value in settings.items():
        if key in each:
            small[key] = value[:kept]
        elif key in numbered and all(type(number) is int for number in value):
            small[key] = [number for number in value if number < kept + counts_from_one]
        elif re.fullmatch(_LAYERS, key) and value == layers:
            small[key] = kept
        elif key == "num_kv_shared_layers" and value:  # the last so many
            small[key] = max(0, value - (layers - kept))
        elif key == "per_layer_config" and isinstance(value, dict):
            small[key] = {number: part for number, part in value.items() if int(number) < kept}
        elif isinstance(value, dict) and (key == "text_config" or not _is_own_model(value)):
            small[key] = first_layers(value, layers, kept)
    return small
