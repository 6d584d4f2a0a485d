"""One pass over a console log. Lines are looked at only where a record may start, or while one is open."""

import io
import re
import string
from collections.abc import Iterator, Sequence
from itertools import chain, compress, count

from rlqual.launchlogs import command, nemo, printed_config, skyrl, slime, trl, verl
from rlqual.launchlogs.ledger import MOST_LAUNCHES, Ledger, RayStart, Record
from rlqual.launchlogs.stream import DRIVER, LONGEST_LINE, Writer, clean, split_by_writer

_KEPT = string.ascii_uppercase + "ghmpvyz" + "-:.{'\"=|_()\\" + "\x1b\n"
_DROPPED = bytes(set(range(256)) - set(_KEPT.encode()))
_COLOUR = b"\x1bm"
_NOT_FORWARDED = re.compile(rb"\n(?!\([^()=\n]*+(?<=p)=)[^\n]*+")  # by "(NAME pid="

_Cues = dict[bytes | re.Pattern[bytes], list[int]]  # each sketched, with the positions of its records

_LARGEST_BLOCK = 4 << 20
_BANNERS = ("Started a local Ray instance", "Connected to Ray cluster")
_TIME = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d[.,]\d+")


def sketch(raw: bytes) -> bytes:
    return raw.translate(None, _DROPPED)


class Sieve:
    """Finds the few lines of a log that may start a record, without decoding or cleaning the others.

    It searches a sketch of the text: only its capitals, its rarer letters and some punctuation. The sketch is a fifth
    as long, stray bytes leave no trace in it, and lines that differ only in their numbers look alike and are searched
    once. A line that holds a cue has the cue's sketch in its own, so none is missed.
    """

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

    def find(start: int) -> int:
        if isinstance(cue, bytes):
            return text.find(cue, start)
        hit = cue.search(text, start)
        return hit.start() if hit else -1

    end = 0
    while (at := find(end)) >= 0:
        end = text.find(b"\n", at + 1)
        yield text[text.rfind(b"\n", 0, at + 1) + 1 : end]


def _banner(ledger: Ledger, writer: Writer, line: int, found: re.Match[str]) -> None:
    if len(ledger.preludes.starts) < 10 * MOST_LAUNCHES:
        time = _TIME.search(found.string)
        ledger.preludes.starts.append(RayStart(line, time[0] if time else None))


_RECORDS = [
    *chain.from_iterable(each.RECORDS for each in (verl, skyrl, slime, nemo, trl, printed_config, command)),
    Record(_BANNERS, re.compile("|".join(_BANNERS)), _banner, driver_only=True),
]
_SIEVE = Sieve(_RECORDS)


class Scanner:
    def __init__(self, path: str) -> None:
        self.ledger = Ledger(path)
        self._templates = verl.Templates(self.ledger)
        self._line = 1  # the number of the next line
        self._inside_line = False

    def feed(self, raw: bytes) -> None:
        blocks, first = self.ledger.blocks, self._line
        ends, candidates = _SIEVE.sift(raw)
        self._line += ends
        self._inside_line = not raw.endswith(b"\n")
        if self._inside_line and len(raw) < LONGEST_LINE:
            self.ledger.unfinished_line = self._line
        if not candidates and not blocks:
            return
        rows, at = io.BytesIO(raw).readlines(), 0  # several times quicker than `split`
        for row, records in candidates:
            if blocks:
                self._continue_blocks(rows, first, at, row)
            if blocks or records[0] is not verl.STEP or not self._templates.read(rows[row], first + row):
                self._read_line(rows[row], first + row, records)
            at = row + 1
        self._continue_blocks(rows, first, at, len(rows))

    @property
    def last_line(self) -> int:
        return max(1, self._line - (not self._inside_line))

    def _continue_blocks(self, rows: list[bytes], first: int, start: int, end: int) -> None:
        blocks = self.ledger.blocks
        for row in range(start, end):
            if not blocks:
                return
            for block in blocks.values():
                if block.sign in rows[row]:
                    self._read_line(rows[row], first + row, ())
                    if (first + row) % 64 == 0:
                        self._give_up_on_stale_blocks(first + row)
                    break

    def _read_line(self, raw: bytes, line: int, records: Sequence[Record]) -> None:
        ledger = self.ledger
        for writer, piece in split_by_writer(clean(raw).removesuffix("\n")):
            if block := ledger.blocks.get(writer):
                taken = block.take(line, piece)
                if taken:
                    block.size += len(piece) + 100
                if block.done or block.size > _LARGEST_BLOCK:
                    ledger.close(writer)
                if taken:
                    continue
            for record in records:
                if (writer == DRIVER or not record.driver_only) and (found := record.pattern.search(piece)):
                    record.read(ledger, writer, line, found)
                    break

    def _give_up_on_stale_blocks(self, line: int) -> None:
        for writer, block in list(self.ledger.blocks.items()):
            if block.is_stale(line):
                self.ledger.close(writer)
