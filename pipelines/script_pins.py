"""What a script's receipt pins, and whether a launch still is what it was signed for."""
# A job's words need be no valid paths, and its links must not be followed.
# ruff: noqa: PTH100

import json
import os
import shlex
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rlqual.evidence.codec import write_record
from rlqual.evidence.layout import RunFolder
from rlqual.guard.commands import OUTPUT_NAME, values
from rlqual.pipelines.differences import ELSEWHERE, Differences, compare
from rlqual.pipelines.folders import read_or_none
from rlqual.pipelines.pins import Pins, collect, journal_of, pins_record, read_journal
from rlqual.redaction import Match, match_command, match_seal, redact_command, seal

ARM = "script"


def write_pins(folder: RunFolder, command: Sequence[str]) -> None:
    seen = read_journal(journal := journal_of(folder, ARM))
    pins = collect(seen, folder.path, Path.cwd(), command)
    for name in {os.path.abspath(name) for name in pins.sha256} - seen["read"].keys():
        journal.note("named", name)  # so that an edit before the next phase shows
    read = [Path(name) for name, stamp in seen["read"].items() if stamp and name not in seen["wrote"]]
    # An option may look like an output and name an input.
    inputs = {
        option
        for option, value in values(command)
        if OUTPUT_NAME.fullmatch(option) and not Path.cwd().is_relative_to(place := os.path.abspath(value))
        if any(file.is_relative_to(place) for file in read)
    }
    outputs = sorted({option for option, _ in values(command) if OUTPUT_NAME.fullmatch(option)} - inputs)
    essence = _without(command, outputs.__contains__)
    sealed = seal(json.dumps(essence)) if redact_command(command) != list(command) else ""
    write_record(pins_record(folder, ARM), replace(pins, outputs=outputs, command=sealed))


def compare_launch(
    folder: Path, predicate: dict[str, Any], command: Sequence[str], script: Path | None, found: Differences
) -> None:
    """Adds each difference between the check and a launch by `command`, or of `script`, from here."""
    if not predicate.get("command"):
        found.changes.append("the receipt is for a recipe, not for a script")
        return
    pins = read_or_none(pins_record(RunFolder(folder), ARM), Pins)
    if pins is None:
        found.changes.append("the receipt pins no script")
        return
    if command:
        _compare_command(predicate["command"], command, pins, found)
    if script is None:
        compare(pins, Path.cwd(), found)
    elif pins.script is None:
        found.changes.append("the receipt is for a command that has no script file")
    else:
        home = Path(pins.script).parent
        beside = (name for name in pins.sha256 if Path(name).is_absolute() == home.is_absolute() and ":" not in name)
        beside = (name for name in beside if not home.is_absolute() or Path(name).is_relative_to(home))
        moved = {name: script.parent / os.path.relpath(name, home) for name in beside} | {pins.script: script}
        compare(pins, Path.cwd(), found, moved, files_alone=not command)


def _compare_command(saved: list[str], command: Sequence[str], pins: Pins, found: Differences) -> None:
    named = {option for option, _ in values(saved)}

    def is_free(option: str) -> bool:
        is_new_output = pins.pins_version > 1 and option not in named and OUTPUT_NAME.fullmatch(option)
        return option in pins.outputs or bool(is_new_output and "ckpt" not in option and "checkpoint" not in option)

    def is_ignored(option: str) -> bool:
        return bool(option) and (found.ignores(option) or found.ignores(option.lstrip("-")))

    def match_without(drop: Callable[[str], bool]) -> Match:
        return match_command(_without(saved, drop), _without(command, drop))

    match = match_without(is_free)
    if pins.command and (sealed := match_seal(pins.command, json.dumps(_without(command, is_free)))) != Match.UNKNOWN:
        match = sealed
    ignored = sorted({option for option, _ in values([*saved, *command]) if is_ignored(option)})
    if ignored and match is not Match.EQUAL:
        found.not_compared += [f"{option}, as --ignore asks" for option in ignored]
        match = match_without(lambda option: is_free(option) or is_ignored(option))
    now, then = shlex.join(redact_command(command)), shlex.join(saved)
    if match is Match.UNKNOWN:
        why = f", {ELSEWHERE}" if pins.command and not ignored else ""
        found.not_compared.append(f"the secrets in the command{why}")
    elif match is Match.DIFFERENT:
        secret = "a secret in the command is not the one that was qualified"
        found.changes.append(secret if now == then else f"the command is `{now}`, and was qualified as `{then}`")


def _without(command: Sequence[str], drop: Callable[[str], bool]) -> list[str]:
    """Without some options and their values."""
    kept: list[str] = []
    for word, (option, value) in zip(command, values(command), strict=True):
        if not (option and drop(option)):
            kept.append(word)
        elif value == word:
            kept.pop()
    return kept
