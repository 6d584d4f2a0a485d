"""The launches of all inputs, each under a name of its own."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from rlqual.compare.folders import read_path
from rlqual.compare.secrets import hide_secrets
from rlqual.launchlogs import Launch, Log
from rlqual.launchlogs.frameworks import family
from rlqual.redaction.hiding import Hidden


@dataclass(eq=False)
class Run:
    id: str
    file: str  # the log's name in citations
    log: Log
    launch: Launch
    same_as: "Run | None" = None  # an earlier copy of this very launch

    @cached_property
    def family(self) -> str:
        return family(self.launch.framework)

    def cite(self, line: int) -> str:
        file = f"{self.file}/{self.log.lines_of}" if self.log.lines_of else self.file
        return f"{file}:{line}" if line else self.file


def read_runs(paths: Sequence[Path]) -> list[Run]:
    runs = []
    logs = [read_path(path) for path in paths]
    hide_secrets(logs)
    for file, log in zip(_short_names([Path(log.path) for log in logs]), logs, strict=True):
        for position, launch in enumerate(log.launches, 1):
            runs.append(Run(f"{file}#{launch.name or position}", file, log, launch))
    _mark_copies(runs)
    return runs


def canonical(value: Any) -> Hashable:
    """Equal for equal settings: 1 is 1.0 and NaN is NaN, but false is neither 0 nor "false"."""
    if isinstance(value, Hidden):
        return canonical(value.real)
    if isinstance(value, list | tuple):
        return "list", tuple(map(canonical, value))
    if isinstance(value, dict):
        return "mapping", frozenset((name, canonical(item)) for name, item in value.items())
    if isinstance(value, bool) or value != value:
        return ("word", str(value))
    return value  # type: ignore[no-any-return]


def _short_names(paths: list[Path]) -> list[str]:
    """As much of each path's end as tells it from the others."""
    names, seen = [], Counter[str]()
    for path in paths:
        others = [other.parts for other in paths if other != path]
        length = 1
        while length < len(path.parts) and any(other[-length:] == path.parts[-length:] for other in others):
            length += 1
        name = str(Path(*path.parts[-length:]))
        seen[name] += 1
        names.append(name if seen[name] == 1 else f"{name}({seen[name]})")
    return names


def _mark_copies(runs: list[Run]) -> None:
    originals: dict[Hashable, list[Run]] = {}
    for run in runs:
        launch = run.launch
        marks: list[Hashable] = [(run.log.sha256, launch.first_line, launch.name)] if launch.steps else []
        if launch.started or (launch.pid and launch.steps):
            marks.append((launch.framework, launch.pid, launch.started))
        for mark in marks:
            earlier = originals.setdefault(mark, [])
            copies = (other for other in earlier if other.log is not run.log and _agree(other.launch, launch))
            if not run.same_as and (original := next(copies, None)):
                run.same_as = original.same_as or original
            earlier.append(run)


def _agree(one: Launch, other: Launch) -> bool:
    """One copy may have been taken earlier than the other, so what both hold must match."""
    shared = one.config.keys() & other.config.keys()
    if one.whole and other.whole and one.config.keys() != other.config.keys():
        return False
    if any(canonical(one.config[key].value) != canonical(other.config[key].value) for key in shared):
        return False
    for mine, theirs in zip(one.steps, other.steps, strict=False):
        a, b = mine.metrics, theirs.metrics
        return mine.number == theirs.number and all(canonical(a[n]) == canonical(b[n]) for n in a.keys() & b.keys())
    return bool(shared)
