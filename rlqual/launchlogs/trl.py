"""TRL's `training_args.bin` and `trainer_state.json`, and the dicts that it prints."""

import hashlib
import io
import json
import pickletools
import re
import zipfile
import zlib
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from rlqual.launchlogs import metrics
from rlqual.launchlogs.launch import Config, Launch, Log, Setting, identify
from rlqual.launchlogs.ledger import Ledger, Record
from rlqual.launchlogs.literals import DEEPEST, skip_space
from rlqual.launchlogs.stream import Writer

_LARGEST = 1 << 20
_MOST_VALUES = 100_000
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LITERALS = {"BINUNICODE", "BININT", "BININT1", "BININT2", "BINFLOAT", "LONG1"}

_SETTINGS = {"max_steps", "train_batch_size", "num_train_epochs", "logging_steps", "eval_steps", "save_steps"}
_STATE_KEY = re.compile(r'"(?:log_history|best_model_checkpoint|global_step)"\s*:')
_BETWEEN = re.compile(r"[\s,:]*")
_UNNUMBERED = "the console shows no step numbers, so steps count its entries, each of `logging_steps` steps"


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
    """The opcodes are followed by hand, so nothing is imported or called."""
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


def is_trainer_state(start: str) -> bool:
    opening = start.lstrip()
    return opening.startswith("{") and not opening.startswith('{"step"') and bool(_STATE_KEY.search(opening))


def read_trainer_state(text: str) -> Launch:
    launch = Launch("trl", 1, text.count("\n") + (not text.endswith("\n")), source="trainer-state")
    line, counted = 1, 0
    try:
        for key, value, at in _members(text):
            line, counted = line + text.count("\n", counted, at), at
            if key == "log_history" and isinstance(value, dict) and type(value.get("step")) is int:
                if abs(step := value.pop("step")) < 1 << 62:
                    launch.steps.add(step, line, *metrics.from_mapping(value))
            elif key in _SETTINGS and not isinstance(value, list | dict):
                launch.config[key] = Setting(value, line)
            elif key == "global_step" and type(value) is int:
                launch.facts[key] = Setting(value, line)
    except (ValueError, RecursionError):
        launch.damage.append(f"the JSON is cut off or garbled after line {line}")
    return launch


def _members(text: str) -> Iterator[tuple[Any, Any, int]]:
    """Each key, value and position, with the history entry by entry, so that a cut-off file yields what it has."""
    decode, skip = json.JSONDecoder().raw_decode, partial(skip_space, text, what=_BETWEEN)

    def member(key: Any, at: int) -> Generator[tuple[Any, Any, int], None, int]:
        value, end = decode(text, at)
        if end == len(text) or not isinstance(key, str):
            raise ValueError("a number at the very end may be cut short")
        yield key, value, at
        return skip(end)

    at = skip(text.index("{") + 1)
    while not text.startswith("}", at):
        key, at = decode(text, at)
        at = skip(at)
        if key == "log_history" and text.startswith("[", at):
            at = skip(at + 1)
            while not text.startswith("]", at):
                at = yield from member(key, at)
            at = skip(at + 1)
        else:
            at = yield from member(key, at)


def _console(ledger: Ledger, writer: Writer, line: int, found: re.Match[str]) -> None:
    if any(launch.framework != "trl" for launch in ledger.launches[-1:]):
        return
    launch = ledger.owner("trl", writer, line)
    launch.notes = [_UNNUMBERED]
    ledger.step(launch, launch.steps.added + 1, line, metrics.from_dict(found[0]))


def _end(ledger: Ledger, writer: Writer, line: int, found: re.Match[str]) -> None:
    if (launch := ledger.of(writer)) and launch.framework == "trl":
        del ledger.by_writer[writer]  # its launch has ended, so its next step belongs to another


RECORDS = [
    Record(("'learning_rate': ",), re.compile(r"\{'loss': (?=[^{}]*'learning_rate': )[^{}]*+\}"), _console),
    Record(("{'train_runtime': ",), re.compile(r"\{'train_runtime': "), _end),
]
