"""A YAML file that holds the command and the flags of an `rlqual check`."""

import math
import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlqual.capture.session import Options
from rlqual.errors import InputError
from rlqual.evidence.records import Waivers
from rlqual.guard.stalls import STALL_SECONDS
from rlqual.pipelines.check import Check
from rlqual.recipe.document import Entry, read_file
from rlqual.text import suggest

VERSION = 1
_CONTINUATION = re.compile(r"\\\n|\s\\\s")  # the second: YAML has folded the lines
_SHELL_WORDS = {"&&", "||", "|", ";", "&", ">", ">>", "<", "2>&1"}


@dataclass(frozen=True)
class CheckFile:
    check: Check  # without the held-out prompts
    heldout: str | None
    reference: str | None
    watch: list[str]  # files and folders that the command depends on


def read_check_file(path: Path) -> CheckFile:
    entries = _entries(read_file(path, str(path), ()))
    if "version" in entries and entries["version"].text != str(VERSION):
        raise InputError(f"{entries['version'].where}: this release reads `version: {VERSION}`. Else upgrade rlqual.")
    if "command" not in entries:
        raise InputError(f"{path}: a check needs a command, such as `command: python train.py`.")
    given = {key: _READERS[key](entry, key) for key, entry in entries.items()}
    if given.get("deterministic") and given.get("nondeterministic"):
        raise InputError(f"{entries['deterministic'].where}: `nondeterministic` says the opposite. Remove one.")
    options = {
        key: given[key]
        for key in ("updates", "split_after", "random_reward", "own_model", "replay_tokens", "join_seconds")
        if key in given
    }
    deterministic = False if given.get("nondeterministic") else given.get("deterministic") or None
    check = Check(
        given["command"],
        Options(deterministic=deterministic, **options),
        given.get("require", []),
        given.get("timeout"),
        Waivers(given.get("allow_unmeasured", []), given.get("accept", {}), given.get("quick", False)),
        given.get("stall_seconds", STALL_SECONDS),
    )
    if problem := next(check.problems(), None):
        key, text = problem
        raise InputError(f"{entries[key].where}: `{key}` {text}")
    for name in given.get("watch", []):
        try:
            (path.parent / Path(name).expanduser()).stat()
        except (OSError, RuntimeError):
            raise InputError(f"{entries['watch'].where}: `watch`: there is no {name[:200]} in {path.parent}.") from None
    return CheckFile(check, given.get("heldout"), given.get("reference"), given.get("watch", []))


def _entries(root: Entry) -> dict[str, Entry]:
    """Without those that are left empty."""
    if not isinstance(root.value, dict):
        raise InputError(f"{root.where}: a check is a mapping, with a line such as `command: python train.py`.")
    for key, entry in root.value.items():
        if key not in _READERS:
            hint = suggest(key, _READERS) or f" The keys of a check are: {', '.join(_READERS)}."
            raise InputError(f"{entry.where}: unknown key `{key}`.{hint}")
    return {key: entry for key, entry in root.value.items() if entry.value is not None}


def _command(entry: Entry, key: str) -> list[str]:
    if isinstance(entry.value, list):
        words = _texts(entry, key)
    else:
        try:
            words = shlex.split(_CONTINUATION.sub(" ", _text(entry, key).replace("\xa0", " ")))
        except ValueError as error:
            raise InputError(f"{entry.where}: `command`: {str(error).lower()}. Write it as a list of words.") from None
    if not words:
        raise InputError(f"{entry.where}: `command` is empty. Write what starts the job, such as `python train.py`.")
    if _SHELL_WORDS & set(words) or "=" in words[0]:
        raise InputError(f"{entry.where}: `command` runs without a shell. Put it in a script: `sh launch.sh`.")
    return words


def _gates(entry: Entry, key: str) -> list[str]:
    return list(dict.fromkeys(gate.lower() for gate in _texts(entry, key)))


def _reasons(entry: Entry, key: str) -> dict[str, str]:
    if not isinstance(entry.value, dict):
        raise InputError(f"{entry.where}: `accept` gives each gate a reason: `accept: {{GATE: why}}`.")
    return {gate.lower(): "" if why.value is None else _text(why, key).strip() for gate, why in entry.value.items()}


def _texts(entry: Entry, key: str) -> list[str]:
    return [_text(item, key) for item in (entry.value if isinstance(entry.value, list) else [entry])]


def _text(entry: Entry, key: str) -> str:
    """As it was written: `1e-6` stays that."""
    if not all(c.isprintable() or c.isspace() for c in entry.text):
        raise InputError(f"{entry.where}: `{key}` must hold plain text, and has a character that does not print.")
    if isinstance(entry.value, list | dict):
        raise InputError(f"{entry.where}: `{key}` must hold plain text. Put a word that has a colon in quotes.")
    return entry.text


def _count(entry: Entry, key: str) -> int:
    least = 2 if key == "updates" else 1
    if type(entry.value) is not int or entry.value < least:
        raise InputError(f"{entry.where}: `{key}` must be a whole number, at least {least}.")
    return entry.value


def _seconds(entry: Entry, key: str) -> float:
    """NaN for what is no number, which the check's own rule then refuses."""
    return float(entry.value) if type(entry.value) in (int, float) else math.nan


def _switch(entry: Entry, key: str) -> bool:
    if not isinstance(entry.value, bool):
        raise InputError(f"{entry.where}: `{key}` must be true or false.")
    return entry.value


_READERS: dict[str, Callable[[Entry, str], Any]] = {
    "command": _command,
    "watch": _texts,
    "accept": _reasons,
    **dict.fromkeys(["require", "allow_unmeasured"], _gates),
    **dict.fromkeys(["heldout", "reference", "version"], _text),
    **dict.fromkeys(["updates", "split_after", "replay_tokens"], _count),
    **dict.fromkeys(["timeout", "stall_seconds", "join_seconds"], _seconds),
    **dict.fromkeys(["deterministic", "nondeterministic", "own_model", "random_reward", "quick"], _switch),
}
