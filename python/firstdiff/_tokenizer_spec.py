"""Runs a tokenizer that is given in the form of a tokenizer.json.

That form is what the library `tokenizers` kept in release 1.0, while its classes changed. Both sides of that
release are in use, since transformers 5.27 needs an earlier one.
"""

import json
from typing import Any

import tokenizers

Spec = dict[str, Any]  # what a tokenizer.json holds, or a part of that


def added_token(number: int, content: str, **flags: bool) -> Spec:
    names = ("single_word", "lstrip", "rstrip", "normalized", "special")
    return {"id": number, "content": content} | {name: flags.get(name, False) for name in names}


def _with_every_byte(model: Spec) -> Spec:
    """1.0 wants a token for each byte. Earlier releases take one that has none as the unknown token."""
    if not model.get("byte_fallback") or model.get("unk_token") not in model["vocab"]:
        return model
    unknown = model["vocab"][model["unk_token"]]
    return model | {"vocab": {f"<0x{byte:02X}>": unknown for byte in range(256)} | model["vocab"]}


class Compiled:
    def __init__(self, spec: Spec) -> None:
        library: Any = tokenizers.Tokenizer
        if hasattr(library, "compile"):
            self._core = library.from_str(
                json.dumps(spec | {"model": _with_every_byte(spec["model"])})
            ).compile()
        else:
            self._core = library.from_str(json.dumps(spec))
        self.added = {self._core.token_to_id(token["content"]) for token in spec["added_tokens"]}

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return list(self._core.encode(text, add_special_tokens=add_special_tokens).ids)

    def decode(self, tokens: list[int]) -> str:
        return str(self._core.decode(tokens, skip_special_tokens=False))
