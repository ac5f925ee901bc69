"""Why an engine's tokens are not the tokenizer's."""

import contextlib

from ._errors import InputError
from ._tokenizer import Tokenizer

_SHOWN = 6  # tokens of each side


def _starts_with(tokens: list[int], start: list[int]) -> bool:
    return bool(start) and tokens[: len(start)] == start


def _name(tokenizer: Tokenizer, token: int) -> str:
    return f"{'special ' * tokenizer.is_special(token)}token {token}"


def _by_template(tokenizer: Tokenizer, text: bytes, chat: bool, engine: list[int]) -> str | None:
    with contextlib.suppress(InputError):  # It may have none.
        other = tokenizer.encode(text, not chat, engine)
        # A trace's tokens are cut after the step that makes them as many as were expected.
        if chat and _starts_with(engine, other):
            return "the engine has the bare text, without the chat template"
        if not chat and len(engine) > 2 and _starts_with(other, engine):
            return "the engine has put the text into the chat template; if that is meant, add --chat"
    return None


def explain(tokenizer: Tokenizer, text: bytes, chat: bool, engine: list[int], at: int) -> str:
    """It quotes no text, and writes a token as "token 17", which a report for posting leaves out."""
    expected = tokenizer.encode(text, chat, engine)
    ours, theirs = expected[at:], engine[at:]
    if not theirs:
        return f"the engine's tokens end after {at} of the prompt's {len(expected)}"
    if not ours:
        return f"the engine adds {_name(tokenizer, theirs[0])} after the prompt"
    if by_template := _by_template(tokenizer, text, chat, engine):
        return by_template
    due, given = _name(tokenizer, ours[0]), _name(tokenizer, theirs[0])
    where = "at the start" if at == 0 else f"at position {at}"
    if _starts_with(theirs, ours[1:]):
        return f"the engine lacks {due} {where}"
    if _starts_with(ours, theirs[1:]) and len(theirs) >= len(ours):
        return (
            f"the engine has {given} twice"
            if at > 0 and engine[at - 1] == theirs[0]
            else f"the engine adds {given} {where}"
        )

    our_text, their_text = tokenizer.decode(ours), tokenizer.decode(theirs)
    shared = min(len(our_text), len(their_text))
    if tokenizer.is_special(ours[0]) and their_text.startswith(tokenizer.decode(ours[:1])):
        return f"the engine has split {due} as if it were plain text"
    if shared > 0 and our_text[:shared] == their_text[:shared]:
        return f"the engine splits the same text in another way: it has {given} for {due}"
    if (
        their_text.startswith(" ") != our_text.startswith(" ")
        and their_text.lstrip()[:8] == our_text.lstrip()[:8]
    ):
        return f"the engine {'adds' if their_text.startswith(' ') else 'lacks'} a space {where}"
    return f"the engine has another text: {given} for {due}"


def pieces(tokenizer: Tokenizer, expected: list[int], engine: list[int], at: int) -> str:
    def piece(token: int) -> str:
        text = tokenizer.decode([token])
        # A token may be only some bytes of a character.
        return f"#{token}" if not text or "\N{REPLACEMENT CHARACTER}" in text else repr(text)

    def side(tokens: list[int]) -> str:
        shown = [piece(token) for token in tokens[at : at + _SHOWN]]
        return " ".join(shown + ["..."] * (len(tokens) > at + _SHOWN)) or "nothing"

    return f"from there the tokenizer has {side(expected)}, and the engine {side(engine)}"
