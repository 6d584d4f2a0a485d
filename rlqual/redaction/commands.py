"""Whether a command is the one that was saved with its secrets hidden."""

import hashlib
import os
import re
from collections.abc import Sequence

from rlqual.redaction.redactor import HIDDEN, redact_command
from rlqual.redaction.seals import Match

_GAP = re.compile(r"\[redacted(?::([0-9a-f]{12}))?\]")  # the first receipts hold a digest of some values
# What those receipts hid although it is no secret.
_ONCE_HIDDEN = re.compile(r"(?:hf_|sk-|gh[pousr]_)[\w-]{16,}")
_ONCE_HIDING = re.compile(r"(?i)(?:token|key|pass|pwd|pat|secret|password|auth|bearer)(?:$|['\"]? ?[:= ])")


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
