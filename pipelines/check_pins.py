"""What a script's receipt pins, and whether a launch still is what it was signed for."""

import os
import shlex
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlqual.evidence.codec import DamagedEvidence, read_record, write_record
from rlqual.evidence.layout import RunFolder
from rlqual.files import sha256_file
from rlqual.recorder.sources import SOURCES, Sources
from rlqual.redaction import redact_command

ARM = "script"


@dataclass(frozen=True)
class Pins:
    """Paths are relative to the folder that the check ran in, so that a checkout may move."""

    script: str | None
    sha256: dict[str, str]  # of the script, the user's modules that it loaded, and the files that its command names


class Pinning:
    """Collects the pins while the phases run. A file counts as it was when it was first seen."""

    def __init__(self, named: Iterable[Path]) -> None:
        self._named = {str(file): _sha256(file) for file in named}
        self._loaded: dict[str, str] = {}
        self._script: str | None = None

    def note_phase(self, folder: RunFolder, scratch: Path) -> None:
        for file in sorted(scratch.glob(SOURCES)):
            sources = read_record(file, Sources)
            self._script, self._loaded = self._script or sources.script, sources.sha256 | self._loaded
        # A named file that the run changed, such as a log, is an output.
        self._named = {name: digest for name, digest in self._named.items() if digest == _sha256(Path(name))}
        files = {_portable(name): digest for name, digest in sorted((self._named | self._loaded).items()) if digest}
        write_record(_record(folder), Pins(self._script and _portable(self._script), files))


def changes_since(folder: Path, predicate: dict[str, Any], command: Sequence[str], script: Path | None) -> list[str]:
    """One sentence for each difference between the check and a launch by `command`, or of `script`, from here."""
    if not predicate.get("command"):
        return ["the receipt is for a recipe, not for a script"]
    try:
        pins = read_record(_record(RunFolder(folder)), Pins)
    except DamagedEvidence:
        return ["the receipt pins no script"]
    changes = []
    if command and redact_command(command) != predicate["command"]:
        now, then = shlex.join(redact_command(command)), shlex.join(predicate["command"])
        changes.append(f"the command is `{now}`, and was qualified as `{then}`")
    places = {name: Path(name) for name in pins.sha256}
    if script is not None:
        if pins.script is None:
            return [*changes, "the receipt is for a command that has no script file"]
        home = Path(pins.script).parent
        beside = (name for name in places if Path(name).is_absolute() == home.is_absolute())
        places |= {name: script.parent / os.path.relpath(name, home) for name in beside} | {pins.script: script}
    for name, place in places.items():
        today = _sha256(place)
        if today is None:
            changes.append(f"{place} cannot be read, and the receipt pins it")
        elif today != pins.sha256[name]:
            changes.append(f"{place} changed (SHA-256 {today[:12]}, receipt {pins.sha256[name][:12]})")
    return changes


def _record(folder: RunFolder) -> Path:
    return folder.plan(ARM).with_name("pins.json")


def _portable(name: str) -> str:
    here = Path.cwd().resolve()
    return str(Path(name).relative_to(here)) if Path(name).is_relative_to(here) else name


def _sha256(file: Path) -> str | None:
    with suppress(OSError):
        return sha256_file(file)
    return None
