"""Models by their names on the Hugging Face Hub: OWNER/MODEL[@REVISION][/FILE.gguf]."""

import glob
import json
import logging
import os
import re
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils.tqdm import tqdm

from ._errors import InputError

_INDEX = "model.safetensors.index.json"
_TOKENIZER = ["tokenizer*", "special_tokens_map.json", "chat_template.*"]
# Many repositories also have the weights in other forms, which would double the download.
_FILES = {
    "config": ["config.json"],
    "tokenizer": _TOKENIZER,
    "model": ["*config.json", "model.safetensors", _INDEX, "*.py", *_TOKENIZER],
}


class _LateBar(tqdm):
    """It shows only for a download that takes a while."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"delay": 2, "leave": False})  # type: ignore[no-untyped-call]


def _why(error: Exception) -> str:
    status = getattr(getattr(error.__cause__ or error, "response", None), "status_code", None)
    if isinstance(error, errors.GatedRepoError):
        return "it is gated on the Hugging Face Hub; accept its terms there, and run `hf auth login`"
    if isinstance(error, errors.RevisionNotFoundError):
        return "it has no such revision on the Hugging Face Hub"
    if isinstance(error, errors.RepositoryNotFoundError) or status in (401, 403, 404):
        return (
            "no such folder or file, and the Hugging Face Hub has no such model for you; "
            "for a private one, run `hf auth login`"
        )
    cause = str(error.__cause__ or error).partition("\n")[0]
    if isinstance(error, errors.LocalEntryNotFoundError):
        return f"it is not in the cache, and the Hugging Face Hub cannot be reached: {cause}"
    return f"it cannot be downloaded from the Hugging Face Hub: {cause}"


def _download(name: str, patterns: list[str], needed: list[str]) -> Path:
    """The repository's folder in the cache. Without a network it must have each of the `needed` patterns."""
    owner, model, *_ = name.split("/")
    model, _, revision = model.partition("@")
    # It warns where no file matches, which our errors say better.
    logging.getLogger("huggingface_hub._snapshot_download").setLevel(logging.ERROR)
    try:
        return Path(
            huggingface_hub.snapshot_download(
                f"{owner}/{model}",
                revision=revision or None,
                allow_patterns=patterns,
                ignore_patterns=None if any("/" in each for each in patterns) else ["*/*"],
                tqdm_class=_LateBar,
            )
        )
    except Exception as error:  # It passes on those of its HTTP library too.
        # What another program has cached may well be enough.
        folder = Path(getattr(error, "snapshot_path", None) or os.devnull)
        if not folder.is_dir():
            raise InputError(f"{name}: {_why(error)}") from error
        if lacking := [each for each in needed if not any(folder.glob(each))]:
            raise InputError(
                f"{name}: {lacking[0]} is not in the cache, and the Hugging Face Hub cannot be reached"
            ) from error
        return folder


def _shards_in(folder: Path) -> list[str]:
    """Whatever is wrong with the index is told when the model is read."""
    try:
        return sorted(
            {glob.escape(each) for each in json.loads((folder / _INDEX).read_bytes())["weight_map"].values()}
        )
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return []


def fetch(name: str, files: str) -> Path:
    """The model's folder in the cache, or its GGUF file. `files` is "model", "tokenizer" or "config"."""
    if file := "/".join(name.split("/")[2:]):
        # One part of a split file brings the others.
        parts = re.sub(r"-\d{5}(-of-\d{5}\.gguf)$", r"-*\1", glob.escape(file))
        path = _download(name, [parts], [glob.escape(file)]) / file
        if not path.is_file():
            raise InputError(f"{name}: that repository has no such file")
        return path
    first = "tokenizer.json" if files == "tokenizer" else "config.json"
    folder = _download(name, _FILES[files], [first, *["model.safetensors*"] * (files == "model")])
    if not (folder / first).is_file():
        raise InputError(f"{name}: it has no {first}; for a GGUF file in it, give {name}/FILE.gguf")
    if files == "model" and not (folder / "model.safetensors").exists() and (shards := _shards_in(folder)):
        return _download(name, _FILES[files] + shards, shards)
    return folder
