"""What came of running the catalogue's entries, as JSON and as a table for a terminal of 80 columns."""

import json
import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

from rich.text import Text

from rlqual.faults.catalogue import Entry
from rlqual.gates.result import Judgement, Verdict
from rlqual.gates.table import GATE_NAMES
from rlqual.text import printable

_WRAPPER = textwrap.TextWrapper(80, initial_indent=" " * 4, subsequent_indent=" " * 6, break_on_hyphens=False)
_LEGEND = "X failed, as it must   W warned, as it must   x failed too   ? did not fail"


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
    quick: bool = False

    @property
    def causes(self) -> dict[str, str]:
        """By failed gate, the likely root first."""
        return {result.gate: result.cause for result in self.judgement.failures}

    @property
    def warnings(self) -> list[str]:
        return [warning.text for warning in self.judgement.warnings]

    @property
    def waived(self) -> list[str]:
        """Apart from the gates that a quick check goes without."""
        spared = ("resume-recovery", "heldout-equality") if self.quick else ()
        return [gate for gate in self.judgement.waived if gate not in spared]

    @property
    def problems(self) -> list[str]:
        """Everything that keeps it from qualifying with nothing waived."""
        undecided = [r for r in self.judgement.results if r.withholds or r.gate in self.waived]
        return [f"{r.gate}: {r.cause}" for r in self.judgement.failures or undecided] + self.judgement.broke_off

    def to_json(self, kept: bool) -> dict[str, Any]:
        return {
            "failed": list(self.causes),
            "causes": self.causes,
            "warnings": self.warnings,
            "verdict": self.judgement.verdict.value,
            "broke_off": self.judgement.broke_off,
            "run_dir": str(self.folder) if kept else None,
        }


@dataclass(frozen=True)
class Trial:
    entry: Entry
    run: Run
    twin: Run | None = None  # a fault's recipe or job, without the fault

    @property
    def changed_the_outcome(self) -> bool:
        twin = self.twin
        return twin is not None and any(twin.products.get(name) != left for name, left in self.run.products.items())

    def expected_warnings(self, run: Run) -> list[str]:
        return [text for text in run.warnings if self.entry.warning and re.search(self.entry.warning, text)]

    @property
    def noticed(self) -> list[str]:
        """The causes of the listed gates, and the warnings that the entry asks for."""
        causes = [cause for gate, cause in self.run.causes.items() if gate in self.entry.gates]
        return causes + self.expected_warnings(self.run)

    @property
    def finding(self) -> Finding:
        """A fault counts as caught only beside a twin that qualifies, with nothing waived and without its warning."""
        healthy = self.twin or self.run
        if healthy.judgement.verdict is Verdict.REJECTED or self.expected_warnings(healthy):
            return Finding.FALSE_ALARM
        if healthy.judgement.verdict is not Verdict.QUALIFIED or healthy.waived:
            return Finding.INCONCLUSIVE
        if not self.entry.is_fault:
            return Finding.PASSED
        if self.noticed:
            return Finding.CAUGHT
        if self.run.judgement.broke_off:
            return Finding.INCONCLUSIVE
        # A job's mistake always has an effect, if only later than the check looked.
        return Finding.MISSED if self.entry.job or self.changed_the_outcome else Finding.NO_EFFECT

    @property
    def as_expected(self) -> bool:
        return self.finding in (Finding.CAUGHT, Finding.PASSED)

    def to_json(self, kept: bool) -> dict[str, Any]:
        """`kept`: the run folders outlast the command."""
        twin = {"twin": self.twin.to_json(kept)} if self.twin else {}
        return self.entry.to_json() | {"finding": self.finding.lower()} | self.run.to_json(kept) | twin


def listing(entries: Sequence[Entry]) -> Iterator[Text]:
    for entry in entries:
        outcomes = [f"fail {' or '.join(entry.gates)}"] * bool(entry.gates) + ["warn"] * bool(entry.warning)
        expected = f"must {', or '.join(outcomes)}" if outcomes else "healthy"
        yield Text.assemble((entry.id, "bold"), f" ({expected})")
        yield _indented(entry.summary)
        settings = [
            f"{key}={Path(value).name if key == 'reward' else json.dumps(value)}"
            for key, value in entry.overrides.items()
        ]
        recipe = f"Recipe: {', '.join(['tiny', *settings])}"
        yield _indented(f"Job: {entry.script.name} {entry.id}" if entry.job else recipe)
        if entry.thread:
            yield Text(f"    {entry.thread}", "dim")


def results(trials: Sequence[Trial], every_cause: bool) -> Iterator[Text]:
    """A row for each entry and a column for each gate. Whatever went wrong is always explained."""
    margin = max(len(trial.entry.id) for trial in trials) + 1
    for column, gate in enumerate(GATE_NAMES):
        yield Text.assemble(" " * margin, ("| " * column, "dim"), gate)
    for trial in trials:
        marks = [_mark(trial, gate) for gate in GATE_NAMES]
        yield Text.assemble(trial.entry.id.ljust(margin), *marks, (trial.finding, _colour(trial.as_expected)))
    yield Text(f"\n{_LEGEND}", "dim")
    for trial in trials:
        if every_cause or not trial.as_expected:
            yield from _explanation(trial)
    yield Text(f"\n{_summary(trials)}", _colour(all(trial.as_expected for trial in trials)))


def _mark(trial: Trial, gate: str) -> tuple[str, str]:
    if gate in trial.run.causes:
        return ("X ", "bold") if gate in trial.entry.gates else ("x ", "" if trial.entry.is_fault else "red")
    warnings = {each.text for result in trial.run.judgement.results if result.gate == gate for each in result.warnings}
    if warnings.intersection(trial.expected_warnings(trial.run)):
        return "W ", "bold"
    return ("? ", "red") if not trial.noticed and gate in trial.entry.gates else (". ", "dim")


def _explanation(trial: Trial) -> Iterator[Text]:
    yield Text(f"\n{trial.entry.id}", "bold")
    own = trial.run.problems + trial.expected_warnings(trial.run)
    twins = trial.twin.problems + trial.expected_warnings(trial.twin) if trial.twin else []
    for line in (trial.entry.summary, *own, *(f"Without the fault, {each}" for each in twins)):
        yield _indented(line)
    if trial.finding is Finding.NO_EFFECT:
        yield _indented("The run ended exactly as its twin did: this model does not meet the fault's conditions.")


def _summary(trials: Sequence[Trial]) -> str:
    faults = [trial.as_expected for trial in trials if trial.entry.is_fault]
    healthy = [trial.as_expected for trial in trials if not trial.entry.is_fault]
    counts = (("Faults caught", faults), ("Healthy cases passed", healthy))
    return " ".join(f"{what}: {sum(good)} of {len(good)}." for what, good in counts if good)


def _colour(good: bool) -> str:
    return "green" if good else "bold red"


def _indented(line: str) -> Text:
    return Text(_WRAPPER.fill(printable(line)))
