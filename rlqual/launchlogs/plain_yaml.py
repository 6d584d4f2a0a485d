"""YAML as plain data with line numbers. No tag constructs anything."""

import math
import re
from typing import Any

import yaml

from rlqual.launchlogs.launch import Config
from rlqual.launchlogs.literals import DEEPEST, Lines, indent_of, number_or_text
from rlqual.yaml_limits import BoundedComposer, TooLarge

_MOST_VALUES = 200_000  # aliases count in full
_MOST_REPAIRS = 20
_BASE: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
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
    return _WORDS[text] if text in _WORDS else number_or_text(text)


def flow_value(text: str) -> Any:
    """One list or mapping in brackets; the text itself if it is neither."""
    try:
        return _plain(_load(text))
    except (yaml.YAMLError, ValueError):
        return text


def read_yaml(lines: Lines) -> Config:
    """Lines that break the syntax are dropped, and reported as damage."""
    config = Config()
    lines = list(lines)
    for repairs in range(_MOST_REPAIRS + 5):
        try:
            document = _load("\n".join(_one_line(text) for _, text in lines))
        except (TooLarge, yaml.reader.ReaderError, ValueError):
            config.damaged(f"the YAML is unreadable, over {DEEPEST} levels deep, or over {_MOST_VALUES:,} values")
            break
        except yaml.MarkedYAMLError as error:
            row = min(error.problem_mark.line if error.problem_mark else len(lines), len(lines) - 1)
            if error.context_mark and "scanning" in (error.context or ""):
                row = min(error.context_mark.line, row)
            config.damaged(f"text is lost or garbled near line {lines[row][0]}")
            if repairs < _MOST_REPAIRS:
                _drop_broken(lines, row)
            else:
                del lines[row:]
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
    depth = indent_of(lines[row][1])
    end = row + 1
    while depth and end < len(lines) and indent_of(lines[end][1]) >= depth:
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


def _load(text: str) -> Any:
    """The first document."""
    loader = _Loader(text)
    document = loader.get_data()
    loader.check_data()  # raises if text follows that fits nowhere
    return document


class _Loader(BoundedComposer, _BASE):  # type: ignore[misc]
    max_depth, max_values = DEEPEST, _MOST_VALUES

    def __init__(self, text: str) -> None:
        _BASE.__init__(self, text)
        BoundedComposer.__init__(self)

    def construct_any(self, node: yaml.Node) -> Any:
        """Whatever its tag, so that none constructs anything."""
        if isinstance(node, yaml.SequenceNode):
            return self.construct_sequence(node)
        if isinstance(node, yaml.MappingNode):
            return self.construct_numbered(node)
        if not node.value and "python/name:" in node.tag:
            return node.tag.rpartition(":")[2]
        return node.value if node.style or node.tag.endswith(":str") else scalar(node.value)  # type: ignore[attr-defined]

    def construct_numbered(self, node: yaml.MappingNode) -> _Mapping:
        mapping = _Mapping()
        own = {key for key, _ in node.value}
        self.flatten_mapping(node)
        seen = set()
        for key, value in node.value:
            item = self.construct_object(value)
            if key.value in seen and repr(mapping[key.value]) != repr(item):
                mapping.repeated.add(key.value)
            if key in own:
                seen.add(key.value)
            mapping[key.value], mapping.rows[key.value] = item, key.start_mark.line
        return mapping


_Loader.yaml_implicit_resolvers, _Loader.yaml_constructors = {}, {None: _Loader.construct_any}
_Loader.add_implicit_resolver("tag:yaml.org,2002:merge", re.compile("<<$"), ["<"])
_Loader.add_implicit_resolver("!plain", re.compile(""), None)  # to tell `1` from `!!str 1`
