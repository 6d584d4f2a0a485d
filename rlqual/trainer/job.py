"""What a worker is told to do."""

from dataclasses import dataclass
from pathlib import Path

from rlqual.evidence.declaration import Declaration
from rlqual.recipe.schema import Arm


@dataclass(frozen=True)
class Job:
    """One phase of one arm."""

    arm: Arm
    phase: str  # continuous, split or resume
    phase_folder: Path
    checkpoint_folder: Path
    packet_folder: Path
    model_folder: Path
    declared: Declaration
    parts: str | None = None  # "module:name[:argument]", a factory of replaced parts; never set from a recipe
