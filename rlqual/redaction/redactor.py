"""Keeps secrets out of text, commands and settings that are shown or saved, and matches a saved command later."""

import base64
import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import quote, quote_plus, unquote

from rlqual.redaction import sources
from rlqual.redaction.forms import find_secrets, names_secret
from rlqual.redaction.seals import Match, seal

HIDDEN = "[redacted]"

_OF_SECRETS = re.compile(r"(?i)(.*\.)?env(\..*)?|\.netrc|.*secret.*|.*credential.*|.*\.(key|pem)")
_SHORTEST_WORD = 3  # a shorter secret is hidden only after its name
_SHORTEST = 6  # a shorter one only as a whole word
SHORTEST_FOUND = 8  # of those that only the text itself gives away, which may be a word of a sentence
_SHORTEST_LINE = 20  # of a secret that has several

_GAP = re.compile(r"\[redacted(?::([0-9a-f]{12}))?\]")  # the first receipts hold a digest of some values
# What those receipts hid although it is no secret.
_ONCE_HIDDEN = re.compile(r"(?:hf_|sk-|gh[pousr]_)[\w-]{16,}")
_ONCE_HIDING = re.compile(r"(?i)(?:token|key|pass|pwd|pat|secret|password|auth|bearer)(?:$|['\"]? ?[:= ])")


class Redactor:
    """Hides what shows as a secret, this process's secrets, and those given."""

    def __init__(self, secrets: Iterable[str] = (), command: Sequence[str] = ()) -> None:
        self._known = _pattern([*secrets, *sources.of_process(command)])

    def text(self, text: str) -> str:
        spans = find_secrets(text)
        found = {text[start:end] for start, end in spans if end - start >= SHORTEST_FOUND}
        for pattern in filter(None, [self._known, _pattern(found)]):
            spans += [each.span() for each in pattern.finditer(text)]
        return _without(text, spans)

    def setting(self, name: str, value: Any) -> Any:
        """A copy of plain data in which each secret is `Hidden`."""
        if type(value) in (dict, list, tuple, set, frozenset):
            items = [self.setting(inner, item) for inner, item in sources.members(name, value)]
            if isinstance(value, dict):
                return dict(zip(map(hide_in_key, value), items, strict=True))
            return type(value)(items)
        if (text := sources.as_text(value)) is None:
            return value
        if names_secret(name, text):
            return Hidden(HIDDEN, value)
        shown = self.text(text) if isinstance(value, str) else text
        return value if shown == text else Hidden(shown, value)


class Hidden(str):
    """Reads as what is shown, and remembers what to compare."""

    real: Any

    def __new__(cls, shown: str, real: Any) -> "Hidden":
        hidden = super().__new__(cls, shown)
        hidden.real = real
        return hidden

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)


def redact(text: str, command: Sequence[str] = ()) -> str:
    """Hides what shows as a secret, and the secrets of the environment, of `command` and of this process's own.

    They are looked up anew, since a key may be loaded or written at any time. For many texts, keep a `Redactor`.
    """
    return Redactor(command=command).text(text)


def redact_command(command: Sequence[str]) -> list[str]:
    """A command line that is fit to save. Two that differ may look alike, so compare by `match_command` and a seal."""
    redactor, shown = Redactor(command=command), []
    for previous, word in zip(["", *command], command, strict=False):
        name, value = sources.argument(previous, word)
        shown.append(word.removesuffix(value) + HIDDEN if names_secret(name, value) else redactor.text(word))
    return shown


def redact_settings(settings: Mapping[str, Any]) -> Any:
    """A secret that one of them names is hidden in the others too."""
    return Redactor(sources.of_setting("", settings)).setting("", settings)


def is_secret(name: str, value: str) -> bool:
    """Whether the value of this variable, option or setting is a secret, or holds one as a URL may."""
    return any(sources.of_setting(name, value))


def without_secrets(file_name: str, content: bytes) -> bytes:
    """What of a small file may be hashed in the open. A lone word may be a password, so nothing of it may."""
    text = content.decode(errors="surrogateescape")
    is_code = file_name.endswith(".py")
    if not is_code and (_OF_SECRETS.fullmatch(file_name) or re.fullmatch(r"\s*[^\s{\[]\S{0,200}\s*", text)):
        return b""
    return _without(text, find_secrets(text)).encode(errors="surrogateescape")


def hide_in_key(key: Any) -> Any:
    """A mapping's key may be a URL with a password. Keys that differ stay apart."""
    if isinstance(key, str) and (spans := find_secrets(key)):
        return f"{_without(key, spans)} ({seal(key)[-8:]})"
    return key


def _without(text: str, spans: list[tuple[int, int]]) -> str:
    pieces, done = [], 0
    for start, end in sorted(spans):
        if start >= done:
            pieces += [text[done:start], HIDDEN]
        done = max(done, end)
    return "".join([*pieces, text[done:]])


def _pattern(secrets: Iterable[str]) -> re.Pattern[str] | None:
    spellings = {spelling for secret in secrets for spelling in _spellings(secret.strip()) if spelling not in HIDDEN}
    choices = [
        re.escape(each) if len(each) >= _SHORTEST else rf"(?<![^\W_]){re.escape(each)}(?![^\W_])"
        for each in sorted(spellings, key=len, reverse=True)
        if len(each) >= _SHORTEST_WORD
    ]
    return re.compile("|".join(choices)) if choices else None


def _spellings(secret: str) -> Iterator[str]:
    """As a traceback, a JSON body, a URL or a header would show it, and its parts that are secret by themselves."""
    encoded = secret.encode(errors="replace")
    yield from (secret, repr(secret)[1:-1], json.dumps(secret)[1:-1], quote(encoded, ""), quote_plus(encoded))
    yield from (line.strip() for line in secret.splitlines() if len(line.strip()) >= _SHORTEST_LINE)
    if len(secret) >= _SHORTEST:
        yield base64.b64encode(encoded).decode().rstrip("=")
    if part := re.fullmatch(r"(?:[\w.@%-]*:(?!//)|(?i:bearer|basic) )(\S+)", secret):
        yield from (part[1], unquote(part[1]))


def match_command(saved: Sequence[str], command: Sequence[str]) -> Match:
    """Unknown if the two agree in all that `saved` shows, and it hides something: only a seal can tell then."""
    if len(saved) != len(command):
        return Match.DIFFERENT
    hidden = {word for was, word in zip(saved, command, strict=True) if was == HIDDEN}
    known = {*map(str.strip, os.environ.values())}
    words = zip(saved, command, redact_command(command), ["", *saved], strict=False)
    found = {_match_word(was, word, shown, previous, known | hidden - {word}) for was, word, shown, previous in words}
    return next((match for match in (Match.DIFFERENT, Match.UNKNOWN) if match in found), Match.EQUAL)


def _match_word(saved: str, word: str, shown: str, previous: str, known: set[str]) -> Match:
    if saved == word and not _GAP.search(saved):
        return Match.EQUAL
    if saved == shown:
        return Match.UNKNOWN
    pieces = _GAP.split(saved)
    filled = re.fullmatch("(.+?)".join(map(re.escape, pieces[::2])), word, re.DOTALL)
    if not filled:
        return Match.DIFFERENT
    match, after_name = Match.EQUAL, _ONCE_HIDING.search(previous) or _ONCE_HIDING.search(saved)
    for digest, value in zip(pieces[1::2], filled.groups(), strict=True):
        if digest:
            if not hashlib.sha256(os.fsencode(value)).hexdigest().startswith(digest):
                return Match.DIFFERENT
        elif value not in shown or value in known or after_name or _ONCE_HIDDEN.fullmatch(value):
            match = Match.UNKNOWN
        else:
            return Match.DIFFERENT
    return match
