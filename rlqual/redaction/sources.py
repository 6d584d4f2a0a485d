"""Where secrets are known from, so that they can be hidden wherever they turn up."""

import os
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlqual.redaction.forms import find_secrets, looks_random, names_secret, names_secret_file

_IDENTIFIER = re.compile(r"(?i)(?:^|_)(?:sha\d*|commit|rev|revision|hash|digest|id|name|model)$")
_LARGEST_FILE = 1 << 16


def of_process(command: Sequence[str] = ()) -> Iterator[str]:
    """Those of the environment, of `command` and this process's own, of the key files that they name, and of `.env`."""
    for name, value in os.environ.items():
        if looks_random(value.strip()) and not _IDENTIFIER.search(name):
            yield value
    for name, value in [*os.environ.items(), *_arguments(command), *_arguments(sys.orig_argv)]:
        content = _read(value).strip() if names_secret_file(name, value) else ""
        is_key_file = content or value.endswith((".key", ".pem", ".pub"))  # whose path an error must be able to name
        yield from of_setting("" if is_key_file else name, value)
        if content:
            yield from of_setting("", content) if "\n" in content or content.startswith("{") else [content]
    yield from of_setting("", _read(".env"))


def of_setting(name: str, value: Any) -> Iterator[str]:
    """Those in a value, or anywhere in its lists and mappings."""
    if isinstance(value, dict | list | tuple | set | frozenset):
        for inner, item in members(name, value):
            yield from of_setting(inner, item)
    elif (text := as_text(value)) is not None:
        yield from [text] if names_secret(name, text) else (text[start:end] for start, end in find_secrets(text))


def members(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The items of a list or a mapping, each with the name that it goes by."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield f"{name}.{value.get('name', key) if key == 'value' else key}", item
        return
    previous = None
    for item in value:
        is_named = isinstance(previous, str) and re.fullmatch(r"[\w.-]+" if len(value) == 2 else r"--[\w.-]+", previous)
        yield f"{name}.{previous}" if is_named and names_secret(str(previous), as_text(item) or "") else name, item
        previous = item


def as_text(value: Any) -> str | None:
    """None for what cannot be a secret. A password of digits is read as a number."""
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return str(value) if isinstance(value, str) or (type(value) is int and 0 <= value < 10**100) else None


def argument(previous: str, word: str) -> tuple[str, str]:
    """The name and the value in `--name word` or in the word `name=value`; no name if it is neither."""
    if re.fullmatch(r"-[\w.-]+", previous) and not word.startswith("--") and names_secret_file(previous, word):
        return previous, word
    name, equals, value = word.partition("=")
    is_shell_line = re.fullmatch(r"-[a-z]*c", previous) and " " in value  # which goes on after the secret
    if equals and re.fullmatch(r"[\w.+-]+", name) and not is_shell_line:
        return name, value
    return ("password", word) if previous in ("-u", "--user") and re.fullmatch(r"[\w.@-]+:\S+", word) else ("", word)


def _arguments(command: Sequence[str]) -> Iterator[tuple[str, str]]:
    for previous, word in zip(["", *command], command, strict=False):
        yield argument(previous, word)
        if len(inner := _words(word)) > 1:  # as after `bash -c`
            yield from _arguments(inner)


def _words(line: str) -> list[str]:
    lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    try:
        return list(lexer)
    except ValueError:
        return line.split()


def _read(name: str) -> str:
    with suppress(OSError, ValueError, RuntimeError):
        file = Path(name).expanduser()
        if file.is_file() and file.stat().st_size <= _LARGEST_FILE:
            return file.read_text("utf-8-sig")
    return ""
