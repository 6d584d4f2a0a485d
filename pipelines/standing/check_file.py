"""A YAML file that holds the command and the flags of an `rlqual check`."""

import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from rlqual.errors import InputError
from rlqual.evidence.records import Waivers
from rlqual.guard.stalls import STALL_SECONDS
from rlqual.pipelines.check_rules import check_gate, check_required_gate, check_split, check_timeout
from rlqual.recipe.document import Entry, read_file
from rlqual.text import suggest

VERSION = 1
_CONTINUATION = re.compile(r"\\\n|\s\\\s")  # the second: YAML has folded the lines
_SHELL_WORDS = {"&&", "||", "|", ";", "&", ">", ">>", "<", "2>&1"}


@dataclass(frozen=True)
class CheckFile:
    command: list[str]
    watch: list[str]  # files and folders that the command depends on
    require: list[str]
    heldout: str | None
    updates: int | None
    split_after: int | None
    timeout: float | None
    stall_seconds: float
    nondeterministic: bool
    random_reward: bool
    waivers: Waivers  # from the keys that are named as its fields


def read_check_file(path: Path) -> CheckFile:
    root = read_file(path, str(path), ())
    keys = _known_keys(root)
    if "version" in keys and keys["version"].text != str(VERSION):
        raise InputError(f"{keys['version'].where}: this release reads `version: {VERSION}`. Else upgrade rlqual.")
    if "command" not in keys:
        raise InputError(f"{path}: a check needs a command, such as `command: python train.py`.")
    check = CheckFile(
        command=_command(keys["command"]),
        watch=_watched(keys["watch"], path.parent) if "watch" in keys else [],
        require=_gates(keys, "require", check_required_gate),
        heldout=_text(keys["heldout"], "heldout") if "heldout" in keys else None,
        updates=_count(keys, "updates", least=2),
        split_after=_count(keys, "split_after", least=1),
        timeout=_seconds(keys, "timeout"),
        stall_seconds=_seconds(keys, "stall_seconds") or STALL_SECONDS,
        nondeterministic=_switch(keys, "nondeterministic"),
        random_reward=_switch(keys, "random_reward"),
        waivers=Waivers(_gates(keys, "allow_unmeasured", check_gate), _reasons(keys), _switch(keys, "quick")),
    )
    if "split_after" in keys:
        check_split(check.split_after, check.updates, f"{keys['split_after'].where}: `split_after`")
    return check


def _known_keys(root: Entry) -> dict[str, Entry]:
    """Without those that are left empty."""
    known = [*CheckFile.__dataclass_fields__, *Waivers.__dataclass_fields__, "version"]
    known.remove("waivers")
    if not isinstance(root.value, dict):
        raise InputError(f"{root.where}: a check is a mapping, with a line such as `command: python train.py`.")
    for key, entry in root.value.items():
        if key not in known:
            hint = suggest(key, known) or f" The keys of a check are: {', '.join(known)}."
            raise InputError(f"{entry.where}: unknown key `{key}`.{hint}")
    return {key: entry for key, entry in root.value.items() if entry.value is not None}


def _command(entry: Entry) -> list[str]:
    if isinstance(entry.value, list):
        words = _texts(entry, "command")
    else:
        try:
            words = shlex.split(_CONTINUATION.sub(" ", _text(entry, "command").replace("\xa0", " ")))
        except ValueError as error:
            raise InputError(f"{entry.where}: `command`: {str(error).lower()}. Write it as a list of words.") from None
    if not words:
        raise InputError(f"{entry.where}: `command` is empty. Write what starts the job, such as `python train.py`.")
    if _SHELL_WORDS & set(words) or "=" in words[0]:
        raise InputError(f"{entry.where}: `command` runs without a shell. Put it in a script: `sh launch.sh`.")
    return words


def _watched(entry: Entry, folder: Path) -> list[str]:
    names = _texts(entry, "watch")
    for name in names:
        try:
            (folder / Path(name).expanduser()).stat()
        except (OSError, RuntimeError):
            raise InputError(f"{entry.where}: `watch`: there is no {name[:200]} in {folder}.") from None
    return names


def _gates(keys: dict[str, Entry], key: str, check: Callable[[str, str], None]) -> list[str]:
    gates = [gate.lower() for gate in _texts(keys[key], key)] if key in keys else []
    for gate in gates:
        check(gate, f"{keys[key].where}: `{key}`")
    return list(dict.fromkeys(gates))


def _reasons(keys: dict[str, Entry]) -> dict[str, str]:
    entries = keys["accept"].value if "accept" in keys else {}
    if not isinstance(entries, dict):
        raise InputError(f"{keys['accept'].where}: `accept` gives each gate a reason: `accept: {{GATE: why}}`.")
    for gate, entry in entries.items():
        check_gate(gate.lower(), f"{entry.where}: `accept`")
        if entry.value is None or not _text(entry, "accept").strip():
            raise InputError(f"{entry.where}: `accept` needs a reason for `{gate}`, which the receipt carries.")
    return {gate.lower(): entry.text.strip() for gate, entry in entries.items()}


def _texts(entry: Entry, key: str) -> list[str]:
    return [_text(item, key) for item in (entry.value if isinstance(entry.value, list) else [entry])]


def _text(entry: Entry, key: str) -> str:
    """As it was written: `1e-6` stays that."""
    if not all(c.isprintable() or c.isspace() for c in entry.text):
        raise InputError(f"{entry.where}: `{key}` must hold plain text, and has a character that does not print.")
    if isinstance(entry.value, list | dict):
        raise InputError(f"{entry.where}: `{key}` must hold plain text. Put a word that has a colon in quotes.")
    return entry.text


def _count(keys: dict[str, Entry], key: str, least: int) -> int | None:
    if key in keys and (type(keys[key].value) is not int or keys[key].value < least):
        raise InputError(f"{keys[key].where}: `{key}` must be a whole number, at least {least}.")
    return int(keys[key].value) if key in keys else None


def _seconds(keys: dict[str, Entry], key: str) -> float | None:
    if key not in keys:
        return None
    check_timeout(keys[key].value, f"{keys[key].where}: `{key}`")
    return float(keys[key].value)


def _switch(keys: dict[str, Entry], key: str) -> bool:
    if key in keys and not isinstance(keys[key].value, bool):
        raise InputError(f"{keys[key].where}: `{key}` must be true or false.")
    return key in keys and keys[key].value is True
