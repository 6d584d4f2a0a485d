"""The catalogue's entries. Reading them needs no torch."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from rlqual.errors import InputError
from rlqual.faults.recipes import RECIPES
from rlqual.text import suggest

_FILES = ("reported.yaml", "further.yaml", "healthy.yaml")


@dataclass(frozen=True)
class Entry:
    id: str
    summary: str
    recipe: str  # a key of RECIPES
    injection: str | None = None  # the module of `injections` that has a function named after this entry
    gates: list[str] = field(default_factory=list)  # one of these must fail; a healthy case has none
    thread: str | None = None

    @property
    def is_fault(self) -> bool:
        return bool(self.gates)

    @property
    def overrides(self) -> dict[str, Any]:
        return RECIPES[self.recipe]

    @property
    def parts(self) -> str | None:
        """As `Job.parts` takes it."""
        return self.injection and f"rlqual.faults.injections.{self.injection}:{self.id.replace('-', '_')}"

    def to_json(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "summary": self.summary,
            "overrides": self.overrides,
            "expected": self.gates,
            "thread": self.thread,
        }


@functools.cache
def catalogue() -> dict[str, Entry]:
    """Faults first, then healthy cases."""
    listed = (fields for name in _FILES for fields in yaml.safe_load(Path(__file__).with_name(name).read_bytes()))
    return {fields["id"]: Entry(**fields) for fields in listed}


def select(ids: Sequence[str]) -> list[Entry]:
    """The named entries in the catalogue's order, or all if none is named."""
    entries = catalogue()
    wanted = [name.strip().lower() for given in ids for name in given.split(",")]
    for name in wanted:
        if name not in entries:
            raise InputError(
                f"--only {name[:80]}: the catalogue has no such entry.{suggest(name[:80], entries)} "
                "`rlqual faults --list` shows them all."
            )
    return [entry for entry in entries.values() if not wanted or entry.id in wanted]
