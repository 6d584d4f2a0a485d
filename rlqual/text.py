"""Text from users and models, made fit to show."""

import difflib
import re
from collections.abc import Iterable

# Control codes but for newline and tab, bidirectional overrides, lone surrogates, and non-characters.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """Spells out whatever a terminal would obey rather than show."""
    return _UNPRINTABLE.sub(lambda found: found.group().encode("unicode_escape").decode(), text)


def suggest(name: str, known: Iterable[str]) -> str:
    """' Did you mean ...?' for the nearest known name, or '' if none is near."""
    nearest = difflib.get_close_matches(name.lower(), list(known), n=1, cutoff=0.5)
    return f" Did you mean `{nearest[0]}`?" if nearest else ""
