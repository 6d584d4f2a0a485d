"""What a launcher and its supervisor say to each other."""

from dataclasses import dataclass
from pathlib import Path

from rlqual.evidence.records import BreakKind
from rlqual.recipe.schema import Arm
from rlqual.trainer.job import Job

PEER_GRACE_SECONDS = 5.0  # how long a secondary failure waits for the one that caused it


@dataclass(frozen=True)
class RaySettings:
    address: str | None
    wait_seconds: float
    expected: list[int]  # how many processes each coming phase needs
    rewards: list[str]  # to ship to a cluster


@dataclass(frozen=True)
class Assignment:
    """Run this phase. The answer is a Failure, or None."""

    job: Job
    device: str  # cpu or cuda; on a cluster also auto
    threads: int  # of each worker
    scratch: Path  # private, on the driver's machine: raw logs and the rendezvous file
    environment: dict[str, str]
    working_folder: str
    import_path: list[str]


@dataclass(frozen=True)
class Reservation:
    """See whether the cluster can hold this arm. The answer is a Failure, or None."""

    arm: Arm


@dataclass(frozen=True)
class Failure:
    reason: str
    detail: str = ""  # a traceback, for the log
    secondary: bool = False  # what a worker sees when another one has gone
    fatal: bool = False  # the supervisor can run no more phases
    kind: BreakKind = "error"


def root_cause(failures: list[Failure]) -> Failure:
    return min(failures, key=lambda failure: failure.secondary)
