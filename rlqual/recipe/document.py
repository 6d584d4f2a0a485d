"""YAML as a tree whose every value remembers where it was written."""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from rlqual.errors import InputError

MAX_BYTES = 256 * 1024
MAX_DEPTH = 16
MAX_VALUES = 20_000  # with every alias expanded

_TAG = "tag:yaml.org,2002:"
_INTEGER = re.compile(r"[-+]?[0-9][0-9_]{0,200}")
_DECIMAL = re.compile(r"[-+]?([0-9][0-9_]*(\.[0-9_]*)?|\.[0-9][0-9_]*)([eE][-+]?[0-9]+)?")
_PASTED_SPACE = re.compile("^[ \xa0]+|(?<=[:,-])\xa0|\xa0(?=#|$)", re.MULTILINE)


@dataclass(frozen=True)
class Entry:
    value: Any  # a scalar, a list of entries, or entries by key
    where: str  # "recipe.yaml, line 3" or "--set optimizer.lr"
    bases: tuple[Path, ...] = ()  # where a relative path may start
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


def read_file(path: Path, label: str, bases: tuple[Path, ...]) -> Entry:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{label}: cannot be read: {error.strerror}.") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"{label}: a recipe may have {MAX_BYTES // 1024} KiB at most. Is this the right file?")
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{label}, line {line}: this is not UTF-8 or UTF-16 text. Save the file as UTF-8.") from None
    text = re.sub(r"\r+\n?", "\n", text).removesuffix("\x1a")
    text = _PASTED_SPACE.sub(lambda found: " " * len(found.group()), text)
    return _Reader(label, bases, numbered=True).read("\n".join(line.rstrip(" \t") for line in text.split("\n")))


def read_value(text: str, label: str, bases: tuple[Path, ...]) -> Entry:
    return _Reader(label, bases, numbered=False).read(text)


class _Composer(yaml.SafeLoader):
    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            problem = f"values nest more than {MAX_DEPTH} deep"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=self.peek_event().start_mark)  # type: ignore[no-untyped-call]
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node


class _Reader:
    def __init__(self, label: str, bases: tuple[Path, ...], *, numbered: bool) -> None:
        self.label, self.bases, self.numbered = label, bases, numbered
        self.values = 0

    def where(self, line: int) -> str:
        return f"{self.label}, line {line + 1}" if self.numbered else self.label

    def read(self, text: str) -> Entry:
        try:
            nodes = list(yaml.compose_all(text, _Composer))
        except yaml.MarkedYAMLError as error:
            raise self.explain(error) from None
        except yaml.reader.ReaderError as error:
            where = self.where(text.count("\n", 0, error.position))
            raise InputError(f"{where}: YAML cannot hold the character U+{error.character:04X}. Remove it.") from None
        except (ValueError, OverflowError) as error:  # an escape beyond Unicode
            raise InputError(f"{self.label}: not valid YAML: {error}.") from None
        nodes = [node for node in nodes if node.tag != f"{_TAG}null"]
        if len(nodes) > 1:
            raise InputError(f"{self.where(nodes[1].start_mark.line)}: a second document begins. Remove the `---`.")
        return self.entry(nodes[0], 1) if nodes else Entry(None, self.label, self.bases)

    def explain(self, error: yaml.MarkedYAMLError) -> InputError:
        mark = error.problem_mark or error.context_mark
        problem = "; ".join(part for part in (error.context, error.problem) if part)
        if error.context_mark and mark and error.context_mark.line != mark.line and self.numbered:
            problem += f" (it began on line {error.context_mark.line + 1})"
        hint = "Use spaces, not tabs." if "'\\t'" in problem else "Check the indentation, quotes and brackets."
        return InputError(f"{self.where(mark.line if mark else 0)}: not valid YAML: {problem}. {hint}")

    def entry(self, node: yaml.Node, depth: int) -> Entry:
        where = self.where(node.start_mark.line)
        self.values += 1
        if self.values > MAX_VALUES or depth > MAX_DEPTH:
            raise InputError(
                f"{where}: with its aliases expanded, a recipe may hold {MAX_VALUES:,} values, {MAX_DEPTH} deep. "
                "Write the values out."
            )
        kind = node.tag.removeprefix(_TAG)
        if isinstance(node, yaml.SequenceNode) and kind == "seq":
            return Entry([self.entry(item, depth + 1) for item in node.value], where, self.bases)
        if isinstance(node, yaml.MappingNode) and kind == "map":
            return Entry(self.mapping(node, depth), where, self.bases)
        if isinstance(node, yaml.ScalarNode) and kind in ("str", "int", "float", "bool", "null", "timestamp", "value"):
            return Entry(_scalar(node, kind), where, self.bases, node.value)
        raise InputError(f"{where}: a recipe holds plain values, not `{node.tag.replace(_TAG, '!!')}`. Remove the tag.")

    def mapping(self, node: yaml.MappingNode, depth: int) -> dict[str, Entry]:
        inherited: dict[str, Entry] = {}
        own: dict[str, Entry] = {}
        for key, value in node.value:
            where = self.where(key.start_mark.line)
            if not isinstance(key, yaml.ScalarNode):
                raise InputError(f"{where}: a key must be a plain name.")
            entry = replace(self.entry(value, depth + 1), where=where)
            if key.tag == f"{_TAG}merge":
                for source in entry.value if isinstance(entry.value, list) else [entry]:
                    if not isinstance(source.value, dict):
                        raise InputError(f"{where}: `<<` takes a mapping, or a list of them.")
                    inherited = {**source.value, **inherited}
            elif key.value in own:
                first = own[key.value].where.removeprefix(self.label).removeprefix(", ")
                again = f", first on {first}" if first else ""
                raise InputError(f"{where}: the key `{key.value}` is repeated{again}. Keep one of the two.")
            else:
                own[key.value] = entry
        return {**inherited, **own}


def _scalar(node: yaml.ScalarNode, kind: str) -> Any:
    """Numbers are decimal, as people mean them: PyYAML takes `1e-6` for text, `010` for 8 and `1:30` for 90."""
    text = node.value
    if kind == "null":
        return None
    if kind == "bool" and text.lower() in yaml.SafeLoader.bool_values:
        return yaml.SafeLoader.bool_values[text.lower()]
    if node.style is None or kind in ("int", "float"):
        if _INTEGER.fullmatch(text):
            return int(text.replace("_", ""))
        if _DECIMAL.fullmatch(text):
            return float(text.lstrip("+-."))
        if text.lower().lstrip("+-") in (".inf", ".nan"):
            return float(text.lstrip("+-."))
    return text
