"""Records to and from versioned JSON and safetensors. Reading checks every type, and executes nothing.

A record's arrays lie in a safetensors file beside its JSON: one flat column for each field, which the JSON points into.
"""

import dataclasses
import functools
import json
import math
import types
import typing
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import safetensors
import safetensors.numpy

from rlqual.errors import RlqualError
from rlqual.evidence.arrays import Floats, Integers, floats, integers
from rlqual.files import write_atomically

FORMAT = "rlqual.run"
VERSION = 2

Record = TypeVar("Record")
Columns = Mapping[str, np.ndarray]
Decoder = Callable[[Any, str, Columns], Any]  # takes a value, its field's name, and the record's columns

_ARRAYS: dict[Any, tuple[str, Callable[[Any], np.ndarray]]] = {Floats: ("f", floats), Integers: ("i", integers)}


class DamagedEvidence(RlqualError):
    """A file is missing, cut off or not what its name says."""


class NewerFormat(RlqualError):
    """A later release wrote this file."""


def write_record(path: Path, record: Any) -> None:
    columns: dict[str, list[np.ndarray]] = {}
    ends: dict[str, int] = {}

    def point_at(field: str, array: np.ndarray) -> dict[str, Any]:
        columns.setdefault(field, []).append(array.ravel())
        ends[field] = ends.get(field, 0) + array.size
        return {"at": [ends[field] - array.size, *array.shape]}

    body = to_json(record if dataclasses.is_dataclass(record) else {"items": record}, point_at)
    if columns:
        write_arrays(path.with_suffix(".safetensors"), {name: np.concatenate(own) for name, own in columns.items()})
    document = {"format": FORMAT, "version": VERSION, **body}
    write_atomically(path, json.dumps(document, separators=(",", ":"), allow_nan=False).encode())


def read_record(path: Path, kind: type[Record], lift: Callable[[dict[str, Any]], Any] | None = None) -> Record:
    """`lift` turns a document of version 1 into today's record, as JSON."""
    try:
        document = json.loads(path.read_bytes())
        if not isinstance(document, dict):
            raise ValueError("it is not a JSON object")
        _check_version(path, document.get("format"), document.get("version"))
        if lift and document["version"] == 1:
            return from_json(lift(document), kind)
        arrays = path.with_suffix(".safetensors")
        columns = _load_arrays(arrays) if document["version"] > 1 and arrays.exists() else {}
        return from_json(document if dataclasses.is_dataclass(kind) else document.get("items"), kind, columns)
    except (OSError, ValueError, RecursionError, OverflowError) as error:
        raise DamagedEvidence(f"{path}: {_reason(error)}") from error


def write_arrays(path: Path, arrays: Columns) -> None:
    contiguous = {name: np.ascontiguousarray(array) for name, array in arrays.items() if array is not None}
    write_atomically(path, safetensors.numpy.save(contiguous, metadata={"format": FORMAT, "version": str(VERSION)}))


def read_arrays(path: Path, kind: type[Record]) -> Record:
    """For a record that holds arrays alone."""
    arrays = _load_arrays(path)
    fields = typing.get_type_hints(kind).keys()
    if missing := {name for name in fields - arrays.keys() if not hasattr(kind, name)}:  # those without a default
        raise DamagedEvidence(f"{path}: cannot be read: it lacks `{min(missing)}`")
    return kind(**{name: arrays[name] for name in fields & arrays.keys()})


def to_json(value: Any, place_array: Callable[[str, np.ndarray], Any] | None = None, field: str = "") -> Any:
    """JSON has no NaN or infinity, so they are saved as text."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, np.ndarray):
        return place_array(field, value) if place_array else to_json(value.tolist())
    if isinstance(value, list | tuple):
        return [to_json(item, place_array, field) for item in value]
    if isinstance(value, dict):
        return {key: to_json(item, place_array, field) for key, item in value.items()}
    if hasattr(value, "__dataclass_fields__"):
        return {name: to_json(getattr(value, name), place_array, name) for name in value.__dataclass_fields__}
    return value


def from_json(value: Any, kind: type[Record], columns: Columns | None = None) -> Record:
    """Raises ValueError if `value` is not a `kind`."""
    return typing.cast(Record, _decoder(kind)(value, kind.__name__, columns or {}))  # type: ignore[arg-type]


@functools.cache
def _decoder(kind: Any) -> Decoder:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    is_choice, is_array = origin in (types.UnionType, typing.Union), kind in _ARRAYS
    fields = typing.get_type_hints(kind) if isinstance(kind, type) and dataclasses.is_dataclass(kind) else None

    def decode(value: Any, where: str, columns: Columns) -> Any:
        if kind is Any or type(value) is kind:
            return value
        if is_choice:  # `X | None`, or a choice of plain types
            return value if type(value) in arguments else _decoder(arguments[0])(value, where, columns)
        if kind is float and (type(value) is int or value in ("nan", "inf", "-inf")):
            return float(value)
        if is_array and isinstance(value, list | dict):
            return _array(value, kind, where, columns)
        if origin is typing.Literal and isinstance(value, str) and value in arguments:
            return value
        if isinstance(value, list | tuple) and (origin is list or (origin is tuple and arguments[-1] is ...)):
            decode_item = _decoder(arguments[0])
            return origin([decode_item(item, where, columns) for item in value])
        if origin is tuple and isinstance(value, list | tuple) and len(value) == len(arguments):
            return tuple(_decoder(own)(item, where, columns) for item, own in zip(value, arguments, strict=True))
        if origin is dict and isinstance(value, dict):
            decode_item = _decoder(arguments[1])
            return {key: decode_item(item, where, columns) for key, item in value.items()}
        if fields is not None and isinstance(value, dict):
            known = {key: _decoder(fields[key])(item, key, columns) for key, item in value.items() if key in fields}
            try:
                return kind(**known)
            except TypeError as error:
                raise ValueError(f"`{where}` lacks a field ({error})") from error
        raise ValueError(f"`{where}` holds {str(value)[:40]!r}, which is not {getattr(kind, '__name__', kind)}")

    return decode


def _array(value: list[Any] | dict[str, Any], kind: Any, field: str, columns: Columns) -> np.ndarray:
    code, convert = _ARRAYS[kind]
    try:
        if isinstance(value, list):
            return convert(value)
        start, *shape = value["at"]
        if min(start, *shape) < 0 or columns[field].dtype.kind != code:
            raise ValueError
        return columns[field][start : start + math.prod(shape)].reshape(shape)
    except (KeyError, TypeError, ValueError):
        raise ValueError(f"`{field}` holds {str(value)[:40]!r}, which is not one of its arrays") from None


def _load_arrays(path: Path) -> dict[str, np.ndarray]:
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            metadata = file.metadata() or {}
            _check_version(path, metadata.get("format"), int(metadata.get("version", 0)))
            return {name: file.get_tensor(name) for name in list(file.keys())}
    except (OSError, ValueError, TypeError, safetensors.SafetensorError) as error:
        raise DamagedEvidence(f"{path}: {_reason(error)}") from error


def _check_version(path: Path, name: object, version: object) -> None:
    if name != FORMAT or type(version) is not int or version < 1:
        raise ValueError("it is not rlqual evidence")
    if version > VERSION:
        raise NewerFormat(f"{path}: format version {version} is newer than this release reads. Upgrade rlqual.")


def _reason(error: Exception) -> str:
    return "missing" if isinstance(error, FileNotFoundError) else f"cannot be read: {error}"
