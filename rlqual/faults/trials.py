"""What came of running an entry."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

from rlqual.faults.catalogue import Entry
from rlqual.gates.result import Judgement, Verdict


class Finding(StrEnum):
    CAUGHT = "caught"
    PASSED = "passed"
    MISSED = "MISSED"
    NO_EFFECT = "NO EFFECT"  # this model does not meet the fault's conditions
    FALSE_ALARM = "FALSE ALARM"
    INCONCLUSIVE = "INCONCLUSIVE"


@dataclass(frozen=True)
class Run:
    folder: Path
    judgement: Judgement
    products: dict[str, Any]  # what each phase that ran left behind: its weights' digests, or the export's scores

    @property
    def causes(self) -> dict[str, str]:
        """By failed gate, the likely root first."""
        return {result.gate: result.cause for result in self.judgement.failures}

    @property
    def problems(self) -> list[str]:
        """Everything that keeps it from qualifying."""
        undecided = [r for r in self.judgement.results if r.withholds]
        return [f"{r.gate}: {r.cause}" for r in self.judgement.failures or undecided] + self.judgement.broke_off

    def to_json(self, kept: bool) -> dict[str, Any]:
        return {
            "failed": list(self.causes),
            "causes": self.causes,
            "verdict": self.judgement.verdict.value,
            "broke_off": self.judgement.broke_off,
            "run_dir": str(self.folder) if kept else None,
        }


@dataclass(frozen=True)
class Trial:
    entry: Entry
    run: Run
    twin: Run | None = None  # a fault's recipe, without the fault

    @property
    def changed_the_outcome(self) -> bool:
        twin = self.twin
        return twin is not None and any(twin.products.get(name) != left for name, left in self.run.products.items())

    @property
    def finding(self) -> Finding:
        """A fault counts as caught only beside a twin that qualifies."""
        healthy = (self.twin or self.run).judgement.verdict
        if healthy is not Verdict.QUALIFIED:
            return Finding.FALSE_ALARM if healthy is Verdict.REJECTED else Finding.INCONCLUSIVE
        if not self.entry.is_fault:
            return Finding.PASSED
        if any(gate in self.run.causes for gate in self.entry.gates):
            return Finding.CAUGHT
        if self.run.judgement.broke_off:
            return Finding.INCONCLUSIVE
        return Finding.MISSED if self.changed_the_outcome else Finding.NO_EFFECT

    @property
    def as_expected(self) -> bool:
        return self.finding in (Finding.CAUGHT, Finding.PASSED)

    def to_json(self, kept: bool) -> dict[str, Any]:
        """`kept`: the run folders outlast the command."""
        twin = {"twin": self.twin.to_json(kept)} if self.twin else {}
        return self.entry.to_json() | {"finding": self.finding.lower()} | self.run.to_json(kept) | twin
