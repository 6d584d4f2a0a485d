"""The launches of all inputs, each under a name of its own, and with its secrets compared but never shown."""

import re
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from rlqual.compare.folders import read_path
from rlqual.launchlogs import Launch, Log, Origin, Setting
from rlqual.launchlogs.launch import family
from rlqual.redaction import seal
from rlqual.redaction.redactor import HIDDEN, SHORTEST_FOUND, Hidden, Redactor, hide_in_key
from rlqual.redaction.seals import is_guessable
from rlqual.redaction.sources import of_setting

_MASK = re.compile(r"(?i)\*{3,}|<redacted>|\[(?:masked|filtered)\]")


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


def hide_secrets(logs: Sequence[Log]) -> None:
    """Leaves nothing in the logs that would show a secret, or let one be guessed."""
    secrets: set[str] = set()
    values: dict[tuple[str, str], Any] = {}
    for log in logs:
        # Launches repeat most of their settings, and each is looked at once.
        own = {(key, repr(s.value)): s.value for launch in log.launches for key, s in launch.config.items()}
        found = {secret for (key, _), value in own.items() for secret in of_setting(key, value)}
        found |= {secret for key, _ in own for secret in of_setting("", key)}
        if any(map(is_guessable, found | log.secrets)):
            log.sha256 = seal(log.sha256)
            log.notes.append("it holds a secret that its SHA-256 could give away, so the digest is sealed")
        secrets |= found | {secret for secret in log.secrets if len(secret) >= SHORTEST_FOUND}
        values |= own
    redactor = Redactor(secrets)
    shown = {(key, text): (hide_in_key(key), redactor.setting(key, value)) for (key, text), value in values.items()}
    for launch in (launch for log in logs for launch in log.launches):
        config, launch.config = launch.config, {}
        launch.damage = [hide_in_key(reason) for reason in launch.damage]
        for key, setting in config.items():
            name, value = shown[key, repr(setting.value)]
            origin = Origin.UNKNOWN if _was_masked(key, setting.value) else setting.origin
            launch.config[name] = Setting(value, setting.line, origin)


def _was_masked(key: str, value: Any) -> bool:
    """By whoever wrote the file, so two that look alike may differ. transformers masks any field named `*_token`."""
    if not isinstance(value, str):
        return isinstance(value, list) and HIDDEN in str(value)
    by_transformers = key.endswith("_token") and not key.endswith("hub_token") and value == f"<{key.upper()}>"
    return by_transformers or HIDDEN in value or bool(_MASK.fullmatch(value))
