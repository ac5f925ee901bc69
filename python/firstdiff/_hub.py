"""Models by their names on the Hugging Face Hub: OWNER/MODEL[@REVISION][/FILE.gguf]."""

import glob
import logging
import re
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils.tqdm import tqdm

from ._errors import InputError

_TOKENIZER = ["tokenizer*", "special_tokens_map.json", "chat_template.*"]
# Many repositories also have the weights in other forms, which would double the download.
_FILES = {
    "config": ["config.json"],
    "tokenizer": _TOKENIZER,
    "model": ["*config.json", "model*.safetensors*", "*.py", *_TOKENIZER],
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


def fetch(name: str, files: str) -> Path:
    """The model's folder in the cache, or its GGUF file. `files` is "model", "tokenizer" or "config"."""
    owner, model, *inside = name.split("/")
    model, _, revision = model.partition("@")
    file = "/".join(inside)
    # One part of a split file brings the others.
    patterns = [re.sub(r"-\d{5}(-of-\d{5}\.gguf)$", r"-*\1", glob.escape(file))] if file else _FILES[files]
    # It warns where no file matches, which the errors below say better.
    logging.getLogger("huggingface_hub._snapshot_download").setLevel(logging.ERROR)
    try:
        folder = huggingface_hub.snapshot_download(
            f"{owner}/{model}",
            revision=revision or None,
            allow_patterns=patterns,
            ignore_patterns=None if file else ["*/*"],
            tqdm_class=_LateBar,
        )
    except Exception as error:  # It passes on those of its HTTP library too.
        # Without a network, what another program has cached may well be enough.
        folder = getattr(error, "snapshot_path", "")
        if not folder:
            raise InputError(f"{name}: {_why(error)}") from error
    path = Path(folder, file)
    if file and not path.is_file():
        raise InputError(
            f"{name}: that repository has no such file, or it is not cached and there is no network"
        )
    if not file and files != "tokenizer" and not (path / "config.json").is_file():
        raise InputError(f"{name}: it has no config.json; for a GGUF file in it, give {name}/FILE.gguf")
    return path
