"""Reading the `shaping:` section. Every refusal names the field and the rule."""

import reprlib
import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from rlqual.errors import InputError
from rlqual.text import suggest


@dataclass(eq=False)
class Refusal(InputError):
    field: str
    rule: str
    problem: str

    def __str__(self) -> str:
        return f"{self.field}: {self.problem} [{self.rule}]"


def section(value: object, field: str, known: Collection[str] | None, rule: str = "bad_type") -> dict[str, Any]:
    """The keys that are set. A null counts as unset, which is also how Parquet stores an absent key."""
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise Refusal(field, rule, f"expected a mapping, found {reprlib.repr(value)}.")
    for key in value:
        if known is not None and key not in known:
            problem = f"unknown key; the keys here are {', '.join(known)}.{suggest(str(key), known)}"
            raise Refusal(f"{field}.{key}", "unknown_key", problem)
        if not isinstance(key, str):
            raise Refusal(f"{field}.{key}", "bad_type", "a name must be text. Put it in quotes.")
    return {key: item for key, item in value.items() if item is not None}


def number(value: object, field: str, rule: str) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) <= sys.float_info.max:
        found = "nothing" if value is None else reprlib.repr(value)
        raise Refusal(field, rule, f"expected a finite number, found {found}.")
    return value


def switch(value: object, field: str) -> bool:
    if not isinstance(value, bool):
        raise Refusal(field, "bad_type", f"expected true or false, found {reprlib.repr(value)}.")
    return value
