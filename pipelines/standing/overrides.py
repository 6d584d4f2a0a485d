"""A recipe's keys as a typed form for Dagster's launchpad, and a filled form as `--set` overrides."""

import dataclasses
import json
import types
import typing
from collections.abc import Iterator, Mapping
from typing import Any

import dagster as dg

from rlqual.recipe.schema import Arm

_FREE = "set"
_LIMITS = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}


def config_schema() -> dict[str, dg.Field]:
    """Nothing has a default here: a key that is left out keeps the recipe's value."""
    free = "KEY=VALUE, as `rlqual run --set` takes them, such as arms.rltt.model.loops=2. They apply last."
    return {**_fields(Arm, ""), _FREE: dg.Field([str], is_required=False, description=free)}


def as_overrides(config: Mapping[str, Any] | None) -> list[str]:
    config = config or {}
    typed = _dotted({key: value for key, value in config.items() if key != _FREE}, "")
    return [*typed, *config.get(_FREE, [])]


def _dotted(values: Mapping[str, Any], prefix: str) -> Iterator[str]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _dotted(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}={json.dumps(value, ensure_ascii=False)}"


def _fields(section: Any, prefix: str) -> dict[str, dg.Field]:
    hints = typing.get_type_hints(section)
    return {
        key.name: dg.Field(
            _config_type(hints[key.name], prefix + key.name),
            is_required=False,
            description=", ".join(f"{_LIMITS[limit]} {bound}" for limit, bound in key.metadata.items()) or None,
        )
        for key in dataclasses.fields(section)
    }


def _config_type(kind: Any, name: str) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if dataclasses.is_dataclass(kind):
        return dg.Shape(_fields(kind, f"{name}_"))
    if origin is typing.Literal:
        return dg.Enum(f"rlqual_{name}", [dg.EnumValue(choice) for choice in arguments])
    if origin in (types.UnionType, typing.Union):
        return dg.Noneable(_config_type(arguments[0], name)) if arguments[1:] == (type(None),) else dg.Any
    if origin is tuple:
        return dg.Array(_config_type(arguments[0], name))
    return dg.Permissive() if origin is dict else kind
