"""Whether a command is the one that was saved with its secrets hidden."""

import hashlib
import os
import re
from collections.abc import Sequence

from rlqual.redaction.hiding import redact_command
from rlqual.redaction.sealing import Match

_GAP = re.compile(r"\[redacted(?::([0-9a-f]{12}))?\]")  # the first receipts hold a digest of some values
# What those receipts hid although it is no secret.
_ONCE_HIDDEN = re.compile(r"(?:hf_|sk-|gh[pousr]_)[\w-]{16,}")
_ONCE_HIDING = re.compile(r"(?i)(?:token|key|pass|pwd|secret|password|auth|bearer)(?:$|['\"]? ?[:= ])")


def match_command(saved: Sequence[str], command: Sequence[str]) -> Match:
    """Unknown if the two agree in all that `saved` shows, and it hides something: only a seal can tell then."""
    if len(saved) != len(command):
        return Match.DIFFERENT
    found = set(map(_match_word, saved, command, redact_command(command), ["", *saved]))
    return next((match for match in (Match.DIFFERENT, Match.UNKNOWN) if match in found), Match.EQUAL)


def _match_word(saved: str, word: str, shown: str, previous: str) -> Match:
    if saved == word and not _GAP.search(saved):
        return Match.EQUAL
    if saved == shown:
        return Match.UNKNOWN
    pieces = _GAP.split(saved)
    filled = re.fullmatch("(.+?)".join(map(re.escape, pieces[::2])), word, re.DOTALL)
    if not filled:
        return Match.DIFFERENT
    match = Match.EQUAL
    for digest, value in zip(pieces[1::2], filled.groups(), strict=True):
        if digest:
            if not hashlib.sha256(os.fsencode(value)).hexdigest().startswith(digest):
                return Match.DIFFERENT
        elif _could_be_hidden(value, shown, previous, saved):
            match = Match.UNKNOWN
        else:
            return Match.DIFFERENT
    return match


def _could_be_hidden(value: str, shown: str, *context: str) -> bool:
    is_variable = value in map(str.strip, os.environ.values())
    was_hidden = _ONCE_HIDDEN.fullmatch(value) or any(map(_ONCE_HIDING.search, context))
    return value not in shown or is_variable or bool(was_hidden)
