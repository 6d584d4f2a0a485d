"""YAML as a tree whose every value remembers where it was written."""

import re
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from rlqual.errors import InputError
from rlqual.streams import decode
from rlqual.yaml_limits import BoundedComposer, TooLarge

MAX_BYTES = 256 * 1024
MAX_DEPTH = 16
MAX_VALUES = 20_000  # with every alias expanded

_TAG = "tag:yaml.org,2002:"
_INTEGER = re.compile(r"[-+]?[0-9][0-9_]{0,200}\Z")
_DECIMAL = re.compile(r"(?i)[-+]?(([0-9][0-9_]*(\.[0-9_]*)?|\.[0-9][0-9_]*)(e[-+]?[0-9][0-9_]*)?|\.inf|\.nan)\Z")
_PASTED_SPACE = re.compile("^[ \xa0]+|(?<=[:,-])\xa0|\xa0(?=#|$)", re.MULTILINE)


@dataclass(frozen=True)
class Source:
    """A recipe's file, or one `--set`."""

    label: str
    bases: tuple[Path, ...]  # where a relative path may start
    has_lines: bool = False
    shipped: bool = False  # it means the same in every working folder

    def where(self, line: int) -> str:
        return f"{self.label}, line {line + 1}" if self.has_lines else self.label


@dataclass(frozen=True)
class Entry:
    value: Any  # a scalar, a list of entries, or entries by key
    where: str  # "recipe.yaml, line 3" or "--set optimizer.lr"
    source: Source
    text: str = ""  # a scalar as written, for `revision: 1234e56`

    def merged(self, override: "Entry") -> "Entry":
        """Mappings merge key by key; any other value is replaced."""
        if not (isinstance(self.value, dict) and isinstance(override.value, dict)):
            return override
        both = {key: self.value[key].merged(entry) for key, entry in override.value.items() if key in self.value}
        return replace(self, value={**self.value, **override.value, **both})

    def nearest(self, *keys: str | int) -> "Entry":
        """The entry under these keys, or the innermost one around it."""
        if keys and isinstance(self.value, dict) and keys[0] in self.value:
            return self.value[keys[0]].nearest(*keys[1:])  # type: ignore[no-any-return]
        return self

    def get(self, *keys: str) -> "Entry | None":
        if not keys:
            return self
        inner = self.value.get(keys[0]) if isinstance(self.value, dict) else None
        return inner.get(*keys[1:]) if inner else None


def read_file(path: Path, label: str, bases: tuple[Path, ...], shipped: bool = False) -> Entry:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{label}: cannot be read: {error.strerror}.") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"{label}: a recipe may have {MAX_BYTES // 1024} KiB at most. Is this the right file?")
    try:
        text = decode(content)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{label}, line {line}: this is not UTF-8 or UTF-16 text. Save the file as UTF-8.") from None
    text = re.sub(r"\r+\n?", "\n", text).removesuffix("\x1a")
    text = _PASTED_SPACE.sub(lambda found: " " * len(found.group()), text)
    text = "\n".join(line.rstrip(" \t") for line in text.split("\n"))
    return _load(text, Source(label, bases, has_lines=True, shipped=shipped))


def read_value(text: str, label: str, bases: tuple[Path, ...]) -> Entry:
    return _load(text, Source(label, bases))


def _load(text: str, source: Source) -> Entry:
    try:
        loader = yaml.load_all(text, lambda stream: _Loader(stream, source))  # type: ignore[arg-type]
        documents: list[Entry] = [document for document in loader if document.value is not None]
    except yaml.MarkedYAMLError as error:
        raise _explained(error, source.where) from None
    except yaml.reader.ReaderError as error:
        place = source.where(text.count("\n", 0, error.position))
        raise InputError(f"{place}: YAML cannot hold the character U+{error.character:04X}. Remove it.") from None
    except (ValueError, OverflowError) as error:  # an escape beyond Unicode
        raise InputError(f"{source.label}: not valid YAML: {error}.") from None
    if len(documents) > 1:
        raise InputError(f"{documents[1].where}: a second document begins. Remove the `---`.")
    return documents[0] if documents else Entry(None, source.label, source)


def _explained(error: yaml.MarkedYAMLError, where: Callable[[int], str]) -> InputError:
    mark = error.problem_mark or error.context_mark
    place = where(mark.line if mark else 0)
    if isinstance(error, TooLarge):
        return InputError(f"{place}: {error.problem}. Write the values out plainly.")
    problem = "; ".join(part for part in (error.context, error.problem) if part)
    if error.context_mark and where(error.context_mark.line) != place:
        problem += f" (it began on line {error.context_mark.line + 1})"
    hint = "Use spaces, not tabs." if "'\\t'" in problem else "Check the indentation, quotes and brackets."
    return InputError(f"{place}: not valid YAML: {problem}. {hint}")


class _Loader(BoundedComposer, yaml.SafeLoader):
    """PyYAML's safe loader, with each value wrapped in an Entry."""

    max_depth, max_values = MAX_DEPTH, MAX_VALUES

    def __init__(self, text: str, source: Source) -> None:
        yaml.SafeLoader.__init__(self, text)
        self.source, self.where = source, source.where

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """PyYAML would keep the last of a repeated key, even of `<<`, without a word."""
        node = super().compose_mapping_node(anchor)
        own: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        merged: list[yaml.Node] = []
        for key, value in node.value:
            if key.tag == f"{_TAG}merge":
                merged += value.value if isinstance(value, yaml.SequenceNode) else [value]
            elif not isinstance(key, yaml.ScalarNode):
                raise InputError(f"{self.where(key.start_mark.line)}: a key must be a plain name.")
            elif key.value in own:
                line, first = key.start_mark.line, own[key.value][0].start_mark.line
                again = f", first on line {first + 1}" if first != line else ""
                raise InputError(f"{self.where(line)}: the key `{key.value}` is repeated{again}. Keep one of the two.")
            else:
                own[key.value] = key, value
        if merged:
            sources = yaml.SequenceNode(f"{_TAG}seq", merged, node.start_mark)
            node.value = [(yaml.ScalarNode(f"{_TAG}merge", "<<"), sources), *own.values()]
        return node

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        super().flatten_mapping(node)
        # PyYAML 6.0.5 skips a key node that it has merged before, which lets the wrong one of `[*a, *b]` win.
        node.value = [(copy(key), value) for key, value in node.value]

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Entry:
        where = self.where(node.start_mark.line)
        tag = node.tag.replace(_TAG, "!!")
        if node.tag not in self.yaml_constructors:
            raise InputError(f"{where}: a recipe holds plain values, not `{tag}`. Remove the tag.")
        try:
            value = super().construct_object(node, deep=True)
        except (KeyError, ValueError):
            raise InputError(f"{where}: the value is no `{tag}`. Remove the tag.") from None
        return Entry(value, where, self.source, node.value if isinstance(node, yaml.ScalarNode) else "")

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Entry]:
        """Keys stay as written, so that an arm may be called `off` or `1.10`."""
        if isinstance(node, yaml.MappingNode):
            self.flatten_mapping(node)
        return {key.text: replace(value, where=key.where) for key, value in self.construct_pairs(node)}


# Numbers are read by Python. YAML 1.1 takes `1e-6` and `-.5` for text, `010` for 8 and `1:30` for 90.
_Loader.yaml_implicit_resolvers = {
    first: [(tag, form) for tag, form in resolvers if tag.removeprefix(_TAG) in ("null", "bool", "merge")]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
_Loader.yaml_constructors = {
    _TAG + kind: yaml.SafeLoader.yaml_constructors[_TAG + kind] for kind in ("null", "bool", "str", "seq", "map")
}
_Loader.add_implicit_resolver(f"{_TAG}int", _INTEGER, list("+-0123456789"))
_Loader.add_implicit_resolver(f"{_TAG}float", _DECIMAL, list("+-.0123456789"))
_Loader.add_constructor(f"{_TAG}int", lambda loader, node: int(_digits(loader, node)))
_Loader.add_constructor(f"{_TAG}float", lambda loader, node: float(_digits(loader, node)))


def _digits(loader: Any, node: Any) -> str:
    return str(loader.construct_scalar(node)).lower().replace("_", "").replace(".inf", "inf").replace(".nan", "nan")
