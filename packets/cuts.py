"""Rows of a table in which an unquoted separator may have cut a cell in two.

A cut moves the later cells to the right. If the last column may be empty, no count of cells gives that away.
"""

import re
from collections.abc import Callable

_THOUSANDS = re.compile(r"(?<![\d.])\d{1,3},\d{3}(?!\d)")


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
        spaces = [sum(cells[at].startswith(" ") for cells in opening if cells[at:]) for at in range(len(names))]
        self._usually_spaced = [2 * count > len(opening) for count in spaces]

    def find(self, text: str, cells: list[str]) -> str | None:
        """The text around the first likely cut."""
        filled = max((at + 1 for at, cell in enumerate(cells) if cell.strip()), default=0)
        if filled <= self._needed or self._separator == "\t":
            return None
        for at in range(self._first + 1, filled):
            before, after = cells[at - 1], cells[at]
            unquoted = before + self._separator in text and f'"{after}' not in text
            if unquoted and self._reads_on(before, after, at, wide=len(cells) > self._narrowest):
                return before[-20:] + self._separator + after[:20]
        return None

    def _reads_on(self, before: str, after: str, at: int, wide: bool) -> bool:
        ended = before.rstrip().endswith(tuple("?!.:="))
        asks = at == self._prompt + 1 and after.rstrip().endswith("?") and not ended
        if after.startswith(" ") and after.strip() and not before.endswith(" "):
            return asks or (not self._usually_spaced[at] and (wide or not ended))
        if any(after.count(b) > after.count(a) and before.count(a) > before.count(b) for a, b in ("()", "[]", "{}")):
            return True
        thousands = at <= self._needed and _THOUSANDS.search(before[-4:] + self._separator + after[:4])
        return wide and bool(asks or thousands)
