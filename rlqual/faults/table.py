"""The catalogue and its results, for a terminal of 80 columns."""

import json
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path

from rich.text import Text

from rlqual.faults.catalogue import Entry
from rlqual.faults.trials import Finding, Trial
from rlqual.gates.table import GATE_NAMES
from rlqual.text import printable

_WIDTH = 80
_LEGEND = "X failed, as it must   x failed as well   ? was expected to fail, and did not"


def listing(entries: Sequence[Entry]) -> Iterator[Text]:
    for entry in entries:
        expected = f"must fail {' or '.join(entry.gates)}" if entry.is_fault else "healthy"
        yield Text.assemble((entry.id, "bold"), f" ({expected})")
        yield _indented(entry.summary)
        settings = [
            f"{key}={Path(value).name if key == 'reward' else json.dumps(value)}"
            for key, value in entry.overrides.items()
        ]
        yield _indented(f"Recipe: {', '.join(['tiny', *settings])}")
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
    uncaught = not any(listed in trial.run.causes for listed in trial.entry.gates)
    return ("? ", "red") if uncaught and gate in trial.entry.gates else (". ", "dim")


def _explanation(trial: Trial) -> Iterator[Text]:
    yield Text(f"\n{trial.entry.id}", "bold")
    twin_problems = trial.twin.problems if trial.twin else []
    for line in (trial.entry.summary, *trial.run.problems, *(f"Without the fault, {each}" for each in twin_problems)):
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
    return Text(
        textwrap.fill(
            printable(line), _WIDTH, initial_indent=" " * 4, subsequent_indent=" " * 6, break_on_hyphens=False
        )
    )
