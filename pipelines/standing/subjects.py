"""What a partition qualifies."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from rlqual.evidence.layout import RunFolder
from rlqual.evidence.records import Outcome
from rlqual.pipelines import stages
from rlqual.pipelines.stages import Progress
from rlqual.pipelines.standing import last_pins
from rlqual.pipelines.standing.fingerprints import Fingerprint, Hasher, recipe_fingerprint
from rlqual.recipe.loading import load_recipe
from rlqual.recipe.schema import Recipe
from rlqual.workers import Launcher

Launchers = Callable[[Recipe], Launcher]


class Subject(Protocol):
    def fingerprint(self, hasher: Hasher, overrides: Sequence[str] = ()) -> Fingerprint: ...

    def prepare(self, out: Path, overrides: Sequence[str], progress: Progress) -> RunFolder: ...

    def run_phase(
        self, folder: RunFolder, arm: str, phase: str, launchers: Launchers, progress: Progress
    ) -> Outcome: ...


@dataclass(frozen=True)
class RecipeSubject:
    name_or_path: str

    def fingerprint(self, hasher: Hasher, overrides: Sequence[str] = ()) -> Fingerprint:
        own = recipe_fingerprint(load_recipe(self.name_or_path, overrides), hasher)
        return own | last_pins.fingerprint(self.name_or_path)

    def prepare(self, out: Path, overrides: Sequence[str], progress: Progress) -> RunFolder:
        return stages.prepare(load_recipe(self.name_or_path, overrides), out, progress)

    def run_phase(self, folder: RunFolder, arm: str, phase: str, launchers: Launchers, progress: Progress) -> Outcome:
        outcome = stages.run_phase(folder, arm, phase, launchers(stages.saved_recipe(folder)), progress=progress)
        last_pins.remember(self.name_or_path, folder, phase)
        return outcome
