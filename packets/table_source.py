"""Records from CSV and TSV, whatever the separator, and below any title."""

import csv
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

from rlqual.errors import InputError
from rlqual.packets.values import MAX_ROW_CHARACTERS, TOO_LARGE

_SEPARATORS = ",\t;|"
_HEADER_WITHIN_LINES = 20


def read_table(file: TextIO, path: Path, header_score: Callable[[list[str]], int]) -> Iterator[tuple[int, Any]]:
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


def _read_rows(lines: Iterator[str], path: Path, score: Callable[[list[str]], int]) -> Iterator[tuple[int, Any]]:
    head = list(itertools.islice(lines, _HEADER_WITHIN_LINES))
    if not any(line.strip() for line in head):
        return
    above, separator = _find_header(head, score)
    cells = next(csv.reader([head[above]], delimiter=separator))
    padded = any(cell != cell.strip() for cell in cells)
    names = _names(head[above], separator)
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise InputError(f"{path}, line {above + 1}: two columns are named `{repeated[0][:40]}`. Rename one.")
    body = itertools.chain(head[above + 1 :], lines)
    rows = csv.reader(body, delimiter=separator, skipinitialspace=padded, strict=not padded)
    line = above + 2
    try:
        for cells in rows:
            if any(cell.strip() for cell in cells[len(names) :]):
                raise InputError(
                    f"{path}, line {line}: {len(cells)} cells under {len(names)} column names. "
                    f"Put a cell that contains {separator!r} in double quotes."
                )
            if padded:
                cells = [cell.strip() for cell in cells]
            if cells[: len(names)] != names:  # files that were joined repeat their header
                yield line, {name: cell for name, cell in itertools.zip_longest(names, cells, fillvalue="") if name}
            line = above + 2 + rows.line_num
    except csv.Error as error:
        problem = TOO_LARGE if "field limit" in str(error) else f"its quotes do not pair up ({error})"
        raise InputError(
            f"{path}, line {line}: {problem}. Close every quoted cell, and double each quote inside one."
        ) from None


def _names(line: str, separator: str) -> list[str]:
    names = [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]
    while names and not names[-1]:
        names.pop()
    return names


def _find_header(head: list[str], score: Callable[[list[str]], int]) -> tuple[int, str]:
    """The first line that names the wanted fields best. Failing that, the first with several cells."""

    def merit(candidate: tuple[int, str]) -> tuple[int, int, int, int]:
        index, separator = candidate
        names = [name for name in _names(head[index], separator) if name]
        return score(names), min(len(names), 2), -index, len(names)

    return max(itertools.product(range(len(head)), _SEPARATORS), key=merit)
