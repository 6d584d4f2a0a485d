"""Records from CSV and TSV, whatever the separator, and below any title."""

import csv
import itertools
import re
from collections import Counter, deque
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median_high
from typing import TextIO

from rlqual.errors import InputError
from rlqual.packets.rows import MAX_ROW_CHARACTERS, TOO_LARGE, DoubtfulRow, HeaderScore, Records

_SEPARATORS = ",\t;|"
_HEADER_WITHIN_LINES = 20
_USUAL_FROM_ROWS = 100

_THOUSANDS = re.compile(r"(?<![\d.])\d{1,3},\d{3}(?!\d)")
_NUMBER = re.compile(r"\s*[-+]?\d[\d./]*\s*")


def read_table(file: TextIO, path: Path, header_score: HeaderScore) -> Records:
    previous_limit = csv.field_size_limit(MAX_ROW_CHARACTERS)
    try:
        yield from _read_rows(_lines(file, path), path, header_score)
    finally:
        csv.field_size_limit(previous_limit)


def _lines(file: TextIO, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise InputError(f"{path}, line {number}: {TOO_LARGE}. Shorten or remove it.")
        yield line.removeprefix("\ufeff")


def _read_rows(lines: Iterator[str], path: Path, score: HeaderScore) -> Records:
    head = list(itertools.islice(lines, _HEADER_WITHIN_LINES))
    if not any(line.strip() for line in head):
        return
    above, separator = _find_header(head, score)
    padded = any(cell != cell.strip() for cell in next(csv.reader([head[above]], delimiter=separator)))
    names = _names(head[above], separator)
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise InputError(f"{path}, line {above + 1}: two columns are named `{repeated[0][:40]}`. Rename one.")
    rows = _split(itertools.chain(head[above + 1 :], lines), above + 2, separator, padded, path)
    opening = list(itertools.islice(rows, _USUAL_FROM_ROWS))
    cuts = Cuts(names, separator, score, [cells for _, _, cells in opening if isinstance(cells, list)])
    for line, text, cells in itertools.chain(opening, rows):
        if isinstance(cells, DoubtfulRow):
            yield line, cells
            continue
        if any(cell.strip() for cell in cells[len(names) :]):
            raise InputError(
                f"{path}, line {line}: {len(cells)} cells under {len(names)} column names. "
                f"Put a cell that contains {separator!r} in double quotes."
            )
        if cut := cuts.find(text, cells):
            yield line, DoubtfulRow(f"{cut!r} may be one cell or two. Put the row's cells in double quotes")
            continue
        if padded:
            cells = [cell.strip() for cell in cells]
        if cells[: len(names)] != names:  # files that were joined repeat their header
            yield line, {name: cell for name, cell in itertools.zip_longest(names, cells, fillvalue="") if name}


def _split(
    lines: Iterator[str], line: int, separator: str, padded: bool, path: Path
) -> Iterator[tuple[int, str, list[str] | DoubtfulRow]]:
    """Each row's first line, text and cells."""
    again: deque[str] = deque()
    taken: list[str] = []

    def take() -> str:
        taken.append(again.popleft() if again else next(lines, ""))
        return taken[-1]

    while True:
        try:
            for cells in csv.reader(iter(take, ""), delimiter=separator, skipinitialspace=padded, strict=not padded):
                if len(taken) > 1 and (separator == "\t" or padded) and _each_is_a_row(taken, separator):
                    last = line + len(taken) - 1
                    doubt = f"its quote closes on line {last}, and the lines up to there may be rows or one cell"
                    yield line, "", DoubtfulRow(f"{doubt}. Remove stray quotes, or use JSON Lines")
                else:
                    yield line, "".join(taken), cells
                line += len(taken)
                taken.clear()
            return
        except csv.Error as error:
            if separator != "\t" or not _each_is_a_row(taken[:1], separator):
                problem = TOO_LARGE if "field limit" in str(error) else f"its quotes do not pair up ({error})"
                raise InputError(
                    f"{path}, line {line}: {problem}. Close every quoted cell, and double each quote inside one."
                ) from None
        # Most programs write TSV with no quoting, so these quotes are text.
        yield line, taken[0], taken[0].rstrip("\n").split("\t")
        again.extendleft(reversed(taken[1:]))
        line += 1
        taken.clear()


def _each_is_a_row(lines: list[str], separator: str) -> bool:
    return all(separator in line.strip() and not line.startswith(separator) for line in lines if line.strip())


def _names(line: str, separator: str) -> list[str]:
    names = [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]
    while names and not names[-1]:
        names.pop()
    return names


def _find_header(head: list[str], score: HeaderScore) -> tuple[int, str]:
    """The first line that names the wanted fields best. Failing that, the first with several cells."""

    def merit(candidate: tuple[int, str]) -> tuple[int, int, int, int]:
        index, separator = candidate
        names = [name for name in _names(head[index], separator) if name]
        return score(names), min(len(names), 2), -index, len(names)

    return max(itertools.product(range(len(head)), _SEPARATORS), key=merit)


class Cuts:
    """Finds the rows in which an unquoted separator may have cut a cell in two.

    A cut moves the later cells to the right. If the last column may be empty, no count of cells gives that away.
    """

    def __init__(self, names: list[str], separator: str, score: HeaderScore, opening: list[list[str]]) -> None:
        """The opening rows show how this table is written."""
        self._separator = separator
        scores = [score([name]) for name in names]
        self._prompt = scores.index(max(scores)) if scores else 0
        self._first = next((at for at, each in enumerate(scores) if each), 0)
        self._needed = next(count for count in range(len(names) + 1) if score(names[:count]) == score(names))
        opening = [cells for cells in opening if any(cells)]
        self._narrowest = min(map(len, opening), default=0)
        self._widest = max(len(names), median_high(map(len, opening or [names])))

        def usually(test: Callable[[str], object]) -> list[bool]:
            counts = (sum(bool(test(cells[at])) for cells in opening if cells[at:]) for at in range(len(names)))
            return [2 * count > len(opening) for count in counts]

        self._usually_spaced = usually(lambda cell: cell.startswith(" "))
        self._usually_ended, self._usually_number = usually(_is_ended), usually(_NUMBER.fullmatch)

    def find(self, text: str, cells: list[str]) -> str | None:
        """The text around the first likely cut."""
        filled = max((at + 1 for at, cell in enumerate(cells) if cell.strip()), default=0)
        if filled <= self._needed or self._separator == "\t":
            return None
        wide = len(cells) > self._narrowest
        shifted = len(cells) > self._widest or self._is_shifted(cells[:filled], wide)
        for at in range(self._first + 1, filled):
            before, after = cells[at - 1], cells[at]
            unquoted = before + self._separator in text and f'"{after}' not in text
            if unquoted and (
                (shifted and (at == filled - 1 or not _is_ended(before))) or self._reads_on(before, after, at, wide)
            ):
                return before[-20:] + self._separator + after[:20]
        return None

    def _is_shifted(self, cells: list[str], wide: bool) -> bool:
        """Whether the prompt's end, or an answer, stands further right than it should."""
        answer, last = self._needed - 1, len(cells) - 1
        ends_number = bool(_NUMBER.fullmatch(cells[last]))
        if not _is_ended(cells[self._prompt]):
            for at in range(self._prompt + 1, last):
                is_odd = _is_ended(cells[at]) and not self._usually_ended[at]
                asks = cells[at].endswith("?") and ends_number
                if asks or (is_odd and (wide or self._usually_ended[self._prompt])):
                    return True
        strays = ends_number and self._usually_number[answer] and not self._usually_number[last]
        return strays and (wide or not _NUMBER.fullmatch(cells[answer]))

    def _reads_on(self, before: str, after: str, at: int, wide: bool) -> bool:
        ended = _is_ended(before)
        asks = at == self._prompt + 1 and after.rstrip().endswith("?") and not ended
        if after.startswith(" ") and after.strip() and not before.endswith(" "):
            return asks or (not self._usually_spaced[at] and (wide or not ended))
        if any(after.count(b) > after.count(a) and before.count(a) > before.count(b) for a, b in ("()", "[]", "{}")):
            return True
        thousands = at <= self._needed and _THOUSANDS.search(before[-4:] + self._separator + after[:4])
        return wide and bool(asks or thousands)


def _is_ended(cell: str) -> bool:
    return cell.rstrip().endswith(tuple("?!.:="))
