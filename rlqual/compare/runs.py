"""The launches of all files and folders, each under a name of its own, with its secrets compared but never shown."""

import re
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from rlqual.errors import InputError
from rlqual.files import listing_digest, sha256_file
from rlqual.launchlogs import Launch, Log, Origin, Setting, read_log
from rlqual.launchlogs.launch import Config, family
from rlqual.launchlogs.plain_yaml import read_yaml
from rlqual.redaction import seal
from rlqual.redaction.redactor import HIDDEN, SHORTEST_FOUND, Hidden, Redactor, hide_in_key
from rlqual.redaction.seals import is_guessable
from rlqual.redaction.sources import of_setting

_SAVED_FILES = ("training_args.bin", "trainer_state.json", "config.yaml", "files/config.yaml", ".hydra/config.yaml")

_MASK = re.compile(r"(?i)\*{3,}|<redacted>|\[(?:masked|filtered)\]")


def read_path(path: Path) -> Log:
    try:
        folder = path.is_dir()
        own = folder and (path / "run.json").is_file()
        saved = [name for name in _SAVED_FILES if folder and (path / name).is_file()]
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check the path.") from None
    if own or (path.name == "run.json" and not folder):
        return _run_folder(path if own else path.parent)
    if folder and not saved:
        raise InputError(
            f"{path}: is a folder with no run.json, trainer_state.json or config.yaml. Name the log files in it."
        )
    if saved[:2] == ["training_args.bin", "trainer_state.json"]:
        return _trl_checkpoint(path, {name: read_log(path / name) for name in saved[:2]})
    return read_log(path / saved[0] if saved else path)


def _trl_checkpoint(path: Path, logs: dict[str, Log]) -> Log:
    """The config from one file, and the steps from the other."""
    arguments, launch = (log.launches[0] for log in logs.values())
    launch.config, launch.source = arguments.config, arguments.source
    sha256 = listing_digest({name: log.sha256 for name, log in logs.items()})
    return Log(str(path), sha256, sum(log.size for log in logs.values()), [launch], lines_of="trainer_state.json")


def _run_folder(path: Path) -> Log:
    """A launch for each arm."""
    from rlqual.evidence import read_run  # slow to load, and no log needs it
    from rlqual.evidence.codec import to_json
    from rlqual.evidence.declaration import chosen_settings
    from rlqual.evidence.metrics import step_metrics

    run = read_run(path)
    try:
        rows = (path / "run.json").read_text("utf-8", "replace").splitlines()
        files = [path / "run.json", *filter(Path.is_file, (path / "evidence").rglob("*"))]
        sha256 = listing_digest({file.relative_to(path).as_posix(): sha256_file(file) for file in files})
        size = sum(file.stat().st_size for file in files)
    except OSError as error:
        raise InputError(f"{error.filename}: cannot be read ({error.strerror}). Check its permissions.") from None
    places = read_yaml(list(enumerate(rows, 1))).settings  # JSON is YAML, whose reader knows the lines
    arms = (run.header.recipe or {}).get("arms")
    launches = []
    for arm in run.arms:
        launch = Launch("rlqual", 1, len(rows), name=arm.name, notes=arm.damage[:5])
        config = Config()
        if isinstance(arms, dict) and isinstance(recipe := arms.get(arm.name), dict):
            launch.source = "recipe"
            for key, value in recipe.items():
                config.put(key, value, 0)
        elif arm.declared:
            launch.source = "declaration"
            for key, value in to_json(chosen_settings(arm.declared)).items():
                config.put(key, value, 0)
        for key, setting in config.settings.items():
            place = places.get(f"recipe.arms.{arm.name}.{key}")
            launch.config[key] = Setting(setting.value, place.line if place else 0)
        steps = step_metrics(arm.continuous) or step_metrics(arm.split) | step_metrics(arm.resume, arm.split)
        for number, metrics in steps.items():
            launch.steps.add(number, 0, tuple(metrics), tuple(metrics.values()))
        launches.append(launch)
    return Log(str(path), sha256, size, launches, lines_of="run.json")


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
