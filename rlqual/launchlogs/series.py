"""Step metrics, kept on disk once there are too many for memory."""

import marshal
import os
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from typing import IO, NamedTuple

_VALUES_IN_MEMORY = 200_000
_MERGE_WINDOW = 8  # asynchronous trainers print the parts of a step a few steps apart

_Numbers = tuple[float, ...] | bytes  # or their text, with a space between each two
_Row = tuple[int, int, tuple[str, ...], _Numbers]


class Step(NamedTuple):
    number: int
    line: int
    names: tuple[str, ...]
    numbers: _Numbers

    @property
    def values(self) -> tuple[float, ...]:
        return tuple(map(float, self.numbers.split())) if isinstance(self.numbers, bytes) else self.numbers

    @property
    def metrics(self) -> dict[str, float]:
        return dict(zip(self.names, self.values, strict=True))


def columns(steps: Sequence[Step], indices: Sequence[int]) -> list[list[float]]:
    """Some of the values of steps that have the same names. The others are not parsed."""
    last = max(indices, default=0)
    rows = [numbers.split(b" ", last + 1) if isinstance(numbers, bytes) else numbers for _, _, _, numbers in steps]
    return [[float(row[index]) for row in rows] for index in indices]


class Spool:
    """The memory budget and the temporary file that the series of one log share."""

    def __init__(self) -> None:
        self.held = 0
        self.holders: list[Series] = []
        self._file: IO[bytes] | None = None

    def write(self, rows: list[_Row]) -> tuple[int, int]:
        if self._file is None:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as the series do
            weakref.finalize(self, self._file.close)
        return self._file.seek(0, os.SEEK_END), self._file.write(marshal.dumps(rows))

    def read(self, offset: int, size: int) -> list[_Row]:
        assert self._file is not None
        self._file.seek(offset)
        rows: list[_Row] = marshal.loads(self._file.read(size))
        return rows


class Series:
    """Steps in file order. Lines that add metrics to one step are joined; a step that is printed again is not."""

    def __init__(self, spool: Spool | None = None) -> None:
        self.added = 0
        self._spool = spool or Spool()
        self._batches: list[tuple[int, int]] = []
        self._rows: list[_Row] = []
        self._names: tuple[str, ...] = ()
        self._latest: tuple[str | None, int, object] = None, -1, None

    def is_echo(self, place: str | None, number: int, metrics: object) -> bool:
        """Miles prints each step from two places in its source. A restart prints it again from the same one."""
        first_place, *first = self._latest
        if place != first_place and number == first[0] and repr(metrics) == repr(first[1]):  # NaN equals itself so
            return True
        self._latest = place, number, metrics
        return False

    def add(self, number: int, line: int, names: tuple[str, ...], values: _Numbers) -> None:
        self.added += 1
        spool = self._spool
        if names is not self._names and names != self._names:  # otherwise rows share one tuple, in memory and on disk
            self._names = names
            spool.held += 2 * len(names)
        if not self._rows:
            spool.holders.append(self)
        self._rows.append((number, line, self._names, values))
        spool.held += len(names) + 4
        if spool.held > _VALUES_IN_MEMORY:
            for series in spool.holders:
                series._batches.append(spool.write(series._rows))
                series._rows = []
            spool.held, spool.holders = 0, []

    def __bool__(self) -> bool:
        return self.added > 0

    def __iter__(self) -> Iterator[Step]:
        recent: dict[int, Step] = {}
        for step in map(Step._make, self._printed()):
            if earlier := recent.get(step.number):
                if joined := _join(earlier, step):
                    recent[step.number] = joined
                    continue
                yield from recent.values()
                recent.clear()
            recent[step.number] = step
            if len(recent) > _MERGE_WINDOW:
                yield recent.pop(next(iter(recent)))
        yield from recent.values()

    def _printed(self) -> Iterator[_Row]:
        for batch in self._batches:
            yield from self._spool.read(*batch)
        yield from self._rows


def _join(earlier: Step, later: Step) -> Step | None:
    if earlier.names == later.names or len(earlier.names) > 10_000:
        return None
    old, new = earlier.metrics, later.metrics
    if new.keys() <= old.keys() or any(old[name] != new[name] for name in old.keys() & new.keys()):
        return None
    old.update(new)
    return Step(earlier.number, earlier.line, tuple(old), tuple(old.values()))
