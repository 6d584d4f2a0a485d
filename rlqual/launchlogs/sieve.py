"""Finds the few lines of a log that may start a record, without decoding or cleaning the others.

It searches a sketch of the text: only its capitals, its rarer letters and some punctuation. The sketch is a fifth as
long, stray bytes leave no trace in it, and lines that differ only in their numbers look alike and are searched once.
A line that holds a cue has the cue's sketch in its own, so none is missed.
"""

import io
import re
import string
from collections.abc import Iterator, Sequence
from itertools import compress, count

from rlqual.launchlogs.records import Record

_KEPT = string.ascii_uppercase + "ghmpvyz" + "-:.{'\"=|_()" + "\x1b\n"
_DROPPED = bytes(set(range(256)) - set(_KEPT.encode()))
_COLOUR = b"\x1bm"
_FORWARDED = re.compile(rb"\([^()]*p=")  # "(NAME pid="


def sketch(raw: bytes) -> bytes:
    return raw.translate(None, _DROPPED)


def lines_of(raw: bytes) -> list[bytes]:
    """Each with its LF. This is several times quicker than `split`."""
    return io.BytesIO(raw).readlines()


class Sieve:
    def __init__(self, records: Sequence[Record]) -> None:
        self._records = records
        self._by_cue: dict[bytes | re.Pattern[bytes], list[int]] = {}
        for index, record in enumerate(records):
            for cue in record.cues:
                self._by_cue.setdefault(sketch(cue.encode()) if isinstance(cue, str) else cue, []).append(index)

    def sift(self, raw: bytes) -> tuple[int, list[tuple[int, list[Record]]]]:
        """The number of line ends; and each line, counted from 0, with the records that it may start."""
        sketches = lines_of(sketch(raw) + b"\n")
        distinct = list(set(sketches))
        text = b"".join([b"\n", *distinct]).replace(_COLOUR, b"")
        hits: dict[int, set[int]] = {}
        for cue, indices in self._by_cue.items():
            for row in _rows_with(cue, text):
                hits.setdefault(row, set()).update(indices)
        for row in _rows_with(b"\x1b", text):  # any other escape may stand inside a cue
            hits[row] = set(range(len(self._records)))
        found = {}
        for row, hit in hits.items():
            forwarded = _FORWARDED.match(distinct[row].removeprefix(_COLOUR))
            records = (self._records[index] for index in sorted(hit))
            if possible := [record for record in records if not (forwarded and record.driver_only)]:
                found[distinct[row]] = possible
        rows = compress(count(), map(found.__contains__, sketches)) if found else ()
        return len(sketches) - 1, [(row, found[sketches[row]]) for row in rows]


def _rows_with(cue: bytes | re.Pattern[bytes], text: bytes) -> Iterator[int]:
    """The text starts and ends with a newline, so that a cue may."""
    row, end = -1, 0
    while True:
        at = text.find(cue, end) if isinstance(cue, bytes) else hit.start() if (hit := cue.search(text, end)) else -1
        if at < 0:
            return
        row += text.count(b"\n", end, at + 1)
        yield row
        end = text.find(b"\n", at + 1)
