"""SGLang's --debug-tensor-dump-output-folder: a folder for each rank, with a torch.save file for each pass.

A file maps the path of each leaf module to its result, in the order in which they ran. It is written when
the decoder returns, so the logits of a pass are in the file of the next one.
"""

import functools
import itertools
import pickle
import re
from pathlib import Path
from typing import Any

import torch

from .._errors import InputError
from ._passes import TYPES, Pass, Piece, Rank, Source

_RANK = re.compile(r"TP([0-9]+)_PP([0-9]+)_Rank([0-9]+)_pid[0-9]+")
_PASS = re.compile(r"Pass([0-9]+)\.pt")
_IN_LAYER = re.compile(r"(?:[^0-9.][^.]*\.)+([0-9]+)\.(.+)")
_INPUTS = ".forward_batch_info."
_ADVICE = "dump one request at a time, from a server that has just started with --disable-radix-cache"

# By path within a layer. RoPE is missing because layers share its module: every name has the last result.
_STAGES = {
    "self_attn.qkv_proj": "qkv",
    "self_attn.q_norm": "q_norm",
    "self_attn.k_norm": "k_norm",
    "self_attn.attn": "attn",
    "self_attn.o_proj": "mixer_out",
    "mlp.gate_up_proj": "gate_up",
    "mlp.act_fn": "mlp_act",
    "mlp.down_proj": "mlp_out",
    "input_layernorm": "mixer_norm",
    "pre_feedforward_layernorm": "mlp_norm",
}
_JOINED = {
    "layers.{layer}.qkv": ["q_proj", "k_proj", "v_proj"],
    "layers.{layer}.gate_up": ["mlp_gate", "mlp_up"],
}


def _load(file: Path) -> dict[str, list[torch.Tensor]]:
    """Each result as a list, since a norm that is given the residual also returns the new residual."""
    try:
        content = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        needed = re.search(r"GLOBAL (\S+)", str(error))
        what = f"it needs {needed[1]}" if needed else "it holds more than tensors"
        raise InputError(f"{file}: {what}, and firstdiff runs no code from a dump") from error
    except Exception as error:  # torch raises whatever its readers do.
        raise InputError(f"{file}: not a whole file from torch.save") from error
    if isinstance(content, dict) and all(isinstance(key, str) for key in content):
        results = {key: x if isinstance(x, list) else [x] for key, x in content.items()}
        if all(_is_dense(x) for items in results.values() for x in items):
            return results
    raise InputError(f"{file}: not a pass of SGLang, which maps names to tensors")


def _is_dense(x: object) -> bool:
    return isinstance(x, torch.Tensor) and x.layout == torch.strided and x.is_cpu and not x.is_nested


def _decoder(file: Path, results: dict[str, Any]) -> str:
    """Its name, which is `model` unless TENSOR_DUMP_TOP_LEVEL_MODULE_NAME was set."""
    for key in results:
        if key.endswith(f"{_INPUTS}input_ids"):
            return key.removesuffix(f"{_INPUTS}input_ids")
    raise InputError(f"{file}: it has no forward_batch_info.input_ids, so its tokens are not known")


def _pieces(file: Path, results: dict[str, Any]) -> list[Piece]:
    """Requests are packed, and each one's tokens run up to its length."""

    def numbers(name: str) -> list[int]:
        found = results.get(_decoder(file, results) + _INPUTS + name, [])
        if len(found) != 1 or found[0].dim() != 1 or found[0].dtype not in (torch.int32, torch.int64):
            raise InputError(f"{file}: forward_batch_info.{name} is not a list of whole numbers")
        return list(found[0].tolist())

    tokens, positions, pieces = numbers("input_ids"), numbers("positions"), []
    first = 0
    for length in numbers("seq_lens"):
        start = positions[first] if first < len(positions) else -1
        end = first + length - start
        if not 0 <= start < length or end > len(tokens) or positions[first:end] != list(range(start, length)):
            break
        pieces.append(Piece(start, tokens[first:end]))
        first = end
    if not pieces or first != len(tokens) or len(pieces) != len(numbers("seq_lens")):
        raise InputError(
            f"{file}: its positions do not count up to its seq_lens; speculative decoding and padded "
            "batches cannot be imported"
        )
    return pieces


def _names(key: str, results: dict[str, Any], decoder: str) -> list[str]:
    """firstdiff's names for the tensors of a result, or for the first of them."""
    if key == f"{decoder}.norm":  # Nothing says which layer's output its residual is.
        return ["final_norm"]
    found = _IN_LAYER.fullmatch(key)
    if not found or not key.startswith(f"{decoder}."):
        return []
    number, path, count = int(found[1]), found[2], len(results[key])
    layer, stage = f"layers.{number}.", _STAGES.get(path)
    if path == "post_attention_layernorm":  # In Gemma it follows the mixer, and in most it leads the MLP.
        has_own = key.replace(path, "pre_feedforward_layernorm") in results
        stage = "mixer_post_norm" if has_own else "mlp_norm" if count == 2 else None
    if stage == "mixer_norm" and count == 2:
        # The layer before may be of another pipeline rank.
        has_previous = f"{key[: found.start(1)]}{number - 1}.{path}" in results
        return [layer + stage, f"layers.{number - 1}.output" if has_previous else layer + "input"]
    if stage == "mlp_norm" and count == 2:
        return [layer + stage, layer + "mixer_residual"]
    return [layer + stage] if stage and count == 1 else []


def _overwritten(results: dict[str, list[torch.Tensor]]) -> set[tuple[str, int]]:
    """On a CPU the hook does not copy, so a result may have been changed in place before it was saved.

    The file then has two results in one storage. The earlier is not to be trusted in any layer, so this
    gives its path within a layer, and its place in the result.
    """
    storages = {
        (key, index): x.untyped_storage().data_ptr()
        for key, items in results.items()
        for index, x in enumerate(items)
    }
    # A shared module's result is filed under its first layer's name, though it may have been the last to run.
    order = sorted(storages, key=lambda item: item[0].endswith("rotary_emb"))
    last = {storages[item]: item[0] for item in order}
    return {(_within_layer(key), index) for (key, index), at in storages.items() if last[at] != key}


def _within_layer(key: str) -> str:
    return found[2] if (found := _IN_LAYER.fullmatch(key)) else key


def _stages(file: Path, tokens: int) -> dict[str, torch.Tensor]:
    """Each as [token, channel]. A result with other rows, or one that is quantised, is left out."""
    results = _load(file)
    decoder, overwritten, stages = _decoder(file, results), _overwritten(results), {}
    for key, items in results.items():
        for index, (x, name) in enumerate(zip(items, _names(key, results, decoder), strict=False)):
            is_by_head = key.endswith(("q_norm", "k_norm")) and x.dim() == 2 and len(x) % tokens == 0
            is_usable = x.dtype in TYPES and x.dim() > 1 and x.numel() and (len(x) == tokens or is_by_head)
            if is_usable and (_within_layer(key), index) not in overwritten:
                stages[name] = x.reshape(tokens, -1)
    return stages


def _logits(files: list[Path], number: int, requests: int) -> torch.Tensor | None:
    found = _load(files[number + 1]).get("logits_processor", []) if number + 1 < len(files) else []
    is_usable = len(found) == 1 and found[0].dim() == 2 and found[0].dtype in TYPES and found[0].numel()
    return found[0] if is_usable and len(found[0]) == requests else None


def _tensors(files: list[Path], passes: list[Pass], number: int) -> list[dict[str, Any]]:
    counts = [len(piece.tokens) for piece in passes[number].pieces]
    parts = {name: x.split(counts) for name, x in _stages(files[number], sum(counts)).items()}
    if (logits := _logits(files, number, len(counts))) is not None:
        parts["logits"] = logits.split(1)
    return [{name: rows[index] for name, rows in parts.items()} for index in range(len(counts))]


def _rank_folders(source: Path) -> dict[tuple[int, int], Path]:
    """By pipeline rank and then tensor-parallel rank, in order."""
    if (source / "target").is_dir():
        raise InputError(f"{source}: it is of speculative decoding, which cannot be imported")
    if any(_PASS.fullmatch(path.name) for path in source.iterdir()):
        return {(0, 0): source}
    folders: dict[tuple[int, int], Path] = {}
    for path in sorted(source.iterdir()):
        if found := _RANK.fullmatch(path.name):
            if (place := (int(found[2]), int(found[1]))) in folders:
                raise InputError(
                    f"{source}: {folders[place].name} and {path.name} are the same rank of two servers; "
                    "keep the folders of one"
                )
            folders[place] = path
    if not folders:
        raise InputError(f"{source}: it has no folder such as TP0_PP0_Rank0_pid1, and no Pass00000.pt")
    stages, shards = (max(place[axis] for place in folders) + 1 for axis in (0, 1))
    for pp, tp in ((pp, tp) for pp in range(stages) for tp in range(shards)):
        if (pp, tp) not in folders:
            raise InputError(f"{source}: the folder of TP{tp}_PP{pp} is missing")
    return dict(sorted(folders.items()))


def _files(folder: Path) -> list[Path]:
    files = {int(found[1]): path for path in folder.iterdir() if (found := _PASS.fullmatch(path.name))}
    missing = next(number for number in itertools.count() if number not in files)
    if not files or missing < len(files):
        raise InputError(f"{folder}: Pass{missing:05}.pt is missing")
    return [files[number] for number in range(missing)]


def _partial_sums(first_files: list[Path], tokens: int) -> dict[str, str]:
    """A projection returns before the all-reduce in some releases and models, and after it in others."""
    first, *others = (_stages(file, tokens) for file in first_files)
    return {
        name: "sum"
        for name, x in first.items()
        if name.endswith(("mixer_out", "mlp_out"))
        and any(name in other and not torch.equal(x, other[name]) for other in others)
    }


def read(source: Path) -> Source:
    files = {place: _files(folder) for place, folder in _rank_folders(source).items()}
    (last_stage, last_shard), count = max(files), min(map(len, files.values()))
    leader = files[last_stage, 0]  # It has the logits.
    passes = [Pass(file, _pieces(file, _load(file))) for file in leader[:count]]
    for own in files.values():
        for each, file in zip(passes, own, strict=False):
            if file != each.file and _pieces(file, _load(file)) != each.pieces:
                raise InputError(f"{file}: its tokens are not those of {each.file}")
    for number, each in enumerate(passes):
        if (logits := _logits(leader, number, len(each.pieces))) is not None:
            for piece, best in zip(each.pieces, logits.argmax(-1).tolist(), strict=True):
                piece.best = best

    tokens = sum(len(piece.tokens) for piece in passes[0].pieces)
    types = {x.dtype for x in _stages(leader[0], tokens).values()}
    if not types:
        raise InputError(f"{leader[0]}: none of its modules has a name that firstdiff knows")
    sums: dict[str, str] = {}
    for stage in range(last_stage + 1):
        sums |= _partial_sums([own[0] for (pp, _), own in files.items() if pp == stage], tokens)
    sizes = {"tp_size": last_shard + 1, "pp_size": last_stage + 1}
    return Source(
        engine="SGLang",
        dtype=min(types, key=lambda each: each.itemsize),
        passes=passes,
        ranks=[
            Rank(functools.partial(_tensors, own, passes), {"tp": tp, "pp": pp, **sizes})
            for (pp, tp), own in files.items()
        ],
        advice=_ADVICE,
        mapping={"joined": _JOINED} | ({"ranks": sums} if sums else {}),
        is_finished=all(len(own) == count for own in files.values()),
    )
