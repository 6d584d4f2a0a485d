"""What a gate is given, and where its checks leave their findings.

A check holds, fails, finds that its situation did not arise, or could not look. The last makes its gate unmeasured.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from rlqual.errors import Unmeasured as Unmeasured
from rlqual.evidence import ArmEvidence, Batch, Declaration, Step, Timeline
from rlqual.evidence.records import PHASES
from rlqual.gates.result import Suspicion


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

    @property
    def time(self) -> tuple[int, int]:
        return PHASES.index(self.phase) if self.phase in PHASES else -1, self.update or 0


class Failed(Exception):
    def __init__(self, where: Place | Step | Batch, cause: str, advice: str, topic: str = "") -> None:
        super().__init__(cause)
        self.place, self.cause, self.advice, self.topic = Place.of(where), cause, advice, topic

    def told(self, opening: str) -> str:
        where = [opening, self.place.phase and f"{self.place.phase} phase", self.place.label]
        return f"{', '.join(filter(None, where))}: {self.cause}."


@dataclass
class Case:
    """One arm before one gate."""

    arm: ArmEvidence
    declared: Declaration
    measured: dict[str, Any] = field(default_factory=dict)
    mismatches: dict[str, Failed] = field(default_factory=dict)  # the earliest of each check
    blind_spots: dict[str, Unmeasured] = field(default_factory=dict)  # the first of each check
    not_exercised: list[str] = field(default_factory=list)
    warnings: list[Suspicion] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)  # why a pass says less than usual, for the headline
    notes: list[str] = field(default_factory=list)

    @cached_property
    def continuous(self) -> Timeline:
        return Timeline([self.arm.continuous])

    @cached_property
    def restarted(self) -> Timeline:
        return Timeline([self.arm.split, self.arm.resume])

    def all_steps(self) -> Iterator[tuple[Timeline, Step]]:
        return ((timeline, step) for timeline in (self.continuous, self.restarted) for step in timeline.steps)

    def all_batches(self) -> Iterator[tuple[Timeline, Batch]]:
        return ((timeline, batch) for timeline in (self.continuous, self.restarted) for batch in timeline.batches)

    @contextmanager
    def check(self, name: str) -> Iterator[None]:
        """What is raised inside ends this check alone, so that one mismatch hides no other."""
        try:
            yield
        except Failed as mismatch:
            if name not in self.mismatches or mismatch.place.time < self.mismatches[name].place.time:
                self.mismatches[name] = mismatch
        except Unmeasured as blind_spot:
            self.blind_spots.setdefault(f"{name} {blind_spot.needs}", blind_spot)

    def could_not_look(self, reason: str, needs: str = "") -> None:
        self.blind_spots.setdefault(reason, Unmeasured(reason, needs))

    def lacks(self, evidence: str, reason: str, needs: str = "") -> Unmeasured:
        """In the trainer's own words, if it says how to save that evidence."""
        return Unmeasured(self.declared.unsaved.get(evidence, reason), needs)

    def held_in_part(self, unseen: str = "") -> None:
        """The checks that could look found nothing wrong, which is less than a pass."""
        self.measured["weaker_form_held"] = True
        if unseen:
            self.could_not_look(unseen)

    def did_not_arise(self, situation: str) -> None:
        if situation not in self.not_exercised:
            self.not_exercised.append(situation)

    def warn(self, about: str, text: str) -> None:
        if Suspicion(about, text) not in self.warnings:
            self.warnings.append(Suspicion(about, text))

    def count(self, name: str, more: int = 1) -> None:
        self.measured[name] = self.measured.get(name, 0) + int(more)

    def largest(self, name: str, value: float) -> None:
        self.measured[name] = max(self.measured.get(name, 0.0), float(value))

    def within(self, name: str, gap: float, limit_name: str, limit: float) -> bool:
        """Of all gaps of this name, the result keeps the one that comes nearest to its own limit, or passes it most."""
        if name not in self.measured or _share(gap, limit) >= _share(self.measured[name], self.measured[limit_name]):
            self.measured.update({name: float(gap), limit_name: float(limit)})
        return bool(gap <= limit)

    def cover(self, what: str, *, recorded: int = 0, compared: int = 0) -> None:
        """Adds to how much of `what` the evidence holds, and how much of it the gate compared."""
        counts = self.measured.setdefault("coverage", {}).setdefault(what, {"compared": 0, "recorded": 0})
        counts["compared"] += int(compared)
        counts["recorded"] += int(recorded)

    def infer(self, key: str, value: Any) -> None:
        """Notes a setting that was not declared, and that the gate took from the evidence."""
        self.measured.setdefault("inferred", {})[key] = value

    def unless_left_out(self, mismatch: Failed, *keys: str, fits: bool = True) -> Failed | Unmeasured:
        """For a mismatch that another value of one of these keys would explain. Our default for it accuses no one.

        The gate is waived only if such a value `fits` the evidence, and not where one merely might.
        """
        key = next(filter(self.declared.omits, keys), None)
        if key is None:
            return mismatch
        reason = f"{mismatch.cause}. `{key}` is not declared and may explain that; declare it to have this judged"
        if not fits:
            return Unmeasured(reason)
        if not any(spot.needs == key for spot in self.blind_spots.values()):
            self.warn("declaration", f"{reason[:1].upper()}{reason[1:]}.")
        return Unmeasured(reason, key)

    def never_seen(self, cause: str, advice: str, topic: str = "") -> Failed | Unmeasured:
        """For what must happen in some update: a run that broke off might still have shown it."""
        phase = self.arm.continuous
        if phase.finished or len(phase.steps) >= self.declared.updates:
            return Failed(Place("continuous", 1), cause, advice, topic)
        done = f"{len(phase.steps)} of {self.declared.updates} updates"
        return Unmeasured(f"the run broke off after {done}; so far {cause}")


def _share(gap: float, limit: float) -> float:
    if gap <= limit:
        return float(gap / limit) if gap else 0.0
    return float(gap / limit) if gap > limit > 0 else float("inf")
