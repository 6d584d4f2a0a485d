"""Evidence and gate results as Dagster metadata. Dagster plots each number over time."""

import math
from collections.abc import Iterator
from statistics import fmean
from typing import Any

import dagster as dg

from rlqual.evidence.layout import RunFolder
from rlqual.evidence.metrics import step_metrics
from rlqual.evidence.reader import read_run
from rlqual.gates.result import GateResult, Judgement, Status, Verdict
from rlqual.gates.table import GATES
from rlqual.report.markdown import escape, summary
from rlqual.report.outline import figure, outline, telling_results
from rlqual.report.phrases import line, listed, shown

Metadata = dict[str, Any]

_WORST_FIRST = (Status.FAIL, Status.BLOCKED, Status.UNMEASURED, Status.PASS)
_CURVES = ("reward", "grad_norm", "response_length", "truncated")


def check_spec(asset: dg.AssetKey, gate: str, partitions: dg.StaticPartitionsDefinition) -> dg.AssetCheckSpec:
    need = "It is measured on request" if gate == "convergence" else "It must pass, unless it is waived or accepted"
    about = f"{GATES[gate].claim} {need}."
    return dg.AssetCheckSpec(gate.replace("-", "_"), asset=asset, partitions_def=partitions, description=about)


def of_packet(folder: RunFolder) -> Metadata:
    arms = read_run(folder.path).arms
    hashes = {arm.name: arm.plan.inputs.hashes for arm in arms}
    return {"arms": ", ".join(hashes), "sha256": dg.MetadataValue.json(hashes)}


def of_phase(folder: RunFolder, name: str) -> Metadata:
    """Each curve as its mean over the phase's updates."""
    metadata: Metadata = {}
    for arm in read_run(folder.path).arms:
        phase = getattr(arm, name)
        steps = step_metrics(phase, arm.split if phase is arm.resume else None).values()
        values: Metadata = {"updates": len(steps)}
        if phase.outcome:
            values["status"] = ": ".join(filter(None, [phase.outcome.status, phase.outcome.reason]))
            if phase.finished:
                values["seconds"] = phase.outcome.seconds
        for curve in _CURVES:
            if points := [step[curve] for step in steps if curve in step]:
                values[curve] = fmean(points) if all(map(math.isfinite, points)) else "not finite"
        if phase.workers and phase.workers[0].done:
            values |= phase.workers[0].done.usage
        metadata.update(_flat(arm.name, values))
    return metadata


def of_verdict(judgement: Judgement) -> Metadata:
    """The verdict never stands without what it went without."""
    report = outline(judgement)
    if report.failures:
        root = report.failures[0]
        cause = f"{root.subject}: {root.text} {root.advice}".strip()
    else:
        cause = "" if report.verdict == "qualified" else next(iter(report.broke_off), report.headline)
    texts = {
        "cause": cause,
        "next step": " ".join(report.next_steps),
        "waived": "; ".join(f"{gate} ({reason})" for gate, reason in judgement.waived.items()),
        "accepted": "; ".join(f"{gate} ({reason})" for gate, reason in judgement.accepted.items()),
        "warnings": " ".join(f"{warning.about}: {warning.text}" for warning in judgement.warnings),
    }
    return {"verdict": judgement.verdict.value} | {name: line(text) for name, text in texts.items() if text}


def of_gates(name: str, judgement: Judgement) -> Metadata:
    counts = {f"gates/{status.value}": sum(r.status is status for r in judgement.results) for status in Status}
    return {**of_verdict(judgement), "summary": dg.MetadataValue.md(summary(name, judgement)), **counts}


def gate_check(check: dg.AssetCheckKey, gate: str, judgement: Judgement, about: Metadata) -> dg.AssetCheckResult | None:
    """Passes only if the gate passed in every arm. It is an error if it stands in the verdict's way, else a warning.

    None, which Dagster shows as not evaluated: nobody asked for the gate, or the run never trained.
    """
    results = [result for result in telling_results(judgement) if result.gate == gate]
    if judgement.verdict is Verdict.QUALIFIED:  # in a run that fails, Dagster would show the gap as a crash
        results = [result for result in results if result.required or result.status is not Status.UNMEASURED]
    if not results:
        return None
    worst = min(results, key=lambda result: (not _is_error(result), _WORST_FIRST.index(result.status)))
    cause = line(f"{worst.cause} {worst.advice}")
    metadata: Metadata = {"status": worst.status.value, **({"cause": cause} if cause else {}), **about}
    for result in results:
        metadata.update(_flat(result.arm, _of_result(result, worst)))
    figures = listed((f"{result.arm}: {figure(result) or 'pass'}" for result in results), separator="; ")
    sentences = [f"With {about['overrides']}:"] if "overrides" in about else []
    sentences += [_standing(worst), cause or f"{figures}."]
    sentences += dict.fromkeys(f"Warning: {warning.text}" for result in results for warning in result.warnings)
    return dg.AssetCheckResult(
        asset_key=check.asset_key,
        check_name=check.name,
        passed=worst.status is Status.PASS,
        severity=dg.AssetCheckSeverity.ERROR if _is_error(worst) else dg.AssetCheckSeverity.WARN,
        description=escape(line(" ".join(sentences))),
        metadata=metadata,
    )


def _is_error(result: GateResult) -> bool:
    """A gate that is only blocked would draw the eye from the one that blocks it."""
    return result.rejects or (result.withholds and result.status is Status.UNMEASURED)


def _standing(result: GateResult) -> str:
    if result.accepted:
        return f"Failed, and accepted ({result.accepted})."
    if result.waiver:
        return f"Waived ({result.waiver})."
    return "Not measured." if result.status is Status.UNMEASURED else ""


def _of_result(result: GateResult, worst: GateResult) -> Metadata:
    texts = {
        "status": result.status.value,
        "cause": result.cause if result.cause != worst.cause else "",
        "waived": result.waiver,
        "accepted": result.accepted,
        "warnings": " ".join(warning.text for warning in result.warnings),
        "not exercised": "; ".join(result.not_exercised),
    }
    return {name: text for name, text in texts.items() if text} | result.measured


def _flat(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Dagster plots only a number that has a name of its own."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _flat(f"{name}/{key}", inner)
    else:
        yield line(name, 200), _value(value)


def _value(value: Any) -> Any:
    """Dagster would turn NaN into null, so it goes as text."""
    if isinstance(value, bool | int):
        return value
    if isinstance(value, float) and math.isfinite(value):
        return float(value)
    return line(value if isinstance(value, str) else shown(value))
