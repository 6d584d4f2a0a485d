"""Nested mappings as `pprint` or `repr` writes them, from a log that may have lost lines.

Braces and columns each tell the nesting. Where they disagree a line was lost, and the columns win. A key whose parent
was on a lost line is left out, because under any other parent it would be a wrong answer.
"""

import re
from bisect import bisect_right
from dataclasses import dataclass
from itertools import accumulate

from rlqual.launchlogs.launch import Config
from rlqual.launchlogs.literals import DEEPEST, STRING, Unreadable, read_value, unquote

Lines = list[tuple[int, str]]

_KEY = re.compile(rf"(?:({STRING})|(-?\d+)): |([A-Za-z_]\w*)=")
_OPENER = re.compile(rf"\{{(?=(?:{STRING}|-?\d+): )|[A-Z]\w*\((?=[A-Za-z_]\w*=)")
_AFTER_VALUE = re.compile(r"([})]*)(,? *)")
_INDENT = re.compile(" *")


@dataclass
class _Level:
    column: int
    path: str | None  # with its trailing dot; None below a parent that was lost
    last_key: str | None = None


def indent_of(text: str) -> int:
    return len(text) - len(text.lstrip(" "))


def read_mapping(lines: Lines) -> Config:
    """The first line opens the mapping, unless it was lost."""
    if len(lines) > 2 and len({indent_of(text) for _, text in lines[1:]}) == 1:
        # Flat, or pasted where runs of spaces collapse. Only braces are left, so they must balance.
        by_braces = _Walk(lines, by_column=False, in_order=False).run()
        if not by_braces.damage:
            return by_braces
    walk = _Walk(lines, by_column=True, in_order=True)
    config = walk.run()
    if walk.out_of_order >= 3:
        unsorted = _Walk(lines, by_column=True, in_order=False).run()
        if not unsorted.damage:
            return unsorted
    return config


class _Walk:
    def __init__(self, lines: Lines, by_column: bool, in_order: bool) -> None:
        self.out_of_order = 0
        self._numbers = [number for number, _ in lines]
        self._text = "\n".join(text for _, text in lines)
        self._starts = [0, *accumulate(len(text) + 1 for _, text in lines)]
        self._by_column, self._in_order = by_column, in_order
        self._config = Config()
        self._levels = [_Level(1, "")]

    def run(self) -> Config:
        if opener := _OPENER.match(self._text):
            self._levels[0].column = opener.end()
            at = self._read_entries(opener.end())
        else:
            self._config.damaged(f"the start of the config is lost, before line {self._numbers[0]}")
            at = 0
        row = bisect_right(self._starts, at - 1)
        while self._levels and row < len(self._numbers):
            indent = _INDENT.match(self._text, self._starts[row])
            assert indent is not None
            at = indent.end()
            if key := _KEY.match(self._text, at):
                self._place(key, at - self._starts[row])
                at = self._read_entries(at)
            else:
                self._lost(at)
            row = bisect_right(self._starts, at)
        if self._levels:
            self._config.damaged(f"the config is cut off after line {self._numbers[-1]}")
        return self._config

    def _place(self, key: re.Match[str], column: int) -> None:
        """Finds the level of a key that starts a line."""
        if not self._by_column:
            return
        levels = self._levels
        if levels[-1].column != column:
            self._lost(key.start())
            while len(levels) > 1 and levels[-1].column > column:
                levels.pop()
            if levels[-1].column != column:
                levels.append(_Level(column, None))
        level = levels[-1]
        if self._in_order and key[1] and level.last_key is not None and unquote(key[1]) < level.last_key:
            # pprint sorts keys, so this is a sibling mapping, whose name is as long and was lost.
            self.out_of_order += 1
            self._lost(key.start())
            level.path = None

    def _read_entries(self, at: int) -> int:
        """Reads on to the end of a line, or of a wrapped value, and returns where it stopped."""
        text, levels = self._text, self._levels
        while levels and (key := _KEY.match(text, at)):
            name = unquote(key[1]) if key[1] else key[2] or key[3]
            level = levels[-1]
            level.last_key = name
            path = None if level.path is None else level.path + name
            row = bisect_right(self._starts, at) - 1
            if (opener := _OPENER.match(text, key.end())) and len(levels) < DEEPEST:
                at = opener.end()
                levels.append(_Level(at - self._starts[row], None if path is None else f"{path}."))
                continue
            try:
                value, end = read_value(text, key.end(), len(levels))
            except Unreadable:
                return self._lost(at)
            after = _AFTER_VALUE.match(text, end)
            assert after is not None
            if not after[1] and not after[2].startswith(","):  # `1` may be what is left of `16`
                return self._lost(at)
            if path is not None:
                if (earlier := self._config.settings.get(path)) and repr(earlier.value) != repr(value):
                    self._lost(at)
                else:
                    self._config.put(path, value, self._numbers[row])
            self._close(len(after[1]), more_follows=after[2].startswith(","), at=at)
            at = after.end()
        return at

    def _close(self, count: int, more_follows: bool, at: int) -> None:
        levels = self._levels
        if count > len(levels) - more_follows:  # closers of levels that opened on lost lines
            self._lost(at)
            count = len(levels) - more_follows
        # Below a lost parent the depth is unknown, so the next key's column decides.
        lost_parent = next((index for index, level in enumerate(levels) if level.path is None), 0)
        del levels[max(len(levels) - count, lost_parent if more_follows else 0) :]

    def _lost(self, at: int) -> int:
        self._config.damaged(f"text is lost or garbled near line {self._numbers[bisect_right(self._starts, at) - 1]}")
        return at
