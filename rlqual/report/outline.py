"""What every report says, in the order that it says it. All text here is printable, on one line and bounded."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from rlqual.evidence.records import BreakKind
from rlqual.gates.result import GateResult, Judgement, Status, Verdict
from rlqual.report.figures import figure
from rlqual.report.phrases import LONGEST_TEXT, capped, counted, line, listed

_MOST_ENTRIES = 40
_MEND = "Mend what broke off, and run again. Each phase's log is in `evidence/ARM/PHASE/`."
_STEPS: dict[BreakKind, str] = {
    "interrupt": "Run it again. In Dagster, Re-execute keeps the phases that finished.",
    "damage": "Restore the damaged files from a copy, or run again.",
    "still running": "Wait for the run to end, and audit it again.",
    "own bug": "Keep the run folder: `rlqual audit` judges it again once the bug is mended.",
}


@dataclass(frozen=True)
class Cell:
    status: str
    figure: str


@dataclass(frozen=True)
class Row:
    gate: str
    cells: list[Cell]  # by arm


@dataclass(frozen=True)
class Entry:
    """Something said of one or more gates."""

    subject: str
    text: str
    advice: str = ""


@dataclass(frozen=True)
class Outline:
    verdict: str
    headline: str
    arms: list[str]
    rows: list[Row]
    failures: list[Entry]  # the likely root first
    accepted: list[Entry]  # failures that the user knows of
    warnings: list[Entry]
    broke_off: list[str]
    next_steps: list[str]  # for a run that is inconclusive
    not_measured: list[Entry]
    compared_in_part: list[Entry]
    not_exercised: list[Entry]
    notes: list[str]


def telling_results(judgement: Judgement) -> list[GateResult]:
    """An arm that never trained has one cause, which its unmeasured gates would bury."""
    return [r for r in judgement.results if r.arm not in judgement.untrained or r.status is Status.FAIL]


def outline(judgement: Judgement) -> Outline:
    results = telling_results(judgement)
    arms = list(dict.fromkeys(result.arm for result in results))
    open_results = [result for result in results if result.status in (Status.UNMEASURED, Status.BLOCKED)]
    open_results.sort(key=lambda result: not result.withholds)
    unexercised = [result for result in results if result.not_exercised and result.status is Status.PASS]
    return Outline(
        verdict=judgement.verdict.value,
        headline=_headline(judgement, results),
        arms=[line(arm, 64) for arm in arms],
        rows=_rows(results, arms),
        failures=_failures(judgement.failures),
        accepted=_failures([result for result in results if result.accepted]),
        warnings=_bounded([Entry(line(warning.about, 64), line(warning.text)) for warning in judgement.warnings]),
        broke_off=capped(list(map(line, judgement.broke_off)), _MOST_ENTRIES),
        next_steps=_next_steps(judgement) if judgement.verdict is Verdict.INCONCLUSIVE else [],
        not_measured=_grouped(((result, result.cause) for result in open_results), arms),
        compared_in_part=_grouped(_partly_compared(results), arms),
        not_exercised=_not_exercised(unexercised, arms),
        notes=capped(list(map(line, judgement.notes)), _MOST_ENTRIES),
    )


def _headline(judgement: Judgement, results: list[GateResult]) -> str:
    if all(result.arm in judgement.untrained for result in judgement.results):
        return "The run ended before its first update." if judgement.results else "No gate could be judged."
    sentences = []
    if judgement.verdict is Verdict.INCONCLUSIVE:
        lacking = dict.fromkeys(result.gate for result in results if result.withholds)
        if judgement.broke_off:
            sentences.append("The run broke off.")
        elif lacking:
            sentences.append(f"Required, and not measured: {line(listed(lacking, 4))}.")
    counts = Counter(result.status for result in results)
    words = {Status.FAIL: "failed", Status.PASS: "passed", Status.BLOCKED: "blocked", Status.UNMEASURED: "unmeasured"}
    tally = ", ".join(f"{counts[status]} {word}" for status, word in words.items() if counts[status])
    sentences.append(f"Of {counted(len(results), 'check')}, {tally}.")
    for title, reasons in (("Waived", judgement.waived), ("Failed, and accepted", judgement.accepted)):
        if reasons:
            named = (f"{line(gate, 64)} ({line(reason, 300)})" for gate, reason in reasons.items())
            sentences.append(f"{title}: {'; '.join(named)}.")
    return " ".join(sentences)


def _next_steps(judgement: Judgement) -> list[str]:
    if judgement.broke_off:
        return list(dict.fromkeys(_STEPS.get(breakage.kind, _MEND) for breakage in judgement.breakages))
    lacking = [line(gate, 64) for gate in dict.fromkeys(r.gate for r in judgement.results if r.withholds)]
    if not lacking:
        return ["No gate has passed, so nothing was shown. Record at least one update, and run again."]
    flags = " ".join(f"--allow-unmeasured {gate}" for gate in lacking)
    return [
        'Supply what is missing under "Not measured", and run again.',
        f"Or go without: `{flags}`, or `allow_unmeasured: [{', '.join(lacking)}]` in a recipe or check file.",
    ]


def _partly_compared(results: list[GateResult]) -> Iterator[tuple[GateResult, str]]:
    for result in results:
        coverage = result.measured.get("coverage", {}) if result.status is Status.PASS else {}
        parts = [
            f"{counts['compared']:,} of {counts['recorded']:,} {what}"
            for what, counts in coverage.items()
            if counts["compared"] < counts["recorded"]
        ]
        if parts:
            yield result, "; ".join(parts)


def _cell(result: GateResult | None) -> Cell:
    if result is None:
        return Cell("", "")
    if result.waiver:
        return Cell(result.status.value, "waived")
    return Cell(result.status.value, "accepted" if result.accepted else figure(result))


def _rows(results: list[GateResult], arms: list[str]) -> list[Row]:
    by_gate: dict[str, dict[str, GateResult]] = defaultdict(dict)
    for result in results:
        by_gate[result.gate][result.arm] = result
    return [Row(line(gate, 64), [_cell(found.get(arm)) for arm in arms]) for gate, found in by_gate.items()]


def _failures(failures: list[GateResult]) -> list[Entry]:
    """A failure that reads the same in several arms is told once."""
    alike: dict[tuple[str, str, str], list[GateResult]] = defaultdict(list)
    for failure in failures:
        alike[failure.gate, failure.cause.removeprefix(f"Arm {failure.arm}"), failure.advice].append(failure)
    entries = []
    for first, *others in alike.values():
        also = f" The same in {listed(other.arm for other in others)}." if others else ""
        entries.append(
            Entry(line(first.gate, 64), line(line(first.cause) + also, 2 * LONGEST_TEXT), line(first.advice))
        )
    return _bounded(entries)


def _grouped(statements: Iterable[tuple[GateResult, str]], arms: list[str]) -> list[Entry]:
    """One entry for all gates of which the same is said in the same arms."""
    arms_of: dict[tuple[str, str], list[str]] = defaultdict(list)
    for result, text in statements:
        arms_of[result.gate, text].append(result.arm)
    gates_of: dict[tuple[str, str], list[str]] = defaultdict(list)
    for (gate, text), where in arms_of.items():
        gates_of[_only_in(where, arms), text].append(gate)
    return _bounded([Entry(line(", ".join(gates) + where), line(text)) for (where, text), gates in gates_of.items()])


def _not_exercised(results: list[GateResult], arms: list[str]) -> list[Entry]:
    """One entry for each gate. A check that only some arms left out names them."""
    arms_of: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for result in results:
        for check in result.not_exercised:
            arms_of[result.gate][check].append(result.arm)
    entries = []
    for gate, checks in arms_of.items():
        texts = (check + _only_in(where, arms) for check, where in checks.items())
        entries.append(Entry(line(gate, 64), line(listed(texts, separator="; "))))
    return _bounded(entries)


def _only_in(some: list[str], arms: list[str]) -> str:
    return "" if len(some) == len(arms) else f" ({listed(some)})"


def _bounded(entries: list[Entry]) -> list[Entry]:
    more = len(entries) - _MOST_ENTRIES
    return entries if more <= 0 else [*entries[:_MOST_ENTRIES], Entry(f"and {more:,} more", "See gates.json.")]
