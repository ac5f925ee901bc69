"""A model's tokenizer and its chat template, from a folder, a tokenizer.json or a GGUF file."""

import contextlib
import datetime
import functools
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import jinja2.ext
import jinja2.sandbox

from ._errors import InputError
from ._gguf_tokenizer import read_gguf_tokenizer
from ._tokenizer_spec import Compiled, Spec, added_token


class _Generation(jinja2.ext.Extension):
    """Templates mark the assistant's words with this tag, for training. It changes no text."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _date_in(engine_text: str, form: str) -> str:
    """Some templates write today's date. The engine ran on another day, so its own date stands."""
    for match in re.finditer(
        r"\b(?=({}))".format(re.sub(r"%(\\-)?\w", r"\\w+", re.escape(form))), engine_text
    ):
        with contextlib.suppress(ValueError):
            datetime.datetime.strptime(match[1], form.replace("%-", "%"))
            return match[1]
    return datetime.datetime.now().strftime(form)


def _render(template: str, variables: dict[str, Any], engine_text: str) -> str:
    """With the settings and the functions that transformers gives a template."""
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = lambda value, **how: json.dumps(value, **{"ensure_ascii": False} | how)
    environment.globals.update(raise_exception=_refuse, strftime_now=functools.partial(_date_in, engine_text))
    return environment.from_string(template).render(variables)


@dataclass(frozen=True)
class Tokenizer:
    name: str  # as the user gave it
    core: Compiled
    # The chat template, if there is one, and the texts that it may name, such as bos_token.
    read_chat: Callable[[], tuple[str | None, dict[str, Any]]]

    def encode(self, prompt: bytes, chat: bool, engine: Sequence[int] = ()) -> list[int]:
        """`engine` has the tokens that the result is to be compared with, if any."""
        try:
            text = prompt.decode()
        except UnicodeDecodeError as error:
            raise InputError("--prompt is not UTF-8 text") from error
        if chat:
            text = self._as_chat(text, self.decode([token for token in engine if token >= 0]))
        # A template writes the start token itself.
        return self.core.encode(text, add_special_tokens=not chat)

    def decode(self, tokens: list[int]) -> str:
        return self.core.decode(tokens)

    def is_special(self, token: int) -> bool:
        return token in self.core.added

    def _as_chat(self, text: str, engine_text: str) -> str:
        template, special = self.read_chat()
        if not template:
            raise InputError(f"{self.name}: it has no chat template for --chat")
        chat = {"messages": [{"role": "user", "content": text}], "tools": None, "documents": None}
        try:
            return _render(template, {**special, **chat, "add_generation_prompt": True}, engine_text)
        except Exception as error:  # A template is a program, and may fail in any way.
            raise InputError(
                f"{self.name}: its chat template fails: {' '.join(str(error).split())}"
            ) from error


def _settings_in(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes())) if file.exists() else {}
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"{file}: not a JSON object: {error}") from error


def _settings_of(folder: Path) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for name in ("chat_template.json", "special_tokens_map.json", "tokenizer_config.json"):
        settings |= {key: value for key, value in _settings_in(folder / name).items() if value is not None}
    return settings


def _text_of(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _chat_in(folder: Path) -> tuple[str | None, dict[str, Any]]:
    settings = _settings_of(folder)
    template = settings.get("chat_template")
    if isinstance(template, list) and all(isinstance(each, dict) for each in template):
        template = next((each.get("template") for each in template if each.get("name") == "default"), None)
    if not isinstance(template, str | None):
        raise InputError(f"{folder}: its chat_template is neither a text nor a list of named templates")
    if (file := folder / "chat_template.jinja").exists():
        try:
            template = file.read_text(encoding="utf-8-sig")
        except (OSError, ValueError) as error:
            raise InputError(f"{file}: not UTF-8 text: {error}") from error
    texts = {key: _text_of(value) for key, value in settings.items() if key.endswith("_token")}
    if isinstance(more := settings.get("additional_special_tokens"), list):
        texts["additional_special_tokens"] = [_text_of(token) for token in more]
    return template, {key: text for key, text in texts.items() if isinstance(text, str | list)}


def _later_tokens(folder: Path) -> list[Spec]:
    """A fine-tune may list its new tokens only in the settings. transformers adds those too."""
    file = folder / "tokenizer_config.json"
    try:
        listed = _settings_in(file).get("added_tokens_decoder") or {}
        return [
            added_token(int(number), **{"normalized": not token.get("special"), **token})
            for number, token in sorted(listed.items(), key=lambda each: int(each[0]))
        ]
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(f"{file}: added_tokens_decoder is not a table of tokens: {error}") from error


def _read_json_tokenizer(file: Path) -> Compiled:
    later = _later_tokens(file.parent)
    try:
        spec = json.loads(file.read_bytes())
        # Training leaves these in the file. They would cut a prompt, pad it, and split its words at random.
        spec |= {"truncation": None, "padding": None}
        spec["model"].pop("dropout", None)
        added = spec.setdefault("added_tokens", [])
        known = {token["content"] for token in added}
        added += [token for token in later if token["content"] not in known]
        return Compiled(spec)
    except Exception as error:  # the library raises nothing narrower
        # The library's "at line 1 column N" is a place in the edited JSON, not in the file.
        cause = f"it has no {error}" if isinstance(error, KeyError) else str(error).partition(" at line ")[0]
        raise InputError(f"{file}: not a tokenizer.json: {cause}") from error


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
