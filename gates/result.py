"""What a gate says, and what all gates say together."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any


class Status(StrEnum):
    PASS = "pass"
    FAIL = "fail"
    UNMEASURED = "unmeasured"
    BLOCKED = "blocked"


class Verdict(StrEnum):
    QUALIFIED = "qualified"
    REJECTED = "rejected"
    INCONCLUSIVE = "inconclusive"


@dataclass(frozen=True)
class GateResult:
    arm: str
    gate: str
    status: Status
    required: bool
    cause: str = ""  # of a failure, with where it lies; or why the gate is unmeasured or blocked
    advice: str = ""  # what to try
    measured: dict[str, Any] = field(default_factory=dict)  # values and their thresholds
    not_exercised: list[str] = field(default_factory=list)
    phase: str | None = None  # where a failure first shows
    update: int | None = None

    def to_json(self) -> dict[str, Any]:
        return {
            "arm": self.arm,
            "gate": self.gate,
            "status": self.status.value,
            "required": self.required,
            "cause": f"{self.cause} {self.advice}".strip(),
            "measured": self.measured,
            "not_exercised": self.not_exercised,
        }


@dataclass(frozen=True)
class Judgement:
    results: list[GateResult]  # arm by arm, each in the order of `rlqual.gates.names.GATE_NAMES`
    failures: list[GateResult]  # the likely root first
    broke_off: list[str]  # what did not finish, or is damaged
    notes: list[str]

    @property
    def verdict(self) -> Verdict:
        if self.failures:
            return Verdict.REJECTED
        lacking = any(result.required and result.status is not Status.PASS for result in self.results)
        return Verdict.INCONCLUSIVE if lacking or self.broke_off or not self.results else Verdict.QUALIFIED

    def to_json(self) -> dict[str, Any]:
        root = self.failures[0] if self.failures else None
        return {
            "verdict": self.verdict.value,
            "first_failure": {"arm": root.arm, "gate": root.gate} if root else None,
            "gates": [result.to_json() for result in self.results],
            "not_measured": [
                {"arm": result.arm, "gate": result.gate}
                for result in self.results
                if result.status in (Status.UNMEASURED, Status.BLOCKED)
            ],
            "broke_off": self.broke_off,
            "notes": self.notes,
        }
