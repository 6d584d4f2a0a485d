"""YAML as plain data with line numbers. It is built from the parser's events, so no tag constructs anything."""

import math
from collections.abc import Iterator
from typing import Any

import yaml

from rlqual.launchlogs.literals import DEEPEST, Unreadable, number
from rlqual.launchlogs.model import Config
from rlqual.launchlogs.pretty import Lines

_MOST_VALUES = 200_000  # aliases count in full, since a few lines of them can stand for billions
_MOST_REPAIRS = 20
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_WORDS = {
    **dict.fromkeys(["", "~", "null", "Null", "NULL"]),
    **dict.fromkeys(["true", "True", "TRUE"], True),
    **dict.fromkeys(["false", "False", "FALSE"], False),
    ".inf": math.inf,
    "-.inf": -math.inf,
    ".nan": math.nan,
}


class _Mapping(dict[str, Any]):
    def __init__(self) -> None:
        self.rows: dict[str, int] = {}
        self.repeated: set[str] = set()


def scalar(text: str) -> Any:
    if text in _WORDS:
        return _WORDS[text]
    return text if (found := number(text)) is None else found


def flow_value(text: str) -> Any:
    """One list or mapping in brackets; the text itself if it is neither."""
    try:
        return _plain(_Builder(text).document())
    except (yaml.YAMLError, ValueError):
        return text


def read_yaml(lines: Lines) -> Config:
    """Lines that break the syntax are dropped, and reported as damage."""
    config = Config()
    lines = list(lines)
    for repairs in range(_MOST_REPAIRS + 5):
        try:
            document = _Builder("\n".join(_one_line(text) for _, text in lines)).document()
        except yaml.MarkedYAMLError as error:
            row = min(error.problem_mark.line if error.problem_mark else len(lines), len(lines) - 1)
            if error.context_mark and "scanning" in (error.context or ""):
                row = min(error.context_mark.line, row)
            config.damaged(f"text is lost or garbled near line {lines[row][0]}")
            if repairs < _MOST_REPAIRS:
                _drop_broken(lines, row)
            else:
                del lines[row:]
        except (yaml.YAMLError, ValueError):
            config.damaged(f"the YAML is unreadable, over {DEEPEST} levels deep, or over {_MOST_VALUES:,} values")
            break
        else:
            if isinstance(document, _Mapping):
                _flatten(document, "", lines, config)
            break
    return config


def _one_line(text: str) -> str:
    """YAML breaks lines at more characters than logs do, and refuses some others."""
    return text if text.isascii() else "".join(c for c in text if c.isprintable() or c in "\t\xa0")


def _drop_broken(lines: Lines, row: int) -> None:
    """Drops a line, and those at its depth or deeper, whose parent is in doubt."""
    depth = len(lines[row][1]) - len(lines[row][1].lstrip(" "))
    end = row + 1
    while depth and end < len(lines) and lines[end][1].startswith(" " * depth):
        end += 1
    del lines[row:end]


def _flatten(mapping: _Mapping, prefix: str, lines: Lines, config: Config) -> None:
    for name, value in mapping.items():
        line = lines[min(mapping.rows[name], len(lines) - 1)][0]
        if name in mapping.repeated:
            config.damaged(f"`{prefix}{name}` has two values, the second on line {line}")
        elif isinstance(value, _Mapping) and value:
            _flatten(value, f"{prefix}{name}.", lines, config)
        else:
            config.put(prefix + name, _plain(value), line)


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list) else value


class _Builder:
    def __init__(self, text: str) -> None:
        self._events: Iterator[Any] = yaml.parse(text, Loader=_LOADER)
        self._anchors: dict[str, tuple[Any, int, int]] = {}  # value, size, height
        self._count = 0
        self._deepest = 0

    def document(self) -> Any:
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                value = self._node(event, 0)
                next(self._events), next(self._events)  # raises if text follows that fits nowhere
                return value
        return None

    def _node(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise yaml.MarkedYAMLError(problem_mark=event.start_mark)  # type: ignore[arg-type]
            value, size, height = self._anchors[event.anchor]
            self._spend(size, depth + height)
            return value
        count_before, deepest_before, self._deepest = self._count, self._deepest, depth
        self._spend(1, depth)
        if isinstance(event, yaml.ScalarEvent):
            value = event.value if event.style or (event.tag or "").endswith("str") else scalar(event.value)
            if not event.value and "python/name:" in (event.tag or ""):
                value = str(event.tag).rpartition(":")[2]
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._node(item, depth + 1) for item in self._children()]
        else:
            value = _Mapping()
            for key in self._children():
                name = self._node(key, depth + 1)
                name = key.value if isinstance(key, yaml.ScalarEvent) else str(name)
                item = self._node(next(self._events), depth + 1)
                if name in value and repr(value[name]) != repr(item):
                    value.repeated.add(name)
                value[name], value.rows[name] = item, key.start_mark.line
        if event.anchor:
            self._anchors[event.anchor] = value, self._count - count_before, self._deepest - depth
        self._deepest = max(self._deepest, deepest_before)
        return value

    def _children(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _spend(self, size: int, depth: int) -> None:
        self._count += size
        self._deepest = max(self._deepest, depth)
        if self._count > _MOST_VALUES or depth > DEEPEST:
            raise Unreadable
