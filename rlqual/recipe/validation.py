"""From a tree of entries to an Arm: known keys, right types, values in range, and rules that span several keys."""

import dataclasses
import functools
import json
import math
import re
import reprlib
import types
import typing
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal

from pydantic import TypeAdapter, ValidationError

from rlqual.errors import InputError
from rlqual.recipe.document import Entry
from rlqual.recipe.schema import Arm, gate_problems
from rlqual.text import suggest

Keys = tuple[str, ...]

_SHA256 = re.compile(r"[0-9a-f]{64}")
_ADDRESS = re.compile(r"auto|([\w.-]+|\[[0-9a-fA-F:]+\]):\d{1,5}")


def validate(tree: Entry) -> Arm:
    document = {key: value for key, value in _plain(tree).items() if (key, value) != ("shaping", None)}
    try:  # strictly, so that neither `true` nor "1" is taken for a number
        return _adapter().validate_json(json.dumps(document), strict=True)
    except ValidationError as error:
        problem = error.errors()[0]
    keys = [key for key in problem["loc"] if isinstance(key, str) and key not in ("str", "int")]
    found = tree.nearest(*keys)
    expected = problem["msg"].replace("Input should be", "must be").replace("a valid ", "a ").replace("'", "`")
    if problem["type"] in ("missing", "too_long"):
        expected = "must be a list of two numbers"
    hint = ""
    if problem["type"] == "literal_error":
        hint = suggest(found.text, problem["ctx"]["expected"].split("'")[1::2])
    elif problem["type"] == "dataclass_type":
        example = next(path[-1] for path in _every_key(Arm) if path[:-1] == tuple(keys))
        expected, hint = "must be a mapping", f" Write `{keys[-1]}: {{{example}: ...}}`."
    elif problem["type"] in ("float_type", "int_type") and isinstance(found.value, str):
        hint = " Write numbers without quotes, units or commas, such as 0.5 or 1e-6."
    expected = expected.replace("a integer", "a whole number").replace("a array", "a list")
    raise InputError(f"{found.where}: `{'.'.join(keys)}` {expected}, not {_shown(found)}.{hint}")


def tidy(entry: Entry, kind: Any = Arm, keys: Keys = ()) -> Entry:
    """Refuses unknown keys and numbers that are not finite, and reads each scalar as its key's type suggests."""
    value = entry.value
    if typing.get_origin(kind) in (typing.Union, types.UnionType) and type(None) in typing.get_args(kind):
        return entry if value is None else tidy(entry, typing.get_args(kind)[0], keys)
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if dataclasses.is_dataclass(kind) and (value is None or isinstance(value, dict)):
        return replace(entry, value=_tidy_section(value or {}, kind, keys))
    if value is None and kind == dict[str, str]:
        value = {}
    if origin is tuple and arguments[-1] is ... and not isinstance(value, list | dict):
        value = [] if value is None else [entry]
    if isinstance(value, list):
        return replace(entry, value=[tidy(item, arguments[0] if origin is tuple else Any, keys) for item in value])
    if isinstance(value, dict):
        return replace(entry, value={key: tidy(item, Any, (*keys, key)) for key, item in value.items()})
    return replace(entry, value=_tidy_scalar(entry, kind, keys))


def _tidy_section(entries: dict[str, Entry], kind: Any, keys: Keys) -> dict[str, Entry]:
    known = _fields(kind)
    for key, entry in entries.items():
        if key not in known:
            raise InputError(f"{entry.where}: unknown key `{'.'.join((*keys, key))}`.{_hint(key, keys, list(known))}")
    return {key: tidy(entry, known[key], (*keys, key)) for key, entry in entries.items()}


def _tidy_scalar(entry: Entry, kind: Any, keys: Keys) -> Any:
    value = entry.value
    if kind is str and isinstance(value, int | float):
        return entry.text
    if isinstance(value, str):
        if "\0" in value or any("\ud800" <= character <= "\udfff" for character in value):
            raise InputError(f"{entry.where}: `{'.'.join(keys)}` holds a character that is not text. Remove it.")
        return value.lower() if typing.get_origin(kind) is Literal else value
    if isinstance(value, float) and kind is int and value.is_integer():
        value = int(value)
    if (isinstance(value, float) and not math.isfinite(value)) or (isinstance(value, int) and abs(value) >= 2**63):
        raise InputError(
            f"{entry.where}: `{'.'.join(keys)}` must be a finite number of a usual size, not {entry.text[:40]}."
        )
    return value


def _hint(key: str, keys: Keys, known: list[str]) -> str:
    if not keys and "." in key:
        section, _, rest = key.partition(".")
        return f" In a file, nest it: `{section}: {{{rest}: ...}}`."
    if ":" in key or "=" in key:
        return " Write `key: value`, with a space after the colon."
    if key.isdigit():
        return " If it is the end of a number, write that with a decimal point, not a comma."
    elsewhere = [".".join(path) for path in _every_key(Arm) if path[-1] == key.lower()]
    if elsewhere and key.lower() not in known:
        return f" Did you mean `{elsewhere[0]}`?"
    known = known if keys else [*known, "arms", "version"]
    return suggest(key, known) or f" The keys here are: {', '.join(known)}."


def _every_key(kind: Any, keys: Keys = ()) -> Iterator[Keys]:
    for key, inner in _fields(kind).items():
        yield (*keys, key)
        yield from _every_key(inner, (*keys, key))


def _fields(kind: Any) -> dict[str, Any]:
    section = next((option for option in (kind, *typing.get_args(kind)) if dataclasses.is_dataclass(option)), None)
    return {key.name: key.type for key in dataclasses.fields(section)} if section else {}


def _plain(entry: Entry) -> Any:
    if isinstance(entry.value, dict):
        return {key: _plain(item) for key, item in entry.value.items()}
    return [_plain(item) for item in entry.value] if isinstance(entry.value, list) else entry.value


def _shown(entry: Entry) -> str:
    if entry.value is None:
        return "empty"
    return entry.text if isinstance(entry.value, bool) else reprlib.repr(_plain(entry))


@functools.cache
def _adapter() -> TypeAdapter[Arm]:
    return TypeAdapter(Arm)


def problems(arm: Arm) -> Iterator[tuple[str, str]]:
    """Each as a dotted key, and the rest of a sentence about it."""
    training, sampling, objective = arm.training, arm.sampling, arm.objective
    if training.split_after >= training.updates:
        yield (
            "training.split_after",
            f"must be below training.updates = {training.updates}, not {training.split_after}, "
            "so that an update follows the restart.",
        )
    if not all(0 <= beta < 1 for beta in arm.optimizer.betas):
        yield "optimizer.betas", f"must both be at least 0 and below 1, not {list(arm.optimizer.betas)}."
    if arm.model.loop_layers and not 0 <= arm.model.loop_layers[0] <= arm.model.loop_layers[1]:
        yield "model.loop_layers", "must be [first, last], counted from 0, with first at most last."
    for key, pin in (("model.sha256", arm.model.sha256), ("training.source_sha256", training.source_sha256)):
        if pin is not None and not _SHA256.fullmatch(pin):
            yield key, "must be a SHA-256: 64 hexadecimal digits."
    for key, name in (("model.name", arm.model.name), ("model.revision", arm.model.revision), ("packet", arm.packet)):
        if not name.strip():
            yield key, "is empty. Give a name, or leave the key out."
    if any(token == "" or (isinstance(token, int) and token < 0) for token in sampling.stop_tokens):
        yield "sampling.stop_tokens", "must list tokens as text, or as ids from 0."
    if objective.importance_low > objective.importance_high:
        yield "objective.importance_low", f"must be at most importance_high = {objective.importance_high}."
    if arm.workers.address is not None and not _ADDRESS.fullmatch(arm.workers.address):
        yield "workers.address", "must be `auto`, or the HOST:PORT of a Ray head node, such as head:6379."
    yield from gate_problems(arm.require, arm.allow_unmeasured, arm.accept)
    if objective.score_centering is None:
        return
    if not 0 < objective.mis_bounds[0] <= objective.mis_bounds[1]:
        yield "objective.mis_bounds", "must be [low, high] with 0 < low <= high. [bad_weight_bounds]"
    if sampling.top_p < 1 or sampling.top_k > 0:
        if not 0 < sampling.top_k <= sampling.candidates:
            yield (
                "sampling.top_k",
                f"must be from 1 to sampling.candidates = {sampling.candidates} under score centering with a filter, "
                "so that every token that could be drawn is recorded. [support_not_bounded]",
            )
        if objective.kl_beta > 0:
            yield (
                "objective.kl_beta",
                f"must be 0 under score centering with top_p or top_k, not {objective.kl_beta}: "
                "the policy is renormalised over the sampler's support and the reference is not.",
            )
    if objective.name == "rltt":
        yield "objective.score_centering", "cannot be combined with `rltt`. Set it to null, or use `grpo`."
    if objective.importance != "none":
        yield "objective.importance", "must be `none` under score centering, which has a weight of its own."
