"""The tokenizer that a GGUF file describes, put in the form of a tokenizer.json.

The file has the vocabulary, but only a name for how text is first split into words. The patterns behind the
names are the models' own. tests/llama/test_gguf_tokenizers.py compares each with llama.cpp.
"""

import codecs
import json
import os
from pathlib import Path
from typing import Any

from . import _native
from ._errors import InputError
from ._tokenizer_spec import Compiled, Spec, added_token

_UNKNOWN, _CONTROL, _USER_DEFINED = 2, 3, 4  # among the types of tokens
_SPACE = "▁"

_ENDINGS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _words(digits: str, letters: str = r"\p{L}", after_signs: str = r"[\r\n]*") -> str:
    return rf"{_ENDINGS}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+{after_signs}|{_BLANKS}"


def _cased_words(digits: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}"


_ONE, _THREE = r"\p{N}", r"\p{N}{1,3}"
_DEEPSEEK = [
    _THREE,
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _BLANKS,
]
_LLAMA3 = "llama3 llama-v3 llama-bpe falcon3 falcon-h1 lfm2"
_TEKKEN = "tekken pixtral"
_SPLITS = {
    _LLAMA3 + " dbrx smaug-bpe chatglm-bpe glm4 glm5": [_words(_THREE)],
    "qwen2 deepseek-r1-qwen stablelm2 hunyuan solar-open": [_words(_ONE)],
    "qwen35": [_words(_ONE, r"\p{L}\p{M}")],
    "laguna": [r"[^\n]+|\n+", _words(_ONE)],
    "seed-coder": [rf"{_ENDINGS}|{_LEAD}\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+|{_BLANKS}"],
    "gpt-2 phi-2 mpt olmo exaone4 mellum": [_GPT2],
    "smollm starcoder refact command-r exaone mellum2": [_ONE, _GPT2],
    "gpt-4o llama4 minimax-m2": [_cased_words(_THREE, _ENDINGS + "?")],
    "tiny_aya cohere2moe": [r"\d{1,3}(?=(?:\d{3})*\b)", _cased_words(_THREE, _ENDINGS + "?")],
    _TEKKEN: [_cased_words(_ONE)],
    "deepseek-v3 hunyuan-dense": _DEEPSEEK,
}
# By the value of tokenizer.ggml.pre: the patterns that split a text, one after the other.
SPLITS = {name: patterns for names, patterns in _SPLITS.items() for name in names.split()}
_ADD_A_START = f"{_LLAMA3} {_TEKKEN}".split()  # unless the file says otherwise
_TAKE_WHOLE_WORDS = [*_ADD_A_START, "glm4", "glm5"]  # A word of the vocabulary is not built up by merges.


_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}


def _merges(keys: dict[str, Any]) -> list[tuple[str, str]]:
    return [(merge[: merge.index(" ", 1)], merge[merge.index(" ", 1) + 1 :]) for merge in keys["merges"]]


def _byte_pairs(keys: dict[str, Any], ids: dict[str, int]) -> Spec:
    split = keys.get("pre", "default")
    if split not in SPLITS:
        raise NotImplementedError(f"splits text as {split!r}")
    model = {
        "type": "BPE",
        "vocab": ids,
        "merges": _merges(keys),
        "ignore_merges": split in _TAKE_WHOLE_WORDS,
    }
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in SPLITS[split]
    ]
    return {
        "model": model,
        "normalizer": {"type": "NFC"} if keys.get("normalizer.nfc") else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, _BYTES]},
        "decoder": _BYTES,
    }


def _with_marked_spaces(ids: dict[str, int], merges: list[tuple[str, str]], prefix: bool) -> Spec:
    def replace(old: str, new: str) -> Spec:
        return {"type": "Replace", "pattern": {"String": old}, "content": new}

    marking = [{"type": "Prepend", "prepend": _SPACE}] * prefix + [replace(" ", _SPACE)]
    unmarking = [replace(_SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    return {
        "model": {"type": "BPE", "vocab": ids, "merges": merges, "byte_fallback": True},
        "normalizer": {"type": "Sequence", "normalizers": marking},
        "decoder": {"type": "Sequence", "decoders": unmarking},
    }


def _sentencepiece(keys: dict[str, Any], ids: dict[str, int]) -> Spec:
    """It joins the neighbours that make the best-scored piece, so each way to cut a piece is a merge."""
    scores = keys.get("scores") or [0] * len(keys["tokens"])
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(ids, key=lambda piece: -scores[ids[piece]])
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in ids and piece[cut:] in ids
    ]
    return _with_marked_spaces(ids, merges, keys.get("add_space_prefix", True))


def _longest_match(keys: dict[str, Any]) -> Spec:
    """RWKV's, whose tokens are bytes with Python's escapes. WordPiece also takes the longest that fits."""
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    hidden = [byte for byte in range(256) if byte not in visible]
    letters = {byte: 256 + place for place, byte in enumerate(hidden)}  # as ByteLevel writes them
    texts = (codecs.decode(token, "unicode_escape").translate(letters) for token in keys["tokens"])
    ids = {text: number for number, text in enumerate(texts)}
    whole_text = {"unk_token": "[UNK]", "continuing_subword_prefix": "", "max_input_chars_per_word": 1 << 30}
    model = {"type": "WordPiece", "vocab": ids, **whole_text}
    return {"model": model, "normalizer": {"type": "ByteLevel"}, "decoder": _BYTES}


def _between(start: list[int], end: list[int], tokens: list[str]) -> Spec:
    def special(numbers: list[int]) -> list[Spec]:
        return [{"SpecialToken": {"id": tokens[number], "type_id": 0}} for number in numbers]

    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [*special(start), first, *special(end)],
        "pair": [first, second],
        "special_tokens": {
            tokens[n]: {"id": tokens[n], "ids": [n], "tokens": [tokens[n]]} for n in start + end
        },
    }


def _build(keys: dict[str, Any], name: str) -> tuple[Compiled, dict[str, str]]:
    kind, tokens = keys["model"], keys["tokens"]
    ids = {token: number for number, token in enumerate(tokens)}
    if kind == "gpt2":
        spec = _byte_pairs(keys, ids)
    elif kind == "llama":
        spec = _sentencepiece(keys, ids)
        keys = {"bos_token_id": 1, "eos_token_id": 2} | keys
    elif kind == "gemma4":
        spec = _with_marked_spaces(ids, _merges(keys), prefix=False)
    elif kind == "rwkv":
        spec = _longest_match(keys)
    else:
        raise NotImplementedError(f"is of the kind {kind!r}")

    # Phi-3's special tokens swallow the spaces after them, which only its name shows.
    swallows = any(mark in name.lower() for mark in ("phi-3", "phi3"))
    vocab = spec["model"]["vocab"]
    spec["added_tokens"] = [
        added_token(vocab[token], token, rstrip=swallows and token not in ("<unk>", "<s>", "<|endoftext|>"))
        for token, kind_of_token in zip(tokens, keys.get("token_type", []), strict=False)
        if kind_of_token in (_UNKNOWN, _CONTROL, _USER_DEFINED) and token in vocab
    ]
    by_default = kind == "llama" or (kind == "gpt2" and keys.get("pre") in _ADD_A_START)
    start = [keys["bos_token_id"]] if kind == "gemma4" or keys.get("add_bos_token", by_default) else []
    end = [keys["eos_token_id"]] if keys.get("add_eos_token") else []
    spec["post_processor"] = _between(start, end, tokens)
    named = [each for each in ("bos", "eos") if f"{each}_token_id" in keys]
    return Compiled(spec), {f"{each}_token": tokens[keys[f"{each}_token_id"]] for each in named}


def read_gguf_tokenizer(path: Path, name: str) -> tuple[Compiled, str | None, dict[str, str]]:
    """The compiled tokenizer, the chat template, and the texts that it may name, such as bos_token."""
    every = json.loads(_native.gguf_keys(os.fsencode(path)))
    keys = {k.removeprefix("tokenizer.ggml."): v for k, v in every.items() if k.startswith("tokenizer.ggml.")}
    advice = "give the model that it was converted from, or its tokenizer.json, as --tokenizer"
    if "tokens" not in keys:
        raise InputError(f"{name}: it has no tokenizer for --prompt; {advice}")
    try:
        core, special = _build(keys, str(every.get("general.name", "")))
    except NotImplementedError as error:
        raise InputError(f"{name}: its tokenizer {error}, which firstdiff does not know; {advice}") from error
    except Exception as error:  # the library raises nothing narrower
        raise InputError(
            f"{name}: its tokenizer is damaged ({type(error).__name__}: {error}); {advice}"
        ) from error
    return core, every.get("tokenizer.chat_template"), special
