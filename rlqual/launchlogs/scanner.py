"""One pass over a console log. Lines are looked at only where a record may start, or while one is open."""

import io
import re
from collections.abc import Sequence

from rlqual.launchlogs import command, nemo, printed_config, shell, skyrl, slime, trl, verl
from rlqual.launchlogs.ledger import MOST_LAUNCHES, Ledger
from rlqual.launchlogs.model import Launch
from rlqual.launchlogs.preludes import RayStart
from rlqual.launchlogs.records import Record
from rlqual.launchlogs.sieve import Sieve
from rlqual.launchlogs.stream import LONGEST_LINE, clean
from rlqual.launchlogs.templates import Templates
from rlqual.launchlogs.writers import DRIVER, Writer, split_by_writer

_LARGEST_BLOCK = 4 << 20
_BANNERS = ("Started a local Ray instance", "Connected to Ray cluster")
_TIME = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d[.,]\d+")


def _banner(ledger: Ledger, writer: Writer, line: int, found: re.Match[str]) -> None:
    if len(ledger.preludes.starts) < 10 * MOST_LAUNCHES:
        time = _TIME.search(found.string)
        ledger.preludes.starts.append(RayStart(line, time[0] if time else None))


_RECORDS = [
    *(
        record
        for module in (verl, skyrl, slime, nemo, trl, printed_config, command, shell)
        for record in module.RECORDS
    ),
    Record(_BANNERS, re.compile("|".join(_BANNERS)), _banner, driver_only=True),
]
_SIEVE = Sieve(_RECORDS)


class Scanner:
    def __init__(self, path: str) -> None:
        self.ledger = Ledger(path)
        self._templates = Templates(self.ledger)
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

    def finish(self) -> list[Launch]:
        return self.ledger.finish(self.last_line)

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
                block.size += len(piece) + 100 if taken else 0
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
