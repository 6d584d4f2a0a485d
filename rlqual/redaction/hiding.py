"""Keeps secrets from the environment and the command line out of what a run saves."""

import hashlib
import json
import os
import re
import shlex
import sys
from collections.abc import Iterable, Iterator, Sequence
from urllib.parse import quote, quote_plus

HIDDEN = "[redacted]"

_SHORTEST = 6  # a shorter value would match ordinary text
_SHORTEST_LINE = 20  # of a secret that has several
_SECRET_VARIABLE = re.compile(
    r"(?i)(token|key|pass|pwd|auth|pat|dsn)(?![a-z])|secret|passw|passphrase|credential|cookie|webhook"
)
_SECRET_NAME = (
    r"(?<![a-z])(?:(?<![be]os.)(?<!pad.)(?<!unk.)(?<!stop.)(?:hf|hub|api|auth|access)?token"
    r"|(?:api|access|secret|private|license|wandb).?key|webhook(?:.?url)?"
    r"|secret|password|passwd|passphrase|credentials?|auth|authorization|cookie|dsn)"
)
_SECRET_OPTION = re.compile(rf"(?i:[-+]*([\w.-]*{_SECRET_NAME}|key))|[A-Z\d_]+_(KEY|PASS|PWD|PAT)")
_SETTING = re.compile(r"(?i)true|false|none|null|[\d.]{1,5}|\[redacted.*")
_SPECIAL_TOKEN = re.compile(r"<.*>|\[[A-Z]+\]")
_IN_TEXT = re.compile(
    r"(?<=://)[^/\s'\"]{1,500}(?=@)"
    r"|\b(?:hf_|sk-|gh[pousr]_|github_pat_|glpat-|xox[abp]-)(?=[\w-]*[A-Z0-9])[\w-]{16,}"
    r"|(?<=[Bb]earer )[\w.~+/=-]{8,}"
)
# After a colon, a bare `token` is as likely a model's, so its value must be in quotes.
_ASSIGNED = re.compile(
    rf"(?i)(?P<name>{_SECRET_NAME}|[?&](?:key|sig))(?:=['\"]?|['\"]? ?[:=] ?['\"]|(?<!token): )"
    rf"(?:(?:bearer|basic|token) )?(?P<value>[^\s&'\",]{{{_SHORTEST},}})"
)


def redact(text: str, command: Sequence[str] = ()) -> str:
    """Hides what looks like a key, and the secrets of the environment, of `command` and of this process's own."""
    named, opaque = _from_environment()
    return _hide(text, [*named, *opaque, *_from_command(command), *_from_command(sys.orig_argv)])


def is_secret(name: str, value: str) -> bool:
    """Whether the value of this variable, option or setting is a secret, or holds one as a URL may."""
    return _is_secret(name, value) or _hide(value, []) != value


def redact_by_form(text: str) -> str:
    """Hides only credentials in URLs and keys of a well-known form, so the result does not depend on who asks."""
    return _IN_TEXT.sub(HIDDEN, text)


def redact_command(command: Sequence[str]) -> list[str]:
    """A command line that is fit to save, and to compare with another.

    A value that only looks random may as well be a commit's hash, so it leaves a digest by which a change shows.
    """
    named, opaque = _from_environment()
    secrets = {*named, *_from_command(command)}
    shown = []
    for previous, word in zip(["", *command], command, strict=False):
        secret = _option_value(previous, word)
        word = word.removesuffix(secret) + HIDDEN if secret else _hide(word, secrets)
        for value in sorted(opaque, key=len, reverse=True):
            word = word.replace(value, f"[redacted:{hashlib.sha256(value.encode()).hexdigest()[:12]}]")
        shown.append(word)
    return shown


def _hide(text: str, secrets: Iterable[str]) -> str:
    spellings = {spelling for secret in secrets for spelling in _spellings(secret)}
    for spelling in sorted(spellings, key=lambda each: (-len(each), each)):
        text = text.replace(spelling, HIDDEN)

    def without_value(found: re.Match[str]) -> str:
        return found[0] if _is_setting(found["name"], found["value"]) else found[0][: -len(found["value"])] + HIDDEN

    return _ASSIGNED.sub(without_value, redact_by_form(text))


def _spellings(secret: str) -> list[str]:
    """As a traceback, a JSON body or a URL would show it."""
    secret = secret.strip()
    if len(secret) < _SHORTEST:
        return []
    lines = [line.strip() for line in secret.splitlines() if len(line.strip()) >= _SHORTEST_LINE]
    encoded = secret.encode(errors="replace")
    return [secret, repr(secret)[1:-1], json.dumps(secret)[1:-1], quote(encoded, ""), quote_plus(encoded), *lines]


def _from_environment() -> tuple[list[str], list[str]]:
    """The values that are secret by their variable's name, and those that may be so by their form."""
    variables = {name: value for name, value in os.environ.items() if name not in ("PWD", "OLDPWD")}
    named = [value for name, value in variables.items() if _SECRET_VARIABLE.search(name)]
    return named, [value.strip() for value in variables.values() if _looks_random(value.strip())]


def _looks_random(value: str) -> bool:
    """A name such as `Org/Model2-135M-Instruct` has short parts, which do not mix digits and letters."""
    if not re.fullmatch(r"(?a)(?=.*\d)(?=.*[A-Za-z])[\w+=][\w+=/-]{19,}", value):
        return False
    parts = re.findall(r"[A-Za-z\d]{8,}", value)
    return any(len(part) >= 16 or re.search(r"\d[A-Za-z]+\d", part) for part in parts)


def _from_command(command: Sequence[str]) -> Iterator[str]:
    for previous, word in zip(["", *command], command, strict=False):
        yield _option_value(previous, word)
        yield from (found["value"] for found in _ASSIGNED.finditer(word) if not _is_setting(*found.group(1, 2)))
        if len(inner := _words(word)) > 1:  # as after `bash -c`
            yield from _from_command(inner)


def _words(line: str) -> list[str]:
    lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    try:
        return list(lexer)
    except ValueError:
        return line.split()


def _option_value(previous: str, word: str) -> str:
    """The secret in `--name word` or in the word `name=value`, if there is one."""
    name, _, value = word.partition("=")
    if previous.startswith("-") and not word.startswith("--") and _is_secret(previous, word):
        return word
    is_shell_line = re.fullmatch(r"-[a-z]*c", previous) and " " in value  # which goes on after the secret
    return value if _is_secret(name, value) and not is_shell_line else ""


def _is_secret(name: str, value: str) -> bool:
    if _SECRET_OPTION.fullmatch(name):
        return not _is_setting(name, value)
    return bool(re.fullmatch(r"(?i)[\w.+-]*key", name)) and _looks_random(value)  # `--reward-key` names a field


def _is_setting(name: str, value: str) -> bool:
    """`--max_token 512` and `--end_token </think>` change training, so a receipt must keep them."""
    return bool(_SETTING.fullmatch(value) or (name.lower().endswith("token") and _SPECIAL_TOKEN.fullmatch(value)))
