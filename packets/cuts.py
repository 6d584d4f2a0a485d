"""Rows of a table in which an unquoted separator may have cut a cell in two.

A cut moves the later cells to the right. If the last column may be empty, no count of cells gives that away.
"""

import re
from collections.abc import Callable
from statistics import median_high

_THOUSANDS = re.compile(r"(?<![\d.])\d{1,3},\d{3}(?!\d)")
_NUMBER = re.compile(r"\s*[-+]?\d[\d./]*\s*")


class Cuts:
    def __init__(
        self, names: list[str], separator: str, score: Callable[[list[str]], int], opening: list[list[str]]
    ) -> None:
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
        for at in range(self._prompt + 1, last) if not _is_ended(cells[self._prompt]) else ():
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
