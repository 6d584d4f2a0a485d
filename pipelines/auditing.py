"""Judging a run folder. This needs neither a recipe nor a model."""

from collections.abc import Iterator
from dataclasses import replace

from rlqual.evidence import read_run
from rlqual.evidence.layout import RunFolder
from rlqual.files import sha256_file
from rlqual.gates.judging import judge
from rlqual.gates.result import Judgement
from rlqual.pipelines import driver_notes
from rlqual.receipts import SUMS


def audit(folder: RunFolder) -> Judgement:
    """Every gate's result, from the evidence alone."""
    return judge(read_run(folder.path))


def audit_saved(folder: RunFolder) -> Judgement:
    """As `audit`, for anyone but the run's own driver: a run that is not over is never qualified."""
    unfinished = driver_notes.why_unfinished(folder)
    if unfinished and not folder.header.exists():
        return Judgement([], [], [unfinished], [])
    run = read_run(folder.path)
    if unfinished:
        judgement = judge(run)
        return replace(judgement, broke_off=[unfinished, *judgement.broke_off])
    for arm in run.arms:
        arm.damage = arm.damage or list(_changed_since_signing(folder, arm.name))
    return judge(run)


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
