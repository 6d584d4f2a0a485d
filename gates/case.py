"""What a gate is given, and how it answers: it returns to pass, or raises `Failed` or `Unmeasured`."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from rlqual.evidence.declaration import Declaration
from rlqual.evidence.views import ArmEvidence, Batch, Step, Timeline


@dataclass(frozen=True)
class Place:
    phase: str | None = None
    update: int | None = None  # orders failures; 0 is before training
    label: str = ""

    @classmethod
    def of(cls, where: "Place | Step | Batch") -> "Place":
        if isinstance(where, Step):
            return cls(where.phase, where.index, f"update {where.index}")
        if isinstance(where, Batch):
            return cls(where.phase, where.after_update + 1, f"rollout {where.index}")
        return where


class Failed(Exception):
    def __init__(self, where: Place | Step | Batch, cause: str, advice: str, topic: str = "") -> None:
        super().__init__(cause)
        self.place, self.cause, self.advice, self.topic = Place.of(where), cause, advice, topic


class Unmeasured(Exception):
    """Says why, and what would measure it."""


@dataclass
class Case:
    """One arm before one gate, and the gate's notes."""

    arm: ArmEvidence
    declared: Declaration
    measured: dict[str, Any] = field(default_factory=dict)
    not_exercised: list[str] = field(default_factory=list)

    @property
    def continuous(self) -> Timeline:
        return Timeline([self.arm.continuous])

    @property
    def restarted(self) -> Timeline:
        return Timeline([self.arm.split, self.arm.resume])

    def all_steps(self) -> Iterator[tuple[Timeline, Step]]:
        return ((timeline, step) for timeline in self.arm.timelines for step in timeline.steps)

    def all_batches(self) -> Iterator[tuple[Timeline, Batch]]:
        return ((timeline, batch) for timeline in self.arm.timelines for batch in timeline.batches)

    def count(self, name: str, more: int = 1) -> None:
        self.measured[name] = self.measured.get(name, 0) + int(more)

    def largest(self, name: str, value: float) -> None:
        self.measured[name] = max(self.measured.get(name, 0.0), float(value))

    def skip(self, check: str) -> None:
        if check not in self.not_exercised:
            self.not_exercised.append(check)

    def never_seen(self, cause: str, advice: str) -> Failed | Unmeasured:
        """For what must happen in some update: a run that broke off might still have shown it."""
        phase = self.arm.continuous
        if phase.finished or len(phase.steps) >= self.declared.updates:
            return Failed(Place("continuous", 1), cause, advice)
        return Unmeasured(
            f"the run broke off after {len(phase.steps)} of {self.declared.updates} updates; so far {cause}"
        )
