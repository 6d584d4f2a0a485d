"""The numbers in one printed step."""

import re
from collections.abc import Mapping
from typing import Any

from rlqual.launchlogs.literals import NUMBER, number, read_mapping

Metrics = tuple[tuple[str, ...], tuple[float, ...]]

_WRAPPER = r"(?:np|numpy)\.\w{1,12}\(|tensor\("
_ENTRY = re.compile(rf"'([^'\n]{{1,300}})': (?:{_WRAPPER}|')?({NUMBER})(?:[,)}}]|'[,}}])", re.ASCII)
_PAIR = re.compile(r"[^\s:]+:(?:-?\d|np\.)")
_VALUE = re.compile(rf" ?(?:{_WRAPPER})?({NUMBER})(?![\d.]|[eE][-+]?$)", re.ASCII)


def from_dict(text: str) -> Metrics:
    """`{'name': 0.5, ...}`, where a number may be quoted or wrapped, and the end may be lost."""
    if "': {" in text:
        nested = read_mapping(list(enumerate(text.split("\n"))))
        return from_mapping({name: setting.value for name, setting in nested.settings.items()})
    entries = dict(_ENTRY.findall(text))
    return tuple(entries), tuple([int(v) if v.isdigit() and len(v) < 19 else float(v) for v in entries.values()])


def from_mapping(mapping: Mapping[str, Any]) -> Metrics:
    numbers = {name: number(value) if isinstance(value, str) else value for name, value in mapping.items()}
    kept = {name: v for name, v in numbers.items() if type(v) is float or (type(v) is int and abs(v) < 1 << 63)}
    return tuple(kept), tuple(kept.values())


def from_pairs(text: str) -> Metrics:
    """`name:0.5 - name:0.5`, where a name may hold colons."""
    bare = text
    if "(" in text and "np.float" in text:
        bare = text.replace("np.float64(", "").replace("np.float32(", "").replace(") - ", " - ").removesuffix(")")
    parts = bare.replace(" - ", ":").split(":")
    if len(parts) == 2 * bare.count(" - ") + 2:
        try:
            return tuple(parts[::2]), tuple(map(float, parts[1::2]))
        except ValueError:
            pass
    found = {}
    for pair in text.split(" - "):
        # A tensor's repr ends in `device='cuda:0')`, and another stream's text may be glued to the last value.
        name, colon, value = pair.partition(":tensor(") if ":tensor(" in pair else pair.rpartition(":")
        if " " in name and _PAIR.match(name):
            name, colon, value = pair.partition(":")
        if colon and name and (digits := _VALUE.match(value)):
            found[name] = float(digits[1])
    return tuple(found), tuple(found.values())
