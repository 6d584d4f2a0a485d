"""Finds the few lines of a log that may start a record, without decoding or cleaning the others.

It searches a sketch of the text: only its capitals, its rarer letters and some punctuation. The sketch is a fifth as
long, stray bytes leave no trace in it, and lines that differ only in their numbers look alike and are searched once.
A line that holds a cue has the cue's sketch in its own, so none is missed.
"""

import re
import string
from collections.abc import Iterator, Sequence
from itertools import compress, count

from rlqual.launchlogs.records import Record

_KEPT = string.ascii_uppercase + "ghmpvyz" + "-:.{'\"=|_()\\" + "\x1b\n"
_DROPPED = bytes(set(range(256)) - set(_KEPT.encode()))
_COLOUR = b"\x1bm"
_NOT_FORWARDED = re.compile(rb"\n(?!\([^()=\n]*+(?<=p)=)[^\n]*+")  # by "(NAME pid="

_Cues = dict[bytes | re.Pattern[bytes], list[int]]  # each sketched, with the positions of its records


def sketch(raw: bytes) -> bytes:
    return raw.translate(None, _DROPPED)


class Sieve:
    def __init__(self, records: Sequence[Record]) -> None:
        self._records = records
        self._anyones: _Cues = {}
        self._drivers: _Cues = {}
        for index, record in enumerate(records):
            cues = self._drivers if record.driver_only else self._anyones
            for cue in record.cues:
                cues.setdefault(sketch(cue.encode()) if isinstance(cue, str) else cue, []).append(index)
            cues.setdefault(b"\x1b", []).append(index)  # an escape that is no colour may stand inside a cue

    def sift(self, raw: bytes) -> tuple[int, list[tuple[int, list[Record]]]]:
        """The number of line ends; and each line, counted from 0, with the records that it may start."""
        sketches = sketch(raw).replace(_COLOUR, b"").split(b"\n")
        text = b"\n".join([b"", *set(sketches), b""])
        drivers = b"".join([*_NOT_FORWARDED.findall(text), b"\n"]) if b"p=" in text else text
        hits: dict[bytes, set[int]] = {}
        for cues, among in ((self._anyones, text), (self._drivers, drivers)):
            for cue, indices in cues.items():
                for line in _lines_with(cue, among):
                    hits.setdefault(line, set()).update(indices)
        found = {line: [self._records[index] for index in sorted(indices)] for line, indices in hits.items()}
        rows = compress(count(), map(found.__contains__, sketches)) if found else ()
        return len(sketches) - 1, [(row, found[sketches[row]]) for row in rows]


def _lines_with(cue: bytes | re.Pattern[bytes], text: bytes) -> Iterator[bytes]:
    """The text starts and ends with a newline, so that a cue may."""
    end = 0
    while True:
        at = text.find(cue, end) if isinstance(cue, bytes) else hit.start() if (hit := cue.search(text, end)) else -1
        if at < 0:
            return
        end = text.find(b"\n", at + 1)
        yield text[text.rfind(b"\n", 0, at + 1) + 1 : end]
