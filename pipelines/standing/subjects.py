"""What can be qualified, as partitions: the shipped recipes, and each recipe and check in a folder."""

import os
from collections.abc import Callable, Sequence
from contextlib import chdir
from dataclasses import dataclass, field, replace
from pathlib import Path

from rlqual.adapters.script.command import check_command
from rlqual.errors import InputError
from rlqual.evidence.codec import to_json
from rlqual.evidence.layout import RunFolder
from rlqual.evidence.records import Outcome
from rlqual.guard.commands import OUTPUT_NAME, values
from rlqual.packets import load_packet, locate_packet
from rlqual.pipelines import stages
from rlqual.pipelines.attempts import attempt_phase
from rlqual.pipelines.check import Check, heldout_prompts, launch_phase, prepare_check
from rlqual.pipelines.folders import read_header
from rlqual.pipelines.stages import Progress
from rlqual.pipelines.standing import fingerprints
from rlqual.pipelines.standing.check_file import read_check_file
from rlqual.pipelines.standing.fingerprints import Fingerprint, digest, files_digest, python_file
from rlqual.recipe.document import read_file
from rlqual.recipe.loading import load_recipe, shipped_recipes
from rlqual.recipe.schema import Arm, Recipe
from rlqual.redaction import redact_command, seal
from rlqual.reference.registry import Registry, load
from rlqual.text import printable
from rlqual.workers import Launcher

Launchers = Callable[[Recipe], Launcher]
_CONFIGURATION = (".sh", ".yaml", ".yml", ".toml")  # any other file that a command names may be its output
_MOST_WATCHED = 10_000
_OUR_KEYS = {*Arm.__dataclass_fields__, "arms"}


@dataclass(frozen=True)
class RecipeSubject:
    name_or_path: str

    def fingerprint(self, overrides: Sequence[str] = ()) -> Fingerprint:
        own = fingerprints.recipe_fingerprint(load_recipe(self.name_or_path, overrides))
        return own | fingerprints.pins_fingerprint(self.name_or_path)

    def prepare(self, out: Path, overrides: Sequence[str], progress: Progress) -> RunFolder:
        return stages.prepare(load_recipe(self.name_or_path, overrides), out, progress)

    def run_phase(self, folder: RunFolder, arm: str, phase: str, launchers: Launchers, progress: Progress) -> Outcome:
        outcome = stages.run_phase(folder, arm, phase, launchers(stages.saved_recipe(folder)), progress=progress)
        fingerprints.remember_pins(self.name_or_path, folder, phase)
        return outcome


@dataclass(frozen=True)
class CheckSubject:
    path: Path
    _begun: dict[Path, Check] = field(default_factory=dict, compare=False)  # by run folder

    def fingerprint(self, overrides: Sequence[str] = ()) -> Fingerprint:
        if overrides:
            raise InputError(f"{self.path}: a check takes no overrides. Edit the file, or a copy of it.")
        wanted, home = read_check_file(self.path), self.path.parent
        command = wanted.check.command
        named = [home / value for option, value in values(command) if value and not OUTPUT_NAME.fullmatch(option)]
        models = [path for path in named if os.path.isfile(path / "config.json")]  # noqa: PTH113 (any word may be here)
        files = [path for path in named if os.path.isfile(path)]  # noqa: PTH113
        names = filter(None, [*wanted.watch, wanted.reference])
        watched = [file for name in names for file in self._files_under(home / Path(name).expanduser())]
        written = to_json(wanted)
        return {
            "check": digest(written) if redact_command(command) == command else seal(digest(written)),
            "script": digest([python_file(path) for path in files if path.suffix == ".py"]),
            "configuration": files_digest((path for path in files if path.suffix in _CONFIGURATION), home),
            "weights": files_digest((file for model in models for file in model.iterdir() if file.is_file()), home),
            "packet": load_packet(locate_packet(wanted.heldout, home)).sha256 if wanted.heldout else "",
            "watched files": files_digest(watched, home),
            **fingerprints.installation(),
            **fingerprints.pins_fingerprint(str(self.path)),
        }

    def prepare(self, out: Path, overrides: Sequence[str], progress: Progress) -> RunFolder:
        return prepare_check(self._begin(out), out, self.path.stem)

    def run_phase(self, folder: RunFolder, arm: str, phase: str, launchers: Launchers, progress: Progress) -> Outcome:
        outcome = attempt_phase(folder, arm, phase, lambda replays: self._launch(folder, phase, progress, replays))
        fingerprints.remember_pins(str(self.path), folder, phase)
        return outcome

    def reference(self) -> Registry:
        name = read_check_file(self.path).reference
        return load(self.path.parent / Path(name).expanduser() if name else None)

    def _begin(self, out: Path) -> Check:
        if out not in self._begun:
            file, home = read_check_file(self.path), self.path.parent
            options = replace(file.check.options, heldout=heldout_prompts(file.heldout or None, home))
            with chdir(home):
                try:
                    check_command(file.check.command)
                except InputError as error:
                    raise InputError(f"{self.path}: {error}") from None
            self._begun[out] = replace(file.check, options=options, reference=self.reference())
        return self._begun[out]

    def _launch(self, folder: RunFolder, phase: str, progress: Progress, replays: bool) -> Outcome:
        wanted = self._begin(folder.path)
        if redact_command(wanted.command) != read_header(folder).command:
            return Outcome("broken", f"the command in {self.path.name} changed since the run began.")
        with chdir(self.path.parent):
            return launch_phase(wanted, folder, phase, progress, replays)

    def _files_under(self, path: Path) -> list[Path]:
        """Hidden files and Python's caches change by themselves, and so do run folders."""
        found = [path] if path.is_file() else []
        for folder, inner, names in os.walk(path):
            inner[:] = [name for name in inner if name[0] != "." and name != "__pycache__"]
            inner[:] = [name for name in inner if not Path(folder, name, "run.json").exists()]
            found += [file for name in names if name[0] != "." and (file := Path(folder, name)).is_file()]
            if len(found) > _MOST_WATCHED:
                raise InputError(f"{self.path}: `watch`: {path} holds over {_MOST_WATCHED:,} files. Name fewer.")
        return found


Subject = RecipeSubject | CheckSubject


def own_partitions(folder: Path) -> dict[str, Subject]:
    """By file name, suffix and all, so that none takes a shipped recipe's place."""
    files = (path for path in sorted(folder.iterdir()) if path.suffix.lower() in (".yaml", ".yml"))
    subjects = {_key(path): _subject(path) for path in files if not path.name.startswith(".") and path.is_file()}
    return {key: subject for key, subject in subjects.items() if subject}


def all_partitions(folder: Path) -> dict[str, Subject]:
    return {name: RecipeSubject(name) for name in shipped_recipes()} | own_partitions(folder)


def _subject(path: Path) -> Subject | None:
    """None for another program's file. One that cannot be read counts, so that its run says what is wrong."""
    try:
        content = read_file(path, path.name, ()).value
    except InputError:
        return RecipeSubject(str(path))
    if isinstance(content, list):
        return None
    keys = {key.lower() for key in content} - {"version"} if isinstance(content, dict) else set()
    if "command" in keys:
        return CheckSubject(path)
    return RecipeSubject(str(path)) if not keys or keys & _OUR_KEYS else None


def _key(path: Path) -> str:
    """Dagster reads `...` as a range, and refuses control characters."""
    return printable(path.name).replace("\n", "\\n").replace("\t", "\\t").replace("...", "…")
