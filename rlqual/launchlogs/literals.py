"""Python's printed values, read as data. Calls become mappings, and whatever else is unknown stays text."""

import re
from typing import Any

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
            string = _STRING.match(text, _skip_space(text, at))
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
    at = _skip_space(text, at + 1)
    while not text.startswith(_CLOSERS[opener], at):
        if opener == "(" and (keyword := _KEYWORD.match(text, at)):
            named[keyword[1]], at = read_value(text, keyword.end(), depth + 1)
        else:
            item, at = read_value(text, at, depth + 1)
            if opener == "{" and text.startswith(":", at):
                named[str(item)], at = read_value(text, _skip_space(text, at + 1), depth + 1)
            else:
                items.append(item)
        at = _skip_space(text, at)
        if text.startswith(",", at):
            at = _skip_space(text, at + 1)
        elif not text.startswith(_CLOSERS[opener], at):
            raise Unreadable
    return items, named, at + 1


def _skip_space(text: str, at: int) -> int:
    space = _SPACE.match(text, at)
    return space.end() if space else at
