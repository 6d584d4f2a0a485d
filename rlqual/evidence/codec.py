"""Records to and from versioned JSON and safetensors. Reading checks every type, and executes nothing."""

import dataclasses
import functools
import json
import math
import types
import typing
from pathlib import Path
from typing import Any, TypeVar

import safetensors
import safetensors.numpy

from rlqual.errors import RlqualError
from rlqual.files import write_atomically

FORMAT = "rlqual.run"
VERSION = 1

Record = TypeVar("Record")


class DamagedEvidence(RlqualError):
    """A file is missing, cut off or not what its name says."""


class NewerFormat(RlqualError):
    """A later release wrote this file."""


def write_record(path: Path, record: Any) -> None:
    document = {"format": FORMAT, "version": VERSION, **to_json(record)}
    write_atomically(path, json.dumps(document, separators=(",", ":"), allow_nan=False).encode())


def read_record(path: Path, kind: type[Record]) -> Record:
    try:
        document = json.loads(path.read_bytes())
        if not isinstance(document, dict):
            raise ValueError("it is not a JSON object")
        _check_version(path, document.get("format"), document.get("version"))
        return from_json(document, kind)
    except (OSError, ValueError, RecursionError, OverflowError) as error:
        raise DamagedEvidence(f"{path}: {_reason(error)}") from error


def write_arrays(path: Path, record: Any) -> None:
    arrays = {key.name: getattr(record, key.name).copy(order="C") for key in dataclasses.fields(record)}
    write_atomically(path, safetensors.numpy.save(arrays, metadata={"format": FORMAT, "version": str(VERSION)}))


def read_arrays(path: Path, kind: type[Record]) -> Record:
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            metadata = file.metadata() or {}
            _check_version(path, metadata.get("format"), int(metadata.get("version", 0)))
            return kind(**{name: file.get_tensor(name) for name in typing.get_type_hints(kind)})
    except (OSError, ValueError, TypeError, safetensors.SafetensorError) as error:
        raise DamagedEvidence(f"{path}: {_reason(error)}") from error


def to_json(value: Any) -> Any:
    """JSON has no NaN or infinity, so they are saved as text."""
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    if isinstance(value, dict):
        return {key: to_json(item) for key, item in value.items()}
    if hasattr(value, "__dataclass_fields__"):
        return {name: to_json(getattr(value, name)) for name in value.__dataclass_fields__}
    return value


def from_json(value: Any, kind: type[Record]) -> Record:
    """Raises ValueError if `value` is not a `kind`."""
    return typing.cast(Record, _decode(value, kind, kind.__name__))


def _decode(value: Any, kind: Any, where: str) -> Any:
    if kind is Any or type(value) is kind:
        return value
    if kind is float and (type(value) is int or value in ("nan", "inf", "-inf")):
        return float(value)
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):  # `X | None`, or a choice of plain types
        return value if type(value) in arguments else _decode(value, arguments[0], where)
    if origin is typing.Literal and isinstance(value, str) and value in arguments:
        return value
    if origin is tuple and isinstance(value, list | tuple) and arguments[-1] is ...:
        return tuple(_decode(item, arguments[0], where) for item in value)
    if origin is list and isinstance(value, list | tuple):
        return [_decode(item, arguments[0], where) for item in value]
    if origin is tuple and isinstance(value, list | tuple) and len(value) == len(arguments):
        return tuple(_decode(item, argument, where) for item, argument in zip(value, arguments, strict=True))
    if origin is dict and isinstance(value, dict):
        return {key: _decode(item, arguments[1], where) for key, item in value.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        known = _field_types(kind)
        try:
            return kind(**{key: _decode(item, known[key], key) for key, item in value.items() if key in known})
        except TypeError as error:
            raise ValueError(f"`{where}` lacks a field ({error})") from error
    raise ValueError(f"`{where}` holds {str(value)[:40]!r}, which is not {getattr(kind, '__name__', kind)}")


@functools.cache
def _field_types(kind: Any) -> dict[str, Any]:
    return typing.get_type_hints(kind)


def _check_version(path: Path, name: object, version: object) -> None:
    if name != FORMAT or type(version) is not int or version < 1:
        raise ValueError("it is not rlqual evidence")
    if version > VERSION:
        raise NewerFormat(f"{path}: format version {version} is newer than this release reads. Upgrade rlqual.")


def _reason(error: Exception) -> str:
    return "missing" if isinstance(error, FileNotFoundError) else f"cannot be read: {error}"
