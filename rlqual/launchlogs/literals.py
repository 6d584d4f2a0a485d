"""Python's printed values, read as data. Calls become mappings, and whatever else is unknown stays text.

A log may have lost lines of a nested mapping. Braces and columns each tell the nesting, and where they disagree the
columns win. A key whose parent was on a lost line is left out: under any other parent it would be a wrong answer.
"""

import re
from bisect import bisect_right
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from rlqual.launchlogs.launch import Config

DEEPEST = 40

NUMBER = r"[-+]?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?|nan|inf)"
STRING = r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+\""""

_NUMBER = re.compile(NUMBER, re.ASCII)
_INTEGER = re.compile(r"[-+]?(?:0|[1-9]\d{0,99})", re.ASCII)
_STRING = re.compile(rf"[bru]?({STRING})")
_SPACE = re.compile(r"\s*")
_WORD = re.compile(r"[\w.+\-]+")
_KEYWORD = re.compile(r"([A-Za-z_]\w*)=")
_OBJECT = re.compile(r"<(?:[^<>\n]|<[^<>\n]*+>)*+>")
_ENUM = re.compile(r"<[\w.]+: (.*)>")
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5}|[nrt\\'\"])")
_CONSTANTS = {"None": None, "True": True, "False": False}
_CLOSERS = {"[": "]", "(": ")", "{": "}"}
_WRAPPERS = re.compile(r"(?:np|numpy)\.\w+|tensor|array|PosixPath|Path|frozenset|set|OrderedDict")

Lines = list[tuple[int, str]]

_KEY = re.compile(rf"(?:({STRING})|(-?\d+)): |([A-Za-z_]\w*)=")
_OPENER = re.compile(rf"\{{(?=(?:{STRING}|-?\d+): )|[A-Z]\w*\((?=[A-Za-z_]\w*=)")
_AFTER_VALUE = re.compile(r"([})]*)(,? *)")


class Unreadable(ValueError):
    """The text is cut off, or is no printed value."""


def number(text: str) -> int | float | None:
    """None unless the text is a number. Digits with a leading zero, or over 100 of them, are an identifier."""
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if _NUMBER.fullmatch(text) and not text.lstrip("+-").isdigit() else None


def number_or_text(text: str) -> int | float | str:
    found = number(text)
    return text if found is None else found


def unquote(literal: str) -> str:
    return _ESCAPE.sub(_unescape, literal[1:-1])


def _unescape(escape: re.Match[str]) -> str:
    code = escape[1]
    return chr(int(code[1:], 16)) if len(code) > 1 else {"n": "\n", "r": "\r", "t": "\t"}.get(code, code)


def value_or_text(text: str) -> Any:
    """For `str(value)`, where strings have no quotes."""
    if text in _CONSTANTS or text.startswith(("[", "(", "{")):
        try:
            value, end = read_value(text, 0)
        except Unreadable:
            return text
        return value if end == len(text) else text
    return _ADDRESS.sub("", text) if " at 0x" in text else number_or_text(text)


def read_value(text: str, at: int, depth: int = 0) -> tuple[Any, int]:
    """The value that starts at `at`, and where it ends."""
    if depth > DEEPEST:
        raise Unreadable
    if string := _STRING.match(text, at):
        parts = []
        while string:  # pprint wraps a long string as adjacent literals
            parts.append(unquote(string[1]))
            at = string.end()
            string = _STRING.match(text, skip_space(text, at))
        return "".join(parts), at
    opener = text[at : at + 1]
    if opener in _CLOSERS:
        items, named, end = _read_items(text, at, depth)
        if opener == "{":
            return (sorted(items, key=repr) if items else named), end
        only_wrapped = opener == "(" and len(items) == 1 and not text[at : end - 1].rstrip().endswith(",")
        return (items[0] if only_wrapped else items), end
    if shown := _OBJECT.match(text, at):
        member = _ENUM.fullmatch(shown[0])
        if member and (_STRING.fullmatch(member[1]) or number(member[1]) is not None):
            return read_value(member[1], 0)[0], shown.end()
        return _ADDRESS.sub("", shown[0]), shown.end()
    word = _WORD.match(text, at)
    if not word:
        raise Unreadable
    if text.startswith("(", word.end()):
        items, named, end = _read_items(text, word.end(), depth)
        if items and _WRAPPERS.fullmatch(word[0]):
            return items[0], end
        return (named if named and not items else _ADDRESS.sub("", text[at:end])), end
    return _CONSTANTS.get(word[0], number_or_text(word[0])), word.end()


def _read_items(text: str, at: int, depth: int) -> tuple[list[Any], dict[str, Any], int]:
    opener = text[at]
    items: list[Any] = []
    named: dict[str, Any] = {}
    at = skip_space(text, at + 1)
    while not text.startswith(_CLOSERS[opener], at):
        if opener == "(" and (keyword := _KEYWORD.match(text, at)):
            named[keyword[1]], at = read_value(text, keyword.end(), depth + 1)
        else:
            item, at = read_value(text, at, depth + 1)
            if opener == "{" and text.startswith(":", at):
                named[str(item)], at = read_value(text, skip_space(text, at + 1), depth + 1)
            else:
                items.append(item)
        at = skip_space(text, at)
        if text.startswith(",", at):
            at = skip_space(text, at + 1)
        elif not text.startswith(_CLOSERS[opener], at):
            raise Unreadable
    return items, named, at + 1


def skip_space(text: str, at: int, what: re.Pattern[str] = _SPACE) -> int:
    space = what.match(text, at)
    return space.end() if space else at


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
        self._indents = [indent_of(text) for _, text in lines]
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
            at = self._starts[row] + self._indents[row]
            if key := _KEY.match(self._text, at):
                self._place(key, self._indents[row])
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
