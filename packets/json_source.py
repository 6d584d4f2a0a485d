"""Records from JSON Lines or JSON, read a piece at a time so that a file of any length fits in memory."""

import itertools
import json
import re
from pathlib import Path
from typing import Any, TextIO

from rlqual.errors import InputError
from rlqual.packets.rows import MAX_ROW_CHARACTERS, TOO_DEEP, TOO_LARGE, BadRow, HeaderScore, Records

_CHUNK = 1 << 16
_SPACE = re.compile(r"[\s\ufeff]*")
_MAX_TITLE_LINES = 20


def read_json(file: TextIO, path: Path, header_score: HeaderScore) -> Records:
    cursor = _Cursor(file, path)
    cursor.skip_titles()
    if cursor.peek() == "{":
        line, first = cursor.value()
        records = [first] if cursor.peek() else _unwrap(first, header_score)
        yield from ((line, record) for record in records)
    while next_character := cursor.peek():
        if next_character == "[":
            yield from _read_array(cursor)
        elif next_character == ",":
            cursor.advance(1)
        else:
            yield cursor.value()


def _read_array(cursor: "_Cursor") -> Records:
    cursor.advance(1)
    while (next_character := cursor.peek()) != "]":
        if not next_character:
            raise cursor.refuse("the file ends inside a JSON list. It may have been cut short")
        if next_character == ",":
            cursor.advance(1)
        else:
            yield cursor.value()
    cursor.advance(1)


def _unwrap(document: dict[str, Any], header_score: HeaderScore) -> list[Any]:
    """The rows of a file that is one object: `{"data": [row, ...]}`, or a list or mapping for each column."""
    lists = [
        value
        for value in document.values()
        if isinstance(value, list) and value and isinstance(value[0], dict) and header_score(list(value[0]))
    ]
    if len(lists) == 1:
        return lists[0]
    columns = {name: dict(enumerate(value)) if isinstance(value, list) else value for name, value in document.items()}
    first = next(iter(columns.values()), None)
    if isinstance(first, dict) and all(isinstance(c, dict) and c.keys() == first.keys() for c in columns.values()):
        is_one_chat = any(isinstance(cell, dict) for cell in first.values())
        if header_score(list(columns)) and not is_one_chat:
            return [{name: column[index] for name, column in columns.items()} for index in first]
        return list(columns.values()) if header_score(list(map(str, first))) else [document]
    return [document]


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        names = sorted(name for name, _ in pairs)
        repeated = next(name for name, after in itertools.pairwise(names) if name == after)
        raise BadRow(f"the key `{repeated[:40]}` appears twice. Keep one")
    return record


class _Cursor:
    """A place in a text file, with enough of what follows to decode one value."""

    def __init__(self, file: TextIO, path: Path) -> None:
        self._file, self._path = file, path
        self._text, self._at, self._line = "", 0, 1
        self._decode = json.JSONDecoder(object_pairs_hook=_without_repeats).raw_decode

    def refuse(self, problem: str) -> InputError:
        return InputError(f"{self._path}, line {self._line}: {problem}.")

    def advance(self, count: int) -> None:
        self._line += self._text.count("\n", self._at, self._at + count)
        self._at += count

    def peek(self) -> str:
        """The next character that is not white space; empty at the end of the file."""
        while True:
            space = _SPACE.match(self._text, self._at)
            assert space is not None
            self.advance(space.end() - self._at)
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def skip_titles(self) -> None:
        for _ in range(_MAX_TITLE_LINES):
            if self.peek() in ("", "{", "["):
                return
            line = self._text[self._at :].partition("\n")[0]
            if '":' in line:  # a damaged row, which must not be dropped in silence
                return
            self.advance(len(line))

    def value(self) -> tuple[int, Any]:
        while True:
            try:
                value, end = self._decode(self._text, self._at)
                break
            except json.JSONDecodeError as error:
                maybe_cut = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if maybe_cut and len(self._text) - self._at > MAX_ROW_CHARACTERS:
                    raise self.refuse(f"{TOO_LARGE}. Write a large data set as JSON Lines, or as one list") from None
                if not maybe_cut or not self._read_more():
                    below = self._text.count("\n", self._at, error.pos)
                    where = f", noticed on line {self._line + below}" if below else ""
                    reason = error.msg.removesuffix(" at").removesuffix(" starting")
                    raise self.refuse(f"not valid JSON ({reason}{where}). Correct or remove the row") from None
            except RecursionError:
                raise self.refuse(TOO_DEEP) from None
            except BadRow as error:
                raise self.refuse(str(error)) from None
            except ValueError:
                raise self.refuse("a number has more digits than can be read. Put it in quotes") from None
        line = self._line
        self.advance(end - self._at)
        return line, value

    def _read_more(self) -> bool:
        pending = self._text[self._at :]
        # Doubling keeps the work on one long row linear.
        more = self._file.read(max(_CHUNK, min(len(pending), MAX_ROW_CHARACTERS + 1 - len(pending))))
        if more:
            self._text, self._at = pending + more, 0
        return bool(more)
