"""TRL's `training_args.bin`, a pickle in a zip. Its opcodes are followed by hand, so nothing is imported or called."""

import hashlib
import io
import pickletools
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlqual.launchlogs.launch import Config, Launch, Log, identify
from rlqual.launchlogs.literals import DEEPEST

_LARGEST = 1 << 20
_MOST_VALUES = 100_000
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LITERALS = {"BINUNICODE", "BININT", "BININT1", "BININT2", "BINFLOAT", "LONG1"}


@dataclass
class _Object:
    """What would have been built: from which arguments, and with which attributes."""

    arguments: Any
    state: Any = None


def read_training_args(path: Path) -> Log | None:
    """None if the file is anything else."""
    try:
        if not path.is_file():
            return None
        with path.open("rb") as file:
            if file.read(4) != b"PK\x03\x04":
                return None
            stored = b"PK\x03\x04" + file.read(_LARGEST)
        with zipfile.ZipFile(io.BytesIO(stored)) as archive:
            (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
            with archive.open(name) as member:
                attributes = _plain(_follow(member.read(_LARGEST)), 0, [_MOST_VALUES])
    except (OSError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError):
        return None
    except (ValueError, LookupError, TypeError, AttributeError):  # the opcodes do not fit together
        return None
    if not isinstance(attributes, dict):
        return None
    config = Config()
    for key, value in attributes.items():
        config.put(key, value, 0)
    if identify(config.settings) != "trl":
        return None
    launch = Launch("trl", 0, 0, source="file", config=config.settings)
    return Log(str(path), hashlib.sha256(stored).hexdigest(), len(stored), [launch])


def _follow(pickled: bytes) -> Any:
    stack: list[Any] = []
    outer: list[list[Any]] = []
    memo = {}
    for opcode, argument, _ in pickletools.genops(pickled):
        name = opcode.name
        items: list[Any] = []
        if name in ("TUPLE", "APPENDS", "SETITEMS"):
            items, stack = stack, outer.pop()
        elif count := {"TUPLE1": 1, "APPEND": 1, "TUPLE2": 2, "SETITEM": 2, "TUPLE3": 3}.get(name):
            items = [stack.pop() for _ in range(count)][::-1]
        if name in _LITERALS or name == "GLOBAL":
            stack.append(argument)
        elif name in _CONSTANTS:
            stack.append(_CONSTANTS[name])
        elif name in ("EMPTY_DICT", "EMPTY_LIST"):
            stack.append({} if name == "EMPTY_DICT" else [])
        elif name == "MARK":
            outer.append(stack)
            stack = []
        elif name.startswith("TUPLE"):
            stack.append(items)
        elif name.startswith("APPEND"):
            stack[-1].extend(items)
        elif name.startswith("SETITEM"):
            if isinstance(target := stack[-1], _Object):  # an ordered or default dict
                target = target.state = target.state or {}
            target.update(zip(items[::2], items[1::2], strict=True))
        elif name.endswith("BINPUT"):
            memo[argument] = stack[-1]
        elif name.endswith("BINGET"):
            stack.append(memo[argument])
        elif name in ("REDUCE", "NEWOBJ"):
            stack[-2:] = [_Object(stack[-1])]
        elif name == "BUILD":
            state = stack.pop()
            stack[-1].state = state
        elif name not in ("PROTO", "STOP", "BINPERSID"):
            raise ValueError(name)
    return stack.pop()


def _plain(value: Any, depth: int, budget: list[int]) -> Any:
    budget[0] -= 1
    if depth > DEEPEST or budget[0] < 0 or (isinstance(value, int) and abs(value) > 10**100):
        raise ValueError("too large")
    if isinstance(value, _Object):  # an enum's member, a path or a device is told by its arguments
        one = value.arguments[0] if len(value.arguments) == 1 else value.arguments
        return _plain(one if value.state is None else value.state, depth + 1, budget)
    if isinstance(value, dict):
        return {str(k): _plain(item, depth + 1, budget) for k, item in value.items() if not str(k).startswith("_")}
    return [_plain(item, depth + 1, budget) for item in value] if isinstance(value, list | tuple) else value
