"""Evidence and gate results as Dagster metadata. Dagster plots each number over time."""

import math
from statistics import fmean
from typing import Any

import dagster as dg

from rlqual.evidence.layout import RunFolder
from rlqual.evidence.metrics import step_metrics
from rlqual.evidence.reading import read_run
from rlqual.gates.result import GateResult, Judgement, Status
from rlqual.report.figures import figure
from rlqual.report.markdown import escape, summary
from rlqual.report.outline import outline
from rlqual.report.wording import line, listed, shown

Metadata = dict[str, Any]

_WORST_FIRST = (Status.FAIL, Status.BLOCKED, Status.UNMEASURED, Status.PASS)
_CURVES = ("reward", "grad_norm", "response_length", "truncated")


def check_name(gate: str) -> str:
    return gate.replace("-", "_")


def of_folder(folder: RunFolder) -> Metadata:
    return {"run_dir": dg.MetadataValue.path(folder.path)}


def of_packet(folder: RunFolder) -> Metadata:
    arms = read_run(folder.path).arms
    hashes = {arm.name: arm.plan.inputs.hashes for arm in arms}
    return {**of_folder(folder), "arms": ", ".join(hashes), "sha256": dg.MetadataValue.json(hashes)}


def of_phase(folder: RunFolder, name: str) -> Metadata:
    """Each curve as its mean over the phase's updates."""
    metadata = of_folder(folder)
    for arm in read_run(folder.path).arms:
        phase = getattr(arm, name)
        steps = step_metrics(phase, arm.split if phase is arm.resume else None).values()
        values: Metadata = {"updates": len(steps)}
        if phase.outcome:
            values["status"] = ": ".join(filter(None, [phase.outcome.status, phase.outcome.reason]))
            values |= {"seconds": phase.outcome.seconds} if phase.finished else {}
        for curve in _CURVES:
            if points := [step[curve] for step in steps if curve in step]:
                values[curve] = fmean(points) if all(map(math.isfinite, points)) else "not finite"
        for worker in phase.workers[:1]:
            values |= worker.done.usage if worker.done else {}
        metadata |= _per_arm(arm.name, values)
    return metadata


def of_judgement(name: str, judgement: Judgement) -> Metadata:
    counts = {f"gates/{status.value}": sum(r.status is status for r in judgement.results) for status in Status}
    why = {"cause": cause} if (cause := first_cause(judgement)) else {}
    table = dg.MetadataValue.md(summary(name, judgement))
    return {"verdict": judgement.verdict.value, **why, "summary": table, **counts}


def first_cause(judgement: Judgement) -> str:
    """Why the run did not qualify; empty if it did."""
    report = outline(judgement)
    if report.failures:
        root = report.failures[0]
        return f"{root.subject}: {root.text} {root.advice}".strip()
    return "" if report.verdict == "qualified" else next(iter(report.broke_off), report.headline)


def gate_check(asset: dg.AssetKey, gate: str, judgement: Judgement) -> dg.AssetCheckResult:
    """Passes only if the gate passed in every arm. One that merely was not measured, or was blocked, is a warning."""
    results = [result for result in judgement.results if result.gate == gate]
    worst = min(results, key=lambda result: _WORST_FIRST.index(result.status))
    withholds = any(result.required and result.status is Status.UNMEASURED for result in results)
    cause = line(f"{worst.cause} {worst.advice}")
    metadata: Metadata = {"status": worst.status.value, **({"cause": cause} if cause else {})}
    for result in results:
        metadata |= _per_arm(result.arm, _of_result(result, worst))
    figures = listed((f"{result.arm}: {figure(result) or 'pass'}" for result in results), separator="; ")
    return dg.AssetCheckResult(
        asset_key=asset,
        check_name=check_name(gate),
        passed=worst.status is Status.PASS,
        severity=dg.AssetCheckSeverity.ERROR
        if worst.status is Status.FAIL or withholds
        else dg.AssetCheckSeverity.WARN,
        description=escape(f"Not measured. {cause}" if worst.status is Status.UNMEASURED else cause or figures),
        metadata=metadata,
    )


def _of_result(result: GateResult, worst: GateResult) -> Metadata:
    return {
        "status": result.status.value,
        **({"cause": result.cause} if result.cause and result.cause != worst.cause else {}),
        **result.measured,
        **({"not exercised": "; ".join(result.not_exercised)} if result.not_exercised else {}),
    }


def _per_arm(arm: str, values: Metadata) -> Metadata:
    return {line(f"{arm}/{key}", 200): _value(value) for key, value in values.items()}


def _value(value: Any) -> Any:
    """Dagster would turn NaN into null, so it goes as text."""
    if isinstance(value, bool | int):
        return value
    if isinstance(value, float) and math.isfinite(value):
        return float(value)
    return line(value if isinstance(value, str) else shown(value))
