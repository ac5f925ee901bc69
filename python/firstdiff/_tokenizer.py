"""A model's tokenizer and its chat template, from a folder, a tokenizer.json or a GGUF file."""

import datetime
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import jinja2.ext
import jinja2.sandbox
import tokenizers

from ._errors import InputError
from ._gguf_tokenizer import read_gguf_tokenizer


class _Generation(jinja2.ext.Extension):
    """Templates mark the assistant's words with this tag, for training. It changes no text."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _render(template: str, variables: dict[str, Any]) -> str:
    """With the settings and the functions that transformers gives a template."""
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = lambda value, **how: json.dumps(value, **{"ensure_ascii": False} | how)
    environment.globals.update(raise_exception=_refuse, strftime_now=datetime.datetime.now().strftime)
    return environment.from_string(template).render(variables)


@dataclass(frozen=True)
class Tokenizer:
    name: str  # as the user gave it
    core: Any  # a tokenizers.Tokenizer
    # The chat template, if there is one, and the texts that it may name, such as bos_token.
    read_chat: Callable[[], tuple[str | None, dict[str, str]]]

    def encode(self, prompt: bytes, chat: bool) -> list[int]:
        try:
            text = prompt.decode()
        except UnicodeDecodeError as error:
            raise InputError("--prompt is not UTF-8 text") from error
        # A template writes the start token itself.
        return list(self.core.encode(self._as_chat(text) if chat else text, add_special_tokens=not chat).ids)

    def decode(self, tokens: list[int]) -> str:
        return str(self.core.decode(tokens, skip_special_tokens=False))

    def is_special(self, token: int) -> bool:
        return token in self.core.get_added_tokens_decoder()

    def _as_chat(self, text: str) -> str:
        template, special = self.read_chat()
        if not template:
            raise InputError(f"{self.name}: it has no chat template for --chat")
        chat = {"messages": [{"role": "user", "content": text}], "tools": None, "documents": None}
        try:
            return _render(template, {**special, **chat, "add_generation_prompt": True})
        except Exception as error:  # A template is a program, and may fail in any way.
            raise InputError(
                f"{self.name}: its chat template fails: {' '.join(str(error).split())}"
            ) from error


def _settings_in(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes())) if file.exists() else {}
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"{file}: not a JSON object: {error}") from error


def _chat_in(folder: Path) -> tuple[str | None, dict[str, str]]:
    settings: dict[str, Any] = {}
    for name in ("chat_template.json", "special_tokens_map.json", "tokenizer_config.json"):
        settings |= {key: value for key, value in _settings_in(folder / name).items() if value is not None}
    template = settings.get("chat_template")
    if isinstance(template, list):
        template = next((each.get("template") for each in template if each.get("name") == "default"), None)
    if (file := folder / "chat_template.jinja").exists():
        try:
            template = file.read_text(encoding="utf-8-sig")
        except (OSError, ValueError) as error:
            raise InputError(f"{file}: not UTF-8 text: {error}") from error
    texts = {
        k: v.get("content") if isinstance(v, dict) else v for k, v in settings.items() if k.endswith("_token")
    }
    return template, {key: text for key, text in texts.items() if isinstance(text, str)}


def _read_json_tokenizer(file: Path) -> Any:
    try:
        core = tokenizers.Tokenizer.from_str(file.read_text(encoding="utf-8-sig"))
    except Exception as error:  # the library raises nothing narrower
        raise InputError(f"{file}: not a tokenizer.json: {error}") from error
    # Training leaves these in the file. They would cut a prompt, pad it, and split its words at random.
    core.no_truncation()
    core.no_padding()
    if isinstance(core.model, tokenizers.models.BPE):
        core.model.dropout = None
    return core


def open_tokenizer(path: Path, name: str) -> Tokenizer:
    """A GGUF file has its own, even if a tokenizer.json lies beside it."""
    file = path / "tokenizer.json" if path.is_dir() else path
    if not path.exists():
        raise InputError(f"{name}: no such file")
    if path.is_dir() and not file.exists() and not any(path.glob("*.gguf")):
        raise InputError(f"{name}: it has no tokenizer.json for --prompt; name one with --tokenizer")
    if file.exists():
        with file.open("rb") as stream:
            if stream.read(4) != b"GGUF":
                return Tokenizer(name, _read_json_tokenizer(file), lambda: _chat_in(file.parent))
    core, template, special = read_gguf_tokenizer(path, name)
    return Tokenizer(name, core, lambda: (template, special))
