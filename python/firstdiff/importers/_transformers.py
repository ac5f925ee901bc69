"""transformers' model_addition_debugger_context: a JSON tree of one pass's calls, and a file for each tensor.

The tree has the inputs of every module, and the outputs of those that have no children.
"""

import collections
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from transformers.models.auto import modeling_auto

from .._errors import InputError
from .._families import BUILTIN_TYPES
from ._passes import TYPES, Pass, Piece, Rank, Source

_TREE = "*_debug_tree_FULL_TENSORS.json"
_LAYER = re.compile(r"(.+)\.(?:layers|h|blocks)\.([0-9]+)")
_ADVICE = "give each pass a debug_path of its own within one folder, from the first pass on, named in order"
_CACHES = ("cache", "past_key_values", "cache_params")
_FINAL = ("norm", "norm_f", "ln_f", "final_layernorm", "final_layer_norm", "embedding_norm")

# By path within a layer: the stage that is its first input, and the one that is its output.
_STAGES: dict[str, tuple[str | None, str | None]] = {
    "input_layernorm": (None, "mixer_norm"),
    "operator_norm": (None, "mixer_norm"),
    "self_attn.q_proj": (None, "q_proj"),
    "self_attn.k_proj": (None, "k_proj"),
    "self_attn.v_proj": (None, "v_proj"),
    "self_attn.o_proj": (None, "mixer_out"),
    "self_attn.out_proj": (None, "mixer_out"),
    "linear_attn.in_proj_qkv": (None, "qkv_proj"),
    "linear_attn.in_proj_z": (None, "z_proj"),
    "linear_attn.out_proj": ("scan_gated", "mixer_out"),
    "mamba.out_proj": ("scan_gated", "mixer_out"),
    "conv.in_proj": (None, "in_proj"),
    "conv.out_proj": ("conv_gated", "mixer_out"),
    "post_attention_layernorm": ("mixer_residual", "mlp_norm"),
    "pre_feedforward_layernorm": ("mixer_residual", "mlp_norm"),
    "pre_mlp_layernorm": ("mixer_residual", "mlp_norm"),
    "ffn_norm": ("mixer_residual", "mlp_norm"),
    "mlp.gate_proj": (None, "mlp_gate"),
    "mlp.up_proj": (None, "mlp_up"),
    "mlp.down_proj": ("mlp_act", "mlp_out"),
}
# With one of these in a layer, post_attention_layernorm follows the mixer, and does not lead the MLP.
_OTHER_NORMS = ("pre_feedforward_layernorm", "post_feedforward_layernorm", "pre_mlp_layernorm")
# Their modules have the usual names, but are not those stages: a multiplier is missing, say.
_STREAM_ONLY = ("falcon_h1", "gemma4", "kimi_linear", "mimo_v2_flash")


def _has_common_stages(class_name: str) -> bool:
    tables = (
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    )
    types = [kind for table in tables for kind, name in table.items() if name == class_name]
    return any(kind in BUILTIN_TYPES and not kind.startswith(_STREAM_ONLY) for kind in types)


def _walk(node: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for child in node.get("children", ()):
        yield child
        yield from _walk(child)


def _argument(node: dict[str, Any], *keywords: str) -> Any:
    """The first that a module was given by position, or else the one with one of these keywords."""
    inputs = node.get("inputs") or {}
    named = inputs.get("kwargs", {})
    return next(iter([*inputs.get("args", ()), *(named[key] for key in keywords if key in named)]), None)


def _is_tensor(entry: Any) -> bool:
    return isinstance(entry, dict) and "shape" in entry and "value" in entry


class _Tree:
    """One forward pass."""

    def __init__(self, file: Path) -> None:
        self.file = file
        try:
            self._root = json.loads(file.read_bytes())
            self._keywords = self._root["inputs"].get("kwargs", {})
            nodes = list(_walk(self._root))
            calls = collections.Counter(node["module_path"] for node in nodes)
            # A module that ran twice has written both calls to the same files.
            self._nodes = {node["module_path"]: node for node in nodes if calls[node["module_path"]] == 1}
            self.tokens = self._tokens()
            self.start = self._starts()
            self._entries = {name: x for name, x in self._named() if _is_tensor(x)}
        except InputError:
            raise
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise InputError(f"{file}: not a tree from model_addition_debugger_context") from error

    def _load(self, entry: dict[str, Any]) -> torch.Tensor:
        name = entry["value"]
        if not isinstance(name, str):
            raise InputError(f"{self.file}: it has only printed tensors; record with use_repr=False")
        path = self.file.parent / name
        if path.parent != self.file.parent:
            raise InputError(f"{self.file}: {name!r} is not a file in its own folder")
        try:
            return safetensors.torch.load_file(path)["data"]
        except Exception as error:  # The library has exceptions of its own.
            why = "not a whole tensor file of the debugger" if path.exists() else "no such file"
            raise InputError(f"{path}: {why}") from error

    def _tokens(self) -> list[list[int]]:
        entry = _argument(self._root, "input_ids")
        tokens = self._load(entry) if _is_tensor(entry) else torch.empty(0)
        if tokens.dim() != 2 or not tokens.numel() or tokens.dtype not in (torch.int32, torch.int64):
            raise InputError(f"{self.file}: the model was not given input_ids, so its tokens are not known")
        mask = self._keywords.get("attention_mask")
        if _is_tensor(mask) and not ((mask := self._load(mask)).dim() == 2 and mask.all()):
            raise InputError(f"{self.file}: a pass with padding or a mask of its own cannot be imported")
        return list(tokens.tolist())

    def _starts(self) -> list[int] | None:
        """The first position of each row, or None if the model has none and goes on from a cache."""
        for node in self._nodes.values():
            entry = (node.get("inputs") or {}).get("kwargs", {}).get("position_ids")
            if _is_tensor(entry) and _LAYER.fullmatch(node["module_path"]):
                positions = self._load(entry)
                rows = (positions[0] if positions.dim() == 3 else positions).tolist()
                if any(
                    row != list(range(row[0], row[0] + len(self.tokens[0]))) or row[0] < 0 for row in rows
                ):
                    raise InputError(f"{self.file}: its positions do not count up, as in packed sequences")
                return [rows[row % len(rows)][0] for row in range(len(self.tokens))]
        has_cache = any(self._keywords.get(key, "None") != "None" for key in _CACHES)
        return None if has_cache else [0] * len(self.tokens)

    def _named(self) -> Iterator[tuple[str, Any]]:
        layers = [found for path in self._nodes if (found := _LAYER.fullmatch(path))]
        if not layers:
            raise InputError(f"{self.file}: it has no list of layers")
        decoder = layers[-1][1]
        for found in (each for each in layers if each[1] == decoder):
            path, number = found[0], int(found[2])
            stream = _argument(self._nodes[path], "hidden_states")
            yield f"layers.{number - 1}.output" if number else "embed", stream
            if _has_common_stages(self._root["module_path"]):
                yield from ((f"layers.{number}.{stage}", x) for stage, x in self._inside(path))
        for name in _FINAL:
            if norm := self._nodes.get(f"{decoder}.{name}"):  # Pruning keeps the last layer.
                yield f"layers.{layers[-1][2]}.output", _argument(norm, "hidden_states")
                yield "final_norm", norm.get("outputs")
        # The model's result is saved, and then pruned from the tree. Its head's may lack a scale or a cap.
        logits = f"{self._root['module_path']}_outputs_logits.safetensors"
        if (self.file.parent / logits).exists():
            yield "logits", {"shape": None, "value": logits}

    def _inside(self, layer: str) -> Iterator[tuple[str, Any]]:
        follows_mixer = any(f"{layer}.{name}" in self._nodes for name in _OTHER_NORMS)
        for path, (before, after) in _STAGES.items():
            if path == "post_attention_layernorm" and follows_mixer:
                before, after = None, "mixer_post_norm"
            if node := self._nodes.get(f"{layer}.{path}"):
                given = ((before, _argument(node)), (after, node.get("outputs")))
                yield from ((stage, x) for stage, x in given if stage)

    def tensors(self) -> list[dict[str, Any]]:
        """For each row of the batch. A tensor that is not [batch, token, ...] is left out."""
        batch, count = len(self.tokens), len(self.tokens[0])
        kept = {}
        for name, entry in self._entries.items():
            x = self._load(entry)
            rows = (1, count) if name == "logits" else (count,)
            if x.dtype in TYPES and x.dim() == 3 and len(x) == batch and x.shape[1] in rows:
                kept[name] = x
        return [{name: x[row] for name, x in kept.items()} for row in range(batch)]


def _in_order(file: Path) -> list[tuple[str, int]]:
    """So that pass10 follows pass9."""
    return [(text, int(digits or 0)) for text, digits in re.findall(r"([^0-9]*)([0-9]*)", file.parent.name)]


def read(source: Path) -> Source:
    files = sorted(source.glob(_TREE)) or sorted(source.glob(f"*/{_TREE}"), key=_in_order)
    if not files:
        raise InputError(f"{source}: neither it nor its folders have a file {_TREE}")
    for folder, count in collections.Counter(file.parent for file in files).items():
        if count > 1:
            raise InputError(f"{folder}: it has the trees of {count} models; keep one")
    trees, passes, types = [_Tree(file) for file in files], [], set()
    ends: list[int] = []
    for tree in trees:
        starts = tree.start or (ends if len(ends) == len(tree.tokens) else [0] * len(tree.tokens))
        pieces = [Piece(start, tokens) for start, tokens in zip(starts, tree.tokens, strict=True)]
        passes.append(Pass(tree.file, pieces))
        ends = [piece.start + len(piece.tokens) for piece in pieces]
        # Reading them all now refuses a damaged file before anything is written.
        types |= {x.dtype for x in tree.tensors()[0].values()}
    if not types:
        raise InputError(f"{files[0]}: none of its tensors has a name that firstdiff knows")
    return Source(
        engine="transformers",
        dtype=min(types, key=lambda each: each.itemsize),
        passes=passes,
        ranks=[Rank(lambda number: trees[number].tensors())],
        advice=_ADVICE,
    )
