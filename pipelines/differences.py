"""How what a job would read today differs from its pins."""
# A job's words need be no valid paths, and its links must not be followed.
# ruff: noqa: PTH100, PTH117

import fnmatch
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rlqual.pipelines import dependencies, digests
from rlqual.pipelines.pins import ABSENT, EDITED, IN_HUB, PINS_VERSION, Pins, matching
from rlqual.redaction import Match

ELSEWHERE = "which was sealed with another key"


@dataclass
class Differences:
    ignore: Sequence[str] = ()  # names or patterns of files, folders, variables, packages and options
    changes: list[str] = field(default_factory=list)
    not_compared: list[str] = field(default_factory=list)
    states: list[str] = field(default_factory=list)  # of the changes: the same from any folder, new after each edit

    def ignores(self, name: str) -> bool:
        within = any(Path(os.path.abspath(name)).is_relative_to(os.path.abspath(each)) for each in self.ignore if each)
        return within or any(fnmatch.fnmatchcase(name, pattern) for pattern in self.ignore)

    def add(self, name: str, change: str, state: str | None = None) -> None:
        if self.ignores(name):
            self.not_compared.append(f"{name}, as --ignore asks")
        else:
            self.changes.append(change)
            self.states.append(change if state is None else state)


def compare(
    pins: Pins, home: Path, found: Differences, moved: dict[str, Path] | None = None, files_alone: bool = False
) -> None:
    """`home` is where the pins' own is today, and `moved` gives some files other places."""
    if pins.pins_version > PINS_VERSION:
        found.changes.append("the receipt's pins are of a later release. Upgrade rlqual")
        return
    for name, pin in pins.sha256.items():
        _compare_file((moved or {}).get(name) or _place(name, pins, home), pin, name.startswith(IN_HUB), found)
    pinned = {_place(name, pins, home) for name in pins.sha256}
    for name, patterns in pins.folders.items():
        for file in matching(_place(name, pins, home), patterns):
            if file not in pinned:
                found.add(_short(file), f"{_short(file)} was added to a folder that the job reads", file.name)
    found.not_compared += pins.unseen
    if pins.pins_version < PINS_VERSION:
        found.not_compared.append("data, weights, variables and packages, which the receipt's release did not pin")
    elif files_alone:
        found.not_compared.append("the command, variables, hub revisions and packages, which need `-- COMMAND`")
        return
    for name, value in pins.variables.items():
        match = digests.match_variable(value, name)
        if match is Match.DIFFERENT:
            now, then = digests.shown(digests.variable_pin(name)), digests.shown(value)
            found.add(name, f"${name} changed" if now == then else f"${name} is {now}, and was qualified as {then}")
        elif match is Match.UNKNOWN:
            found.not_compared.append(f"${name}, {ELSEWHERE}")
    _compare_commits(pins, found)
    if pins.packages:
        _compare_packages(pins, home, pinned, found)


def compare_versions(then: dict[str, str], now: dict[str, str], found: Differences) -> None:
    for name, version in then.items():
        if now.get(name) != version:
            found.add(name, f"{name} is {now.get(name, 'not installed')}, and was qualified as {version}")


def _compare_file(place: Path, pin: str, downloads: bool, found: Differences) -> None:
    name = _short(place)
    if pin == EDITED:
        found.add(name, f"{name} changed while it was being checked", "")
    elif pin == ABSENT:
        if place.exists():
            found.add(name, f"{name} is new, and the job looks for it", place.name)
    elif place.exists() or not downloads:
        try:
            match = digests.match_file(pin, place)
            if match is Match.DIFFERENT:
                today = digests.file_pin(place)
                shown = "" if " " in today + pin else f" (SHA-256 {today[:12]}, receipt {pin[:12]})"
                found.add(name, f"{name} changed{shown}", today)
            elif match is Match.UNKNOWN:
                found.not_compared.append(f"the secrets in {name}, {ELSEWHERE}")
        except OSError:
            found.add(name, f"{name} cannot be read, and the receipt pins it", place.name)


def _compare_commits(pins: Pins, found: Differences) -> None:
    for key, commit in pins.hub.items():
        repo, _, branch = key.partition("@")
        name, published = dependencies.hub_name(repo), dependencies.published_commit(repo, branch)
        today = published or dependencies.cached_commit(dependencies.hub_cache(), repo, branch)
        if today and today != commit:
            found.add(name, f"{name} is at revision {today[:12]}, and was qualified at {commit[:12]}")
        elif not published and not (today and dependencies.is_offline()):
            found.not_compared.append(f"the revision of {name}, as the hub did not answer")


def _compare_packages(pins: Pins, home: Path, pinned: set[Path], found: Differences) -> None:
    python = str(home / pins.python) if "/" in pins.python else pins.python or sys.executable
    if (answer := dependencies.ask_python(python)) is None:
        found.add("python", f"{python} cannot be run, and the job was qualified on it")
        return
    path = [*(str(_place(folder, pins, home)) for folder in pins.path), *answer[1]]
    today = {"python": answer[0], **dependencies.versions(path)}
    compare_versions(pins.packages, today, found)
    if all(today.get(name) == version for name, version in pins.packages.items()):
        for name, file in dependencies.origins(path, pins.modules).items():
            if file not in pinned and digests.match_file(pins.modules[name], file) is Match.DIFFERENT:
                found.add(name, f"`import {name}` finds {file}, which is not what was qualified")


def _place(name: str, pins: Pins, home: Path) -> Path:
    """A path outside the checkout, such as ../lib, may have moved along with it."""
    if name.startswith(IN_HUB):
        return dependencies.hub_cache() / name.removeprefix(IN_HUB)
    if pins.home and os.path.isabs(name):
        along = Path(os.path.normpath(home / os.path.relpath(name, pins.home)))
        return along if along.exists() else Path(name)
    return home / name


def _short(place: Path) -> str:
    return str(place.relative_to(Path.cwd()) if place.is_relative_to(Path.cwd()) else place)
