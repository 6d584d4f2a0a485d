"""One pass over a console log. Lines are looked at only where a record may start, or while one is open."""

import re
from collections.abc import Iterator

from rlqual.launchlogs import command, nemo, printed_config, skyrl, slime, trl, verl
from rlqual.launchlogs.ledger import MOST_LAUNCHES, Ledger
from rlqual.launchlogs.model import Launch
from rlqual.launchlogs.preludes import RayStart
from rlqual.launchlogs.records import Record
from rlqual.launchlogs.stream import LONGEST_LINE
from rlqual.launchlogs.writers import Writer, split_by_writer

_LARGEST_BLOCK = 4 << 20
_TIME = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d[.,]\d+")


def _banner(ledger: Ledger, writer: Writer, line: int, found: re.Match[str]) -> None:
    if writer.pid is None and len(ledger.preludes.starts) < 10 * MOST_LAUNCHES:
        time = _TIME.search(found.string)
        ledger.preludes.starts.append(RayStart(line, time[0] if time else None))


_RECORDS = [
    *(record for module in (verl, skyrl, slime, nemo, trl, printed_config, command) for record in module.RECORDS),
    Record("Started a local Ray instance", re.compile("Started a local Ray instance"), _banner),
    Record("Connected to Ray cluster", re.compile("Connected to Ray cluster"), _banner),
]
_BY_CUE = {record.cue: [other for other in _RECORDS if other.cue == record.cue] for record in _RECORDS}


class Scanner:
    def __init__(self, path: str) -> None:
        self.ledger = Ledger(path)
        self._line = 1  # the number of the next line
        self._inside_line = False

    def feed(self, text: str) -> None:
        blocks = self.ledger.blocks
        self._inside_line = not text.endswith("\n")
        if self._inside_line and len(text) < LONGEST_LINE:
            self.ledger.unfinished_line = self._line + text.count("\n")
        candidates: dict[int, list[Record]] = {}
        for cue, records in _BY_CUE.items():
            for start in _lines_with(cue, text):
                candidates.setdefault(start, []).extend(records)
        at, line = 0, self._line
        for start in [*sorted(candidates), len(text)]:
            while blocks and at < start and self._reads_every_line():
                at, line = self._read_line(text, at, line, []), line + 1
                if line % 64 == 0:
                    self._give_up_on_stale_blocks(line)
            if start < len(text):
                line += text.count("\n", at, start)
                at, line = self._read_line(text, start, line, candidates[start]), line + 1
        self._line = line + text.count("\n", at) - (at > len(text))  # unless the last line read has no end

    def finish(self) -> list[Launch]:
        return self.ledger.finish(self.last_line)

    @property
    def last_line(self) -> int:
        return max(1, self._line - (not self._inside_line))

    def _reads_every_line(self) -> bool:
        return not all(block.by_cue for block in self.ledger.blocks.values())

    def _read_line(self, text: str, start: int, line: int, records: list[Record]) -> int:
        ledger = self.ledger
        end = text.find("\n", start)
        end = len(text) if end < 0 else end
        for writer, piece in split_by_writer(text[start:end]):
            if block := ledger.blocks.get(writer):
                taken = block.take(line, piece)
                block.size += len(piece) + 100 if taken else 0
                if block.done or block.size > _LARGEST_BLOCK:
                    ledger.close(writer)
                if taken:
                    continue
            for record in records:
                if found := record.pattern.search(piece):
                    record.read(ledger, writer, line, found)
                    break
        return end + 1

    def _give_up_on_stale_blocks(self, line: int) -> None:
        for writer, block in list(self.ledger.blocks.items()):
            if block.is_stale(line):
                self.ledger.close(writer)


def _lines_with(cue: str | re.Pattern[str], text: str) -> Iterator[int]:
    """Where each starts."""
    end = 0
    while end >= 0:
        at = text.find(cue, end) if isinstance(cue, str) else found.start() if (found := cue.search(text, end)) else -1
        if at < 0:
            return
        yield text.rfind("\n", 0, at) + 1
        end = text.find("\n", at)
