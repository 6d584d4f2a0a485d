"""What every report says, in the order that it says it. All text here is printable, on one line and bounded."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from rlqual.evidence.records import BreakKind
from rlqual.gates.result import GateResult, Judgement, Status, Verdict
from rlqual.report.phrases import LONGEST_TEXT, capped, counted, line, listed, number

_MOST_ENTRIES = 40
_MEND = "Mend what broke off, and run again. Each phase's log is in `evidence/ARM/PHASE/`."
_STEPS: dict[BreakKind, str] = {
    "interrupt": "Run it again. In Dagster, Re-execute keeps the phases that finished.",
    "damage": "Restore the damaged files from a copy, or run again.",
    "still running": "Wait for the run to end, and audit it again.",
    "own bug": "Keep the run folder: `rlqual audit` judges it again once the bug is mended.",
}

Measured = dict[str, Any]


# By gate, the names of each gap and its limit.
_GAPS = {
    "logprob-agreement": [
        (f"{whose}_gap", f"{whose}_tolerance") for whose in ("sampler", "trainer", "old", "reference")
    ],
    "advantage-replay": [("largest_gap", "tolerance")],
    "gradient-replay": [("residual", "tolerance")],
    "update-replay": [("largest_error_ulps", "ulps_allowed")],
}


@dataclass(frozen=True)
class Cell:
    status: str
    figure: str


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
    rows: dict[str, list[Cell]]  # by gate, and then by arm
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
    return " ".join([*sentences, *map(line, judgement.caveats)])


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


def _rows(results: list[GateResult], arms: list[str]) -> dict[str, list[Cell]]:
    rows = {line(result.gate, 64): [Cell("", "")] * len(arms) for result in results}
    for result in results:
        remark = "accepted" if result.accepted else figure(result)
        cell = Cell(result.status.value, "waived" if result.waiver else remark)
        rows[line(result.gate, 64)][arms.index(result.arm)] = cell
    return rows


def _failures(failures: list[GateResult]) -> list[Entry]:
    """A failure that reads the same in several arms is told once."""
    alike: dict[tuple[str, str, str], list[GateResult]] = defaultdict(list)
    for failure in failures:
        alike[failure.gate, failure.cause.removeprefix(f"Arm {failure.arm}"), failure.advice].append(failure)
    entries = []
    for first, *others in alike.values():
        also = f" The same in {listed(other.arm for other in others)}." if others else ""
        text = line(line(first.cause) + also, 2 * LONGEST_TEXT)
        entries.append(Entry(line(first.gate, 64), text, line(first.advice)))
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


def figure(result: GateResult) -> str:
    """The number that tells most. Beside a failure, a count or a gap within its limit would read as an all-clear."""
    try:
        return line(_figure(result), 40)
    except (LookupError, TypeError, ValueError):  # the gate stopped before it measured this
        return ""


def _figure(result: GateResult) -> str:
    gate, passed = result.gate, result.status is Status.PASS
    if not passed and result.status is not Status.FAIL and gate != "convergence":
        return ""
    if gate in _GAPS:
        gap, limit = _worst(result.measured, _GAPS[gate])
        unit = " ulp" if gate == "update-replay" else ""
        return "" if gap <= limit and not passed else _against(gap, limit) + unit
    tell = _MEASURES | _COUNTS if passed else _MEASURES
    return tell[gate](result.measured) if gate in tell else ""


def _worst(measured: Measured, pairs: list[tuple[str, str]]) -> tuple[float, float]:
    """Of the gaps that were measured, the one that is nearest to its limit, or furthest beyond it."""
    found = [(abs(measured[gap]), measured[limit]) for gap, limit in pairs if gap in measured and limit in measured]
    return max(found, key=lambda pair: (not pair[0] <= pair[1], pair[0] / pair[1] if pair[1] else 0.0))


def _against(gap: float, limit: float) -> str:
    if gap <= limit:
        return f"{number(gap, 2)} <= {number(limit, 2)}"
    digits = next((digits for digits in range(2, 7) if number(gap, digits) != number(limit, digits)), 2)
    sign = " > " if gap > limit else ", limit "
    return f"{number(gap, digits)}{sign}{number(limit, digits)}"


def _heldout(measured: Measured) -> str:
    if measured.get("largest_gap") == 0 and measured.get("export_gap", 0) == 0:
        return f"{counted(measured['tokens'], 'token')} equal"
    if measured.get("largest_gap"):  # its tolerance has a relative part, so no single limit stands beside it
        return f"gap {number(measured['largest_gap'], 2)}"
    whose = "export" if "export_gap" in measured else "restored"
    return _against(abs(measured[f"{whose}_gap"]), measured[f"{whose}_tolerance"])


def _adam(measured: Measured) -> str:
    if "weights_moved_share" in measured:
        return f"{measured['weights_moved_share']:.1%} moved"
    return "" if measured["optimizer"] in (None, "adam", "adamw") else str(measured["optimizer"])


def _gradient_norm(measured: Measured) -> str:
    return f"norm {number(max(norm for norm in measured['gradient_norms'] if norm is not None))}"


_MEASURES: dict[str, Callable[[Measured], str]] = {
    "mixed-reward-groups": lambda m: f"{m['mixed']} of {m['groups']} mixed",
    "nonzero-masked-advantages": lambda m: counted(m["tokens"], "token"),
    "adam-state-change": _adam,
    "convergence": lambda m: f"{m['before']:.2f} to {m['after']:.2f}",
}
_COUNTS: dict[str, Callable[[Measured], str]] = {
    "input-audit": lambda m: counted(m["prompts"], "prompt"),
    "finite-gradients": _gradient_norm,
    "resume-recovery": lambda m: "bit for bit" if m["bit_for_bit"] else "restored exactly",
    "heldout-equality": _heldout,
    "effective-config": lambda m: counted(m["settings"], "setting"),
    "data-ledger": lambda m: counted(m["groups"], "group"),
    "token-ledger": lambda m: counted(m["trained_tokens"], "token"),
    "reward-replay": lambda m: counted(m["completions"], "reward"),
    "sampler-weights": lambda m: counted(m["rollouts"], "rollout"),
}
