"""Judging a run folder. This needs neither a recipe nor a model."""

import json
from collections.abc import Iterator
from dataclasses import replace

from rlqual.evidence import read_run
from rlqual.evidence.layout import RunFolder
from rlqual.evidence.records import Waivers
from rlqual.evidence.views import RunEvidence
from rlqual.files import sha256_file
from rlqual.gates.judgement import judge
from rlqual.gates.result import Judgement
from rlqual.pipelines import folders
from rlqual.receipts import SUMS
from rlqual.reference.registry import BUILT_IN, Registry, using


def audit(folder: RunFolder, reference: Registry = BUILT_IN) -> Judgement:
    """Every gate's result, from the evidence alone."""
    return judge_by(reference, read_run(folder.path))


def judge_by(reference: Registry, run: RunEvidence) -> Judgement:
    """`reference` comes from the user. The run only says which file it was checked with."""
    used = next((arm.plan.reference for arm in run.arms if arm.plan.reference), None)
    reference = reference.for_a_run_with(used)
    with using(reference):
        judgement = judge(run)
    if reference.file:
        note = f"A user's own reference was used, and its formulas are taken as right: {reference.file}."
    elif used:
        note = f"A user's own formulas are lacking: {reference.remedy}."
    else:
        return judgement
    return replace(judgement, notes=[note, *judgement.notes])


def audit_saved(folder: RunFolder, waivers: Waivers | None = None, reference: Registry = BUILT_IN) -> Judgement:
    """As `audit`, for anyone but the run's own driver: a run that is not over is never qualified."""
    unfinished = folders.why_unfinished(folder)
    if unfinished and not folder.header.exists():
        return Judgement([], [], [unfinished], [])
    run = with_waivers(read_run(folder.path), waivers or Waivers())
    if unfinished:
        judgement = judge_by(reference, run)
        return replace(judgement, breakages=[unfinished, *judgement.breakages])
    for arm in run.arms:
        arm.damage = arm.damage or list(_changed_since_signing(folder, arm.name))
    judgement = judge_by(reference, run)
    if any(arm.damage for arm in run.arms):
        return judgement
    return replace(judgement, notes=[*_signed_otherwise(folder, judgement), *judgement.notes])


def with_waivers(run: RunEvidence, more: Waivers) -> RunEvidence:
    """Adds to those that the run was made with."""
    for arm in run.arms:
        own = arm.plan.waivers
        both = Waivers([*own.allow_unmeasured, *more.allow_unmeasured], own.accept | more.accept, own.quick)
        arm.plan = replace(arm.plan, waivers=both)
    return run


def _signed_otherwise(folder: RunFolder, judgement: Judgement) -> list[str]:
    """An earlier release may have judged the same evidence in another way."""
    try:
        signed = json.loads((folder.path / folders.GATES).read_bytes())
        statuses = {(gate["arm"], gate["gate"]): gate["status"] for gate in signed["gates"]}
        verdict = signed["verdict"]
    except (OSError, ValueError, LookupError, TypeError, RecursionError):  # `verify` is what speaks of this file
        return []
    notes = [f"The run was signed as {verdict}."] if verdict != judgement.verdict else []
    for result in judgement.results:
        if (then := statuses.get((result.arm, result.gate), result.status)) != result.status:
            notes.append(f"Arm {result.arm}: {result.gate} was signed as `{then}`, and is now `{result.status}`.")
    return notes


def _changed_since_signing(folder: RunFolder, arm: str) -> Iterator[str]:
    """Covers what no worker's marker does, such as the plan and the packet. Only `verify` checks the signature."""
    sums = folder.path / SUMS
    for line in sums.read_text(errors="replace").splitlines() if sums.is_file() else []:
        sha256, _, name = line.partition("  ")
        if not name.startswith(f"evidence/{arm}/") or ".." in name.split("/") or name.endswith(".log"):
            continue
        path = folder.path / name
        if not path.is_file():
            yield f"{name}: missing"
        elif sha256_file(path) != sha256:
            yield f"{name}: changed since the run was signed"
