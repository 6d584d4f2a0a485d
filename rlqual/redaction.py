"""Keeps secrets from the environment and the command line out of what a run saves."""

import os
import re
from collections.abc import Sequence

HIDDEN = "[redacted]"

_SECRET_VARIABLE = re.compile(
    r"(?i)(token|key|pass|pwd|auth|pat|dsn)(?![a-z])|secret|passw|passphrase|credential|cookie|webhook"
)
_SECRET_NAME = (
    r"(?<![a-z])(?:(?<![be]os.)(?<!pad.)(?<!unk.)(?<!stop.)token|(?:api|access|secret|private|license|wandb).?key"
    r"|secret|password|passwd|passphrase|credentials?|authorization)"
)
_SECRET_OPTION = re.compile(rf"(?i)[-+]*([\w.-]*{_SECRET_NAME}|key)")
_OPAQUE = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w+=][\w+=/-]{19,}")  # a credential, whatever its variable is called
_IN_TEXT = re.compile(
    r"(?<=://)[^/\s@]{1,500}(?=@)"
    r"|\b(?:hf_|sk-|gh[pousr]_|github_pat_|glpat-|xox[abp]-)(?=[\w-]*[A-Z0-9])[\w-]{16,}"
    r"|(?<=[Bb]earer )[\w.~+/=-]{8,}"
)
_ASSIGNED = re.compile(rf"(?i)((?:{_SECRET_NAME}|[?&](?:key|sig))=)[^\s&'\",]{{6,}}")
_SHORTEST = 6  # a shorter value would match ordinary text


def redact(text: str, command: Sequence[str] = ()) -> str:
    """Hides the values of secret environment variables and of `command`'s secret options, and what looks like a key."""
    known = {*_from_environment(), *_from_command(command)}
    for secret in sorted(known, key=len, reverse=True):
        if len(secret) >= _SHORTEST:
            text = text.replace(secret, HIDDEN).replace(repr(secret)[1:-1], HIDDEN)
    return _ASSIGNED.sub(rf"\1{HIDDEN}", _IN_TEXT.sub(HIDDEN, text))


def redact_command(command: Sequence[str]) -> list[str]:
    """A command line that is fit to save."""
    shown = []
    for previous, word in zip(["", *command], command, strict=False):
        secret = _option_value(previous, word)
        shown.append(word.removesuffix(secret) + HIDDEN if secret else redact(word, command))
    return shown


def _from_environment() -> list[str]:
    return [
        value
        for name, value in os.environ.items()
        if (_SECRET_VARIABLE.search(name) and name not in ("PWD", "OLDPWD")) or _OPAQUE.fullmatch(value)
    ]


def _from_command(command: Sequence[str]) -> list[str]:
    return [_option_value(previous, word) for previous, word in zip(["", *command], command, strict=False)]


def _option_value(previous: str, word: str) -> str:
    if previous.startswith("-") and _SECRET_OPTION.fullmatch(previous) and not word.startswith("--"):
        return word
    name, _, value = word.partition("=")
    return value if _SECRET_OPTION.fullmatch(name) else ""
