"""What a gate says, and what all gates say together."""

from dataclasses import asdict, dataclass, field
from enum import StrEnum
from typing import Any

from rlqual.evidence.records import BreakKind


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
class Suspicion:
    """A warning: suspect, but not shown to be wrong."""

    about: str
    text: str


@dataclass(frozen=True)
class GateResult:
    arm: str
    gate: str
    status: Status
    required: bool  # all gates are, but `convergence` only on request
    cause: str = ""  # every mismatch, with where it lies; or why the gate is unmeasured or blocked
    advice: str = ""  # what to try
    measured: dict[str, Any] = field(default_factory=dict)  # values and their thresholds
    not_exercised: list[str] = field(default_factory=list)
    phase: str | None = None  # where a failure first shows
    update: int | None = None
    topics: list[str] = field(default_factory=list)  # of the mismatches
    explained_by: str | None = None  # the gate whose earlier failure accounts for this result
    waiver: str = ""  # the user's word by which it may stay unmeasured
    accepted: str = ""  # the user's reason to launch although it fails
    warnings: list[Suspicion] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    own_error: bool = False  # the gate itself crashed

    @property
    def rejects(self) -> bool:
        return self.status is Status.FAIL and not self.accepted

    @property
    def withholds(self) -> bool:
        """It had to be measured, and was not."""
        return self.required and self.status in (Status.UNMEASURED, Status.BLOCKED) and not self.waiver

    def to_json(self) -> dict[str, Any]:
        return {
            "arm": self.arm,
            "gate": self.gate,
            "status": self.status.value,
            "required": self.required,
            "cause": f"{self.cause} {self.advice}".strip(),
            "measured": self.measured,
            "not_exercised": self.not_exercised,
            "explained_by": self.explained_by,
            "waiver": self.waiver or None,
        }


@dataclass(frozen=True)
class Breakage:
    """Something that did not finish, or is damaged."""

    text: str
    kind: BreakKind = "error"


@dataclass(frozen=True)
class Judgement:
    results: list[GateResult]  # arm by arm, each in the order of `rlqual.gates.table.GATE_NAMES`
    failures: list[GateResult]  # those that are not accepted, the likely root first
    breakages: list[Breakage]
    notes: list[str]
    untrained: list[str] = field(default_factory=list)  # arms that ended before their first update
    events: dict[str, bool] = field(default_factory=dict)  # of the real job: whether an update after each was judged

    @property
    def verdict(self) -> Verdict:
        if self.failures:
            return Verdict.REJECTED
        hollow = not any(result.status is Status.PASS for result in self.results)
        lacking = any(result.withholds for result in self.results)
        return Verdict.INCONCLUSIVE if hollow or lacking or self.broke_off else Verdict.QUALIFIED

    @property
    def broke_off(self) -> list[str]:
        return [breakage.text for breakage in self.breakages]

    @property
    def waived(self) -> dict[str, str]:
        return {result.gate: result.waiver for result in self.results if result.waiver}

    @property
    def accepted(self) -> dict[str, str]:
        return {result.gate: result.accepted for result in self.results if result.accepted}

    @property
    def warnings(self) -> list[Suspicion]:
        return list(dict.fromkeys(warning for result in self.results for warning in result.warnings))

    @property
    def caveats(self) -> list[str]:
        return list(dict.fromkeys(caveat for result in self.results for caveat in result.caveats))

    def to_json(self) -> dict[str, Any]:
        root = self.failures[0] if self.failures else None
        unseen = [result for result in self.results if result.status in (Status.UNMEASURED, Status.BLOCKED)]
        return {
            "verdict": self.verdict.value,
            "first_failure": {"arm": root.arm, "gate": root.gate} if root else None,
            "waived": list(self.waived),
            "accepted": self.accepted,
            "warnings": [asdict(warning) for warning in self.warnings],
            "caveats": self.caveats,
            "gates": [result.to_json() for result in self.results],
            "not_measured": [{"arm": result.arm, "gate": result.gate} for result in unseen],
            "events": self.events,
            "broke_off": self.broke_off,
            "notes": self.notes,
        }
