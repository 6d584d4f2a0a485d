"""What a worker is told to do."""

from dataclasses import dataclass, replace
from pathlib import Path

from rlqual.evidence.declaration import Declaration
from rlqual.evidence.layout import REPLAY
from rlqual.recipe.schema import Arm


@dataclass(frozen=True)
class Job:
    """One phase of one arm."""

    arm: Arm
    phase: str  # continuous, split or resume; or replay, whose folder lies inside that of its phase
    phase_folder: Path
    checkpoint_folder: Path
    packet_folder: Path
    model_folder: Path
    declared: Declaration
    parts: str | None = None  # "module:name[:argument]", a factory of replaced parts; never set from a recipe
    snapshots: Path | None = None  # where they go, if this phase is to be replayed

    @property
    def last_update(self) -> int:
        return self.arm.training.split_after if self.phase == "split" else self.arm.training.updates

    def for_replay(self) -> "Job":
        """One process replays all workers."""
        workers, sampling = replace(self.arm.workers, count=1, sharding="none"), replace(self.arm.sampling, lag=0)
        arm = replace(self.arm, workers=workers, sampling=sampling)
        return replace(self, arm=arm, phase=REPLAY, phase_folder=self.phase_folder / REPLAY, parts=None)
